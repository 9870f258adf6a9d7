"""Fine-tunes a pretrained language model on a text file with Lightning. Only the strategy is Reknit's.

    pip install '.[lightning]' transformers
    reknit run -n 2 --restarts 3 -- examples/lightning_module.py LICENSE --output tuned

Kill a worker while it runs. With --exact, the weights are those of one worker with the same options.
"""

import argparse
import math
from typing import Any

import lightning
import torch
from passages import read_passages
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import reknit.lightning


class LanguageModel(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4, fused=True)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", help="a UTF-8 file, whose paragraphs are the samples")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--output", default="tuned")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=64, help="the most that a sample has")
parser.add_argument("--exact", action="store_true")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
train, held_out = read_passages(options.text, tokenizer, options.tokens)
validation = DataLoader(held_out, batch_size=2, collate_fn=collate)

lightning.seed_everything(0)
module = LanguageModel(options.model)
trainer = lightning.Trainer(
    strategy=reknit.lightning.Strategy(global_batch=8, exact=options.exact),
    default_root_dir=options.output,
    max_steps=options.steps,
    gradient_clip_val=1.0,
    log_every_n_steps=1,
    enable_checkpointing=False,
)
(before,) = trainer.validate(module, validation, verbose=False)
trainer.fit(module, DataLoader(train, batch_size=2, shuffle=True, collate_fn=collate), validation)
trainer.save_checkpoint(f"{options.output}/tuned.ckpt", weights_only=True)
(after,) = trainer.validate(module, validation, verbose=False)
if trainer.is_global_zero:
    print(f"perplexity {math.exp(before['val_loss']):.2f} before, {math.exp(after['val_loss']):.2f} after")
