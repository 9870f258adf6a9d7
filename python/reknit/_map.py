"""`job.map`, and what metrics need to know of it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from reknit._arrays import is_array, is_tensor
from reknit._errors import UsageError
from reknit._loader import Batches
from reknit._seeds import kept_streams, seed_all

_ODD = 0x9E3779B97F4A7C15


class Sink(Protocol):
    """Something, such as a metric, that a map's function may update. The updates travel with the batch's result."""

    def _receive(self, map_name: str, updates: list[Any]) -> None: ...

    def _miss(self, map_name: str) -> None: ...


class _Maps:
    """What this process's maps and sinks know of each other. Names are the same on every member, joiners included."""

    def __init__(self) -> None:
        self.sinks: weakref.WeakValueDictionary[str, Sink] = weakref.WeakValueDictionary()
        #: The updates of the batch that is being worked on.
        self.updates: list[tuple[str, Any]] | None = None
        #: For each live array that a map has returned, by id: the map, its batch, and how many batches have arrays.
        self._origins: dict[int, tuple[weakref.ref[Any], tuple[str, int, int]]] = {}
        self._loops = 0
        self._place = "0"
        self._counts: dict[str, int] = {}
        self.in_loop = False

    def move(self, step: int | None = None, *, opens: bool = False, closes: bool = False) -> None:
        """The program has come to another loop or step. A joiner passes all loops, but not all steps."""
        self._loops += opens
        self.in_loop = not closes
        self._place, self._counts = f"{self._loops}" + ("" if closes else f".{step}"), {}

    def name(self, kind: str) -> str:
        self._counts[kind] = self._counts.get(kind, 0) + 1
        return f"{kind} #{self._counts[kind]} at {self._place}"

    def note_origins(self, name: str, results: list[Any]) -> None:
        filled = [arrays for result in results if (arrays := list(_arrays_in(result)))]
        for batch, arrays in enumerate(filled):
            origin = name, batch, len(filled)
            for array in arrays:
                key = id(array)
                self._origins[key] = weakref.ref(array, lambda _, key=key: self._origins.pop(key, None)), origin  # type: ignore[misc]

    def origin(self, value: Any) -> tuple[str, int, int] | None:
        """Where `value`, or the array that it is a view of, has come from, if that is a map."""
        base = getattr(value, "_base" if is_tensor(value) else "base", None)
        known = self._origins.get(id(value)) or self._origins.get(id(base))
        return None if known is None else known[1]


maps = _Maps()


def _inside(value: Any) -> Any:
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def _arrays_in(value: Any) -> Iterator[Any]:
    if is_array(value):
        yield value
    for item in _inside(value):
        yield from _arrays_in(item)


def _on_host(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Mapping) and depth < 40:
        return {key: _on_host(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < 40:
        return (list if isinstance(value, list) else tuple)(_on_host(item, depth + 1) for item in value)
    return value.cpu() if is_tensor(value) else value


def run(
    perform: Callable[[Callable[[int, int], Any]], list[Any] | None],
    dataset: Any,
    fn: Callable[[Any], Any],
    collate_fn: Callable[[list[Any]], Any] | None,
    seed: int,
) -> list[Any] | None:
    """`perform` runs the native map with a function of a range of samples."""
    if maps.updates is not None:
        raise UsageError("maps do not nest; call job.map outside the function of another")
    batches = None if isinstance(dataset, int | np.integer) else Batches(dataset, collate_fn)
    torch = sys.modules.get("torch")
    uses_gpu = torch is not None and torch.cuda.is_initialized()

    def work(start: int, end: int) -> Any:
        samples, own_seed = list(range(start, end)), ((seed + 1) * _ODD + start) * _ODD % 2**64
        batch = samples if batches is None else batches[samples, own_seed]
        seed_all(own_seed)
        maps.updates = []
        try:
            result = fn(batch)
            return _on_host(result) if uses_gpu else result, maps.updates
        finally:
            maps.updates = None

    name, is_loop = maps.name("map"), not maps.in_loop
    try:
        # Which batches this worker has taken must leave no trace in its random streams.
        with kept_streams():
            pairs = perform(work)
    finally:
        if is_loop:
            maps.move(opens=True, closes=True)
    if pairs is None:
        for sink in maps.sinks.values():
            sink._miss(name)
        return None
    updates: dict[str, list[Any]] = {}
    for sink_name, update in (update for _, own in pairs for update in own):
        updates.setdefault(sink_name, []).append(update)
    for sink_name, own in updates.items():
        if sink_name not in maps.sinks:
            raise UsageError(f"the map's function has updated {sink_name}, which this worker lacks; make it on all")
        maps.sinks[sink_name]._receive(name, own)
    results = [result for result, _ in pairs]
    maps.note_origins(name, results)
    return results
