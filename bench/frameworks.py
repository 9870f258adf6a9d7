"""A healthy step of Trainer and of Lightning, beside the same framework with DDP over Gloo.

Both train the same GPT-2 on the same batches, with logging and clipping, and must end with the same weights. They take
turns in the same processes. A turn is one whole `train` or `fit`, of which the first steps and the last are not timed.
Gloo gets the batch scheduling class, and DDP the best settings that its framework offers.
"""

import copy
import json
import logging
import os
import sys
import tempfile
import time
from typing import Any

from figures import ROUNDS, WORKERS, Section, Target, ratios, spread, table
from launch import reknit_run, rows_of, schedule_for

#: Each model's width and layers, and the timed steps in a turn. The targets are for the first.
MODELS = [(512, 4, 4), (128, 2, 20)]
BATCH, TOKENS, WARM_UP = 2, 64, 3
_TORCHRUNS = {name: os.environ.get(name, "") for name in ("LOCAL_RANK", "WORLD_SIZE")}


def with_trainer(model: Any, rows: list[Any], is_stock: bool, ends: list[float], folder: str) -> None:
    import transformers

    import reknit.transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    for name, value in _TORCHRUNS.items():
        os.environ.update({name: value}) if is_stock else os.environ.pop(name, None)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        adam_epsilon=1e-4,
        logging_steps=10,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo" if is_stock else None,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
    )
    kind = transformers.Trainer if is_stock else reknit.transformers.Trainer
    trainer = kind(model, arguments, train_dataset=rows, callbacks=[Clock])
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()


def with_lightning(model: Any, rows: list[Any], is_stock: bool, ends: list[float], folder: str) -> None:
    import lightning
    import torch

    import reknit.lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            loss = self.model(**batch).loss
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5, eps=1e-4, fused=True)

    class Clock(lightning.Callback):
        def on_train_batch_end(self, *_: Any) -> None:
            ends.append(time.perf_counter())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ddp = lightning.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
    rank, size = int(os.environ["RANK"]), int(_TORCHRUNS["WORLD_SIZE"])
    sampler = torch.utils.data.DistributedSampler(rows, size, rank, shuffle=False) if is_stock else None
    lightning.Trainer(
        strategy=ddp if is_stock else reknit.lightning.Strategy(),
        accelerator="cpu",
        devices=size,
        max_epochs=1,
        gradient_clip_val=1.0,
        log_every_n_steps=10,
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        callbacks=[Clock()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(rows, batch_size=BATCH, sampler=sampler))


FRAMEWORKS = {"Trainer": with_trainer, "Lightning": with_lightning}


def work(framework: str) -> None:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    for width, layers, steps in MODELS:
        torch.manual_seed(0)
        no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        config = GPT2Config(vocab_size=256, n_positions=TOKENS, n_embd=width, n_layer=layers, n_head=4, **no_dropout)
        first, turns = GPT2LMHeadModel(config), []
        tokens = torch.randint(256, ((WARM_UP + steps + 1) * BATCH * int(_TORCHRUNS["WORLD_SIZE"]), TOKENS))
        for _ in range(2 * ROUNDS):
            models, times = [copy.deepcopy(first), copy.deepcopy(first)], []
            for model, system in zip(models, ("gloo", "reknit"), strict=True):
                schedule_for(system)
                ends: list[float] = []
                with tempfile.TemporaryDirectory() as folder:
                    FRAMEWORKS[framework](
                        model, [{"input_ids": x, "labels": x} for x in tokens], system == "gloo", ends, folder
                    )
                times.append((ends[-2] - ends[WARM_UP - 1]) / steps)
            torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-4, atol=2e-6)
            turns.append(times)
        if os.environ["RANK"] == "0":
            print(json.dumps([first.num_parameters(), turns]))
    torch.distributed.destroy_process_group()


def measure() -> Section:
    targets, rows = [], []
    for framework in FRAMEWORKS:
        targets.append(target := Target(f"a step of {framework}", "time over the stock one's with DDP", 1.05))
        for workers in WORKERS:
            for parameters, turns in rows_of(*reknit_run(workers), __file__, framework):
                stock, own = zip(*turns, strict=True)
                target.values.setdefault(workers, found := ratios(own, stock))
                rows.append(
                    [
                        framework,
                        f"{parameters / 1e6:.1f} M",
                        workers,
                        spread(own, 1e3),
                        spread(stock, 1e3),
                        spread(found),
                    ]
                )
    header = ["framework", "parameters", "workers", "Reknit, ms", "DDP over Gloo", "ratio"]
    return Section({"frameworks": table(header, rows)}, targets)


if __name__ == "__main__":
    work(sys.argv[1])
