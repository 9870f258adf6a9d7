"""Keeping an array's strides on its way to another process. Kernels are chosen by them, and so a result's bits."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from reknit._arrays.kinds import is_tensor

#: A view that spans more than this many times its elements keeps only the order of its axes.
_MOST_SPREAD = 16


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _dense(shape: Sequence[int], innermost_first: Sequence[int]) -> list[int]:
    strides, extent = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis], extent = extent, extent * shape[axis]
    return strides


def unusual_strides(x: Any) -> list[int] | None:
    """In elements. None unless it is a plain array or tensor whose strides differ from a fresh one's."""
    if type(x) is np.ndarray and x.itemsize and not x.dtype.hasobject and not any(n % x.itemsize for n in x.strides):
        strides = [abs(stride) // x.itemsize for stride in x.strides]
    elif is_tensor(x) and x.layout is sys.modules["torch"].strided and not x.is_nested:
        strides = list(x.stride())
    else:
        return None
    shape, axes = x.shape, range(len(strides))
    if 0 in shape or strides == _dense(shape, axes[::-1]):
        return None
    if _span(shape, strides) <= _MOST_SPREAD * math.prod(shape):
        return strides
    return _dense(shape, sorted((axis for axis in axes[::-1] if strides[axis]), key=strides.__getitem__))


def with_strides(x: Any, strides: Sequence[int]) -> Any:
    """A copy of `x`. Elements that these strides put in one place must be equal."""
    span, once = _span(x.shape, strides), tuple(slice(None if stride else 1) for stride in strides)
    if is_tensor(x):
        copy = x.new_empty(span).as_strided(x.shape, strides)
    else:
        copy = np.ndarray(x.shape, x.dtype, np.empty(span * x.itemsize, np.uint8), 0, [x.itemsize * n for n in strides])
    copy[once] = x[once]
    return copy
