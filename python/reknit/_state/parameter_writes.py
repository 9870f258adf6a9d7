"""Finding a parameter that a micro-batch writes. Importing this imports torch."""

import torch

from reknit._arrays import scans
from reknit._arrays.readback import Readback, Reading
from reknit._device import is_on_gpu
from reknit._state.snapshot import is_regular

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Torch sums a copy in 64 bits, so it is given about this many elements at a time.
_AT_ONCE = 1 << 22


def _checksum(x: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    words = real.view(_INTEGERS[real.itemsize])
    if words.numel() <= _AT_ONCE:
        return words.sum()
    return torch.stack([part.sum() for part in words.chunk(1 + words.numel() // _AT_ONCE)]).sum()


class ParameterWrites:
    """Watches the parameters in one loop. Checksums clear a program that writes one and then restores its value.

    Checksums also show writes through `data`. They cost a pass over the parameters, so this worker's first step has
    them for all, and later steps for the parameters that have been touched.
    """

    def __init__(self) -> None:
        #: The ids of the parameters that micro-batches have touched. None before the first step with a micro-batch.
        self._touched: set[int] | None = None
        self._parameters: list[torch.Tensor] = []
        self._marks = b""
        self._checksums: dict[int, torch.Tensor] = {}
        #: By position: a number that is 0 if the parameter is the same.
        self._differences: dict[int, Reading | float] = {}
        self._is_watching = False
        #: A parameter that an aborted attempt has changed. The next attempt may write the same values again.
        self._left_changed: int | None = None

    def begin(self, parameters: list[torch.Tensor]) -> None:
        """Call it before this worker's first micro-batch of an attempt."""
        self._parameters, self._marks, self._differences = parameters, scans.marks(parameters), {}
        self._is_watching = True
        each = enumerate(parameters if self._touched is None or self._touched else [])
        chosen = ((at, x) for at, x in each if self._touched is None or id(x) in self._touched)
        self._checksums = {at: _checksum(x) for at, x in chosen if is_regular(x)}

    def end(self, readback: Readback) -> None:
        """Call it after this worker's last micro-batch of the attempt."""
        touched = scans.changed(self._marks, scans.marks(self._parameters))
        self._touched = {*(self._touched or ()), *(id(self._parameters[at]) for at in touched)}
        self._differences = dict.fromkeys(touched, 1.0)
        for at, then in self._checksums.items():
            differs = _checksum(self._parameters[at]).to(then.device) != then
            self._differences[at] = readback.add(differs) if is_on_gpu(differs) else float(differs)
        self._checksums, self._is_watching = {}, False

    def abort(self, readback: Readback) -> None:
        if self._is_watching:
            self.end(readback)
        self._left_changed = self.first_written()

    def first_written(self) -> int | None:
        """The position of a parameter that has changed. This may wait for the GPU."""
        changed = (at for at, difference in self._differences.items() if float(difference))
        return min(changed, default=self._left_changed)
