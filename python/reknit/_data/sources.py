"""The kinds of data that `job.steps` and `job.map` take. A new kind is a class here, and a case of `source_of`."""

import zlib
from collections.abc import Sized
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from reknit import _native
from reknit._arrays.kinds import derives_from
from reknit._data import samplers
from reknit._data.batching import Batching, Settings, ShardShuffle
from reknit._data.indexed import IndexedFeeder
from reknit._data.loader import AheadLoader, Batches, Loader, Loading
from reknit._data.orders import CursorOrder, FixedOrder, Order, OwnEpochs
from reknit._data.schedule import Feeder
from reknit._data.streams.feeder import StreamFeeder
from reknit._data.streams.kinds import Stream, is_iterable_dataset, opener_of
from reknit._data.streams.pool import LaneProcesses
from reknit._data.streams.readers import LocalReaders, Readers
from reknit._errors import UsageError, checked_count

_FUNCTION = "a function of the step"


class Source(Protocol):
    def settings(self, batching: Batching) -> Settings:
        """It refuses options that this kind of data cannot have."""

    def count_steps(self, batching: Batching) -> int | None:
        """The steps of all epochs in a loop that has cursors, if they are known."""

    def feeder(self, batching: Batching, loading: Loading, settings: _native.Loop, seed: int) -> Feeder:
        """The data of one loop."""


class Indexed(Source):
    """A map-style data set, or only a number of samples. Then a batch is a list of indices."""

    def __init__(self, dataset: Any, samples: int) -> None:
        self._dataset, self.samples = dataset, samples

    def loader(self, loading: Loading) -> Loader:
        if self._dataset is None:
            return Loader(itemgetter(0))
        batches = Batches(self._dataset, loading.collator())
        if loading.num_workers:
            return AheadLoader(batches, loading)
        return Loader(lambda key: loading.placed(batches[key]))

    def _of_order(self, batching: Batching) -> Settings:
        """Those of an order that Reknit makes."""
        numbers = {"samples": self.samples, "shuffle": bool(batching.shuffle), "replacement": batching.replacement}
        numbers["micro_batch"] = batching.most
        if not isinstance(batching.shuffle, ShardShuffle):
            return Settings(numbers, {})
        sizes, lanes = batching.shuffle._settings(self.samples)
        return Settings(numbers | ({} if lanes is None else {"lanes": lanes}), {}, sizes)

    def _ramps_order(self, batching: Batching, seed: int) -> _native.Loop:
        numbers, required, shards = self._of_order(batching)
        return _native.Loop(numbers | {"global_batch": batching.first, "steps": 1, "seed": seed}, required, shards)

    def settings(self, batching: Batching) -> Settings:
        given = {name: x for name in ("sampler", "batch_sampler") if (x := getattr(batching, name)) is not None}
        numbers, _, shards = self._of_order(batching)
        if not given and not callable(batching.global_batch):
            return Settings(batching.numbers() | numbers, {}, shards)
        required = {"number of samples": str(self.samples), "micro-batch": str(batching.micro_batch)}
        required |= {"global batch": _FUNCTION} if callable(batching.global_batch) else {}
        if not given:
            self._ramps_order(batching, 0).total()
            lanes = numbers.get("lanes", batching.first_slots())
            by_shard = shards and f"by shard ({zlib.crc32(repr(shards).encode()):08x}) in {lanes} lanes"
            required["shuffle"] = by_shard or ("with replacement" if batching.replacement else str(batching.shuffle))
        elif len(given) > 1 or shards is not None or batching.replacement:
            raise UsageError("choose one of sampler, batch_sampler, replacement and a shuffle by shard")
        elif batching.global_batch is None and "sampler" in given:
            raise UsageError("a loop over data needs a global batch")
        for name, sampler in given.items():
            samplers.check_sampler(name, sampler)
            required[name] = type(sampler).__name__
        return Settings(batching.numbers() | {"streamed": True, "lanes": 1}, required)

    def count_steps(self, batching: Batching) -> int | None:
        if batching.has_sampler:
            return samplers.count_steps(batching)
        return batching._replace(drop_last=batching.drop_last and not batching.replacement).count_steps(self.samples)

    def feeder(self, batching: Batching, loading: Loading, settings: _native.Loop, seed: int) -> Feeder:
        order: Order
        if batching.has_sampler:
            order = CursorOrder(samplers.SamplerEpochs(batching), batching)
        elif callable(batching.global_batch):
            order = CursorOrder(
                OwnEpochs(self._ramps_order(batching, seed), self.samples, batching.replacement), batching
            )
        else:
            order = FixedOrder(settings.total() or 0)
        return IndexedFeeder(order, self.loader(loading), batching.most)


class Streamed(Source):
    """A `Stream`, or an iterable data set."""

    def __init__(self, stream: Stream) -> None:
        self._open, self._lanes = stream._open, stream._lanes
        opener = opener_of(self._open, None, has_one_epoch=True)
        opener.check_lanes(self._lanes or 1)
        self._most_lanes, self.may_be_whole, self.required = opener.most_lanes, opener.may_be_whole, opener.required

    def lanes(self, by_default: int) -> int:
        return min(by_default, self._most_lanes) if self._lanes is None else self._lanes

    def readers(self, loading: Loading, has_one_epoch: bool) -> Readers:
        opener = opener_of(self._open, loading.worker_init_fn, has_one_epoch)
        opener.was_given_one_lane = self._lanes == 1
        return LaneProcesses(opener, loading) if loading.num_workers else LocalReaders(opener, loading)

    def settings(self, batching: Batching) -> Settings:
        chooses = batching.has_sampler or batching.replacement
        if chooses or isinstance(batching.shuffle, ShardShuffle):
            raise UsageError("a stream has no indices to sample or to shuffle; do that where it is read")
        if batching.global_batch is None:
            raise UsageError("a loop over data needs a global batch")
        numbers = {"streamed": True, "micro_batch": batching.most, "lanes": self.lanes(batching.first_slots())}
        ramp = {"global batch": _FUNCTION} if callable(batching.global_batch) else {}
        return Settings(batching.numbers() | numbers, self.required | ramp)

    def count_steps(self, batching: Batching) -> int | None:
        return batching.count_steps(len(self._open)) if isinstance(self._open, Sized) else None

    def feeder(self, batching: Batching, loading: Loading, settings: _native.Loop, seed: int) -> Feeder:
        readers = self.readers(loading, batching.epochs == 1)
        return StreamFeeder(readers, batching, self.lanes(batching.first_slots()), self.may_be_whole)


def source_of(verb: str, data: Any) -> Indexed | Streamed:
    """What the program has passed to `verb` as its data."""
    if isinstance(data, int | np.integer):
        return Indexed(None, checked_count("samples", data))
    if derives_from(data, "torch", "DataLoader"):
        raise UsageError(f"{verb}() takes the data set itself and not a DataLoader; it makes the batches")
    if isinstance(data, Stream) or is_iterable_dataset(data):
        return Streamed(data if isinstance(data, Stream) else Stream(data))
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return Indexed(data, len(data))
    raise UsageError(
        f"{verb}() needs a length, a data set with __len__ and __getitem__, or an IterableDataset, not "
        f"{type(data).__name__}. For other data, pass reknit.Stream a function that opens it"
    )
