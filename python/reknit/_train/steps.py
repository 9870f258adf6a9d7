"""`job.steps`: rounds whose micro-batches come from a data source."""

import sys
from collections.abc import Callable, Generator, Iterator
from functools import cache
from types import TracebackType
from typing import Any, NamedTuple

from reknit._data.schedule import Feeder, Schedule, Serving, Sharing
from reknit._data.seeds import AFTER_BATCHES, seed_all
from reknit._errors import StepAborted, UsageError
from reknit._lockstep.lockstep import Lockstep
from reknit._profiling import span
from reknit._round.attempt import Attempt, Wording
from reknit._round.iteration import Iteration
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._state.state import State
from reknit._train.progress import Progress
from reknit._train.training import LoopOptions, Training

_WORDING = Wording("step", "for batch in step:")


class Step:
    """A step in progress. Iterate over it for this worker's micro-batches, and end it with `commit`.

    A worker may get any number of micro-batches, or none. Change the state only after a commit: an aborted step comes
    round again, without the micro-batches that members have finished, and only buffers and gradients are put back.
    """

    #: Counts from 0 in each loop. An aborted step comes round again with the same index.
    index: int
    epoch: int
    #: Whether this is the last step of an epoch.
    ends_epoch: bool
    #: After the commit: the weighted mean, over the whole global batch, of each value that was recorded.
    metrics: dict[str, float]
    #: After the commit: the sum, over all of the step's micro-batches, of each value that was added.
    totals: dict[str, Any]
    #: After the commit: whether a member has skipped the update.
    skipped: bool
    #: How many micro-batches this worker keeps from aborted attempts. Start lists of your own afresh if it is 0.
    kept: int

    def __init__(
        self, attempt: Attempt, schedule: Schedule, serving: Serving | None, lockstep: Lockstep | None
    ) -> None:
        self.index, self.metrics, self.totals, self.skipped = attempt.index, {}, {}, False
        self.epoch, self.ends_epoch = (0, False) if serving is None else serving[:2]
        self._attempt, self._schedule, self._lockstep = attempt, schedule, lockstep
        #: None in a loop without data, and after the last micro-batch.
        self._serving, self._has_data = serving, serving is not None
        if serving is not None:
            attempt.split(serving.cut.count, serving.cut.samples)
            seed_all(schedule.seed(self.index))
        elif lockstep is not None:
            lockstep.begin_pass(attempt, None, None)
        self.kept = attempt.batches_taken

    def __repr__(self) -> str:
        return f"<reknit.Step {self.index} in epoch {self.epoch}>"

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, StepAborted)

    def __iter__(self) -> "Step":
        return self

    def __next__(self) -> Any:
        if self._has_data:
            self._end_pass()
        if self._serving is None or (number := self._attempt.next_batch()) is None:
            self._end_batches()
            raise StopIteration
        cut = self._serving.cut
        start, end = cut.part(number)
        self._attempt.count_samples(end - start, cut.is_repeat(number))
        with span("load"):
            data = self._serving.load(number)
        seed_all(self._schedule.micro_batch_seed(self.index, number))
        if self._lockstep is not None:
            self._lockstep.begin_pass(self._attempt, end - start, cut.busy_members(number))
        return data

    def _end_pass(self) -> None:
        if self._lockstep is not None and self._attempt.is_open:
            self._lockstep.end_pass()

    def _end_batches(self) -> None:
        if self._serving is not None and self._attempt.is_open:
            self._serving = None
            seed_all(self._schedule.seed(self.index) ^ AFTER_BATCHES)

    def weight(self, n: Any) -> None:
        """Weights the current micro-batch by `n`, its tokens say, instead of by its number of samples.

        A tensor on a GPU is not waited for, so a bad value in one is reported by `commit`.
        """
        self._attempt.weight(n)

    def record(self, **means: Any) -> None:
        """Records the current micro-batch's mean of something, such as `loss=loss`, for `metrics`."""
        self._attempt.record(means)

    def add(self, /, **terms: Any) -> None:
        """Adds the current micro-batch's part of a sum, such as `tokens=mask.sum()`, to `totals`.

        A term is a number, an array or a tensor of any shape. It is not weighted, and counts even if the weight is 0.
        """
        self._attempt.add(terms)

    def skip(self) -> None:
        """Has all members pass over this step's update, after a NaN say. Any one may call it, before the commit.

        `commit` then gives False and sets `skipped`. Buffers and gradients are put back, and the next step comes.
        """
        self._attempt.skip()

    def commit(self) -> bool:
        """Reduces the gradients and votes. All members get the same answer.

        True means that the gradients are those of the whole global batch, and it is time for the optimizer's step.
        False means that a member was lost, and the step comes round again; or else that it was `skipped`.
        """
        self._end_pass()
        self._end_batches()
        if (commit := self._attempt.commit()) is not None:
            self.metrics, self.totals, self.skipped = commit
        return commit is not None and not self.skipped


