"""Python values as JSON and a list of arrays, so that state keeps its types without pickle.

Reading builds only the types that are listed here. It imports nothing, and runs nothing that the sender chose.
"""

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.lib.format import dtype_to_descr

from reknit._arrays.dtensors import is_dtensor, local
from reknit._arrays.exchange import from_bytes, tensors
from reknit._arrays.kinds import is_tensor
from reknit._arrays.sharing import MAX_REPEATED, check_sharing
from reknit._arrays.strides import with_strides
from reknit._errors import UsageError
from reknit._state.layouts import Shard, layout_of

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float, str, Counter)}
_SCALARS = frozenset((bool, int, float, str))
_MAX_DEPTH = 100


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def check_size(value: Any, path: str) -> None:
    """Refuses too many repeated parts. It allows more than a collective does: a table's rows may all be one list."""
    try:
        check_sharing(value, 4 * MAX_REPEATED)
    except ValueError as problem:
        raise UsageError(f"{path} cannot be sent to a worker that joins: {problem}") from None


class Inner:
    """The state of an object that was found inside another one's state dict."""

    def __init__(self, state: Any) -> None:
        self.state = state


class Writer:
    def __init__(self) -> None:
        #: Each array, after the path at which it was first found.
        self.arrays: list[tuple[str, Any]] = []
        #: The DTensors of which arrays are this rank's shards, by the arrays' numbers.
        self.dtensors: dict[int, Any] = {}
        #: Whether it has met an object with a state dict, which can only be loaded into another like it.
        self.has_inner_objects = False
        self._numbers: dict[object, int] = {}

    def _add(self, path: str, array: Any, identity: object = None) -> int:
        """The number of an array. Tied weights travel once."""
        number = len(self.arrays) if identity is None else self._numbers.setdefault(identity, len(self.arrays))
        if number == len(self.arrays):
            self.arrays.append((path, array))
        return number

    def write(self, value: Any, path: str, depth: int = 0) -> Any:
        """`value` as JSON. `path` says where it is in the state."""
        check_size(value, path)
        return self._write(value, path, depth)

    def _write(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in _SCALARS:
            return value
        if depth > _MAX_DEPTH:
            raise UsageError(f"{path[:100]} cannot be sent: it contains itself, or is nested too deeply")

        def each(items: Any) -> list[Any]:
            return [self._write(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(items)]

        def entries() -> list[Any]:
            return [[*each([key]), self._write(item, f"{path}[{key!r}]", depth + 1)] for key, item in value.items()]

        if is_tensor(value):
            return self._write_tensor(value, path)
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            data = self._add(path, np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return ["array" if kind is np.ndarray else "scalar", data, dtype_to_descr(value.dtype), value.shape]
        if kind in (set, frozenset):
            # Every holder has to lay the state out alike, and their hashes of strings differ.
            return [kind.__name__, each(sorted(value, key=repr))]
        if kind in (list, tuple):
            return [kind.__name__, list(value) if _SCALARS.issuperset(map(type, value)) else each(value)]
        if kind in _MAPPINGS.values():
            # A module's state dict keeps its layers' versions in this attribute.
            return [kind.__name__, entries(), *each([getattr(value, "_metadata", None)])]
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            return ["defaultdict", entries(), value.default_factory and value.default_factory.__name__]
        if kind is deque:
            return ["deque", each(value), value.maxlen]
        if kind in (bytes, bytearray):
            return [kind.__name__, self._add(path, np.frombuffer(value, np.uint8))]
        if kind in (range, slice):
            return [kind.__name__, each([value.start, value.stop, value.step])]
        if kind is complex:
            return ["complex", [value.real, value.imag]]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if kind.__module__ == "torch" and kind.__name__ in ("Size", "dtype", "device"):
            return [kind.__name__, list(value) if kind.__name__ == "Size" else str(value)]
        if is_stateful(value):
            self.has_inner_objects = True
            return ["inner", self.write(value.state_dict(), f"{path}[0]", depth + 1)]
        if _find(kind.__module__, kind.__qualname__) is kind:
            fields = [value.value] if isinstance(value, enum.Enum) else value
            return ["named", each(fields), kind.__module__, kind.__qualname__]
        raise UsageError(
            f"{path} is a {kind.__name__}, which cannot be sent to a worker that joins. State may hold tensors, "
            "arrays, numbers, strings and the built-in containers; give other objects state_dict and load_state_dict"
        )

    def _write_tensor(self, tensor: Any, path: str) -> Any:
        try:
            if is_dtensor(tensor):
                layout_of(tensor)
            exported = tensors().export(local(tensor))
        except (TypeError, ValueError, RuntimeError) as problem:
            raise UsageError(f"{path} cannot be sent to a worker that joins: {problem}") from None
        if is_dtensor(tensor):
            # An empty shard has no address, and must be tied to another wherever the other ranks' shards are.
            shard = local(tensor).detach()
            number = self._add(path, shard, (shard.untyped_storage()._cdata, shard.storage_offset(), tensor.shape))
            self.dtensors[number] = tensor
            return ["tensor", number, exported[2], exported[5]]
        if len(exported) != 4:
            dtype, identity = exported[2], None
            # The key is not the exported address: a strided GPU tensor exports a copy, whose address may be reused.
            if tensor.layout is sys.modules["torch"].strided and tensor.numel() and (address := tensor.data_ptr()):
                strides = None if tensor.is_contiguous() else tensor.stride()
                identity = address, dtype, tuple(tensor.shape), strides, tensor.is_conj(), tensor.is_neg()
            return ["tensor", self._add(path, tensor, identity), dtype, exported[5]]
        sparse = tensor.detach().to_sparse_coo()
        parts = [self._write_tensor(part, path) for part in (sparse._indices(), sparse._values())]
        return ["sparse", parts, list(tensor.shape), str(tensor.layout)]


def _find(module: str, name: str) -> Any:
    """The enum or named tuple of that name, if its module is loaded."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        return None
    return found if issubclass(found, enum.Enum) or (issubclass(found, tuple) and hasattr(found, "_fields")) else None


def read(node: Any, arrays: list[Any]) -> Any:
    """The value that a `Writer` made `node` and `arrays` of."""
    if not isinstance(node, list):
        return node
    kind, body, *rest = node

    def each() -> list[Any]:
        return [read(item, arrays) for item in body]

    def entries() -> dict[Any, Any]:
        return {read(key, arrays): read(value, arrays) for key, value in body}

    if kind == "tensor" and isinstance(arrays[body], Shard):
        return arrays[body].wrap(tensors().from_state(arrays[body].array, *rest))
    if kind == "tensor":
        return tensors().from_state(arrays[body], *rest)
    if kind in ("array", "scalar"):
        array = from_bytes(arrays[body], *rest)
        return array if kind == "array" else array[()]
    if kind == "strided":
        return with_strides(read(body, arrays), *rest)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](each())
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](entries())
        if rest[0] is not None:
            mapping._metadata = read(rest[0], arrays)
        return mapping
    if kind == "defaultdict":
        return defaultdict(rest[0] and _FACTORIES[rest[0]], entries())
    if kind == "deque":
        return deque(each(), rest[0])
    if kind in ("bytes", "bytearray"):
        return (bytes if kind == "bytes" else bytearray)(arrays[body])
    if kind in ("range", "slice", "complex"):
        return {"range": range, "slice": slice, "complex": complex}[kind](*each())
    if kind == "inner":
        return Inner(read(body, arrays))
    if kind == "path":
        return Path(body)
    if kind == "named" and (named := _find(*rest)) is not None:
        return named(*each())
    if kind in ("Size", "dtype", "device", "sparse"):
        return tensors().read(kind, each() if kind == "sparse" else body, *rest)
    raise UsageError(f"the job's state holds a {rest[-1] if rest else kind}, which this worker's program lacks")
