"""Values as the native module reads and returns them: NumPy arrays here, and torch tensors through `torch_tensors`.

A plain array is exported as (owner, address, dtype, shape, strides in elements or None, mark, GPU or None).
Anything else is (layout, dtype, shape, parts), where the parts are plain arrays.
The mark says what kind of array to give back.
"""

import functools
import importlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from reknit import _device
from reknit._arrays.kinds import BYTES, MKLDNN, NUMBERS, NUMPY, NUMPY_SCALAR, TORCH, is_tensor

_NUMBER_OF = {np.dtype(name): number for name, number in NUMBERS.items() if name in np.sctypeDict}
_DTYPE_OF = {number: dtype for dtype, number in _NUMBER_OF.items()}


@functools.cache
def tensors() -> Any:
    """The module `torch_tensors`. This imports torch."""
    return importlib.import_module("reknit._arrays.torch_tensors")


def export(x: Any) -> Any:
    if is_tensor(x):
        return tensors().export(x)
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass its data and its mask")
    if isinstance(x, np.ndarray):
        return _export_array(x, NUMPY)
    if isinstance(x, np.generic):
        return _export_array(np.asarray(x), NUMPY_SCALAR)
    if x is None or isinstance(x, bool | int | float | str):
        return _export_bytes("python", json.dumps(x).encode())
    if isinstance(x, bytes):
        return _export_bytes("bytes", x)
    if isinstance(x, Mapping):
        return dict(x)
    raise TypeError(f"a {type(x).__name__} cannot be sent; use tensors, arrays, numbers, strings, dicts and lists")


def _export_bytes(layout: str, data: bytes) -> Any:
    return layout, BYTES, (), [_export_array(np.frombuffer(data, np.uint8), NUMPY)]


def _export_array(x: Any, mark: int) -> Any:
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    number = _NUMBER_OF.get(x.dtype)
    if number is None:
        if x.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be sent")
        return _export_bytes("numpy:" + json.dumps([dtype_to_descr(x.dtype), x.shape]), x.tobytes())
    if not x.flags.aligned or (not x.flags.c_contiguous and any(stride % x.itemsize for stride in x.strides)):
        x = np.array(x, order="C")
    strides = None if x.flags.c_contiguous else [stride // x.itemsize for stride in x.strides]
    return x, x.__array_interface__["data"][0], number, x.shape, strides, mark, None


def adopt(block: _device.Block, number: int, mark: int) -> Any:
    dtype = _DTYPE_OF.get(number)
    if mark in (TORCH, MKLDNN) or dtype is None or block.gpu is not None:
        return tensors().adopt(block, number, mark)
    array = np.asarray(block) if math.prod(block.shape) else np.empty(block.shape, dtype)
    return array[()] if mark == NUMPY_SCALAR and array.ndim == 0 else array


def decode(layout: str, shape: list[int], parts: list[Any]) -> Any:
    if layout == "python":
        return json.loads(parts[0].tobytes())
    if layout == "bytes":
        return parts[0].tobytes()
    if layout.startswith("numpy:"):
        description, shape = json.loads(layout.removeprefix("numpy:"))
        return from_bytes(parts[0], description, shape)
    return tensors().decode(layout, shape, parts)


def from_bytes(data: Any, description: Any, shape: list[int]) -> Any:
    """An array of a dtype that has gone through JSON. NumPy refuses one that holds objects."""

    def fields(described: Any) -> Any:
        if isinstance(described, str):
            return described
        return [(name, fields(inner), *map(tuple, rest)) for name, inner, *rest in described]

    return np.frombuffer(data, descr_to_dtype(fields(description))).reshape(shape)


class Output:
    """Somewhere for a result to go. The native module writes only plain contiguous arrays, so others get a stand-in."""

    def __init__(self, out: Any) -> None:
        self.out = self.target = out
        if is_tensor(out):
            self.target = tensors().writable(out)
        elif not isinstance(out, np.ndarray):
            raise TypeError(f"an output must be a tensor or an array, not a {type(out).__name__}")
        elif not out.flags.writeable:
            raise ValueError("an output is read-only")
        elif not (out.flags.c_contiguous and out.flags.aligned and out.dtype.isnative):
            self.target = np.array(out, out.dtype.newbyteorder("="), order="C")

    def finish(self) -> Any:
        if self.target is not self.out:
            assign(self.out, self.target)
        return self.out


def assign(out: Any, value: Any) -> None:
    """Overwrites `out`, which has the shape of `value`."""
    if is_tensor(out):
        tensors().assign(out, value)
    else:
        out[...] = value
