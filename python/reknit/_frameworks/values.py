"""A program's values on their way to other workers: what a state may hold, with data classes and any mapping."""

import copy
import dataclasses
import json
import math
import struct
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from reknit import _device
from reknit._arrays.exchange import tensors
from reknit._data.streams.encoding import decode, encode
from reknit._errors import UsageError
from reknit._state.plain import is_stateful

SCALARS = frozenset((type(None), bool, int, float, str))
_MAX_DEPTH = 32
_LENGTH = struct.Struct("<Q")
#: Tensors of one number of these dtypes are written into the outline.
_NUMBERS = {str(one): one for one in (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64)}


def _with_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container like `value` whose items have been changed. Anything else stays as it is."""
    if isinstance(value, Mapping):
        is_built_in = isinstance(value, dict) and type(value).__module__ in ("builtins", "collections")
        changed: Any = copy.copy(value) if is_built_in else {}
        for key, item in value.items():
            changed[key] = change(item)
        return changed
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(change, value))
    if isinstance(value, deque):
        return deque(map(change, value), value.maxlen)
    return type(value)(map(change, value)) if type(value) in (list, tuple) else value


class _Outliner:
    """Makes JSON of a value. What is rare is left to `encode`, which is too slow for all that each step sends."""

    def __init__(self, name: str, reads_gpu: bool) -> None:
        self._name, self._reads_gpu = name, reads_gpu
        self.tensors: list[torch.Tensor] = []
        self.rare: list[Any] = []

    def outline(self, item: Any, depth: int = 0) -> Any:
        if (kind := type(item)) in SCALARS:
            return item
        if isinstance(item, torch.Tensor):
            return self._tensor(item.detach().as_subclass(torch.Tensor))
        if depth > _MAX_DEPTH or is_stateful(item):
            raise UsageError(f"{self._name} holds a {kind.__name__}, which cannot be sent to another worker")
        if kind is list or kind is tuple:
            is_flat = SCALARS.issuperset(map(type, item))
            return [kind.__name__, item if is_flat else [self.outline(inner, depth + 1) for inner in item]]
        if kind is dict and all(type(key) is str for key in item):
            return {key: self.outline(inner, depth + 1) for key, inner in item.items()}
        if dataclasses.is_dataclass(kind):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            return ["object", self.outline(fields, depth), kind.__module__, kind.__qualname__]
        self.rare.append(_with_items(item, lambda inner: self.outline(inner, depth + 1)))
        return ["rare", len(self.rare) - 1]

    def _tensor(self, x: torch.Tensor) -> list[Any]:
        is_on_gpu, dtype = _device.is_on_gpu(x), str(x.dtype)
        if not x.ndim and dtype in _NUMBERS and (self._reads_gpu or not is_on_gpu):
            return ["number", _device.to_host(x).item(), dtype, is_on_gpu]
        self.tensors.append(x)
        return ["tensor", len(self.tensors) - 1, dtype, is_on_gpu]

    def as_bytes(self, outline: Any, tensors: list[torch.Tensor]) -> bytes:
        text = json.dumps(outline, separators=(",", ":")).encode()
        rest = encode([self.rare, tensors], self._name) if self.rare or tensors else b""
        return b"".join([_LENGTH.pack(len(text)), _LENGTH.pack(len(rest)), text, rest])


def _object(module: str, name: str, fields: dict[str, Any]) -> Any:
    """It imports nothing, and runs no constructor."""
    kind: Any = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if not isinstance(kind, type) or not dataclasses.is_dataclass(kind):
        raise UsageError(f"another worker has sent a {name}, which is no data class at the top of a module here")
    made: Any = (OrderedDict if issubclass(kind, OrderedDict) else object).__new__(kind)
    for key, item in fields.items():
        object.__setattr__(made, key, item)
        # The outputs of a Transformers model have their fields as items too.
        if isinstance(made, OrderedDict) and item is not None:
            OrderedDict.__setitem__(made, key, item)
    return made


def put_together(data: bytes, found: Sequence[torch.Tensor], gpu: Any) -> Any:
    """The tensors may have come in a wider dtype. Those that were on a GPU go to `gpu`, unless that is None."""
    start = 2 * _LENGTH.size
    end = start + _LENGTH.unpack_from(data)[0]
    rare, packed = decode(data[end:]) if _LENGTH.unpack_from(data, _LENGTH.size)[0] else ([], [])

    def fill(node: Any) -> Any:
        if type(node) is not list:
            return {key: fill(inner) for key, inner in node.items()} if type(node) is dict else node
        kind, body, *rest = node
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(fill, body))
        if kind == "object":
            return _object(rest[0], rest[1], fill(body))
        if kind == "rare":
            return _with_items(rare[body], fill)
        dtype = getattr(torch, rest[0].removeprefix("torch."))
        x = torch.tensor(body, dtype=dtype, device="cpu") if kind == "number" else (packed or found)[body].to(dtype)
        return tensors().moved(x, gpu) if rest[1] and gpu is not None and not _device.is_on_gpu(x) else x

    return fill(json.loads(data[start:end]))


def take_apart(value: Any, name: str) -> tuple[bytes, list[torch.Tensor]]:
    """Its outline and its tensors, which stay where they are. `name` is for the `UsageError` if it cannot be sent."""
    outliner = _Outliner(name, reads_gpu=False)
    return outliner.as_bytes(outliner.outline(value), []), outliner.tensors


def pack(value: Any, name: str, most_bytes: float = math.inf) -> bytes:
    """It is empty if the value's tensors have more than `most_bytes`."""
    outliner = _Outliner(name, reads_gpu=True)
    outline = outliner.outline(value)
    if sum(x.nbytes for x in outliner.tensors) > most_bytes:
        return b""
    return outliner.as_bytes(outline, list(map(_device.to_host, outliner.tensors)))


def unpack(data: bytes, gpu: Any = None) -> Any:
    return put_together(data, (), gpu)
