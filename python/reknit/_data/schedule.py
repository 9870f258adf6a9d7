"""Which samples each step has, and which of them come to this worker."""

from collections.abc import Callable
from typing import TypeAlias

from reknit import _native

#: The steps of a loop. It depends on the loop's settings and number alone, and never on the workers.
Schedule: TypeAlias = _native.Schedule
#: A micro-batch's samples, and its seed.
Key = tuple[list[int], int]


class Share:
    """This worker's micro-batches in every step, if the members' shares stay as they are."""

    def __init__(self, schedule: Schedule, part_of: Callable[[int], range]) -> None:
        """`part_of` gives this worker's part of a number of micro-batches."""
        self._schedule, self._part_of = schedule, part_of

    def of(self, step: int) -> range:
        """Empty past the loop's end."""
        return self._part_of(self._schedule.micro_batches(step))

    def micro_batch(self, step: int, number: int) -> Key | None:
        return self._schedule.micro_batch(step, number) if number in self.of(step) else None
