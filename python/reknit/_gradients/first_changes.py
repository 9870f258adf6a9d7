"""What the first of a worker's micro-batches with weight did to the buffers. Importing this imports torch."""

from itertools import islice
from operator import itemgetter

import torch

from reknit._arrays.readback import Number, Readback, Reading
from reknit._state.model import Model
from reknit._state.snapshot import Changes, Snapshot


class FirstChanges:
    """Finds those changes in one step. While the weights are still on the GPU, the GPU picks the micro-batch."""

    def __init__(self, snapshot: Snapshot, readback: Readback) -> None:
        self._snapshot, self._readback = snapshot, readback
        #: This attempt's micro-batches that may turn out to be its first one: each one's number, weight and changes.
        self._candidates: list[tuple[int, Number, Changes]] = []
        #: On the GPU: whether one of them has had weight.
        self._found: torch.Tensor | None = None
        #: The first of the earlier attempts, which may come later in the step.
        self._kept: list[tuple[int, Changes]] = []

    def offer(self, model: Model, number: int, weight: Number) -> None:
        """Notes a micro-batch's changes. Call it at the micro-batch's end, before the buffers are restored."""
        is_known = not isinstance(weight, Reading)
        if not model.slots or (is_known and not weight):
            return
        if self._candidates and not isinstance(self._candidates[-1][1], Reading):
            return
        self._candidates.append((number, weight, self._snapshot.changes(self._readback, model.parameters, self._found)))
        if isinstance(weight, Reading):
            self._found = weight.tensor > 0 if self._found is None else self._found | (weight.tensor > 0)

    def possible(self) -> dict[int, torch.Tensor | None]:
        """The copies to send before the weights are known. The packed ones on the GPU are right in any case."""
        return self._candidates[0][2].possible() if self._candidates else {}

    def _first(self) -> list[tuple[int, Changes]]:
        weighted = ((number, changes) for number, weight, changes in self._candidates if float(weight) > 0)
        return sorted([*self._kept, *islice(weighted, 1)], key=itemgetter(0))[:1]

    def settled(self) -> Changes:
        """The changes of the first micro-batch with weight. This may wait for the GPU."""
        return next((changes for _, changes in self._first()), None) or Changes()

    def keep(self) -> None:
        """The attempt has been aborted, and the next one uses the snapshot's memory."""
        self._kept = [(number, changes.copied()) for number, changes in self._first()]
        self._candidates, self._found = [], None
