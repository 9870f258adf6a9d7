"""What metrics need to know of maps."""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, Protocol

from reknit._arrays.kinds import is_array, is_tensor
from reknit._errors import UsageError
from reknit._group.group import Group

#: What one batch's function has done to sinks: each update, after its sink's name.
Updates = list[tuple[str, Any]]


class Lineage:
    """Which maps have fed a sink, as far as one member knows. Members pool this, so that a joiner learns it too."""

    def __init__(self) -> None:
        self.fed: set[str] = set()
        #: The maps that this worker was not part of, and of which nobody has told it.
        self.missed: set[str] = set()
        #: The latest maps whose updates a reset has thrown away. A dropped worker may still have them.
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

    lineage: Lineage

    def receive(self, map_name: str, updates: list[Any]) -> None: ...


class _Maps:
    """What this process's maps and sinks know of each other. Names are the same on every member, joiners included."""

    def __init__(self) -> None:
        self._sinks: weakref.WeakValueDictionary[str, Sink] = weakref.WeakValueDictionary()
        #: The updates of the batch that is being worked on.
        self._updates: Updates | None = None
        #: For each live array that a map has returned, by id: the map, and how many predictions it has returned.
        self._origins: dict[int, tuple[weakref.ref[Any], tuple[str, int]]] = {}

    def add_sink(self, name: str, sink: Sink) -> None:
        """Registers a sink. It is held weakly, so it goes when its owner does."""
        self._sinks[name] = sink

    @property
    def in_batch(self) -> bool:
        """Whether a map's function is running."""
        return self._updates is not None

    def begin_batch(self) -> Updates:
        """Gives the list that gets the batch's updates."""
        self._updates = []
        return self._updates

    def update(self, sink: str, update: Any) -> None:
        assert self._updates is not None
        self._updates.append((sink, update))

    def end_batch(self) -> None:
        self._updates = None

    def miss(self, name: str) -> None:
        """Notes that this worker took no part in the map `name`."""
        for sink in self._sinks.values():
            sink.lineage.missed.add(name)

    def deliver(self, name: str, batches: Iterable[Updates], world: Group) -> None:
        """Gives the sinks the updates of all of a map's batches. All members must call this."""
        by_sink: dict[str, list[Any]] = {}
        for key, update in chain.from_iterable(batches):
            by_sink.setdefault(key, []).append(update)
        sinks = dict(self._sinks)
        for key, updates in by_sink.items():
            if key not in sinks:
                raise UsageError(f"the map's function has updated {key}, which this worker lacks; make it on all")
            sinks[key].receive(name, updates)
            sinks[key].lineage.feed(name)
        gathered = world.all_gather(json.dumps({key: sink.lineage.report() for key, sink in sinks.items()}))
        reports = [json.loads(report) for report in gathered or []]
        for key, sink in sinks.items() if reports else []:
            sink.lineage.pool([report[key] for report in reports if key in report])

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
