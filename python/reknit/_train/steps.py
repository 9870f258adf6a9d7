"""`job.steps`: rounds whose micro-batches come from a data source."""

import sys
from collections.abc import Callable, Generator, Iterator
from functools import cache
from types import TracebackType
from typing import Any

from reknit._data.loader import Loader
from reknit._data.schedule import Schedule, Share
from reknit._data.seeds import AFTER_BATCHES, seed_all
from reknit._errors import StepAborted, UsageError
from reknit._round.attempt import Attempt, Wording
from reknit._round.iteration import Iteration
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._state.state import State
from reknit._train.training import LoopOptions, Training

_WORDING = Wording("step", "for batch in step:")


class Step:
    """A step in progress. Iterate over it for this worker's micro-batches, and end it with `commit`.

    A worker may get any number of micro-batches, or none. Change the state only after a commit: an aborted step comes
    round again, and only buffers and gradients are put back for you.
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

    def __init__(self, attempt: Attempt, schedule: Schedule, loader: Loader | None) -> None:
        self.index, self.metrics, self.totals = attempt.index, {}, {}
        self.epoch, self.ends_epoch = schedule.epoch(self.index), schedule.ends_epoch(self.index)
        self._attempt, self._schedule = attempt, schedule
        #: None in a loop without data, and after the last micro-batch.
        self._loader = loader
        if loader is not None:
            self._share = Share(schedule, attempt.share(), attempt.abreast)
            attempt.split(schedule.micro_batches(self.index), schedule.samples(self.index))
            seed_all(schedule.seed(self.index))

    def __repr__(self) -> str:
        return f"<reknit.Step {self.index} in epoch {self.epoch}>"

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, StepAborted)

    def __iter__(self) -> "Step":
        return self

    def __next__(self) -> Any:
        if self._loader is None or (number := self._attempt.next_batch()) is None:
            self._end_batches()
            raise StopIteration
        samples, seed = key = self._schedule.micro_batch(self.index, number)
        self._attempt.count_samples(len(samples))
        data = self._loader.load(self._share, self.index, self._attempt.latest_pass, key)
        seed_all(seed)
        return data

    def _end_batches(self) -> None:
        if self._loader is not None and self._attempt.is_open:
            self._loader = None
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

    def commit(self) -> bool:
        """Reduces the gradients and votes. All members get the same answer.

        True means that the gradients are those of the whole global batch, and it is time for the optimizer's step.
        False means that a member was lost, and the step comes round again.
        """
        if self._loader is not None and not self._attempt.batches_left:
            self._end_batches()
        if (commit := self._attempt.commit()) is not None:
            self.metrics, self.totals = commit
        return commit is not None


class Loop:
    """What `job.steps` returns. Each iteration over it is a new loop of the job, with a new shuffle."""

    def __init__(
        self,
        membership: Membership,
        state: State,
        options: LoopOptions,
        site: Site,
        make_loader: Callable[[], Loader] | None,
    ) -> None:
        self._membership, self._state, self._options, self._site = membership, state, options, site
        self._make_loader, self._total = make_loader, options.settings.total()

    def __len__(self) -> int:
        """The number of steps, which a learning-rate schedule may need."""
        return self._total

    def __iter__(self) -> Iterator[Step]:
        iteration = Iteration()
        steps = self._run(iteration, self._membership.site_of_iteration(self._site, sys._getframe(1)))
        iteration.watch(steps)
        return _unless_closed(steps, iteration)

    def _run(self, iteration: Iteration, site: Site) -> Generator[Step, None, None]:
        training, loader = Training(self._membership, self._state, self._options, site, _WORDING), None
        try:
            loader = None if self._make_loader is None else self._make_loader()
            # A joiner takes the job's number for the loop, which the shuffles and seeds depend on.
            schedule_of = cache(self._options.settings.schedule)
            while (attempt := training.begin()) is not None:
                step = Step(attempt, schedule_of(training.number), loader)
                iteration.note_caller()
                yield step
        finally:
            training.close(iteration.ends_by_break())
            # In a forked child, the loader's processes are the parent's.
            if loader is not None and self._membership.is_open():
                loader.close()


def _unless_closed(steps: Iterator[Step], iteration: Iteration) -> Iterator[Step]:
    yield from steps
    if iteration.was_closed:
        raise UsageError("step loops do not nest, and another loop or reknit.join has ended this one")
