"""Telling arrays and tensors apart without importing torch, and the numbers of their kinds and dtypes."""

import random
import sys

import numpy as np

from reknit import _native

NUMPY, TORCH, MKLDNN, NUMPY_SCALAR = range(4)

#: Reknit's names for dtypes, by NumPy's and torch's.
NAMES = {
    **{f"{long}{bits}": f"{long[0]}{bits}" for long in ("float", "int", "uint") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("bool", "complex64", "complex128")},
    **{"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"},
}
NUMBERS = {name: _native.DTYPES.index(own) for name, own in NAMES.items() if own in _native.DTYPES}
#: The dtype of what can only be moved.
BYTES = 1 << 8 | 1


def uses_torch() -> bool:
    return sys.modules.get("torch") is not None


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or is_tensor(x)


def derives_from(x: object, package: str, name: str) -> bool:
    """Whether `x` is an instance of a package's class. This imports nothing."""
    return any(kind.__name__ == name and kind.__module__.startswith(f"{package}.") for kind in type(x).__mro__)


def is_generator(value: object) -> bool:
    is_torchs = (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")
    return is_torchs or isinstance(value, np.random.Generator | np.random.RandomState | random.Random)
