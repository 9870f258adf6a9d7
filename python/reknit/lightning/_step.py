"""One step of a fit. It has `accumulate_grad_batches` of Lightning's batches, and hooks see each of those once.

A batch's start hook comes before its micro-batches, and is not called again after an abort.
All else follows the commit.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from reknit._frameworks.marks import are_same, marks_of
from reknit._frameworks.replacing import replaced
from reknit._frameworks.steps import FrameworkStep
from reknit.lightning._batches import stock_attributes
from reknit.lightning._package import call_all, call_strategy, find, muted, on_device, uses_hook
from reknit.lightning._refusals import refuse

find(
    "loops.training_epoch_loop._TrainingEpochLoop",
    on_advance_end="data_fetcher",
    update_lr_schedulers="interval update_plateau_schedulers",
    _build_kwargs="kwargs batch batch_idx",
    _should_check_val_fx="data_fetcher",
    _num_ready_batches_reached="",
)
find(
    "loops.optimization.automatic._AutomaticOptimization",
    _training_step="kwargs",
    _optimizer_step="batch_idx train_step_and_backward_closure",
    _on_before_zero_grad="optimizer",
    _optimizer_zero_grad="batch_idx optimizer",
)
_to_device = find("utilities.move_data_to_device")


class Stepper:
    def __init__(self, trainer: Any, is_stream: bool) -> None:
        self._trainer, self._strategy, self._is_stream = trainer, trainer.strategy, is_stream
        self._loop = trainer.fit_loop.epoch_loop
        self._optimization, self._progress = self._loop.automatic_optimization, self._loop.batch_progress
        self._shows_starts, self._shows_ends = (uses_hook(trainer, f"on_train_batch_{at}") for at in ("start", "end"))
        #: For hooks: this worker's micro-batch in each of the step's batches, and its latest of all.
        self._own: dict[int, Any] = {}
        self._latest: Any = None
        #: How many of the step's batches have had their start hooks.
        self._started = 0
        #: The attributes of the module and of its layers, as each of those has left them.
        self._left: list[tuple[dict[str, Any], list[Any]]] = []

    def _enter(self, step: FrameworkStep, batch: int, done: int = 0) -> int:
        """Shows Lightning that batch of the step, of which so many are `done`. This gives its index in the epoch."""
        for tracker in (self._progress.current, self._progress.total):
            tracker.ready = tracker.started = tracker.completed - done + batch + 1
        self._progress.is_last_batch = step.ends_epoch and batch + 1 == step.batches
        return int(self._loop.batch_idx)

    def _shown(self, step: FrameworkStep, batch: int, is_needed: bool) -> Any:
        """What a hook gets as that batch."""
        if is_needed and self._latest is None and not self._is_stream:
            self._latest = _to_device(step.load(0), self._strategy.root_device)
        return self._own.get(batch, self._latest)

    def _start(self, step: FrameworkStep, upto: int) -> None:
        """Calls the start hooks of the batches before `upto`."""
        trainer = self._trainer
        while self._started < min(upto, step.batches):
            index, batch = self._enter(step, self._started), self._shown(step, self._started, self._shows_starts)
            self._started, marks = self._started + 1, marks_of(batch if self._shows_starts else None)
            trainer._logger_connector.on_batch_start(batch)
            if self._shows_starts:
                step.seed()
            if call_all(trainer, "on_train_batch_start", batch, index) == -1:
                refuse("returning -1 from on_train_batch_start", "every epoch has all of its samples")
            if self._shows_starts and not are_same(marks, marks_of(batch)):
                refuse("changing the batch in on_train_batch_start", "it sees only one. Use on_after_batch_transfer")
            if self._shows_starts and step.batches > 1:
                own = {key: x for key, x in vars(trainer.lightning_module).items() if key not in stock_attributes()}
                self._left.append((own, self._strategy.settings.look()))

    @contextmanager
    def _as_started(self, batch: int) -> Iterator[None]:
        """After an abort, a worker may get a micro-batch when the start hooks of later batches have run."""
        with ExitStack() as stack:
            if batch + 1 < len(self._left):
                own, settings = self._left[batch]
                stack.enter_context(self._strategy.settings.as_before(settings))
                stack.enter_context(replaced(self._trainer.lightning_module, **own))
            yield

    def compute(self, step: FrameworkStep) -> list[Any] | None:
        """The reports on all micro-batches, or None if the step has not committed."""
        if step.is_new:
            self._own, self._started, self._left = {}, 0, []
        for number in step.own:
            if not step.is_warm_up:
                if self._shows_starts and self._started <= min(number, step.batches - 1):
                    self._latest = _to_device(step.load(number), self._strategy.root_device)
                    self._own.setdefault(number % step.batches, self._latest)
                self._start(step, number + 1)
            is_there, batch = step.take()
            if not is_there:
                break
            with self._strategy.computing(), self._as_started(number):
                self._micro_batch(step, number, batch)
        if not step.is_warm_up:
            self._start(step, step.batches)
        return step.commit()

    def _micro_batch(self, step: FrameworkStep, number: int, batch: Any) -> None:
        trainer, batches = self._trainer, self._strategy.batches
        index = self._enter(step, number % step.batches)
        if batch is None:
            return step.report(number, ({}, [[], [], []]))
        self._own[number % step.batches] = self._latest = batch = on_device(trainer, batch, 0)
        with batches.one(batch) as done, torch.enable_grad():
            result = self._optimization._training_step(self._loop._build_kwargs({}, batch, index))
            if result.closure_loss is not None:
                with muted(trainer, "on_before_backward", "on_after_backward"):
                    call_strategy(trainer, "backward", result.closure_loss, trainer.optimizers[0])
        output = {} if result.loss is None else result.asdict() if self._shows_ends else {"loss": result.loss}
        loss = {"loss": output["loss"] * trainer.accumulate_grad_batches} if output else {}
        step.report(number, (output, done), **loss | batches.charted(done))

    def finish(self, step: FrameworkStep, reports: list[Any]) -> None:
        """The step has committed."""
        for batch in range(step.batches):
            index, own = self._enter(step, batch, done=batch), reports[batch :: step.batches]
            shown = self._trainer._results.batch = self._shown(step, batch, self._shows_ends)
            self._strategy.batches.apply("training_step", [done for _, done in own])
            output = _merged([output for output, _ in own])
            self._optimize(index, output.get("loss"), is_first=batch == 0, is_last=batch + 1 == step.batches)
            self._end_batch(index, shown, output)
            self.validate_if_due()
        self._optimization._optimizer_zero_grad(index, self._trainer.optimizers[0])

    def _optimize(self, index: int, loss: Any, is_first: bool, is_last: bool) -> None:
        trainer, calls = self._trainer, 0

        def closure() -> Any:
            nonlocal calls
            if (calls := calls + 1) > 1:
                refuse("an optimizer that calls its closure twice", "a step computes its gradients once")
            if is_first:
                self._optimization._on_before_zero_grad(trainer.optimizers[0])
            if loss is not None:
                # These two call the hooks.
                trainer.precision_plugin.post_backward(
                    trainer.precision_plugin.pre_backward(loss, trainer.lightning_module), trainer.lightning_module
                )
            return loss

        self._optimization._optimizer_step(index, closure) if is_last else closure()

    def _end_batch(self, index: int, batch: Any, output: dict[str, Any]) -> None:
        self._progress.increment_processed()
        self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._loop._num_ready_batches_reached():
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        call_all(self._trainer, "on_train_batch_end", output, batch, index)
        self.complete_batch()

    def complete_batch(self) -> None:
        logging = self._trainer._logger_connector
        logging.on_batch_end()
        self._progress.increment_completed()
        logging.update_train_step_metrics()

    def validate_if_due(self) -> None:
        """A callback or an interval that goes by the clock may have decided on some members only."""
        trainer, member = self._trainer, self._strategy.member
        trainer.should_stop, is_due = member.agree(
            [bool(trainer.should_stop), bool(self._loop._should_check_val_fx(None))]
        )
        with replaced(self._loop, _should_check_val_fx=lambda _: is_due):
            self._loop.on_advance_end(None)


def _merged(outputs: list[dict[str, Any]]) -> dict[str, Any]:
    """A batch's outputs are those of its first micro-batch, with the mean loss of all."""
    given = [output for output in outputs if output]
    if len(outputs) == 1 or not given:
        return outputs[0]
    return given[0] | {"loss": torch.stack([output["loss"] for output in given]).mean(0)}
