"""Weighting a bucket's gradients, summing them, and reducing the sum. Importing this imports torch."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import torch

from reknit._arrays import scans
from reknit._arrays.readback import Number, Reading
from reknit._device import is_on_gpu
from reknit._gradients.layouts import Flat, Layout, wide
from reknit._group.lane import Call, sum_in_order, sum_in_place, sum_in_place_tracked
from reknit._group.mean import Term, WeightedSums, Weighting
from reknit._round.kept import Remains

#: The starts and ends of some of a buffer's bytes.
Ranges = list[tuple[int, int]]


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


class _Gradients:
    """One micro-batch's gradients for a layout, as a `Term` of the mean."""

    def __init__(self, layout: Layout, exact: bool, on_gpu: Factor | None) -> None:
        """This takes them from the parameters. While the weight is still on the GPU, `on_gpu` is used in place of the
        factor that each method is given."""
        self._layout, self._exact, self._on_gpu = layout, exact, on_gpu
        self._gradients, self.present = scans.take_gradients(layout.parameters)

    def _parts(self, flat: Flat) -> list[torch.Tensor]:
        return flat.parts if len(self._gradients) == len(flat.parts) else list(compress(flat.parts, self.present))

    def _fill(self, flat: Flat, factor: float) -> Flat:
        if len(self._gradients) < len(flat.parts):
            flat.whole.zero_()
        if self._layout.one_by_one:
            for gradient, part in zip(self._gradients, self._parts(flat), strict=True):
                torch.mul(gradient, factor, out=part)
        elif self._gradients:
            torch._foreach_copy_(self._parts(flat), self._gradients)
            if self._on_gpu is not None:
                self._on_gpu.scale(flat.whole)
            elif factor != 1:
                flat.whole.mul_(factor)
        return flat

    def zeros(self) -> Flat:
        return self._layout.zeros()

    def times(self, factor: float) -> Flat:
        return self._fill(self._layout.take(), factor)

    def add_to(self, total: Flat, factor: float) -> None:
        layout = self._layout
        if not self._gradients and not self._exact:
            return
        if self._exact or self._on_gpu is not None:
            total.whole.add_(self._fill(layout.spare(), factor).whole)
        elif layout.dtype is not wide(layout.dtype):
            # A foreach sum of two dtypes costs a GPU a kernel for each tensor, and a CPU a copy of each.
            total.whole.add_(self._fill(layout.spare(), 1).whole, alpha=factor)
        else:
            torch._foreach_add_(self._parts(total), self._gradients, alpha=factor)

    def merge(self, left: Flat, right: Flat) -> None:
        left.whole.add_(right.whole)
        right.taken = False


