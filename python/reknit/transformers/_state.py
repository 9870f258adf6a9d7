"""What a joiner or a resumed job gets of a Trainer."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState, ProgressCallback

from reknit._frameworks import parts
from reknit._frameworks.parts import Attributes, Part
from reknit._frameworks.succession import by_name

#: The fields of `TrainerState` that training changes. The others follow from the arguments.
_PROGRESS = (
    "epoch global_step num_input_tokens_seen total_flos log_history best_metric best_global_step best_model_checkpoint"
)


def bare_optimizer(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def hold(trainer: Any) -> None:
    """Makes the trainer's model and optimizer the job's state."""
    entries = {"model": trainer.model, "optimizer": bare_optimizer(trainer), "scheduler": trainer.lr_scheduler}
    trainer._reknit.hold(entries | {"scaler": trainer.accelerator.scaler})


def is_reporter(callback: Any) -> bool:
    """Whether its attributes are about this process's bar or tracker."""
    kinds = type(callback).__mro__
    return isinstance(callback, ProgressCallback) or any(".integrations" in kind.__module__ for kind in kinds)


def _exported(callback: Any) -> Part:
    def write(values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(callback, name, value)

    return Part(lambda: callback.state().get("attributes", {}), write)


def add_parts(trainer: Any) -> None:
    member, stock = trainer._reknit, trainer._reknit_batches.stock
    add = member.handover.add
    add("state", parts.named(trainer.state, _PROGRESS.split()), is_saved=False)
    add("running loss", parts.named(trainer, ["_tr_loss", "_globalstep_last_logged"]))
    totals = ["_total_loss_scalar", "_initial_global_step", "_initial_num_input_tokens_seen", "current_flos"]
    add("totals", parts.named(trainer, totals), is_saved=False)
    # A teacher or a reference model is the same on every worker, unless it comes from an earlier training.
    model: torch.nn.Module | None = trainer.model if member.joined.has_trained else None
    add("trainer", Attributes(trainer, {*stock, *totals, "_tr_loss", "_globalstep_last_logged"}, model))
    for name, callback in by_name(trainer.callback_handler.callbacks).items():
        if isinstance(callback, ExportableState):
            add(f"state of {name}", _exported(callback))
        if not is_reporter(callback):
            add(name, Attributes(callback, (), trainer.model))
