"""Flat buffers in which gradients are weighted, summed and reduced. Importing this imports torch."""

from collections.abc import Sequence

import torch
from torch._utils import _unflatten_dense_tensors

from reknit._native import Call, Operation

BUCKET_BYTES = 16 << 20
#: From this many elements on, one pass over a gradient saves more time than a call for it alone costs.
_LARGE = 1 << 15

_SUM = Operation("all_reduce")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which gradients of `dtype` are summed."""
    return torch.promote_types(dtype, torch.float32)


def divide(parameters: Sequence[torch.Tensor]) -> list["Layout"]:
    """The parameters in buckets, the last ones first, which is about the order in which their gradients come."""
    buckets: list[list[torch.Tensor]] = []
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        kind, size = (parameter.device, parameter.dtype), parameter.numel() * wide(parameter.dtype).itemsize
        bucket, filled = filling.get(kind, ([], 0))
        if not bucket or filled + size > BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(parameter)
        filling[kind] = bucket, filled + size
    return [Layout(bucket) for bucket in buckets]


class Flat:
    """A buffer with room for the gradients of a bucket."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        size, first = sum(parameter.numel() for parameter in parameters), parameters[0]
        with torch.inference_mode(False):
            self.whole = torch.empty(size, dtype=wide(first.dtype), device=first.device)
            self.parts: list[torch.Tensor] = _unflatten_dense_tensors(self.whole, parameters)
        self.real = torch.view_as_real(self.whole) if self.whole.is_complex() else self.whole
        self._storage = self.whole.untyped_storage()
        self._own_users = self._users()
        self.taken = False

    def _users(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)

    def is_free(self) -> bool:
        """Gradients are views of it, and the program may keep one for as long as it likes."""
        return not self.taken and self._users() == self._own_users


class Layout:
    """Parameters whose gradients are reduced together. It keeps their buffers, since new ones cost page faults."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self.dtype = parameters[0].dtype
        self.all_contiguous = all(parameter.is_contiguous() for parameter in parameters)
        self.is_large = sum(one.numel() for one in parameters) >= _LARGE * len(parameters)
        self._flats: list[Flat] = []

    def take(self) -> Flat:
        flat = next((flat for flat in self._flats if flat.is_free()), None)
        if flat is None:
            flat = Flat(self.parameters)
            # Those that the program holds on to are its own from now on, all but the latest.
            held = [flat for flat in self._flats if not flat.taken]
            self._flats = [*(flat for flat in self._flats if flat.taken), *held[-1:], flat]
        flat.taken = True
        return flat

    def release(self) -> None:
        """An attempt is over, and no call uses its buffers any more."""
        for flat in self._flats:
            flat.taken = False


class Bucket:
    """One worker's sum of a layout's gradients, in one attempt.

    In exact mode it keeps one sum for each aligned block of micro-batches, as `Order` in the collectives lays down.
    """

    def __init__(self, layout: Layout, exact: bool) -> None:
        layout.release()
        self.parameters = layout.parameters
        self._layout, self._exact = layout, exact
        self._sums: list[Flat] = []
        self._blocks: list[range] = []
        self._result: Flat | None = None

    def _flat(self, gradients: dict[int, torch.Tensor], factor: float) -> Flat:
        flat = self._layout.take()
        if len(gradients) < len(flat.parts):
            flat.whole.zero_()
        if self._layout.is_large and flat.whole.dtype is self._layout.dtype:
            for at, gradient in gradients.items():
                torch.mul(gradient, factor, out=flat.parts[at])
        elif gradients:
            torch._foreach_copy_([flat.parts[at] for at in gradients], list(gradients.values()))
            flat.whole.mul_(factor)
        return flat

    def add(self, number: int, factor: float) -> None:
        """Adds the gradients that the parameters have now, which are those of the micro-batch `number`."""
        # The mean over nothing is NaN, and must still count for nothing.
        present = enumerate([parameter.grad for parameter in self.parameters] if factor else [])
        gradients = {at: one.to_dense() if one.is_sparse else one for at, one in present if one is not None}
        with torch.no_grad():
            if self._exact or not self._sums:
                self._push(self._flat(gradients, factor), range(number, number + 1))
            elif gradients:
                parts = self._sums[0].parts
                torch._foreach_add_([parts[at] for at in gradients], list(gradients.values()), alpha=factor)

    def _push(self, flat: Flat, block: range) -> None:
        while self._blocks and len(self._blocks[-1]) == len(block) and self._blocks[-1].start // len(block) % 2 == 0:
            self._sums[-1].whole.add_(flat.whole)
            flat.taken = False
            flat, block = self._sums.pop(), range(self._blocks.pop().start, block.stop)
        self._sums.append(flat)
        self._blocks.append(block)

    def reduction(self, run: tuple[int, int]) -> Call:
        """The call that sums the bucket over all members. This one has added the micro-batches in `run`."""
        if not self._exact:
            self._result = self._sums[0] if self._sums else self._flat({}, 0)
            return Call(_SUM, [], [self._result.real])
        self._result = self._layout.take()
        return Call(Operation("sum_in_order", run=run), [flat.real for flat in self._sums], [self._result.real])

    def gradients(self, scale: float) -> list[torch.Tensor]:
        """Each parameter's reduced gradient, with its dtype and strides."""
        assert self._result is not None
        whole = (self._result.whole if scale == 1 else self._result.whole.mul_(scale)).to(self._layout.dtype)
        views: list[torch.Tensor] = _unflatten_dense_tensors(whole, self.parameters)
        if self._layout.all_contiguous:
            return views
        return [torch.empty_like(one).copy_(view) for one, view in zip(self.parameters, views, strict=True)]
