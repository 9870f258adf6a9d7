"""Finding a parameter that a micro-batch writes. Importing this imports torch."""

from collections.abc import Sequence
from operator import attrgetter

import torch

from reknit._device import is_on_gpu
from reknit._readback import Readback, Reading
from reknit._snapshot import is_regular

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _marks(parameters: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Changes with a write that torch counts, and with `parameter.data = other`."""
    try:
        return list(zip(map(attrgetter("_version"), parameters), map(torch.Tensor.data_ptr, parameters), strict=True))
    except RuntimeError:
        return [
            (0 if x.is_inference() else x._version, x.data_ptr() if x.layout is torch.strided else 0)
            for x in parameters
        ]


def _checksum(x: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    return real.view(_INTEGERS[real.itemsize]).sum()


class ParameterWrites:
    """One loop's. Some programs write a parameter and then put its value back, and only checksums tell those apart.

    Checksums also show writes through `data`. They cost a pass over the parameters, so this worker's first step has
    them for all, and later steps for the parameters that have been touched.
    """

    def __init__(self) -> None:
        #: The ids of the parameters that micro-batches have touched. None before the first step with a micro-batch.
        self._touched: set[int] | None = None
        self._parameters: Sequence[torch.Tensor] = []
        self._marks: list[tuple[int, int]] = []
        self._checksums: dict[int, torch.Tensor] = {}
        #: By position: a number that is 0 if the parameter is the same.
        self._verdicts: dict[int, Reading | float] = {}
        self._is_watching = False
        #: A parameter that an aborted attempt has changed. The next attempt may write the same values again.
        self._left_changed: int | None = None

    def begin(self, parameters: Sequence[torch.Tensor]) -> None:
        """Before this worker's first micro-batch of an attempt."""
        self._parameters, self._marks, self._verdicts = parameters, _marks(parameters), {}
        self._is_watching = True
        each = enumerate(parameters if self._touched is None or self._touched else [])
        chosen = ((at, x) for at, x in each if self._touched is None or id(x) in self._touched)
        self._checksums = {at: _checksum(x) for at, x in chosen if is_regular(x)}

    def end(self, readback: Readback) -> None:
        """After its last."""
        marks = _marks(self._parameters)
        touched = [] if marks == self._marks else [at for at, mark in enumerate(marks) if mark != self._marks[at]]
        self._touched = {*(self._touched or ()), *(id(self._parameters[at]) for at in touched)}
        self._verdicts = dict.fromkeys(touched, 1.0)
        for at, then in self._checksums.items():
            differs = _checksum(self._parameters[at]).to(then.device) != then
            self._verdicts[at] = readback.add(differs) if is_on_gpu(differs) else float(differs)
        self._checksums, self._is_watching = {}, False

    def abort(self, readback: Readback) -> None:
        if self._is_watching:
            self.end(readback)
        self._left_changed = self.first_written()

    def first_written(self) -> int | None:
        """The position of a parameter that has changed. This may wait for the GPU."""
        return min((at for at, verdict in self._verdicts.items() if float(verdict)), default=self._left_changed)
