"""Samples and readers' states as bytes, for other workers and checkpoints. They keep their types, without pickle."""

import importlib
import json
import struct
import sys
from typing import Any

import numpy as np

from reknit import _device
from reknit._arrays.kinds import is_tensor
from reknit._arrays.strides import unusual_strides
from reknit._data.contents import raw_bytes
from reknit._errors import UsageError
from reknit._state.plain import Writer, read

_LENGTH = struct.Struct("<Q")


class _StridedWriter(Writer):
    def _write(self, value: Any, path: str, depth: int) -> Any:
        node, strides = super()._write(value, path, depth), unusual_strides(value)
        return node if strides is None else ["strided", node, strides]


def _as_bytes(x: Any) -> Any:
    if not is_tensor(x):
        return x
    if _device.is_on_gpu(x) or x.requires_grad or type(x) is not sys.modules["torch"].Tensor:
        raise UsageError("it holds a tensor that is on a GPU, needs a gradient or is of a subclass")
    return raw_bytes(x)


def encode(value: Any, name: str) -> bytes:
    """It raises `UsageError` for what a job's state could not hold either. `name` is for that message."""
    writer = _StridedWriter()
    node = writer.write(value, name)
    arrays = [_as_bytes(x) for _, x in writer.arrays]
    forms = [[str(x.dtype).removeprefix("torch."), list(x.shape)] if is_tensor(x) else None for _, x in writer.arrays]
    head = json.dumps([node, forms, [x.nbytes for x in arrays]], separators=(",", ":")).encode()
    if writer.has_inner_objects:
        raise UsageError(f"{name} holds an object with a state_dict of its own")
    return b"".join([_LENGTH.pack(len(head)), head, *arrays])


def decode(data: bytes) -> Any:
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    node, forms, sizes = json.loads(data[_LENGTH.size : at])
    arrays = []
    for form, size in zip(forms, sizes, strict=True):
        array: Any = np.frombuffer(data, np.uint8, size, at).copy()
        if form is not None:
            torch = importlib.import_module("torch")
            tensor = torch.empty(form[1], dtype=getattr(torch, form[0]), device="cpu")
            tensor.reshape(-1).view(torch.uint8).copy_(torch.from_numpy(array))
        arrays.append(array if form is None else tensor)
        at += size
    return read(node, arrays)
