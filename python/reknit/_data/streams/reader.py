"""The program's code for one lane in one epoch, as a window's reader."""

import sys
import threading
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from reknit._data.own_streams import OwnStreams
from reknit._data.seeds import seed_of_batch
from reknit._data.streams.encoding import decode, encode
from reknit._data.streams.kinds import LaneInfo, Opener
from reknit._errors import UsageError
from reknit._state.plain import is_stateful

#: In a loader process: memory that its worker can read, with the lane and the position that it is at.
Marker = MutableSequence[int] | None
_THREADS = (
    "the data set draws random numbers, and Hugging Face runs a map or a filter that comes before shuffle or "
    "interleave_datasets in threads. If that is what draws, the samples differ from run to run, and the job cannot "
    "recover from a loss. Move it after those"
)
_CUT = (
    "worker_init_fn takes the data set, and neither of them reads get_worker_info().num_workers. If it splits the "
    "data, take the number of parts from there; if not, pass reknit.Stream(dataset, lanes=1)"
)
_REMEMBERS = (
    "the data set has read get_worker_info() for lane 0, and not for this one. The lanes in a process share its "
    "globals and caches, so read it each time in __iter__"
)
_GLOBALS = (
    "worker_init_fn reads get_worker_info().num_workers and not dataset. The lanes in a process share its globals, so "
    "samples are lost if it keeps a lane's part in one; keep that in get_worker_info().dataset"
)
_OWN_THREAD = (
    "the data set has started a thread. There get_worker_info() and the global random streams may be another lane's, "
    "or none's, and samples are lost or doubled if it uses them. Read them in __iter__, and prefetch with num_workers"
)


def _marking(samples: Iterator[Any], first: int, marker: MutableSequence[int]) -> Iterator[Any]:
    marker[1] = first
    for marker[1], sample in enumerate(samples, first + 1):
        yield sample


class Reader:
    """Its methods run inside `entered`."""

    def __init__(self, opener: Opener, lane: int, lanes: int, epoch: int, seed: int, marker: Marker) -> None:
        """All lanes of an epoch have the same `seed`."""
        self._opener, self._epoch, self._marker = opener, epoch, marker
        self._lanes, self._info, self._streams = (
            lanes,
            LaneInfo(lane, lanes, seed),
            OwnStreams(seed_of_batch(seed, lane)),
        )
        self._watches_threads = opener.maps_in_threads and lane == epoch == 0
        #: Hugging Face's own threads do not ask for the lane.
        self._watches_new_threads = opener.has_info and not opener.has_hugging_face and lane == epoch == 0
        #: The iterable and its iterator, where they have a state.
        self._stateful: list[Any] = []
        self._position = 0
        #: Whether it has given a sample without asking for its lane.
        self.is_whole = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Gives it its own random streams, and its lane."""
        module: Any = sys.modules.get("torch.utils.data._utils.worker") if self._opener.has_info else None
        before, threads = module and module._worker_info, threading.active_count()
        if self._marker is not None:
            self._marker[0], self._marker[1] = self._info.lane, self._position
        self._info.positions.swap()
        try:
            if module is not None:
                module._worker_info = self._info
            with self._streams:
                yield
            if self._watches_threads and self._streams.has_drawn:
                self._watches_threads = False
                self.warn(_THREADS)
            if self._watches_new_threads and threading.active_count() > threads:
                self._watches_new_threads = False
                self.warn(_OWN_THREAD)
        finally:
            self._info.positions.swap()
            if module is not None:
                module._worker_info = before
            self._position = 0 if self._marker is None else self._marker[1]

    def open(self, anchor: tuple[int, bytes] | None) -> Iterator[Any]:
        self._streams.load(None)
        info = self._info
        info.lanes, info.has_asked, info.has_asked_for_count = self._lanes, False, False
        iterable = self._opener.open(info, self._epoch)
        saved, streams = ([], []) if anchor is None else decode(anchor[1])
        if anchor is not None and is_stateful(iterable):
            iterable.load_state_dict(saved.pop(0))  # type: ignore[attr-defined]
        samples = iter(iterable)
        self._stateful = list(filter(is_stateful, [iterable] if samples is iterable else [iterable, samples]))
        if saved:
            self._stateful[-1].load_state_dict(saved[0])
        if anchor is not None:
            self._streams.load(streams)
        elif self._opener.may_be_whole:
            samples = chain((self._check_asking if info.lane else self._first_look)(samples), samples)
        return samples if self._marker is None else _marking(samples, 0 if anchor is None else anchor[0], self._marker)

    def _check_asking(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Another lane than the first is opened only if that has asked."""
        for first in islice(samples, 1):
            if not self._info.has_asked:
                raise UsageError(_REMEMBERS)
            yield first

    def _first_look(self, samples: Iterator[Any]) -> Iterator[Any]:
        first = list(islice(samples, 1))
        self.is_whole = not self._info.has_asked
        if self.is_whole and self._info.may_be_cut:
            raise UsageError(_CUT)
        if self.is_whole:
            # A later part of it may still ask.
            self._info.lanes = 1
        elif self._lanes > 1 and self._epoch == 0 and not self._info.has_asked_for_count:
            self.warn(
                "the data set reads get_worker_info().id and not num_workers. If that is only for a seed, each of its "
                f"{self._lanes} lanes gives all of its samples; pass reknit.Stream(dataset, lanes=1)"
            )
        elif self._lanes > 1 and self._epoch == 0 and self._info.may_be_in_globals:
            self.warn(_GLOBALS)
        yield from first

    def state(self) -> bytes | None:
        if not self._stateful or not self._opener.can_seek:
            return None
        try:
            return encode([[one.state_dict() for one in self._stateful], self._streams.save()], "its state_dict()")
        except Exception as error:
            if self._info.lane == 0:
                self.warn(f"the stream's state cannot be saved, so a lane's next reader starts over: {error!r}")
            return None

    def warn(self, text: str) -> None:
        print(f"reknit: {text}", file=sys.stderr, flush=True)
