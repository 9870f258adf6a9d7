"""The Trainer's own checkpoints. One member writes each, and it appears only when it is whole."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import trainer as names
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from reknit._frameworks.steps import Saved
from reknit.transformers._state import bare_optimizer

_FILE = "reknit_state.bin"
#: Begins the name of a checkpoint that is being written or replaced.
_PARTIAL = "_partial-"


def read_saved(checkpoint: str | None) -> Saved | None:
    """None if the stock Trainer has written it."""
    path = None if checkpoint is None else Path(checkpoint, _FILE)
    return Saved.decode(path.read_bytes(), str(path)) if path is not None and path.exists() else None


def save_checkpoint(trainer: Any) -> None:
    args, state, member = trainer.args, trainer.state, trainer._reknit

    def folder_of(step: int) -> str:
        return os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    trainer.store_flos()
    best = state.best_global_step
    if best and (best == state.global_step or os.path.isdir(folder_of(best))):
        state.best_model_checkpoint = folder_of(best)
    exportable = [
        one for one in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(one, ExportableState)
    ]
    state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
    optimizers = [] if args.save_only_model else [bare_optimizer(trainer)]
    member.save(lambda states: _write(trainer, Path(folder_of(state.global_step)), states), optimizers)
    member.has_saved = True


def _write(trainer: Any, folder: Path, optimizer_states: list[Any]) -> None:
    for earlier in folder.parent.glob(f"{_PARTIAL}*"):
        shutil.rmtree(earlier, ignore_errors=True)
    partial = folder.with_name(f"{_PARTIAL}{os.urandom(4).hex()}")
    partial.mkdir(parents=True)
    trainer.save_model(str(partial), _internal_call=True)
    for state in optimizer_states:
        torch.save(state, partial / names.OPTIMIZER_NAME)
        torch.save(trainer.lr_scheduler.state_dict(), partial / names.SCHEDULER_NAME)
        trainer._save_scaler(str(partial))
        trainer._save_rng_state(str(partial))
    trainer.state.save_to_json(str(partial / names.TRAINER_STATE_NAME))
    if trainer._reknit_loop is not None:
        (partial / _FILE).write_bytes(trainer._reknit_loop.saved())
    _replace(folder, partial)
    if trainer.args.push_to_hub:
        trainer._push_from_checkpoint(str(folder))
    limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
    rotate_checkpoints(str(folder.parent), limit, best, use_mtime=True)


def _replace(folder: Path, whole: Path) -> None:
    """Files that the program has put into `folder` stay, as they do with the stock Trainer."""
    if not folder.exists():
        whole.rename(folder)
        return
    for path in folder.iterdir():
        if not (whole / path.name).exists():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, whole / path.name)
    old = folder.rename(whole.with_name(f"{whole.name}-old"))
    whole.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
