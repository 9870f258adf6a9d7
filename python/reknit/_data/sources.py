"""The kinds of data that `job.steps` and `job.map` take. A new kind is a class here, and a case of `source_of`."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from reknit._data.loader import AheadLoader, Batches, Loader
from reknit._data.schedule import Key
from reknit._errors import UsageError, checked_count

Collate = Callable[[list[Any]], Any] | None


class Loading(NamedTuple):
    """How a loop's micro-batches are loaded."""

    collate_fn: Collate
    pin_memory: bool
    #: A DataLoader's options for its processes, among them `num_workers`.
    processes: dict[str, Any]


class Source(Protocol):
    samples: int

    def reader(self, collate_fn: Collate) -> Callable[[Key], Any]:
        """A function that makes a batch in this process."""

    def loader(self, loading: Loading) -> Loader:
        """A loader for one loop."""


class _Length:
    """A number of samples. A batch is a list of indices."""

    def __init__(self, samples: Any) -> None:
        self.samples = checked_count("samples", samples)

    def reader(self, collate_fn: Collate) -> Callable[[Key], Any]:
        return itemgetter(0)

    def loader(self, loading: Loading) -> Loader:
        return Loader(self.reader(None), pin_memory=False)


class _Indexed:
    """A map-style data set."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.samples = dataset, len(dataset)

    def reader(self, collate_fn: Collate) -> Callable[[Key], Any]:
        return Batches(self._dataset, collate_fn).__getitem__

    def loader(self, loading: Loading) -> Loader:
        if loading.processes["num_workers"]:
            return AheadLoader(Batches(self._dataset, loading.collate_fn), loading.pin_memory, dict(loading.processes))
        return Loader(self.reader(loading.collate_fn), loading.pin_memory)


def source_of(verb: str, data: Any) -> Source:
    """What the program has passed to `verb` as its data."""
    if isinstance(data, int | np.integer):
        return _Length(data)
    kinds = {kind.__name__ for kind in type(data).__mro__ if kind.__module__.startswith("torch.")}
    if "DataLoader" in kinds:
        raise UsageError(f"{verb}() takes the data set itself and not a DataLoader; it makes the batches")
    if "IterableDataset" not in kinds and hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return _Indexed(data)
    raise UsageError(f"{verb}() needs a length, or a data set with __len__ and __getitem__, not {type(data).__name__}")
