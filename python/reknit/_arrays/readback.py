"""Numbers that are computed on a device and needed on the host."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from reknit._device import is_on_gpu, to_host

if TYPE_CHECKING:
    from torch import Tensor


class Readback:
    """Collects tensors, and reads all that it has in one wait for the GPU when the first is asked for."""

    def __init__(self) -> None:
        #: Each tensor's bytes, and the list that gets them.
        self._pending: list[tuple[Tensor, list[Any]]] = []

    def _queue(self, x: "Tensor") -> list[Any]:
        self._pending.append((x.reshape(-1).view(sys.modules["torch"].uint8), []))
        return self._pending[-1][1]

    def add(self, x: "Tensor") -> "Reading":
        """`x` holds at least one real number, and nothing may write it from now on."""
        if not is_on_gpu(x):
            return Reading(x, x.reshape(-1).tolist())
        return Reading(x, self.array(x.double().reshape(-1)))

    def keep(self, x: "Tensor") -> "Reading":
        """`add` for a copy in float64 of the one number in `x`."""
        return self.add(x.detach().to(sys.modules["torch"].float64, copy=True).reshape(()))

    def array(self, x: "Tensor") -> "Download":
        """`x` is contiguous, has a dtype that NumPy has, and nothing may write it from now on."""
        dtype = str(x.dtype).removeprefix("torch.")
        if not x.numel():
            return Download(self, [b""], dtype, x.shape)
        return Download(self, self._queue(x) if is_on_gpu(x) else [x.numpy()], dtype, x.shape)

    def download(self) -> None:
        data, start = to_host(sys.modules["torch"].cat([x for x, _ in self._pending])).numpy(), 0
        for x, arrived in self._pending:
            arrived.append(data[start : start + len(x)])
            start += len(x)
        self._pending = []


class Download:
    """A tensor as an array. Asking for it may wait for the GPU."""

    def __init__(self, readback: Readback, arrived: list[Any], dtype: str, shape: tuple[int, ...]) -> None:
        self._readback, self._arrived, self._dtype, self._shape = readback, arrived, dtype, shape

    def array(self) -> Any:
        if not self._arrived:
            self._readback.download()
        return np.ndarray(self._shape, self._dtype, self._arrived[0])


class Reading:
    """A tensor's numbers. Asking for them may wait for the GPU."""

    def __init__(self, tensor: "Tensor", values: list[float] | Download) -> None:
        self.tensor, self._values = tensor, values

    def values(self) -> list[float]:
        if isinstance(self._values, Download):
            self._values = list[float](self._values.array().tolist())
        return self._values

    def __float__(self) -> float:
        return self.values()[0]


#: One number, which may still be on the GPU.
Number = float | Reading
