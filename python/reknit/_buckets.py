"""Flat buffers in which gradients are weighted, summed and reduced. Importing this imports torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from reknit._native import Call, Operation

#: Below the size at which the C library stops reusing freed memory, so that a new bucket costs no page faults.
BUCKET_BYTES = 16 << 20

_SUM = Operation("all_reduce")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which gradients of `dtype` are summed."""
    return torch.promote_types(dtype, torch.float32)


def divide(parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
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
    return buckets


def _real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat


class Bucket:
    """One worker's sum of some parameters' gradients, in one attempt.

    In exact mode it keeps one sum for each aligned block of micro-batches, as `Order` in the collectives lays down.
    """

    def __init__(self, parameters: list[torch.Tensor], exact: bool) -> None:
        self.parameters = parameters
        self._exact = exact
        self._sums: list[torch.Tensor] = []
        self._blocks: list[range] = []
        self._result: torch.Tensor | None = None

    def _zeros(self) -> torch.Tensor:
        first = self.parameters[0]
        return first.new_zeros(sum(parameter.numel() for parameter in self.parameters), dtype=wide(first.dtype))

    def _flat(self, gradients: list[Any], factor: float) -> torch.Tensor:
        if all(gradient is None for gradient in gradients):
            return self._zeros()
        pairs = zip(self.parameters, gradients, strict=True)
        parts = [torch.zeros_like(parameter) if gradient is None else gradient for parameter, gradient in pairs]
        flat: torch.Tensor = _flatten_dense_tensors(parts)
        # A single tensor is flattened without a copy.
        return flat.to(wide(flat.dtype), copy=len(parts) == 1).mul_(factor)

    @torch.no_grad()
    def add(self, number: int, factor: float) -> None:
        """Adds the gradients that the parameters have now, which are those of the micro-batch `number`."""
        # The mean over nothing is NaN, and must still count for nothing.
        gradients: list[Any] = [parameter.grad if factor else None for parameter in self.parameters]
        gradients = [one if one is None or one.layout is torch.strided else one.to_dense() for one in gradients]
        if self._sums and not self._exact:
            views = _unflatten_dense_tensors(self._sums[0], self.parameters)
            if pairs := [pair for pair in zip(views, gradients, strict=True) if pair[1] is not None]:
                torch._foreach_add_([view for view, _ in pairs], [gradient for _, gradient in pairs], alpha=factor)
            return
        flat, block = self._flat(gradients, factor), range(number, number + 1)
        while self._blocks and len(self._blocks[-1]) == len(block) and self._blocks[-1].start // len(block) % 2 == 0:
            flat, block = self._sums.pop().add_(flat), range(self._blocks.pop().start, block.stop)
        self._sums.append(flat)
        self._blocks.append(block)

    def reduction(self, run: tuple[int, int]) -> Call:
        """The call that sums the bucket over all members. This one has added the micro-batches in `run`."""
        sums, self._sums = self._sums, []
        if not self._exact:
            self._result = sums[0] if sums else self._zeros()
            return Call(_SUM, [], [self._result])
        self._result = torch.empty_like(sums[0]) if sums else self._zeros()
        return Call(Operation("sum_in_order", run=run), [_real(flat) for flat in sums], [_real(self._result)])

    @torch.no_grad()
    def gradients(self, scale: float) -> list[torch.Tensor]:
        """Each parameter's reduced gradient, with its dtype and strides."""
        assert self._result is not None
        flat = (self._result if scale == 1 else self._result.mul_(scale)).to(self.parameters[0].dtype)
        pairs = zip(self.parameters, _unflatten_dense_tensors(flat, self.parameters), strict=True)
        return [view if one.is_contiguous() else torch.empty_like(one).copy_(view) for one, view in pairs]
