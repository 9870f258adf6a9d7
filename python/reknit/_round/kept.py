"""What a worker keeps of an aborted attempt, for the next one at the same step."""

from enum import IntEnum
from typing import NamedTuple

from reknit._arrays.readback import Number, Readback
from reknit._round.totals import Terms


class Remains(IntEnum):
    """What has become of an attempt's sums, from the best to the worst. The native module knows them by number."""

    WHOLE = 0
    #: Parts of them have been replaced by the sums over the whole step.
    MIXED = 1
    LOST = 2
    #: They were wrong, so those that other members have made of them are too.
    WRONG = 3


class Split(NamedTuple):
    """A round's micro-batches, as one worker has them in one attempt."""

    #: The passes that it has yet to make, and about what all weights of the step sum to.
    runs: list[range]
    samples: int
    #: Whether it keeps work from an earlier attempt, whether any member does, and whether any sums are mixed.
    keeps: bool
    is_resumed: bool
    is_mixed: bool


class Results:
    """What the program has said of this worker's micro-batches in one step."""

    def __init__(self, readback: Readback) -> None:
        self.weights: list[Number] = []
        #: By the position of the micro-batch among this worker's, and the name.
        self.recorded: dict[tuple[int, str], Number] = {}
        self.terms = Terms(readback)


class Kept(NamedTuple):
    results: Results
    #: It may still hold some of the results.
    readback: Readback


class Numbers(tuple[int, ...]):
    """Ascending numbers with gaps between them. `start` and `stop` are those of the range that they lie in."""

    @property
    def start(self) -> int:
        return self[0]

    @property
    def stop(self) -> int:
        return self[-1] + 1
