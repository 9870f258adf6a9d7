"""The fit loop. It keeps the stock one's start, its end and those of an epoch, and takes its steps from the job."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from reknit._errors import UsageError
from reknit._frameworks import parts
from reknit._frameworks.meeting import Dropped
from reknit._frameworks.replacing import replaced
from reknit._frameworks.steps import Extent, FrameworkStep, Steps, width_of
from reknit._frameworks.succession import Succession, by_name
from reknit._frameworks.training_data import Position, TrainingData
from reknit.lightning import _state
from reknit.lightning._loggers import needs_own_bar
from reknit.lightning._package import find, muted
from reknit.lightning._refusals import refuse
from reknit.lightning._step import Stepper

_StockFit: Any = find(
    "loops.fit_loop._FitLoop", setup_data="", on_run_start="", on_advance_start="", on_advance_end="", on_run_end=""
)


class _LoaderOfOneProcess:
    """Stands for the training loader, with the length that it would have in each of so many processes."""

    def __init__(self, loader: Any, width: int) -> None:
        self._loader, self._width, self.is_readable = loader, width, False

    def __len__(self) -> int:
        return -(-len(self._loader) // self._width)

    def __iter__(self) -> Iterator[Any]:
        """Lightning's own fetcher gets nothing. The program may read it."""
        return iter(self._loader if self.is_readable else ())

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)


