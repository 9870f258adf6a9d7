"""What the first of a worker's micro-batches with weight did to the buffers. Importing this imports torch."""

import torch

from reknit._model import Model
from reknit._readback import Number, Readback, Reading
from reknit._snapshot import Changes, Snapshot


class FirstChanges:
    """One attempt's. While the weights are still on the GPU, the GPU chooses among the packed buffers' copies."""

    def __init__(self, snapshot: Snapshot, model: Model, readback: Readback) -> None:
        self._snapshot, self._model, self._readback = snapshot, model, readback
        #: The micro-batches that may turn out to be that first one: each one's weight, and its changes.
        self._candidates: list[tuple[Number, Changes]] = []
        #: On the GPU: whether one of them has had weight.
        self._found: torch.Tensor | None = None

    def offer(self, weight: Number) -> None:
        """At the end of a micro-batch, before the buffers are put back."""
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
        """This may wait for the GPU."""
        return next((changes for weight, changes in self._candidates if float(weight) > 0), Changes())
