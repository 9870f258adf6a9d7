"""The global batches of an indexed data set, step by step."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from reknit import _native
from reknit._data.batching import Batching
from reknit._data.schedule import Cursors, Feed, Part, Schedule
from reknit._errors import UsageError


class GlobalBatch(NamedTuple):
    epoch: int
    ends_epoch: bool
    samples: int
    #: Gives the indices from a start to an end.
    indices: Callable[[int, int], list[Any]]
    #: Its micro-batches, if a sampler has chosen them.
    parts: Sequence[Part] | None = None
    #: In an order that has a cursor: that after this step, as a position and a digest.
    after: tuple[int, int] = (0, 0)


class Order(Protocol):
    def begin(self, step: int, schedule: Schedule, feed: Feed) -> GlobalBatch: ...

    def peek(self, step: int, schedule: Schedule, cursors: Cursors) -> GlobalBatch:
        """That of `step`, or the one at the `cursors` if the order has any, without the other members."""

    def following(self, step: int, schedule: Schedule, batch: GlobalBatch) -> Iterator[GlobalBatch]:
        """Those that probably come after `batch`, which is that of `step`."""

    def close(self) -> None: ...


class FixedOrder:
    """Equal steps, whose samples follow from their index."""

    def __init__(self, total: int) -> None:
        self._total = total

    def begin(self, step: int, schedule: Schedule, feed: Feed | None = None) -> GlobalBatch:
        epoch, (start, end) = schedule.epoch(step), schedule.positions(step)
        return GlobalBatch(
            epoch, schedule.ends_epoch(step), end - start, partial(schedule.indices, epoch, (start, end))
        )

    def peek(self, step: int, schedule: Schedule, cursors: Cursors) -> GlobalBatch:
        return self.begin(step, schedule)

    def following(self, step: int, schedule: Schedule, batch: GlobalBatch) -> Iterator[GlobalBatch]:
        return (self.begin(later, schedule) for later in range(step + 1, self._total))

    def close(self) -> None:
        pass


class Epochs(Protocol):
    """Each epoch's indices, from any position on."""

    def seek(self, schedule: Schedule, epoch: int, position: int, digest: int) -> None:
        """The job has committed up to there."""

    def take(self, epoch: int, after: tuple[int, int], wanted: int) -> GlobalBatch | None:
        """It may be short, or empty. None if it cannot be known yet."""

    def close(self) -> None: ...


class CursorOrder:
    """Steps that take as many samples as they want. The position commits with each, and members compare it."""

    def __init__(self, epochs: Epochs, batching: Batching) -> None:
        self._epochs, self._batching = epochs, batching

    def _take(self, step: int, epoch: int, after: tuple[int, int], wanted: int) -> GlobalBatch | None:
        batch = self._epochs.take(epoch, after, wanted)
        if batch is None or batch.ends_epoch or (needed := self._batching.wanted_next(step)) is None:
            return batch
        later = self._epochs.take(epoch, batch.after, needed)
        return batch._replace(ends_epoch=later is None or later.samples < needed)

    def begin(self, step: int, schedule: Schedule, feed: Feed) -> GlobalBatch:
        wanted = self._batching.wanted(step)
        batch = self._batch_at(step, schedule, wanted, *feed.place_in_order())
        feed.share_order(wanted, *batch.after, batch.ends_epoch)
        return batch

    def peek(self, step: int, schedule: Schedule, cursors: Cursors) -> GlobalBatch:
        step, *place = cursors.place_in_order()
        return self._batch_at(step, schedule, self._batching.wanted(step), *place)

    def _batch_at(
        self, step: int, schedule: Schedule, wanted: int, epoch: int, position: int, digest: int
    ) -> GlobalBatch:
        self._epochs.seek(schedule, epoch, position, digest)
        batch = self._take(step, epoch, (position, digest), wanted)
        assert batch is not None
        if not batch.samples:
            raise UsageError(f"the sampler is empty in epoch {epoch}; it must start afresh each time it is iterated")
        if self._batching.drop_last and not position and batch.samples < wanted:
            raise UsageError(f"drop_last leaves nothing of {batch.samples} samples at a global batch of {wanted}")
        return batch

    def following(self, step: int, schedule: Schedule, batch: GlobalBatch) -> Iterator[GlobalBatch]:
        while (step := step + 1) != self._batching.steps:
            epoch, after = (batch.epoch + 1, (0, 0)) if batch.ends_epoch else (batch.epoch, batch.after)
            try:
                later = epoch != self._batching.epochs and self._take(step, epoch, after, self._batching.wanted(step))
            except Exception:
                # The step that needs this raises it.
                return
            if not later or not later.samples:
                return
            yield (batch := later)

    def close(self) -> None:
        self._epochs.close()


class OwnEpochs:
    """The orders that Reknit makes, which can be entered anywhere."""

    def __init__(self, settings: _native.Loop, samples: int, replacement: bool) -> None:
        self._settings, self._samples, self._replacement = settings, samples, replacement
        self._schedules: tuple[Schedule, Schedule] | None = None

    def seek(self, schedule: Schedule, epoch: int, position: int, digest: int) -> None:
        if self._schedules is None or self._schedules[0] is not schedule:
            self._schedules = schedule, self._settings.schedule(schedule.loop_number)

    def take(self, epoch: int, after: tuple[int, int], wanted: int) -> GlobalBatch:
        assert self._schedules is not None
        start = after[0]
        end = start + wanted if self._replacement else min(start + wanted, self._samples)
        indices = partial(self._schedules[1].indices, epoch, (start, end))
        return GlobalBatch(epoch, end >= self._samples, end - start, indices, after=(end, 0))

    def close(self) -> None:
        pass
