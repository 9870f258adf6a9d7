"""What the first of a worker's micro-batches with weight did to the buffers. Importing this imports torch."""

import torch

from reknit._arrays.readback import Number, Readback, Reading
from reknit._state.model import Model
from reknit._state.snapshot import Changes, Snapshot


class FirstChanges:
    """Finds those changes in one attempt. While the weights are still on the GPU, the GPU picks the micro-batch."""

    def __init__(self, snapshot: Snapshot, model: Model, readback: Readback) -> None:
        self._snapshot, self._model, self._readback = snapshot, model, readback
        #: The micro-batches that may turn out to be that first one: each one's weight, and its changes.
        self._candidates: list[tuple[Number, Changes]] = []
        #: On the GPU: whether one of them has had weight.
        self._found: torch.Tensor | None = None

    def offer(self, weight: Number) -> None:
        """Notes a micro-batch's changes. Call it at the micro-batch's end, before the buffers are restored."""
        is_known = not isinstance(weight, Reading)
        if not self._model.slots or (is_known and not weight):
            return
        if self._candidates and not isinstance(self._candidates[-1][0], Reading):
            return
        changes = self._snapshot.changes(self._readback, self._model.parameters, self._found)
        self._candidates.append((weight, changes))
        if isinstance(weight, Reading):
            self._found = weight.tensor > 0 if self._found is None else self._found | (weight.tensor > 0)

    def possible(self) -> dict[int, torch.Tensor | None]:
        """The copies to send before the weights are known. The packed ones on the GPU are right in any case."""
        return self._candidates[0][1].possible() if self._candidates else {}

    def settled(self) -> Changes:
        """The changes of the first micro-batch with weight. This may wait for the GPU."""
        return next((changes for weight, changes in self._candidates if float(weight) > 0), Changes())
