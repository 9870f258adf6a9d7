"""The kinds of stream, and how each opens a lane."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from reknit._arrays.kinds import derives_from
from reknit._data.batching import EpochSetter, is_split_by_rank
from reknit._data.streams.copies import Positions, own_copy
from reknit._data.streams.hugging_face import Pipelines
from reknit._errors import UsageError, optional_count, warn_caller

InitFunction = Callable[[int], None] | None


def is_iterable_dataset(data: Any) -> bool:
    return derives_from(data, "torch", "IterableDataset") or derives_from(data, "datasets", "IterableDataset")


class Stream:
    """Data that is read in order, in a fixed number of lanes. Pass it to `job.steps` or `job.map`.

    `open(lane, lanes, epoch)` gives an iterable over that lane's samples, and the same ones each time, on any worker.
    If the iterable has `state_dict` and `load_state_dict`, a worker that takes the lane over seeks; otherwise it reads
    forward. An `IterableDataset` may stand in for `open`, in order to choose its lanes.

    By default there is a lane for each micro-batch of the first step.
    """

    def __init__(
        self, open: Callable[[int, int, int], Iterable[Any]] | Iterable[Any], lanes: int | None = None
    ) -> None:
        if not callable(open) and not is_iterable_dataset(open):
            raise UsageError(f"Stream takes a function open(lane, lanes, epoch), not {type(open).__name__}")
        self._open: Any = open
        self._lanes = optional_count("lanes", lanes)


class LaneInfo:
    """What `get_worker_info()` gives a torch data set. It notes whether that has asked for its lane."""

    rng, worker_method = None, "multiprocessing"

    def __init__(self, lane: int, lanes: int, seed: int) -> None:
        # As in torch, the seed less the id is the same in all.
        self.lane, self.lanes, self.seed = lane, lanes, (seed >> 2) + lane
        self.own_dataset: Any = None
        self.has_asked = self.has_asked_for_count = self.has_asked_for_dataset = False
        #: Whether a `worker_init_fn` has had the data set, and so may have cut it down; or has had only the count.
        self.may_be_cut = self.may_be_in_globals = False
        self.positions = Positions([])

    @property
    def dataset(self) -> Any:
        self.has_asked_for_dataset = True
        return self.own_dataset

    @property
    def id(self) -> int:
        self.has_asked = True
        return self.lane

    @property
    def num_workers(self) -> int:
        self.has_asked = self.has_asked_for_count = True
        return self.lanes


class Opener:
    """Opens the lanes of a function."""

    #: Whether it is told of its lane through `get_worker_info()`, and whether it may never ask.
    has_info = may_be_whole = False
    was_given_one_lane = False

    def __init__(self, source: Any) -> None:
        self._source, pipelines = source, Pipelines(source)
        if any(map(is_split_by_rank, [source, *(one._distributed for one in pipelines.datasets)])):
            raise UsageError(
                "the data set gives each rank a part of the data, and Reknit shares the whole of it out itself. Leave "
                "out split_dataset_by_node, or give it a world size of 1"
            )
        #: What all workers must agree on.
        self.required = pipelines.required()
        self.maps_in_threads, self._selects = pipelines.maps_in_threads, pipelines.selects
        self.has_hugging_face = bool(pipelines.datasets)
        #: False if its `state_dict` is known to lose samples.
        self.can_seek = not pipelines.has_shuffle_buffer
        #: How many lanes it has at most, unless the program chooses.
        self.most_lanes = 1 if self._selects else sys.maxsize

    def check_lanes(self, lanes: int) -> None:
        """The program has chosen this many."""
        if self._selects and lanes > 1:
            warn_caller(
                f"Hugging Face divides the count of take() and skip() among the {lanes} lanes, so they choose other "
                "samples than in one process. Keep a held-out set apart by its files, or give both parts the same lanes"
            )

    def open(self, info: LaneInfo, epoch: int) -> Iterable[Any]:
        opened: Iterable[Any] = self._source(info.lane, info.lanes, epoch)
        return opened


class _TorchOpener(Opener):
    has_info = may_be_whole = True

    def __init__(self, dataset: Any, worker_init_fn: InitFunction, has_one_epoch: bool) -> None:
        super().__init__(dataset)
        self._worker_init_fn, self._epochs = worker_init_fn, EpochSetter(dataset, has_one_epoch)

    def open(self, info: LaneInfo, epoch: int) -> Iterable[Any]:
        info.positions.swap()
        info.own_dataset, info.positions = own_copy(self._source, info.lane > 0)
        dataset: Iterable[Any] = info.own_dataset
        Pipelines(dataset).pause_only_at_exit()
        self._epochs.set(dataset, epoch)
        if self._worker_init_fn is not None:
            self._initialise(self._worker_init_fn, info)
        return dataset

    def _initialise(self, worker_init_fn: Callable[[int], None], info: LaneInfo) -> None:
        before, info.has_asked_for_dataset = dict(vars(self._source)), False
        worker_init_fn(info.lane)
        if any(name not in before or before[name] is not value for name, value in vars(self._source).items()):
            raise UsageError(
                "worker_init_fn has changed the data set that was passed, and each lane reads a copy of that; have it "
                "change get_worker_info().dataset"
            )
        # Many look at the id only for a seed.
        info.has_asked = info.has_asked_for_count
        info.may_be_cut = info.has_asked_for_dataset and not self.was_given_one_lane
        info.may_be_in_globals = info.has_asked_for_count and not info.has_asked_for_dataset


class _HuggingFaceOpener(_TorchOpener):
    """It shares its shards out by itself if it is a torch data set too, as it is wherever torch is installed."""

    may_be_whole = False

    def __init__(self, dataset: Any, worker_init_fn: InitFunction, has_one_epoch: bool) -> None:
        super().__init__(dataset, worker_init_fn, has_one_epoch)
        self.has_info = derives_from(dataset, "torch", "IterableDataset")
        self.most_lanes = min(self.most_lanes, max(dataset.num_shards, 1))

    def open(self, info: LaneInfo, epoch: int) -> Iterable[Any]:
        dataset: Any = super().open(info, epoch)
        if not self.has_info and info.lane >= dataset.num_shards:
            return ()
        own: Any = dataset if self.has_info else dataset.shard(info.lanes, info.lane, contiguous=False)
        own.set_epoch(dataset.epoch)
        return own  # type: ignore[no-any-return]


def opener_of(source: Any, worker_init_fn: InitFunction, has_one_epoch: bool) -> Opener:
    if not is_iterable_dataset(source):
        return Opener(source)
    kind = _HuggingFaceOpener if derives_from(source, "datasets", "IterableDataset") else _TorchOpener
    return kind(source, worker_init_fn, has_one_epoch)
