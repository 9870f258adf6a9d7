"""The Trainer's loop. Callbacks, logs and counts follow the steps that commit, on every member alike."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers.optimization import GreedyLR
from transformers.trainer_utils import has_length

from reknit._frameworks import parts
from reknit._frameworks.meeting import Dropped
from reknit._frameworks.replacing import replaced
from reknit._frameworks.steps import Extent, FrameworkStep, Steps, width_of
from reknit._frameworks.succession import Succession, by_name
from reknit._frameworks.training_data import Position, TrainingData
from reknit._shards import shard
from reknit._state.sharded import ShardedState
from reknit.transformers import _saving, _state
from reknit.transformers._micro_batches import MicroBatches
from reknit.transformers._refusals import refuse

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class _LoaderOfOneProcess:
    """Stands for the loader that each of so many processes would have, for the Trainer's totals."""

    def __init__(self, loader: Any, width: int) -> None:
        self._loader, self._width, self.dataset = loader, width, getattr(loader, "dataset", None)

    def __len__(self) -> int:
        return -(-len(self._loader) // self._width)


class Loop:
    def __init__(self, trainer: Any, checkpoint: str | None, ignore_keys: list[str] | None) -> None:
        self._trainer, self._member, self._checkpoint, self._ignore_keys = (
            trainer,
            trainer._reknit,
            checkpoint,
            ignore_keys,
        )
        trainer.accelerator.free_memory()
        with self._member.as_main():
            self._loader = trainer.get_train_dataloader()
        self._data, self._saved = TrainingData(self._loader), _saving.read_saved(checkpoint)
        self.width = width_of(self._member, self._data, trainer.args.gradient_accumulation_steps, self._saved)
        self._succession: Succession | None = None
        self._settings: parts.Settings | None = None
        #: The epoch that callbacks are in, if any; its batches so far; the last step's norm and rate, for its logs.
        self._epoch: int | None = None
        self._batches = 0
        self._norm: Any = None
        self._rate: float | None = None
        self._start_time = 0.0

    def follow_role(self) -> None:
        if self._succession is not None:
            self._succession.follow()

    def computing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._settings is None else self._settings.computing()

    def saved(self) -> bytes:
        return self._steps.saved({})

    def _call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def run(self) -> Any:
        trainer, args, member = self._trainer, self._trainer.args, self._member
        totals = trainer.set_initial_training_values(args, _LoaderOfOneProcess(self._loader, self.width))
        self._epochs, steps_per_epoch, _, samples, _, self._batches_per_epoch, max_steps = totals
        trainer._init_training_state(max_steps, steps_per_epoch, self._epochs, self._checkpoint, None)
        member.show_role()
        if member.options.shard_optimizer:
            trainer.create_optimizer()
            if not isinstance(optimizer := _state.bare_optimizer(trainer), ShardedState):
                shard(optimizer)
        self._model, _ = trainer._prepare_for_training(max_steps, self._loader, self._checkpoint)
        _state.hold(trainer)
        limit = len(self._loader) if has_length(self._loader) and not self._data.is_stream else None
        extent = Extent(max_steps, None, limit)
        accumulation = args.gradient_accumulation_steps
        self._steps = Steps(member, trainer.model, self._data, self.width, accumulation, extent, args.seed)
        self._begin(steps_per_epoch)
        self._train()
        if not member.is_member:
            trainer._total_loss_scalar = math.nan
        output = trainer._finalize_training(None, samples, self._start_time)
        assert self._settings is not None
        self._succession, self._settings.is_over = None, True
        return output

    def _begin(self, steps_per_epoch: int) -> None:
        """Everything before the first step."""
        trainer, state, member = self._trainer, self._trainer.state, self._member
        self._start_time, trainer._total_loss_scalar = time.time(), 0.0
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        trainer._initial_global_step = trainer._globalstep_last_logged = state.global_step
        trainer._tr_loss, trainer.current_gradient_accumulation_steps = torch.zeros((), device=trainer.args.device), 1
        self._model.zero_grad()
        self._call("on_train_begin")

        _state.add_parts(trainer)
        loading = {"dataset": self._data.dataset, "data_collator": trainer.data_collator}
        apart, config = loading if self._data.has_processes else (), getattr(trainer.model, "config", None)
        self._settings = parts.Settings(trainer.model, loading, apart, args=trainer.args, config=config)
        member.handover.add("settings", self._settings)
        member.handover.add("loop", parts.named(self, ["_epoch", "_batches", "_norm", "_rate"]))
        member.handover.add("clock", parts.named(self, ["_start_time"]), is_saved=False)
        self._succession = Succession(member, by_name(trainer.callback_handler.callbacks), self._start_callback)
        self._steps.start = start = self._resume(steps_per_epoch)

        if trainer.args.eval_on_start and member.is_member:
            trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)
        # The checkpoint may be from an epoch's last step.
        if (
            self._epoch is not None
            and (self._epoch < start.epoch or start.step >= state.max_steps)
            and member.is_member
        ):
            self._end_epoch()
        if self._epoch != start.epoch and start.step < state.max_steps:
            self._begin_epoch(start.epoch, is_fresh=not start.batches)
        self._set_training_mode()

    def _resume(self, steps_per_epoch: int) -> Position:
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._saved is None:
            epoch, own = divmod(step, steps_per_epoch)
            self._batches = own * trainer.args.gradient_accumulation_steps
            position = Position(step, epoch, self._batches * self.width)
        else:
            position = self._saved.position
            self._steps.restore(self._saved)
            trainer._total_loss_scalar = -trainer._tr_loss.item()
        return Position(step, position.epoch, 0) if trainer.args.ignore_data_skip else position

    def _start_callback(self, callback: Any, lacks_attributes: bool) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if lacks_attributes or _state.is_reporter(callback):
            # A tracker has taken itself for set up on a worker that was not the main one.
            if getattr(callback, "_initialized", False):
                callback._initialized = False
            with replaced(handler, callbacks=[callback]):
                handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)

    def _set_training_mode(self) -> None:
        """`training_step` does this too, but a worker may have no micro-batch."""
        self._model.train()
        self._trainer.optimizer.train()

    def _train(self) -> None:
        member, micro_batches = self._member, MicroBatches(self._trainer, self._model)
        stops = False
        with self._steps as steps:
            while (step := steps.next(stops)) is not None:
                with member.apart():
                    member.show_role()
                    if step.is_new:
                        self._begin_step(step)
                    with self.computing():
                        reports = micro_batches.run(step)
                try:
                    stops = reports is not None and self._end_step(step, micro_batches, reports)
                except Dropped:
                    stops = False

    def _begin_step(self, step: FrameworkStep) -> None:
        # A job that has ended may have been resumed for more steps.
        if self._epoch != step.epoch:
            self._begin_epoch(step.epoch, is_fresh=step.epoch >= self._trainer.state.epoch)
        self._call("on_step_begin")

    def _end_step(self, step: FrameworkStep, micro_batches: MicroBatches, reports: list[Any]) -> bool:
        """The step has committed. This says whether training stops."""
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        self._member.show_role()
        micro_batches.count(step, reports)
        for _ in range(step.batches - 1):
            self._call("on_substep_end")
        norm = trainer._clip_grad_norm(self._model) if args.max_grad_norm and args.max_grad_norm > 0 else None
        self._norm = trainer._get_grad_norm(self._model, grad_norm=norm)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self._rate = trainer._get_learning_rate()
        follows_metric = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR)
        if not trainer.accelerator.optimizer_step_was_skipped and not follows_metric:
            trainer.lr_scheduler.step()
        self._model.zero_grad()
        state.global_step += 1
        self._batches += step.batches
        state.epoch = step.epoch + self._batches / self._batches_per_epoch
        self._call("on_step_end")

        self._agree()
        control = trainer.control
        if control.should_epoch_stop and not (step.ends_epoch or control.should_training_stop):
            refuse("control.should_epoch_stop", "every epoch has all of its samples")
        if not (step.ends_epoch or any(getattr(control, flag) for flag in _FLAGS)):
            return False
        self._log_save_evaluate(step.epoch)
        if step.ends_epoch or trainer.control.should_training_stop:
            self._end_epoch()
        stops = trainer.control.should_training_stop or (step.ends_epoch and step.epoch + 1 >= self._epochs)
        if step.ends_epoch and not stops:
            self._begin_epoch(step.epoch + 1, is_fresh=True)
        if not stops and not self._model.training:
            self._set_training_mode()
        self._member.hand_over()
        return stops

    def _agree(self) -> None:
        """A callback that goes by the clock may have decided on some members only."""
        control = self._trainer.control
        for flag, value in zip(
            _FLAGS, self._member.hand_over([bool(getattr(control, one)) for one in _FLAGS]), strict=True
        ):
            setattr(control, flag, value)

    def _log_save_evaluate(self, epoch: int) -> None:
        trainer = self._trainer
        arguments = trainer._tr_loss, self._norm, self._model, None, epoch, self._ignore_keys, self._start_time
        trainer._maybe_log_save_evaluate(*arguments, learning_rate=self._rate)
        if not self._model.training:
            self._agree()

    def _begin_epoch(self, epoch: int, is_fresh: bool) -> None:
        self._epoch, self._batches = epoch, 0 if is_fresh else self._batches
        self._call("on_epoch_begin")

    def _end_epoch(self) -> None:
        epoch, self._epoch = self._epoch or 0, None
        self._call("on_epoch_end")
        self._agree()
        self._log_save_evaluate(epoch)
