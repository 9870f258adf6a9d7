"""Which samples each step has, and which of them come to this worker."""

from collections.abc import Callable
from typing import TypeAlias

from reknit import _native
from reknit._replica import Abreast

#: The steps of a loop. It depends on the loop's settings and number alone, and never on the workers.
Schedule: TypeAlias = _native.Schedule
#: A micro-batch's samples, and its seed.
Key = tuple[list[int], int]


class Share:
    """This worker's passes in every step, if the members' shares stay as they are. It has one micro-batch in each."""

    def __init__(self, schedule: Schedule, part_of: Callable[[int], range], abreast: Abreast) -> None:
        """`part_of` gives this worker's part of a number of passes."""
        self._schedule, self._part_of, self._abreast = schedule, part_of, abreast

    def of(self, step: int) -> range:
        """Empty past the loop's end."""
        return self._part_of(self._abreast.passes(self._schedule.micro_batches(step)))

    def micro_batch(self, step: int, number: int) -> Key | None:
        """That of the pass `number`."""
        if number not in self.of(step):
            return None
        return self._schedule.micro_batch(step, self._abreast.taken(number, self._schedule.micro_batches(step)))
