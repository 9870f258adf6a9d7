"""What counts in the digest of a sample that is not plain. Checkpoints keep digests, so this must never change."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from reknit import _device
from reknit._arrays.kinds import is_tensor


def contents_of(value: Any) -> Any:
    """Plainer values. A tuple stands for an object that may refer to anything, and is not searched as deeply."""
    if is_tensor(value):
        try:
            return np.ascontiguousarray(value.numpy())
        except (TypeError, RuntimeError):
            return _tensor_contents(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item() if value.itemsize <= 8 else float(value)
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return array.tolist() if array.dtype.hasobject else [array.shape, array.tobytes()]
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    try:
        return reduced(value)
    except Exception:
        return type(value).__name__


def reduced(value: Any) -> tuple[Any, ...]:
    """The arguments, the state and the items of which a copy of an object is made."""
    _, *parts = value.__reduce_ex__(4)
    return *parts[:2], *(list(items or ()) for items in parts[2:4])


def _tensor_contents(x: Any) -> Any:
    if x.is_nested:
        return list(x.unbind())
    return [list(x.shape), raw_bytes(_device.to_host(x.detach().to_dense()))]


def raw_bytes(x: Any) -> Any:
    """A copy of a tensor on the host, as a flat array of bytes."""
    torch = sys.modules["torch"]
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x).reshape(-1).view(torch.uint8).numpy()
