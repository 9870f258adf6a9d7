"""Fine-tunes a pretrained language model on a text file with Hugging Face's Trainer. Only the import is Reknit's.

    pip install '.[transformers]'
    reknit run -n 2 --restarts 3 -- examples/trainer.py LICENSE --output tuned

Kill a worker while it runs. With --exact, the weights are those of `python examples/trainer.py` with the same options.
"""

import argparse
import math

from passages import read_passages
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from reknit.transformers import Trainer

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
train, held_out = read_passages(options.text, tokenizer, options.tokens)

arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-4,
    logging_steps=max(options.steps // 10, 1),
    save_steps=100,
    save_total_limit=1,
    dataloader_pin_memory=False,
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    arguments,
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train,
    held_out,
    global_batch=8,
    exact=options.exact,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
trainer.save_model()
after = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"perplexity {math.exp(before):.2f} before, {math.exp(after):.2f} after")
