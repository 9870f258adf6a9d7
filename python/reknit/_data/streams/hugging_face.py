"""What has to be known of the Hugging Face data sets that a stream is, or holds."""

import atexit
import sys
import time
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from reknit._data.streams.copies import parts_of


def _stages(examples: Any) -> Iterator[Any]:
    """A chain of its iterables, from the last to the files."""
    yield examples
    for inner in getattr(examples, "ex_iterables", None) or filter(None, [getattr(examples, "ex_iterable", None)]):
        yield from _stages(inner)


def _is(stage: Any, *kinds: str) -> bool:
    return any(kind in type(stage).__name__ for kind in kinds)


@cache
def _pause_at_exit(seconds: float) -> None:
    atexit.register(time.sleep, seconds)


class Pipelines:
    def __init__(self, source: Any) -> None:
        kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
        self.datasets = [] if kind is None else [one for one in parts_of(source) if isinstance(one, kind)]
        self._stages = [stage for one in self.datasets for stage in _stages(one._ex_iterable)]
        self._threaded = [stage for stage in self._stages if _is(stage, "Cycling", "InterleavedShards")]

    @property
    def has_shuffle_buffer(self) -> bool:
        return any(_is(stage, "BufferShuffled") for stage in self._stages)

    @property
    def selects(self) -> bool:
        """Whether it has `take` or `skip`, whose count is divided among the lanes."""
        return any(_is(stage, "TakeExamples", "SkipExamples") for stage in self._stages)

    @property
    def maps_in_threads(self) -> bool:
        return any(_is(inner, "Mapped", "Filtered") for stage in self._threaded for inner in _stages(stage))

    def required(self) -> dict[str, str]:
        """Workers that have shuffled the shards differently would read some of them twice, and others not at all."""
        states = [stage.generator.bit_generator.state for stage in self._stages if hasattr(stage, "generator")]
        name = "random state (give Hugging Face's shuffle and interleave_datasets a seed)"
        return {name: f"{zlib.crc32(repr(states).encode()):08x}"} if states else {}

    def pause_only_at_exit(self) -> None:
        """After Parquet files it pauses for Arrow's threads, lest Python's exit hang. Each lane would do so."""
        for stage in self._stages if self._threaded else ():
            if getattr(stage, "_sleep_on_threads_shutdown", False):
                stage._sleep_on_threads_shutdown = False
                _pause_at_exit(sys.modules["datasets"].config.SLEEP_TIME_ON_THREADS_SHUTDOWN)
