"""A worker's place in its replica, and how the replica's ranks share micro-batches."""

from typing import NamedTuple


class Replica(NamedTuple):
    """The workers that hold one model between them. Without `--replica-size`, each worker is a replica of one."""

    name: str
    #: This worker's rank in it, as in `torch.distributed`.
    rank: int
    size: int


#: That of a worker in no replica, until it knows its own name.
ALONE = Replica("", 0, 1)


class Abreast(NamedTuple):
    """The ranks of a replica that take different micro-batches in one pass, as seen from one of them."""

    #: Those ranks, in ascending order, and this worker's position among them.
    ranks: tuple[int, ...]
    position: int

    @property
    def width(self) -> int:
        return len(self.ranks)

    @property
    def reports(self) -> bool:
        """False on a rank that has the same micro-batches as a lower one, which speaks for both."""
        return self.ranks[0] == 0

    def passes(self, micro_batches: int) -> int:
        return -(-micro_batches // self.width)

    def own(self, number: int) -> int:
        """This rank's micro-batch in the pass `number`, if the step has that many."""
        return number * self.width + self.position

    def taken(self, number: int, micro_batches: int) -> int:
        """What it computes in that pass. A rank that is short of a micro-batch repeats the pass's first."""
        return self.own(number) if self.own(number) < micro_batches else number * self.width