class FitLoop(_StockFit):
    _data: TrainingData
    _width: int
    #: Those of the fit that is under way, or of the last.
    steps: Steps | None = None
    #: In a step of several batches: where the loop stood before it.
    _before: Position | None = None

    def setup_data(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        loaders: list[_LoaderOfOneProcess] = []

        def stand_in(loader: Any) -> _LoaderOfOneProcess:
            if loaders:
                refuse("several training loaders", "Reknit shares one out. Combine them in a data set")
            self._data = TrainingData(loader)
            self._width = width_of(strategy.member, self._data, trainer.accumulate_grad_batches, strategy.saved)
            loaders.append(_LoaderOfOneProcess(loader, self._width))
            return loaders[0]

        with strategy.member.as_main(), replaced(strategy, process_dataloader=stand_in):
            super().setup_data()
        for loader in loaders:
            loader.is_readable = True

    def saved(self) -> bytes | None:
        """For Lightning's own checkpoint. One from the middle of a step goes on at the start of that step."""
        is_in_step = self._before is not None and self._before.step == self.trainer.global_step
        validation, module = self.epoch_loop.val_loop, self.trainer.lightning_module
        modes = validation._module_mode.mode if self.trainer.validating else parts.modes_of(module)
        return None if self.steps is None else self.steps.saved(modes, self._before if is_in_step else None)

    def _extent(self) -> Extent:
        limit = self.trainer.limit_train_batches
        is_open = math.isinf(self.max_batches) or (self._data.is_stream and isinstance(limit, float) and limit == 1)
        steps, epochs = (None if n in (None, -1) else n for n in (self.max_steps, self.max_epochs))
        return Extent(steps, epochs, None if is_open else self.max_batches * self._width)

    def run(self) -> None:
        self.setup_data()
        trainer, strategy, member = self.trainer, self.trainer.strategy, self.trainer.strategy.member
        if self.skip:
            member.joined.has_missed_training |= not member.is_member
            return
        if self._width != width_of(member, self._data, trainer.accumulate_grad_batches, strategy.saved):
            raise UsageError("the loader was set up before the checkpoint was read; pass Strategy(global_batch=)")
        is_resumed, has_own_bar = self._loaded_from_state_dict, needs_own_bar(trainer, member)
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
        torch.set_grad_enabled(True)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.steps = steps = Steps(
            member,
            trainer.lightning_module,
            self._data,
            self._width,
            trainer.accumulate_grad_batches,
            self._extent(),
            seed,
        )
        self._stepper = Stepper(trainer, self._data.is_stream)
        steps.start = self._position() if is_resumed else Position(trainer.global_step, trainer.current_epoch, 0)
        if has_own_bar:
            total = trainer.estimated_stepping_batches
            steps.progress = 0 if math.isinf(total) else max(int(total), 0)
        self.on_run_start()
        self._share_state()
        if is_resumed:
            self._resume(steps)
        if not is_resumed or self.epoch_progress.current.started == steps.start.epoch:
            self._begin_epoch(steps.start.epoch)
        try:
            self._train(steps)
        except BaseException:
            # The hooks for an exception run on this worker alone.
            member.is_apart = True
            raise
        self.on_run_end()

    def _share_state(self) -> None:
        trainer, strategy, data = self.trainer, self.trainer.strategy, self._data
        _state.add_parts(trainer, strategy.batches)
        loading = {"dataset": data.dataset, "collate_fn": getattr(trainer.train_dataloader, "collate_fn", None)}
        others = loading | {"datamodule": trainer.datamodule}
        strategy.settings = parts.Settings(trainer.lightning_module, others, loading if data.has_processes else ())
        strategy.member.handover.add("settings", strategy.settings)
        owners = by_name([*trainer.callbacks, trainer.lightning_module])
        strategy.succession = Succession(strategy.member, owners, self._start_again)
        _state.hold(trainer)

    def _start_again(self, owner: Any, lacks_attributes: bool) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        if lacks_attributes and owner is not module:
            owner.setup(trainer, module, stage=trainer.state.fn)
        for hook in ("on_fit_start", "on_train_start") if lacks_attributes else ():
            with replaced(module, _current_fx_name=hook):
                getattr(owner, hook)(*() if owner is module else (trainer, module))

    # Resuming from Lightning's own checkpoint, which a hook has written in the middle of the loop.

    def _position(self) -> Position:
        trainer, batches = self.trainer, self.epoch_loop.batch_progress
        if trainer.strategy.saved is not None:
            return trainer.strategy.saved.position  # type: ignore[no-any-return]
        done, epoch = batches.current.processed, max(self.epoch_progress.current.started - 1, 0)
        if batches.is_last_batch or done >= self.max_batches:
            return Position(trainer.global_step, epoch + 1, 0)
        return Position(trainer.global_step, epoch, (done - done % trainer.accumulate_grad_batches) * self._width)

    def _resume(self, steps: Steps) -> None:
        """Does what was left of that step and its epoch, as far as the checkpoint has what that needs."""
        trainer, loop, epochs = self.trainer, self.epoch_loop, self.epoch_progress.current
        saved, batches, start = trainer.strategy.saved, loop.batch_progress, steps.start
        has_ended = start.epoch >= epochs.started
        is_whole = saved is not None and trainer.strategy.member.is_member
        if saved is not None:
            steps.restore(saved)
        extra = 0 if has_ended else batches.current.processed % trainer.accumulate_grad_batches
        if is_whole and not extra and batches.total.completed < batches.total.processed:
            self._stepper.complete_batch()
            self._stepper.validate_if_due()
        elif is_whole and not extra and loop._batches_that_stepped < trainer.global_step:
            loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        loop._batches_that_stepped = trainer.global_step
        for tracker in (batches.current, batches.total):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = tracker.processed - extra
        if is_whole and has_ended and epochs.processed < epochs.started:
            self.on_advance_end()
        elif is_whole and has_ended and self.epoch_progress.total.completed < self.epoch_progress.total.started:
            self._count_epochs(start.epoch - 1, is_begun=True)
            with muted(trainer, "on_train_epoch_end"):
                self.on_advance_end()
        self._count_epochs(start.epoch, is_begun=not has_ended)

    # The loop.

    def _count_epochs(self, epoch: int, is_begun: bool) -> None:
        for tracker in (self.epoch_progress.current, self.epoch_progress.total):
            tracker.processed = tracker.completed = epoch
            tracker.ready = tracker.started = epoch + is_begun

    def _begin_epoch(self, epoch: int) -> None:
        self._count_epochs(epoch, is_begun=False)
        self.on_advance_start()
        self.trainer.strategy.batches.metrics.find()
        self.epoch_loop.reset()

    def _train(self, steps: Steps) -> None:
        trainer, member, stops = self.trainer, self.trainer.strategy.member, False
        with steps:
            while True:
                before = steps.position() if trainer.accumulate_grad_batches > 1 else None
                if (step := steps.next(stops)) is None:
                    break
                with member.apart():
                    member.show_role()
                    self._find_epoch(step)
                    reports = self._stepper.compute(step)
                try:
                    self._before = before if before is not None and before.step == step.index else None
                    stops = reports is not None and self._finish(step, reports)
                except Dropped:
                    trainer.training, trainer.should_stop, stops = True, False, False

    def _find_epoch(self, step: FrameworkStep) -> None:
        """A job that has ended may have been resumed for more steps."""
        epochs = self.epoch_progress.current
        if step.is_new and epochs.started == epochs.completed:
            if self.epoch_loop.batch_progress.is_last_batch:
                self._begin_epoch(step.epoch)
            else:
                self._count_epochs(step.epoch, is_begun=True)

    def _finish(self, step: FrameworkStep, reports: list[Any]) -> bool:
        """The step has committed. This says whether training stops."""
        trainer, member = self.trainer, self.trainer.strategy.member
        member.show_role()
        self._stepper.finish(step, reports)
        (trainer.should_stop,) = member.hand_over([bool(trainer.should_stop)])
        stops = trainer.global_step == self.max_steps or (trainer.should_stop and self._can_stop_early)
        if not (stops or step.ends_epoch):
            return False
        self.on_advance_end()
        (trainer.should_stop,) = member.agree([bool(trainer.should_stop)])
        if not (stops := self.done):
            self._begin_epoch(step.epoch + 1)
        member.hand_over()
        return bool(stops)
