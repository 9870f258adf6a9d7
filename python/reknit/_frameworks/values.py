"""A program's values on their way to other workers: what a state may hold, with data classes and any mapping."""

import copy
import dataclasses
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
#: The only keys of the dicts that stand for a tensor and for a data class.
_TENSOR, _OBJECT = "\0tensor", "\0object"
_MAX_DEPTH = 32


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


def _outline(value: Any, name: str, found: list[torch.Tensor]) -> Any:
    def outline(item: Any, depth: int = 0) -> Any:
        if type(item) in SCALARS:
            return item
        if isinstance(item, torch.Tensor):
            found.append(item.detach().as_subclass(torch.Tensor))
            return {_TENSOR: [len(found) - 1, item.dtype, _device.is_on_gpu(item)]}
        if is_stateful(item) or depth > _MAX_DEPTH:
            raise UsageError(f"{name} holds a {type(item).__name__}, which cannot be sent to another worker")
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {one.name: outline(getattr(item, one.name), depth + 1) for one in dataclasses.fields(item)}
            return {_OBJECT: [type(item).__module__, type(item).__qualname__, fields]}
        return _with_items(item, lambda inner: outline(inner, depth + 1))

    return outline(value)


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


def _filled(outline: Any, found: Sequence[torch.Tensor], gpu: Any) -> Any:
    def fill(item: Any) -> Any:
        if type(item) is dict and _TENSOR in item:
            number, dtype, was_on_gpu = item[_TENSOR]
            x = found[number].to(dtype)
            return tensors().moved(x, gpu) if was_on_gpu and gpu is not None and not _device.is_on_gpu(x) else x
        if type(item) is dict and _OBJECT in item:
            module, name, fields = item[_OBJECT]
            return _object(module, name, fill(fields))
        return item if type(item) in SCALARS else _with_items(item, fill)

    return fill(outline)


def take_apart(value: Any, name: str) -> tuple[bytes, list[torch.Tensor]]:
    """Its outline and its tensors, which stay where they are. `name` is for the `UsageError` if it cannot be sent."""
    found: list[torch.Tensor] = []
    return encode(_outline(value, name, found), name), found


def put_together(outline: bytes, found: Sequence[torch.Tensor], gpu: Any) -> Any:
    """The tensors may have come in a wider dtype. Those that were on a GPU go to `gpu`, unless that is None."""
    return _filled(decode(outline), found, gpu)


def pack(value: Any, name: str) -> bytes:
    found: list[torch.Tensor] = []
    outline = _outline(value, name, found)
    return encode([outline, list(map(_device.to_host, found))], name)


def unpack(data: bytes, gpu: Any = None) -> Any:
    outline, found = decode(data)
    return _filled(outline, found, gpu)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """It raises `UsageError` for some of what cannot be sent."""
    found: list[torch.Tensor] = []
    _outline(value, "it", found)
    return found
