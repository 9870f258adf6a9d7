"""A framework's evaluation loaders as one data set for a map. Its samples are their batches."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from reknit import _native
from reknit._data.own_streams import OwnStreams
from reknit._data.samplers import with_inner
from reknit._data.seeds import kept_streams
from reknit._frameworks.training_data import batches_of, loading_of, plain_loader


class _Indexed:
    def __init__(self, loader: Any, limit: int | None) -> None:
        self._dataset, self._collate, sampler = loader.dataset, loading_of(loader).collator(), batches_of(loader)
        attributes = (x for one in with_inner(sampler) for x in getattr(one, "__dict__", {}).values())
        generators = [(x, x.get_state()) for x in attributes if isinstance(x, torch.Generator)]
        # A joiner has not evaluated as often as the others, and must draw the same order.
        with OwnStreams(0):
            self._indices = [list(batch) for batch in islice(sampler, limit)]
        for generator, state in generators:
            generator.set_state(state)
        self.count, self.digest = len(self._indices), _native.digest(0, self._indices)

    def batch(self, number: int) -> Any:
        indices, several = self._indices[number], getattr(self._dataset, "__getitems__", None)
        return self._collate(several(indices) if several else [self._dataset[index] for index in indices])


class _InOrder:
    """Batches that can only be read in order. Every worker reads them: once to count them, and then for its own."""

    def __init__(self, loader: Any, limit: int | None) -> None:
        self._loader, self._position = loader, 0
        self._batches: Iterator[Any] = iter(())
        with OwnStreams(0):
            self.count = self.digest = sum(1 for _ in islice(loader, limit))
        self._streams = OwnStreams(0)

    def batch(self, number: int) -> Any:
        if number < self._position or not self._position:
            self._streams, self._position = OwnStreams(0), 0
            with self._streams:
                self._batches = iter(self._loader)
        with self._streams:
            batch = next(islice(self._batches, number - self._position, None))
        self._position = number + 1
        return batch


class EvaluationData:
    def __init__(self, loaders: Sequence[Any], limits: Sequence[int | None]) -> None:
        self._sources: list[_Indexed | _InOrder] = []
        plain = list(map(plain_loader, loaders))
        with kept_streams():
            for given, loader, limit in zip(loaders, plain, limits, strict=True):
                kind = _InOrder if loader is None or isinstance(loader.dataset, IterableDataset) else _Indexed
                self._sources.append(kind(given if loader is None else loader, limit))
        self._starts = [0, *accumulate(source.count for source in self._sources)]
        #: Equal on workers that have the same batches.
        self.digest = _native.digest(0, [source.digest for source in self._sources])
        #: The options of `job.map`. Batches that are read in order come from the loader's own processes.
        self.loading: dict[str, Any] = {}
        if plain and all(isinstance(source, _Indexed) for source in self._sources):
            self.loading = loading_of(plain[0])._asdict()

    def __len__(self) -> int:
        return self._starts[-1]

    def place(self, number: int) -> tuple[int, int]:
        """The number of the loader that has a batch, and the batch's number there."""
        loader = bisect_right(self._starts, number) - 1
        return loader, number - self._starts[loader]

    def __getitem__(self, number: int) -> tuple[int, Any]:
        loader, own = self.place(number)
        return number, self._sources[loader].batch(own)


class UnknownMetrics(dict[str, float]):
    """Those on a worker that has come too late for an evaluation, and for the training before it."""

    def __missing__(self, key: str) -> float:
        return math.nan
