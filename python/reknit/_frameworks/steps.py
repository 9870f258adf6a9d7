"""The loop under a framework's own. A step has `accumulation` of its batches, each of `width` micro-batches.

So `width` stands where the number of processes does under DDP. Micro-batch `n` belongs to the batch `n % batches`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from reknit._data.schedule import Schedule, Serving
from reknit._data.seeds import kept_streams, seed_all
from reknit._data.streams.encoding import decode, encode
from reknit._errors import StepAborted, UsageError, warn_caller
from reknit._frameworks.member import Member
from reknit._frameworks.parts import Switches
from reknit._frameworks.training_data import Position, TrainingData
from reknit._frameworks.values import put_together, take_apart
from reknit._round.attempt import Attempt, Wording
from reknit._round.places import Site
from reknit._train.progress import Progress
from reknit._train.steps import Step, serve
from reknit._train.training import LoopOptions, Training

_WORDING = Wording("step", "for batch in step:")
#: Of what a framework's own checkpoint has from Reknit.
_FORMAT = 1
_ENDLESS = 2**62


class Saved(NamedTuple):
    """What a framework's own checkpoint needs besides, for a job to go on as if it had never stopped."""

    batch_size: int | None
    per_step: int
    position: Position
    #: A snapshot of the handover.
    values: dict[tuple[str, str], bytes]
    switches: dict[str, bool]

    def encode(self) -> bytes:
        return bytes([_FORMAT]) + encode([self.batch_size, self.per_step, tuple(self.position), *self[3:]], "it")

    @staticmethod
    def decode(data: bytes, source: str) -> "Saved":
        if data and data[0] > _FORMAT:
            raise UsageError(f"{source} has format {data[0]}, and this Reknit reads {_FORMAT}; upgrade it")
        try:
            batch_size, per_step, position, values, switches = decode(data[1:])
        except Exception as problem:
            raise UsageError(f"{source} is damaged ({problem}); resume from another checkpoint") from None
        return Saved(batch_size, per_step, Position(*position), values, switches)


def width_of(member: Member, data: TrainingData, accumulation: int, saved: Saved | None) -> int:
    """How many micro-batches one of the framework's batches has."""
    size, samples = data.batch_size, member.options.global_batch
    if saved is not None and saved.batch_size != size:
        raise UsageError(f"the checkpoint has the batch size {saved.batch_size}, and this program {size}; keep it")
    if samples is None and saved is None:
        return member.joined.founders()
    if samples is not None and size is None:
        raise UsageError("global_batch needs a DataLoader with a batch_size, and this one has none; leave it out")
    size = size or 1
    samples = samples or (saved.per_step * size if saved else 0)
    if samples % (size * accumulation):
        raise UsageError(
            f"the global batch of {samples} must be a multiple of the batch size {size} times the {accumulation} "
            "accumulation steps"
        )
    return samples // (size * accumulation)


