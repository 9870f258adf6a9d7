"""Flat buffers in which gradients are weighted, summed and reduced. Importing this imports torch."""

from collections.abc import Sequence
from itertools import accumulate, starmap
from operator import mul

import torch

from reknit._arrays.flat import ALIGNMENT, offsets
from reknit._arrays.readback import Number, Reading
from reknit._device import is_on_gpu
from reknit._group.lane import Call, sum_in_order, sum_in_place
from reknit._group.mean import Term, WeightedSums, Weighting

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


class Factor:
    """What a micro-batch's gradients are multiplied by: its weight, over the samples of the step."""

    def __init__(self, weight: Number, weighting: Weighting) -> None:
        self.weight, self._weighting = weight, weighting
        self._on_device: dict[torch.dtype, tuple[torch.Tensor, torch.Tensor]] = {}

    def __float__(self) -> float:
        """The factor on the host. This waits for the GPU if the weight is there."""
        return self._weighting.factor(float(self.weight))

    def _on_gpu(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The factor with the bits that the same weight on the host would give, and whether it is 0."""
        assert isinstance(self.weight, Reading)
        if dtype not in self._on_device:
            # A GPU divides by a number on the host by multiplying with its reciprocal, which rounds differently.
            factor = self.weight.tensor / torch.full_like(self.weight.tensor, self._weighting.unit)
            self._on_device[dtype] = factor.to(dtype), factor == 0
        return self._on_device[dtype]

    def scale(self, x: torch.Tensor) -> None:
        """Multiplies `x` in place. A factor of 0 always gives zeros, and one on the GPU is not waited for."""
        if isinstance(self.weight, Reading) and is_on_gpu(x):
            factor, is_zero = self._on_gpu(wide(x.real.dtype))
            # With a dimension, the factor is not rounded to a narrower dtype of `x` first.
            x.mul_(factor.reshape(1)).masked_fill_(is_zero, 0)
        elif float(self):
            x.mul_(float(self))
        else:
            x.zero_()


class Flat:
    """A buffer with room for the gradients of a bucket."""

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
        self._room: dict[torch.dtype, torch.Tensor] = {}
        self.sizes: dict[torch.dtype, int] = {}

    def take(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            if dtype not in self._room:
                self._room[dtype] = torch.zeros(self.sizes[dtype], dtype=dtype, device=device)
            return self._room[dtype][:size]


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
        if self.on_gpu:
            scratch.sizes[wide(self.dtype)] = max(self._size, scratch.sizes.get(wide(self.dtype), 0))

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
        """A buffer on the GPU that lasts until another bucket asks for one. Its padding holds any numbers."""
        if self._spare is None:
            self._spare = Flat(self, self._scratch.take(self._size, wide(self.dtype), self._device))
        return self._spare

    def release(self) -> None:
        """An attempt is over, and no call uses its buffers any more."""
        for flat in self._flats:
            flat.taken = False


class _Gradients:
    """The gradients that a layout's parameters have now, as a `Term` of the mean."""

    def __init__(self, layout: Layout, on_gpu: Factor | None) -> None:
        """While the weight is still on the GPU, `on_gpu` is used in place of the factor that each method is given."""
        self._layout, self._on_gpu = layout, on_gpu

    def _present(self) -> dict[int, torch.Tensor]:
        each = enumerate([parameter.grad for parameter in self._layout.parameters])
        return {at: one.to_dense() if one.is_sparse else one for at, one in each if one is not None}

    def _fill(self, flat: Flat, gradients: dict[int, torch.Tensor], factor: float) -> Flat:
        if len(gradients) < len(flat.parts):
            flat.whole.zero_()
        if self._layout.one_by_one:
            for at, gradient in gradients.items():
                torch.mul(gradient, factor, out=flat.parts[at])
        elif gradients:
            torch._foreach_copy_([flat.parts[at] for at in gradients], list(gradients.values()))
            if self._on_gpu is not None:
                self._on_gpu.scale(flat.whole)
            elif factor != 1:
                flat.whole.mul_(factor)
        return flat

    def zeros(self) -> Flat:
        return self._layout.zeros()

    def times(self, factor: float) -> Flat:
        return self._fill(self._layout.take(), self._present(), factor)

    def add_to(self, total: Flat, factor: float) -> None:
        layout, gradients = self._layout, self._present()
        if not gradients:
            return
        # On a GPU a foreach sum of two dtypes is one kernel for each tensor.
        if self._on_gpu is not None or (layout.on_gpu and layout.dtype is not wide(layout.dtype)):
            total.whole.add_(self._fill(layout.spare(), gradients, factor).whole)
        else:
            torch._foreach_add_([total.parts[at] for at in gradients], list(gradients.values()), alpha=factor)

    def merge(self, left: Flat, right: Flat) -> None:
        left.whole.add_(right.whole)
        right.taken = False


class Bucket:
    """One worker's sums of a layout's gradients, in one attempt."""

    def __init__(self, layout: Layout, exact: bool) -> None:
        layout.release()
        self.parameters, self.dtype = layout.parameters, layout.dtype
        self._layout, self._exact = layout, exact
        self._sums = WeightedSums(exact)
        self._result: Flat | None = None
        #: The sum in half precision and what it was multiplied by, if it was sent like that.
        self._narrow: tuple[torch.Tensor, float] | None = None

    def add(self, number: int, factor: Factor) -> None:
        """Adds the gradients that the parameters have now, which are those of the micro-batch `number`."""
        stays_on_gpu = self._layout.on_gpu and isinstance(factor.weight, Reading)
        term: Term[Flat] = _Gradients(self._layout, factor if stays_on_gpu else None)
        with torch.no_grad():
            self._sums.add(number, 1.0 if stays_on_gpu else float(factor), term)

    def reduction(self, run: range, narrow_scale: float | None = None) -> Call:
        """The call that sums the bucket over all members. This one has added the micro-batches in `run`.

        With `narrow_scale`, what is sent is a copy in the gradients' dtype, multiplied by that.
        """
        self._narrow, sums = None, self._sums.sums()
        if self._exact:
            self._result = self._layout.take()
            return sum_in_order([run], [flat.real for flat in sums], self._result.real)
        self._result = sums[0] if sums else self._layout.zeros()
        if narrow_scale is None:
            return sum_in_place(self._result.real)
        whole = self._result.whole
        with torch.inference_mode(False):
            narrow = torch.empty_like(whole, dtype=self.dtype)
        self._narrow = torch.mul(whole, narrow_scale, out=narrow), narrow_scale
        return sum_in_place(narrow)

    def gradients(self, scale: float) -> list[torch.Tensor]:
        """Each parameter's reduced gradient, with its dtype and strides."""
        assert self._result is not None
        whole, scaled = self._narrow or (self._result.whole, 1.0)
        if scale != scaled:
            whole.mul_(scale / scaled)
        if self.dtype is wide(self.dtype):
            # New tensor objects, because the program may give a gradient other memory or another shape.
            views = list(map(torch.Tensor.detach, self._result.parts))
        else:
            views = self._layout.views(whole.to(self.dtype))
        for at in self._layout.rearranged:
            views[at] = torch.empty_like(self.parameters[at], dtype=self.dtype).copy_(views[at])
        return views