class Bucket:
    """One worker's sums of a layout's gradients, in one step.

    They are reduced in place, which needs no second buffer. A call on the host that is broken off leaves each element
    either as it was or as the sum over the whole step, so the next attempt can use both kinds. NCCL leaves any
    numbers, so on a GPU a copy is reduced if the sums may be needed again.
    """

    def __init__(self, layout: Layout, exact: bool, may_be_kept: bool) -> None:
        layout.release()
        self.parameters, self.dtype = layout.parameters, layout.dtype
        self._layout, self._exact, self._may_be_kept = layout, exact, may_be_kept
        self._sums = WeightedSums(exact)
        self._result: Flat | None = None
        #: The sum in half precision and what it was multiplied by, if it was sent like that.
        self._narrow: tuple[torch.Tensor, float] | None = None
        #: Once a call may write the sum: what says which bytes it has written.
        self._written: Callable[[], Ranges] | None = None
        #: The bytes that an earlier attempt has reduced, and copies of them unless they are all.
        self.reduced: Ranges = []
        self._copies: list[torch.Tensor] | None = []
        #: Whether this member's terms have made way for what others have reduced.
        self._has_made_way = False

    def add(self, number: int, factor: Factor) -> bytes:
        """Moves the parameters' gradients, which are those of the micro-batch `number`, into the sums. This gives a
        byte for each parameter, which is 1 if it had one."""
        stays_on_gpu = self._layout.on_gpu and isinstance(factor.weight, Reading)
        gradients = _Gradients(self._layout, self._exact, factor if stays_on_gpu else None)
        if self._copies is not None:
            term: Term[Flat] = gradients
            with torch.no_grad():
                self._sums.add(number, 1.0 if stays_on_gpu else float(factor), term)
        return gradients.present

    def spoil(self) -> None:
        """This member skips the step and may lack micro-batches, so no later attempt may use its sum."""
        if not self._layout.on_gpu:
            for flat in self._sums.sums():
                flat.whole.fill_(math.nan)

    def _own_sum(self) -> Flat:
        sums = self._sums.sums()
        if self._result is None:
            self._result = sums[0] if sums else self._layout.zeros()
        return self._result

    def make_way(self, by_rank: Sequence[Ranges], rank: int) -> None:
        """Members have these bytes reduced already. The first that has one gives it, and the others give zeros."""
        if not any(by_rank):
            return
        data, self._has_made_way = self._own_sum().real.view(-1).view(torch.uint8), True
        if self._copies is not None:
            for start, end in (one for ranges in by_rank[rank + 1 :] for one in ranges):
                data[start:end] = 0
            for (start, end), copy in zip(self.reduced, self._copies, strict=True):
                data[start:end] = copy
        for start, end in (one for ranges in by_rank[:rank] for one in ranges):
            data[start:end] = 0

    def reduction(self, runs: Sequence[range], narrow_scale: float | None = None) -> Call:
        """The call that sums the bucket over all members. This one has added the micro-batches in `runs`.

        With `narrow_scale`, what is sent is a copy in the gradients' dtype, multiplied by that.
        """
        self._narrow = None
        if self._exact:
            self._result = self._layout.take()
            return sum_in_order(runs, [flat.real for flat in self._sums.sums()], self._result.real)
        own = self._own_sum()
        if narrow_scale is not None:
            with torch.inference_mode(False):
                narrow = torch.empty_like(own.whole, dtype=self.dtype)
            self._narrow = torch.mul(own.whole, narrow_scale, out=narrow), narrow_scale
            return sum_in_place(narrow)
        if self._layout.on_gpu:
            if self._may_be_kept and self._sums.sums():
                self._result = self._layout.take()
                self._result.whole.copy_(own.whole)
            return sum_in_place((self._result or own).real)
        call, self._written = sum_in_place_tracked(own.real)
        return call

    def salvage(self) -> Remains:
        """The attempt has been aborted, and its calls have ended. This finds out what they have left of the sums."""
        result, written = self._result, self._written
        self._result = self._narrow = self._written = None
        if result is not None and not any(result is flat for flat in self._sums.sums()):
            result.taken = False
        elif result is not None and written is not None and not self._keep_reduced(result, written()):
            return Remains.LOST
        return Remains.LOST if self._has_made_way else Remains.MIXED if self.reduced else Remains.WHOLE

    def _keep_reduced(self, result: Flat, ranges: Ranges) -> bool:
        data = result.real.view(-1).view(torch.uint8)
        if ranges and sum(end - start for start, end in ranges) == len(data):
            self.reduced, self._copies, self._has_made_way = ranges, None, False
        elif ranges:
            self.reduced, self._copies = ranges, [data[start:end].clone() for start, end in ranges]
        # The lost member may have found a NaN that was its own, and would have skipped the step.
        return not ranges or all(bool(part.isfinite().all()) for part in result.parts)

    def gradients(self, scale: float) -> Iterable[torch.Tensor]:
        """Each parameter's reduced gradient, with its dtype and strides."""
        assert self._result is not None
        whole, scaled = self._narrow or (self._result.whole, 1.0)
        if scale != scaled:
            whole.mul_(scale / scaled)
        if self.dtype is wide(self.dtype):
            # New tensor objects, because the program may give a gradient other memory or another shape.
            views = list(map(torch.Tensor.detach, self._result.parts))
        elif self._narrow is None:
            # The gradients take the place of their sums.
            views = self._layout.views(whole.view(self.dtype)[: len(whole)].copy_(whole.to(self.dtype)))
        else:
            views = self._layout.views(whole)
        for at in self._layout.rearranged:
            views[at] = torch.empty_like(self.parameters[at], dtype=self.dtype).copy_(views[at])
        return views
