"""Values as the native half reads and returns them: NumPy arrays here, and torch tensors through `_tensors`.

A plain array is exported as (owner, address, dtype, shape, strides in elements or None, mark, GPU or None).
Anything else is (layout, dtype, shape, parts), where the parts are plain arrays.
The mark says what kind of array to give back.
"""

import functools
import importlib
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from reknit import _device, _native

NUMPY, TORCH, MKLDNN, NUMPY_SCALAR = range(4)

#: Reknit's names for dtypes, by NumPy's and torch's.
NAMES = {
    **{f"{long}{bits}": f"{long[0]}{bits}" for long in ("float", "int", "uint") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("bool", "complex64", "complex128")},
    **{"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"},
}
NUMBERS = {name: _native.DTYPES.index(own) for name, own in NAMES.items() if own in _native.DTYPES}
_NUMBER_OF = {np.dtype(name): number for name, number in NUMBERS.items() if name in np.sctypeDict}
_DTYPE_OF = {number: dtype for dtype, number in _NUMBER_OF.items()}
#: The dtype of what can only be moved.
BYTES = 1 << 8 | 1


@functools.cache
def tensors() -> Any:
    """The module `_tensors`. This imports torch."""
    return importlib.import_module("reknit._tensors")


def uses_torch() -> bool:
    return sys.modules.get("torch") is not None


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or is_tensor(x)


# The native half calls these two by their names here.
current_stream = _device.current_stream
allocate = _device.allocate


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


def adopt(block: _native.Block, number: int, mark: int) -> Any:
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
    """Somewhere for a result to go. The native half writes only plain contiguous arrays, so others get a stand-in."""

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
