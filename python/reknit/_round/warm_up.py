"""A round that a worker runs by itself before it joins, so that its first real one is as fast as the others'."""

import struct
from typing import Any, NamedTuple

from reknit._group.group import Group, expected_members

_CUE = struct.Struct("<QQd")


class Cue(NamedTuple):
    """A step that a member has run without any collective, so that a worker without the others can run it too."""

    step: int
    epoch: int
    #: The member's time for a micro-batch.
    pace: float

    def encode(self) -> bytes:
        return _CUE.pack(*self)

    @staticmethod
    def decode(data: bytes) -> "Cue":
        return Cue(*_CUE.unpack_from(data))

    def is_matched_by(self, pace: float) -> bool:
        """Whether a worker with that time would be no straggler."""
        return pace < max(1.5 * self.pace, self.pace + 0.004)


class WarmUpRound:
    """Stands for the native round. It looks to the program like an attempt that is lost after one micro-batch."""

    shares, is_retry = 1, False

    def __init__(self, index: int, has_siblings: bool) -> None:
        self.index, self.has_siblings, self._numbers = index, has_siblings, iter([0])

    def part_of(self, count: int) -> tuple[int, int]:
        return 0, 0

    def runs_of(self, count: int) -> list[tuple[int, int]]:
        return [(0, 2)]

    def split(self, count: int) -> tuple[bool, bool | None]:
        return False, None

    def next_batch(self) -> int | None:
        return next(self._numbers, None)

    def goes_on(self) -> bool:
        return True

    def is_doomed(self) -> bool:
        return True

    def count_samples(self, samples: int) -> None:
        pass

    def allow_collectives(self) -> None:
        pass

    def set_results(self, weights: list[float], metrics: list[tuple[int, str, float]]) -> None:
        pass

    def commit(self, skips: bool | None) -> None:
        pass

    def abort(self) -> None:
        pass


def as_if_admitted(worker: str, group: Group, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Stands for the methods of the program's groups, which have the ranks that they will have with this worker."""
    members = expected_members(group)
    answers = {"members": members, "size": len(members), "rank": members.index(worker) if worker in members else None}
    return answers[name] if name in answers else getattr(group, name)(*arguments, **keywords)
