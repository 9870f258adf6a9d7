"""A program's own sampler, which every member runs in the same way."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import numpy as np

from reknit import _native
from reknit._arrays.kinds import derives_from, is_generator
from reknit._data.batching import MICRO_BATCH, Batching, EpochSetter, is_split_by_rank
from reknit._data.orders import GlobalBatch
from reknit._data.own_streams import OwnStreams
from reknit._data.schedule import Schedule
from reknit._errors import Error, UsageError

#: How many items are read ahead, since each reading has to swap the random streams.
_AHEAD = 256


def _is_torchs(x: Any) -> bool:
    """Whether it is of torch's own class, and not of one that derives from that."""
    return type(x).__module__.startswith("torch.")


def with_inner(sampler: Any) -> list[Any]:
    """It, and the samplers that it wraps."""
    found = [sampler]
    for outer in found:
        each = getattr(outer, "__dict__", {}).items()
        inner = (
            x for name, x in each if derives_from(x, "torch", "Sampler") or (name.endswith("sampler") and x is not None)
        )
        found += [x for x in inner if not any(x is known for known in found)]
    return found


def check_sampler(argument: str, sampler: Any) -> None:
    if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
        raise UsageError(f"{argument} must be iterable again in each epoch, which {type(sampler).__name__} is not")
    for one in with_inner(sampler):
        if derives_from(one, "torch", "DistributedSampler") or is_split_by_rank(one):
            raise UsageError(
                f"a {type(one).__name__} gives each rank a part of the data, and Reknit shares the whole of it out "
                "itself. Leave the DistributedSampler out, since steps() shuffles; or pass a sampler over the whole "
                "data set, such as RandomSampler"
            )


def count_steps(batching: Batching) -> int | None:
    """The steps of all epochs, if the sampler's length gives them."""
    assert batching.epochs is not None
    if (batches := batching.batch_sampler) is None:
        return batching.count_steps(len(batching.sampler)) if isinstance(batching.sampler, Sized) else None
    if batching.global_batch is None:
        return batching.epochs * len(batches) if isinstance(batches, Sized) else None
    if not (
        _is_torchs(batches) and derives_from(batches, "torch", "BatchSampler") and isinstance(batches.sampler, Sized)
    ):
        return None
    samples = len(batches) * batches.batch_size if batches.drop_last else len(batches.sampler)
    return batching.count_steps(samples, batches.batch_size)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed >> 32)
    else:
        generator.manual_seed(seed)


class SamplerEpochs:
    """An item is an index, or a batch sampler's list of them. A position counts items."""

    def __init__(self, batching: Batching, counts_batches: bool = False) -> None:
        """If it `counts_batches`, a step wants that many of a batch sampler's, and not samples."""
        self._counts_batches = counts_batches
        self._has_batches = batching.batch_sampler is not None
        self._sampler = batching.batch_sampler if self._has_batches else batching.sampler
        self._samplers = with_inner(self._sampler)
        self._setters = [EpochSetter(one, batching.epochs == 1 and not counts_batches) for one in self._samplers]
        #: A batch of the sampler's that is longer than this is cut.
        self._most = batching.micro_batch or (MICRO_BATCH if batching.global_batch is None else None)
        self._epoch = -1
        self._items: Iterator[Any] = iter(())
        self._streams: AbstractContextManager[None] = nullcontext()
        #: The items from the committed position on, and the digest before each and after the last.
        self._position = 0
        self._held: list[Any] = []
        self._digests = [0]
        self._has_ended = False
        self._failure: Exception | None = None

    def _open(self, schedule: Schedule, epoch: int) -> None:
        for one, setter in zip(self._samplers, self._setters, strict=True):
            setter.set(one, epoch)
        # One that has nothing but generators of its own, seeded by rank or not at all, then agrees too.
        values = (x for one in self._samplers for x in getattr(one, "__dict__", {}).values())
        for number, generator in enumerate(filter(is_generator, values), 1):
            _reseed(generator, schedule.lane_seed(epoch, number))
        self._epoch, self._streams = epoch, OwnStreams(schedule.lane_seed(epoch, 0))
        self._position, self._held, self._digests, self._has_ended, self._failure = 0, [], [0], False, None
        with self._streams:
            items = iter(self._sampler)
        self._items = filter(None, map(_as_list, items)) if self._has_batches else items

    def _fill(self, count: int) -> None:
        """Holds this many items, if the epoch has them."""
        if len(self._held) < count and not self._has_ended and self._failure is None:
            wanted = count + _AHEAD
            with self._streams:
                try:
                    for item in islice(self._items, wanted - len(self._held)):
                        self._held.append(item)
                        self._digests.append(_native.digest(self._digests[-1], item))
                    self._has_ended = len(self._held) < wanted
                except Exception as error:
                    self._failure = error
        if len(self._held) < count and self._failure is not None:
            raise self._failure

    def digest_at(self, schedule: Schedule, epoch: int, position: int) -> int | None:
        """Goes to that position. None if the epoch is shorter."""
        if epoch != self._epoch or position < self._position:
            # A sampler of the program's own may keep something from one epoch to the next.
            for missed in () if all(map(_is_torchs, self._samplers)) else range(self._epoch + 1, epoch):
                self._open(schedule, missed)
                with self._streams:
                    deque(self._items, maxlen=0)
            self._open(schedule, epoch)
        while self._position < position:
            self._fill(count := min(position - self._position, 1 << 16))
            if len(self._held) < count:
                break
            del self._held[:count], self._digests[:count]
            self._position += count
        return self._digests[0] if self._position == position else None

    def seek(self, schedule: Schedule, epoch: int, position: int, digest: int) -> None:
        if self.digest_at(schedule, epoch, position) != digest:
            raise Error(
                f"the sampler gives this worker another order than the job has had, in epoch {epoch} before position "
                f"{position}. Make it the same each time, from the epoch that set_epoch gives it and from the global "
                "random generators or one that it keeps"
            )

    def take(self, epoch: int, after: tuple[int, int], wanted: int) -> GlobalBatch | None:
        # The program may change the sampler between epochs, so none is begun early.
        if epoch != self._epoch or (first := after[0] - self._position) < 0:
            return None
        indices, parts, last = [], [], first
        if not self._has_batches:
            self._fill(first + wanted + 1)
            indices = self._held[first : first + wanted]
            last += len(indices)
        while self._has_batches and (last - first if self._counts_batches else len(indices)) < wanted:
            self._fill(last + 2)
            if last >= len(self._held):
                break
            start, size = len(indices), len(self._held[last])
            count = -(-size // (self._most or size))
            parts += [(start + a, start + b) for a, b in (_native.even_part(size, count, at) for at in range(count))]
            indices += self._held[last]
            last += 1
        place = self._position + last, self._digests[last]
        ends_epoch = last == len(self._held)
        return GlobalBatch(epoch, ends_epoch, len(indices), lambda a, b: indices[a:b], parts or None, place)

    def close(self) -> None:
        # The next loop counts on from the program's epoch, on a joiner too.
        for one, setter in zip(self._samplers, self._setters, strict=True) if self._epoch > 0 else ():
            setter.set(one, 0)


def _as_list(batch: Any) -> list[Any]:
    if not isinstance(batch, Iterable):
        raise UsageError(f"batch_sampler must give lists of indices, not {type(batch).__name__}; pass it as sampler=")
    return list(batch)
