"""How a step's samples are cut into micro-batches, and which of those come to this worker."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from reknit import _native
from reknit._replica import Abreast

#: The seeds of a loop, and the order of an indexed data set. They depend on the loop's settings and number alone.
Schedule: TypeAlias = _native.Schedule
#: An attempt's means of agreeing on its data, in a loop that has cursors.
Feed: TypeAlias = _native.Round
#: Where such a loop stands, outside any attempt.
Cursors: TypeAlias = _native.Rounds
#: The start and the end of some of a global batch's samples.
Part = tuple[int, int]


class Sharing(NamedTuple):
    """How the members of one attempt share its work."""

    #: Give this worker's part of any number of passes: in a later step, and in this attempt.
    part_of: Callable[[int], range]
    runs_of: Callable[[int], list[range]]
    abreast: Abreast
    #: In lockstep: how many passes each member makes, and how many members there are. Otherwise the first is 0.
    passes: int
    members: int

    def own(self, count: int, is_later: bool) -> list[int]:
        """The micro-batches that this worker computes, of so many. It may repeat another rank's."""
        passes = self.abreast.passes(count)
        runs = [self.part_of(passes)] if is_later else self.runs_of(passes)
        return [self.abreast.taken(number, count) for run in runs for number in run]

    def cut(self, samples: int, micro_batch: int, parts: Sequence[Part] | None = None) -> "Cut":
        """A sampler may have chosen the `parts`."""
        if self.passes:
            return _InLockstep(samples, min(self.passes, samples), self.members, self.abreast.width)
        return Cut(samples, -(-samples // micro_batch)) if parts is None else _Given(samples, parts)


class Cut:
    """A global batch in micro-batches that are as equal as can be."""

    def __init__(self, samples: int, count: int) -> None:
        self.samples, self.count = samples, count

    def part(self, number: int) -> Part:
        return _native.even_part(self.samples, self.count, number)

    def busy_members(self, number: int) -> int | None:
        """How many members have samples of their own in that micro-batch's pass, if some have none."""
        return None

    def is_repeat(self, number: int) -> bool:
        return False


class _Given(Cut):
    def __init__(self, samples: int, parts: Sequence[Part]) -> None:
        super().__init__(samples, len(parts))
        self._parts = parts

    def part(self, number: int) -> Part:
        return self._parts[number]


class _InLockstep(Cut):
    """The passes have the same samples with any members, who share each out. One that gets none repeats the first's."""

    def __init__(self, samples: int, passes: int, members: int, width: int) -> None:
        super().__init__(samples, passes * members)
        self._passes, self._members, self._width = passes, members, width

    def _place(self, number: int) -> tuple[int, int, int]:
        """The member, and the start and the size of the pass."""
        replicas_pass, position = divmod(number, self._width)
        replica, own_pass = divmod(replicas_pass, self._passes)
        start, end = _native.even_part(self.samples, self._passes, own_pass)
        return replica * self._width + position, start, end - start

    def part(self, number: int) -> Part:
        member, first, size = self._place(number)
        start, end = _native.even_part(size, self._members, member if member < size else 0)
        return first + start, first + end

    def busy_members(self, number: int) -> int | None:
        _, _, size = self._place(number)
        return size if size < self._members else None

    def is_repeat(self, number: int) -> bool:
        member, _, size = self._place(number)
        return member >= size


class Serving(NamedTuple):
    """The data of one attempt."""

    epoch: int
    ends_epoch: bool
    cut: Cut
    #: Gives this worker's micro-batch with a number.
    load: Callable[[int], Any]


class Feeder(Protocol):
    """The data of one loop."""

    def serve(self, step: int, schedule: Schedule, sharing: Sharing, feed: Feed) -> Serving:
        """It may exchange notes with the other members, and then raises `StepAborted` if one is lost."""

    def warm_up(self, step: int, schedule: Schedule, sharing: Sharing, cursors: Cursors) -> Serving | None:
        """The first pass of `step`, or of the one at the `cursors` if the loop has any, without the other members."""

    def close(self) -> None: ...