class FrameworkStep:
    """One attempt. Take its micro-batches, `report` on each, and `commit`."""

    def __init__(
        self, member: Member, attempt: Attempt, schedule: Schedule, serving: Serving, width: int, is_new: bool
    ) -> None:
        #: Whether this worker's hooks have yet to hear of the step. That is false in a retry and in a warm-up.
        self.is_new = is_new
        self._member, self._attempt, self._serving, self._seed = member, attempt, serving, schedule.seed(attempt.index)
        self._loaded: dict[int, Any] = {}
        self._step = Step(attempt, schedule, serving._replace(load=self._take), None)
        self.index, self.epoch, self.ends_epoch = attempt.index, serving.epoch, serving.ends_epoch
        self.is_warm_up = attempt.is_warm_up
        #: How many micro-batches it has, and how many of the framework's batches.
        self.count = serving.cut.count
        self.batches = attempt.gain = -(-self.count // width)
        #: The numbers of this worker's micro-batches in this attempt.
        self.own = [0] if self.is_warm_up else [number for run in attempt.runs_of(self.count) for number in run]

    def load(self, number: int) -> Any:
        """One of its own micro-batches, ahead of its turn. Any other can be had from an indexed data set."""
        if number not in self._loaded:
            self._loaded[number] = self._serving.load(number)
        return self._loaded[number]

    def _take(self, number: int) -> Any:
        return self._loaded.pop(number) if number in self._loaded else self._serving.load(number)

    def seed(self) -> None:
        """Gives the random streams the same state on all members, for hooks that all of them run."""
        seed_all(self._seed)

    def share(self, values: dict[int, Any]) -> dict[int, Any] | None:
        """All members' values for their micro-batches. None if the attempt is lost."""
        try:
            notes = self._member.membership.lane.share(json.dumps(list(values.items())).encode())
        except StepAborted:
            return None
        return {number: value for _, note in notes for number, value in json.loads(note)}

    def take(self) -> tuple[bool, Any]:
        """Begins the next of its `own` micro-batches, and gives that. There is none once a member is lost."""
        for batch in self._step:
            self._step.weight(1)
            return True, batch
        return False, None

    def report(self, number: int, report: Any, **charted: Any) -> None:
        """Gives every member `report` at the commit. The `charted` values go to the dashboard."""
        outline, found = take_apart(report, "what a training step has returned, logged or appended")
        # Totals are sums in 64 bits, and each of these has one term.
        words = np.frombuffer(outline + bytes(-len(outline) % 8), np.int64)
        self._attempt.add({str(number): words} | {f"{number}.{at}": x for at, x in enumerate(found)})
        self._attempt.record(charted)

    def commit(self) -> list[Any] | None:
        """The report on each micro-batch. The gradients are their mean in each batch, summed over the batches."""
        if not self._step.commit():
            return None
        totals = self._step.totals

        def tensors(number: int) -> Iterator[Any]:
            at = 0
            while (x := totals.get(f"{number}.{at}")) is not None:
                yield x
                at += 1

        gpu = self._member.gpu
        return [put_together(totals[str(n)].tobytes(), list(tensors(n)), gpu) for n in range(self.count)]

    def abandon(self) -> None:
        self._attempt.abandon()


class Extent(NamedTuple):
    """How long a loop is, as far as the framework says."""

    steps: int | None
    epochs: int | None
    #: The most micro-batches of an epoch.
    limit: int | None = None


class Steps:
    """Entering it opens the loop."""

    def __init__(
        self, member: Member, model: Any, data: TrainingData, width: int, accumulation: int, extent: Extent, seed: int
    ) -> None:
        self._switches = Switches(model)
        self._member, self._data, self._width, self._per_step = member, data, width, width * accumulation
        self._steps = extent.steps if extent.steps is not None or extent.epochs is not None else _ENDLESS
        self._epochs = extent.epochs if self._steps is None else None
        self._limit, self._seed = extent.limit, seed
        #: Where the loop begins, unless the job is in it already or has a checkpoint.
        self.start = Position(0, 0, 0)
        #: How many steps a progress bar has, if there is to be one. It is 0 if that is not known.
        self.progress: int | None = None
        self._training: Training | None = None
        self._stack = ExitStack()
        self._end: Position | None = None
        #: The latest step, and how often the state had been loaded by then.
        self._begun = -1, 0

    def __enter__(self) -> "Steps":
        member = self._member
        member.joined.is_finished = False
        with ExitStack() as stack:
            # A worker that has come too late for this loop must draw the same numbers afterwards.
            stack.enter_context(kept_streams())
            settings, self._feeder = self._data.open(self._per_step, self._limit, self._steps, self._epochs, self._seed)
            stack.callback(lambda: self._feeder.close() if member.membership.is_open() else None)
            options = LoopOptions.of(settings, member.options.exact, True, True, str(member.job.device))
            # The order of the data does not depend on how many evaluations have come before.
            self._schedule = options.settings.schedule(0)
            member.hand_over()
            progress = None if self.progress is None else Progress(member.membership, self.progress or None)
            site, options = Site("", "").named("training"), options._replace(checks_closures=False)
            self._training = training = Training(member.membership, member.state, options, site, _WORDING, progress)
            stack.push(lambda kind, *_: training.close(broke_off=kind is None))
            self._data.start_at(self.start, training.loop.cursors, self._schedule)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        member = self._member
        self._end, self._training = self.position(), None
        self._stack.__exit__(kind, error, traceback)
        if error is None:
            member.joined.is_finished = member.joined.has_trained = True
            member.joined.has_missed_training |= not member.is_member
            member.has_saved = False
            member.show_role()
            if not member.is_member:
                warn_caller(
                    "the job had finished this training before this worker came. Here the model is still untrained, no "
                    "best checkpoint is known and the metrics are NaN, until an evaluation or a training lets it join"
                )

    def position(self) -> Position:
        """That after the last commit."""
        if self._training is None:
            return self._end or self.start
        cursors = self._training.loop.cursors
        try:
            step, epoch, batches, _ = cursors.place_in_order()
        except UsageError:
            # The loop has failed.
            return self.start
        if not self._data.is_stream:
            return Position(step, epoch, batches)
        return Position(step, epoch, batches, cursors.saved_cursors())

    def saved(self, modes: Mapping[str, bool], position: Position | None = None) -> bytes:
        """For the framework's own checkpoint. `modes` are those in which layers train."""
        values, switches = self._member.handover.snapshot(only_saved=True), self._switches.changed(modes)
        return Saved(self._data.batch_size, self._per_step, position or self.position(), values, switches).encode()

    def restore(self, saved: Saved) -> None:
        self._member.handover.restore(saved.values)
        self._switches.set(saved.switches)

    def next(self, stops: bool) -> FrameworkStep | None:
        """The next attempt, or None at the end. If the framework `stops`, that is after the last commit.

        The handover must be up to date. Workers join here, and the state may be replaced.
        """
        member, training = self._member, self._training
        assert training is not None
        step, epoch, _, _ = training.loop.cursors.place_in_order() if stops or member.has_saved else (None,) * 4
        has_run_out = step is not None and (step == self._steps or epoch == self._epochs)
        # A job that resumes decides afresh whether to stop, so no checkpoint comes after that.
        if stops and not has_run_out:
            return None
        if member.has_saved and member.joined.is_durable and not has_run_out:
            member.joined.save()
        member.has_saved = False
        while (attempt := training.begin()) is not None:
            if (serving := serve(self._feeder, training, attempt, self._schedule)) is not None:
                is_new = not attempt.is_warm_up and self._begun != (attempt.index, member.handover.loads)
                self._begun = (attempt.index, member.handover.loads) if is_new else self._begun
                return FrameworkStep(member, attempt, self._schedule, serving, self._width, is_new)
        return None