class LoopData(NamedTuple):
    """The data of a loop that has any."""

    make_feeder: Callable[[], Feeder]
    #: Gives the steps of all epochs, if the settings do not and they can be known.
    count_steps: Callable[[], int | None]
    #: As the program has given it.
    micro_batch: int | None


class Loop:
    """What `job.steps` returns. Each iteration over it is a new loop of the job, with a new shuffle."""

    def __init__(
        self,
        membership: Membership,
        state: State,
        options: LoopOptions,
        site: Site,
        data: LoopData | None,
        progress: bool,
    ) -> None:
        self._shows_progress = progress
        self._membership, self._state, self._options, self._site = membership, state, options, site
        self._data, self._total = data, options.settings.total()

    def __len__(self) -> int:
        """The number of steps, which a learning-rate schedule may need."""
        if (total := self._count_steps()) is None:
            raise UsageError("this loop's steps are known only when its data has been read; pass steps= for a length")
        return total

    def _count_steps(self) -> int | None:
        if self._total is None and self._data is not None:
            self._total = self._data.count_steps()
        return self._total

    def __bool__(self) -> bool:
        return self._total != 0

    def __iter__(self) -> Iterator[Step]:
        iteration = Iteration()
        steps = self._run(iteration, self._membership.site_of_iteration(self._site, sys._getframe(1)))
        iteration.watch(steps)
        return _unless_closed(steps, iteration)

    def _run(self, iteration: Iteration, site: Site) -> Generator[Step, None, None]:
        membership, data = self._membership, self._data
        progress = Progress(membership, self._count_steps()) if self._shows_progress else None
        training = Training(membership, self._state, self._options, site, _WORDING, progress)
        feeder, lockstep = None, None
        try:
            feeder = None if data is None else data.make_feeder()
            if self._options.passes:
                micro_batch = None if data is None else data.micro_batch
                lockstep = Lockstep(membership.world, self._state, membership.replica.size > 1, micro_batch)
            # A joiner takes the job's number for the loop, which the shuffles and seeds depend on.
            schedule_of = cache(self._options.settings.schedule)
            while (attempt := training.begin()) is not None:
                schedule = schedule_of(training.number)
                if feeder is None or (serving := serve(feeder, training, attempt, schedule)) is not None:
                    step = Step(attempt, schedule, None if feeder is None else serving, lockstep)
                    iteration.note_caller()
                    yield step
                if lockstep is not None:
                    lockstep.end_pass()
        finally:
            if lockstep is not None:
                lockstep.close()
            try:
                training.close(iteration.ends_by_break())
            finally:
                # In a forked child, the loader's processes are the parent's.
                if feeder is not None and membership.is_open():
                    feeder.close()


def serve(feeder: Feeder, training: Training, attempt: Attempt, schedule: Schedule) -> Serving | None:
    """None if a member is lost before the members have agreed on the data. The attempt is then over."""
    sharing = Sharing(attempt.share(), attempt.runs_of, attempt.abreast, attempt.passes, attempt.members)
    if (cue := training.loop.cue) is not None:
        serving = feeder.warm_up(cue.step, schedule, sharing, training.loop.cursors)
        if training.loop.cursors.all_ranks_agree(serving is not None) and serving is not None:
            return serving._replace(epoch=cue.epoch, ends_epoch=False)
        attempt.abandon()
        return None
    try:
        with span("feed"):
            serving = feeder.serve(attempt.index, schedule, sharing, attempt.feed)
        training.epoch = None if serving.ends_epoch else serving.epoch
    except StepAborted:
        serving = None
    if not schedule.has_cursors:
        return serving
    # All ranks of a replica run the step's body, or none.
    if not attempt.goes_on() or serving is None:
        attempt.abandon()
        return None
    if serving.ends_epoch:
        training.audit_if_last(attempt)
    return serving


def _unless_closed(steps: Iterator[Step], iteration: Iteration) -> Iterator[Step]:
    yield from steps
    if iteration.was_closed:
        raise UsageError("step loops do not nest, and another loop or reknit.join has ended this one")
