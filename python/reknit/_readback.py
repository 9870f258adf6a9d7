"""Numbers that are computed on a device and needed on the host."""

import sys
from typing import TYPE_CHECKING

from reknit._device import is_on_gpu, to_host

if TYPE_CHECKING:
    from torch import Tensor


class Readback:
    """Collects tensors, and reads all that it has in one wait for the GPU when the first is asked for."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, list[float]]] = []

    def add(self, x: "Tensor") -> "Reading":
        """`x` holds at least one real number, and nothing may write it from now on."""
        if not is_on_gpu(x):
            return Reading(self, x, x.reshape(-1).tolist())
        self._pending.append((x.reshape(-1).double(), []))
        return Reading(self, x, self._pending[-1][1])

    def keep(self, x: "Tensor") -> "Reading":
        """`add` for a copy in float64 of the one number in `x`."""
        return self.add(x.detach().to(sys.modules["torch"].float64, copy=True).reshape(()))

    def download(self) -> None:
        numbers = to_host(sys.modules["torch"].cat([x for x, _ in self._pending])).tolist()
        start = 0
        for x, values in self._pending:
            values += numbers[start : start + len(x)]
            start += len(x)
        self._pending = []


class Reading:
    """A tensor's numbers. Asking for them may wait for the GPU."""

    def __init__(self, readback: Readback, tensor: "Tensor", values: list[float]) -> None:
        self._readback, self.tensor, self._values = readback, tensor, values

    def values(self) -> list[float]:
        if not self._values:
            self._readback.download()
        return self._values

    def __float__(self) -> float:
        return self.values()[0]


#: One number, which may still be on the GPU.
Number = float | Reading
