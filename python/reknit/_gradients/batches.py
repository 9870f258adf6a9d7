"""What this worker's micro-batches have made in one step, over all of its attempts. Importing this imports torch."""

from typing import NamedTuple

from reknit._arrays.readback import Readback
from reknit._gradients.buckets import Bucket, Factor
from reknit._gradients.first_changes import FirstChanges
from reknit._gradients.loose import LooseTerms
from reknit._gradients.trainable import Parameters
from reknit._round.kept import Remains
from reknit._state.snapshot import Snapshot


class Batch(NamedTuple):
    #: The number of its pass.
    number: int
    factor: Factor
    #: A byte for each parameter of each bucket, which is 1 if it had a gradient; and the sparse ones that had.
    present: bytes
    sparse: list[int]

    @property
    def has_gradients(self) -> bool:
        return 1 in self.present or bool(self.sparse)


class Batches:
    def __init__(
        self, parameters: Parameters, exact: bool, may_be_kept: bool, snapshot: Snapshot, readback: Readback
    ) -> None:
        self.parameters, self._may_be_kept = parameters, may_be_kept
        self.buckets = [Bucket(layout, exact, may_be_kept) for layout in parameters.buckets]
        self.loose, self.changes = LooseTerms(exact), FirstChanges(snapshot, readback)
        #: In the order in which they were taken.
        self.done: list[Batch] = []
        self.has_gradients = False
        #: Whether the first had no gradient, and how many collectives had been called by its end.
        self.began_empty, self.calls_made = False, 0

    def reached(self, only_weighted: bool) -> bytes:
        """A byte for each trainable parameter, which is 1 if a micro-batch had a gradient for it."""
        parameters, union = self.parameters, 0
        chosen = [one for one in self.done if not only_weighted or float(one.factor)]
        for batch in chosen:
            union |= int.from_bytes(batch.present, "little")
        if union.bit_count() == len(parameters.trainable):
            return b"\1" * len(parameters.trainable)
        flags = bytearray(len(parameters.trainable))
        for at, flag in zip(parameters.in_buckets, union.to_bytes(len(parameters.in_buckets), "little"), strict=True):
            flags[at] = flag
        for at in (at for batch in chosen for at in batch.sparse):
            flags[at] = 1
        return bytes(flags)

    def salvage(self) -> Remains:
        """The attempt has been aborted between two micro-batches, or after the last."""
        if not self._may_be_kept:
            return Remains.LOST
        self.changes.keep()
        return max((bucket.salvage() for bucket in self.buckets), default=Remains.WHOLE)
