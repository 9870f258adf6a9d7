"""`job.map`, and what metrics need to know of it."""

import json
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any, Protocol

import numpy as np

from reknit import _device
from reknit._arrays import is_array, is_tensor
from reknit._errors import UsageError
from reknit._group import Group
from reknit._loader import Batches
from reknit._places import Places, Site
from reknit._seeds import kept_streams, seed_all
from reknit._sharing import check_sharing
from reknit._state import State

_ODD = 0x9E3779B97F4A7C15


class Lineage:
    """Which maps have fed a sink, as far as one member knows. Members pool this, so that a joiner learns it too."""

    def __init__(self) -> None:
        self.fed: set[str] = set()
        #: The maps that this worker was not part of, and of which nobody has told it.
        self.missed: set[str] = set()
        #: The latest of those that a reset has thrown away. A worker that was dropped meanwhile may still have them.
        self.discarded: list[str] = []

    def feed(self, name: str) -> None:
        # A map in a step that comes round again has the same name.
        self.fed.add(name)
        self.discarded = [other for other in self.discarded if other != name]

    def reset(self) -> None:
        self.discarded, self.fed, self.missed = [*self.discarded, *sorted(self.fed)][-1000:], set(), set()

    def report(self) -> list[list[str]]:
        return [sorted(self.fed), sorted(self.missed), self.discarded]

    def pool(self, reports: list[list[list[str]]]) -> None:
        self.discarded = list(dict.fromkeys(name for _, _, discarded in reports for name in discarded))[-1000:]
        self.fed = {name for fed, _, _ in reports for name in fed}.difference(self.discarded)
        self.missed = set.intersection(*(set(missed) for _, missed, _ in reports))


class Sink(Protocol):
    """Something, such as a metric, that a map's function may update. The updates travel with the batch's result."""

    _lineage: Lineage

    def _receive(self, map_name: str, updates: list[Any]) -> None: ...


class _Maps:
    """What this process's maps and sinks know of each other. Names are the same on every member, joiners included."""

    def __init__(self) -> None:
        self.sinks: weakref.WeakValueDictionary[str, Sink] = weakref.WeakValueDictionary()
        #: The updates of the batch that is being worked on.
        self.updates: list[tuple[str, Any]] | None = None
        #: For each live array that a map has returned, by id: the map, and how many predictions it has returned.
        self._origins: dict[int, tuple[weakref.ref[Any], tuple[str, int]]] = {}
        #: The sites of the job's calls, once this process has joined one that can have other workers.
        self.places: Places | None = None
        #: The step that the program is in or after; None outside a loop.
        self._step: str | None = None
        #: How often each name has been given: in that step, and outside loops.
        self._in_step, self._outside = Counter[str](), Counter[str]()

    @property
    def in_loop(self) -> bool:
        return self._step is not None

    def move(self, step: str | None) -> None:
        self._step, self._in_step = step, Counter()

    def name(self, kind: str, site: str) -> str:
        """Outside a loop the name comes from the call's site, since a joiner may have passed other loops."""
        counts, place = (self._outside, site) if self._step is None else (self._in_step, self._step)
        counts[f"{kind} at {place}"] += 1
        return f"{kind} #{counts[f'{kind} at {place}']} at {place}"

    def name_sink(self, kind: str, caller: FrameType) -> str:
        site = "the start" if self.places is None or self.in_loop else self.places.site(caller, kind).name
        return self.name(f"the {kind} of {caller.f_code.co_name}", site)

    def note_origins(self, name: str, results: list[Any]) -> None:
        values = list(_values_in(results))
        origin = name, sum(isinstance(value, Mapping) and "scores" in value for value in values)
        for array in filter(is_array, values) if origin[1] else []:
            self._origins[id(array)] = weakref.ref(array, partial(self._forget, id(array))), origin

    def _forget(self, key: int, _: object) -> None:
        self._origins.pop(key, None)

    def origin(self, value: Any) -> tuple[str, int] | None:
        """Where `value`, or the array that it is a view of, has come from, if that is a map."""
        base = getattr(value, "_base" if is_tensor(value) else "base", None)
        known = self._origins.get(id(value)) or self._origins.get(id(base))
        return None if known is None else known[1]


maps = _Maps()


def _inside(value: Any) -> Any:
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def _values_in(value: Any) -> Iterator[Any]:
    yield value
    for item in _inside(value):
        yield from _values_in(item)


def _on_host(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Mapping) and depth < 40:
        return {key: _on_host(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < 40:
        return (list if isinstance(value, list) else tuple)(_on_host(item, depth + 1) for item in value)
    return _device.to_host(value) if is_tensor(value) else value


def run(
    perform: Callable[[Callable[[int, int], Any]], list[Any] | None],
    site: Site,
    world: Group,
    state: State,
    dataset: Any,
    fn: Callable[[Any], Any],
    collate_fn: Callable[[list[Any]], Any] | None,
    seed: int,
) -> list[Any] | None:
    """`perform` runs the native map with a function of a range of samples."""
    if maps.updates is not None:
        raise UsageError("maps do not nest; call job.map outside the function of another")
    batches = None if isinstance(dataset, int | np.integer) else Batches(dataset, collate_fn)
    uses_gpu, buffers = _device.current_gpu() is not None, None
    if state.model(afresh=False) is not None:
        from reknit._buffer_warnings import MapBuffers, Warned

        buffers = MapBuffers(Warned(state.warned))

    def work(start: int, end: int) -> Any:
        samples, own_seed = list(range(start, end)), ((seed + 1) * _ODD + start) * _ODD % 2**64
        batch = samples if batches is None else batches[samples, own_seed]
        seed_all(own_seed)
        maps.updates = []
        if buffers is not None and (model := state.model(afresh=False)) is not None:
            buffers.begin_batch(model)
        try:
            result = fn(batch)
            check_sharing(result)
            return _on_host(result) if uses_gpu else result, maps.updates
        finally:
            maps.updates = None
            if buffers is not None:
                buffers.end_batch()

    name = maps.name("map", site.name)
    # Which batches this worker has taken must leave no trace in its random streams.
    with kept_streams():
        pairs = perform(work)
    if pairs is None:
        for sink in maps.sinks.values():
            sink._lineage.missed.add(name)
        return None
    updates: dict[str, list[Any]] = {}
    for sink_name, update in (update for _, own in pairs for update in own):
        updates.setdefault(sink_name, []).append(update)
    for sink_name, own in updates.items():
        if sink_name not in maps.sinks:
            raise UsageError(f"the map's function has updated {sink_name}, which this worker lacks; make it on all")
        maps.sinks[sink_name]._receive(name, own)
        maps.sinks[sink_name]._lineage.feed(name)
    sinks = dict(maps.sinks)
    gathered = world.all_gather(json.dumps({key: sink._lineage.report() for key, sink in sinks.items()}))
    reports = [json.loads(report) for report in gathered or []]
    for key, sink in sinks.items() if reports else []:
        sink._lineage.pool([report[key] for report in reports if key in report])
    results = [result for result, _ in pairs]
    maps.note_origins(name, results)
    if buffers is not None:
        buffers.warn()
    return results
