"""Which gradients travel together, and the flat buffers that hold them. Importing this imports torch."""

from collections.abc import Sequence
from itertools import accumulate, starmap
from operator import mul

import torch

from reknit._arrays.flat import ALIGNMENT, offsets
from reknit._device import is_on_gpu

BUCKET_BYTES = 16 << 20
#: From this many elements on, one pass over a gradient saves a CPU more time than a call for it alone costs.
_LARGE = 1 << 15


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which gradients of `dtype` are summed."""
    return torch.promote_types(dtype, torch.float32)


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def divide(parameters: Sequence[torch.Tensor], keep_strides: bool) -> list["Layout"]:
    """The parameters in buckets, the last ones first, which is about the order in which their gradients come."""
    buckets: list[list[torch.Tensor]] = []
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        dtype = gradient_dtype(parameter)
        kind, size = (parameter.device, dtype), parameter.numel() * wide(dtype).itemsize
        bucket, filled = filling.get(kind, ([], 0))
        if not bucket or filled + size > BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(parameter)
        filling[kind] = bucket, filled + size
    scratch = _Scratch()
    return [Layout(bucket, keep_strides, scratch) for bucket in buckets]


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate((max(size, 1) for size in reversed(shape)), mul, initial=1))[-2::-1]


class Flat:
    """A buffer with room for the gradients of a bucket. Its padding holds any numbers."""

    def __init__(self, layout: "Layout", whole: torch.Tensor) -> None:
        self.whole = whole
        with torch.inference_mode(False):
            self.parts = layout.views(whole)
            self.real = torch.view_as_real(whole) if whole.is_complex() else whole
        self._storage = whole.untyped_storage()
        self._own_users = self._users()
        self.taken = False

    def _users(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)

    def is_free(self) -> bool:
        """Whether it can be reused. It cannot while the program holds a gradient, which is a view of it."""
        return not self.taken and self._users() == self._own_users


class _Scratch:
    """Room for one bucket at a time, which all buckets share."""

    def __init__(self) -> None:
        self._room: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        self.sizes: dict[tuple[torch.dtype, torch.device], int] = {}

    def take(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            if (dtype, device) not in self._room:
                self._room[dtype, device] = torch.zeros(self.sizes[dtype, device], dtype=dtype, device=device)
            return self._room[dtype, device][:size]


class Layout:
    """Parameters whose gradients are reduced together. It keeps their buffers, since new ones cost page faults.

    With `keep_strides` a part is laid out as its parameter is, channels last say, and so needs no kernel of its own.
    """

    def __init__(self, parameters: list[torch.Tensor], keep_strides: bool, scratch: _Scratch) -> None:
        self.parameters = parameters
        first = parameters[0]
        self.dtype, self._device, self.on_gpu = gradient_dtype(first), first.device, is_on_gpu(first)
        *starts, self._size = offsets((one.numel() for one in parameters), ALIGNMENT // self.dtype.itemsize)
        unusual = {at: one for at, one in enumerate(parameters) if not one.is_contiguous()}
        #: The strides of the parts that are not contiguous, by position.
        self.strides = {at: torch.empty_like(one).stride() for at, one in unusual.items() if keep_strides}
        #: The positions of the parts that lack their parameters' strides.
        self.rearranged = [] if keep_strides else list(unusual)
        self._places = [
            (one.shape, self.strides.get(at) or _contiguous_strides(one.shape), start)
            for at, (one, start) in enumerate(zip(parameters, starts, strict=True))
        ]
        self.one_by_one = not self.on_gpu and self.dtype is wide(self.dtype) and self._size >= _LARGE * len(parameters)
        self._flats: list[Flat] = []
        self._scratch = scratch
        self._spare: Flat | None = None
        kind = wide(self.dtype), self._device
        scratch.sizes[kind] = max(self._size, scratch.sizes.get(kind, 0))

    def views(self, whole: torch.Tensor) -> list[torch.Tensor]:
        return list(starmap(whole.as_strided, self._places))

    def take(self) -> Flat:
        flat = next((flat for flat in self._flats if flat.is_free()), None)
        if flat is None:
            with torch.inference_mode(False):
                flat = Flat(self, torch.zeros(self._size, dtype=wide(self.dtype), device=self._device))
            # Buffers whose gradients the program still holds leave the pool, except the latest one.
            held = [flat for flat in self._flats if not flat.taken]
            self._flats = [*(flat for flat in self._flats if flat.taken), *held[-1:], flat]
        flat.taken = True
        return flat

    def zeros(self) -> Flat:
        flat = self.take()
        flat.whole.zero_()
        return flat

    def spare(self) -> Flat:
        """A buffer that lasts until another bucket asks for one."""
        if self._spare is None:
            self._spare = Flat(self, self._scratch.take(self._size, wide(self.dtype), self._device))
        return self._spare

    def release(self) -> None:
        """An attempt is over, and no call uses its buffers any more."""
        for flat in self._flats:
            flat.taken = False
