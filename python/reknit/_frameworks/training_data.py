"""A framework's training DataLoader as the data of a loop. Each of its batches is a micro-batch."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from reknit import _native
from reknit._data.batching import Batching, Settings, is_split_by_rank
from reknit._data.indexed import IndexedFeeder
from reknit._data.loader import Loading
from reknit._data.orders import CursorOrder
from reknit._data.samplers import SamplerEpochs, with_inner
from reknit._data.schedule import Cut, Feeder, Schedule, Sharing
from reknit._data.sources import Indexed, Streamed
from reknit._data.streams.feeder import StreamFeeder
from reknit._data.streams.kinds import Stream
from reknit._errors import UsageError


class Position(NamedTuple):
    """Where a loop stands between two steps."""

    step: int
    epoch: int
    #: How many of the epoch's micro-batches come before, and a stream's cursors if they are known.
    batches: int
    cursors: bytes | None = None


def plain_loader(loader: Any) -> Any:
    """The DataLoader that gives `loader`'s batches, or None if its parts do not say what those are."""
    loader = getattr(loader, "base_dataloader", loader)
    if isinstance(loader, Sequence):
        return DataLoader(loader, batch_size=None, collate_fn=_itself)  # type: ignore[arg-type]
    is_plain = type(loader).__iter__ is DataLoader.__iter__ or type(loader).__name__ == "StatefulDataLoader"
    return loader if isinstance(loader, DataLoader) and is_plain else None


def _itself(batch: Any) -> Any:
    return batch


def _collate_only(collate: Any, samples: list[Any]) -> Any:
    return collate(samples[0])


def batches_of(loader: Any) -> Iterable[list[Any]]:
    """The indices of each batch of a DataLoader over an indexed data set."""
    return BatchSampler(loader.sampler, 1, False) if loader.batch_sampler is None else loader.batch_sampler


def loading_of(loader: Any) -> Loading:
    collate = loader.collate_fn if loader.batch_sampler is not None else partial(_collate_only, loader.collate_fn)
    processes = loader.num_workers, loader.prefetch_factor, loader.worker_init_fn, loader.multiprocessing_context
    return Loading(collate, loader.pin_memory, *processes, loader.timeout)


class _First:
    """The first batches of a batch sampler."""

    def __init__(self, batch_sampler: Iterable[list[Any]], count: int | None) -> None:
        self.batch_sampler, self._count = batch_sampler, count

    def __iter__(self) -> Iterator[list[Any]]:
        return islice(self.batch_sampler, self._count)


def _first_samples(dataset: Any, count: int, lane: int, lanes: int, epoch: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return islice(dataset, count)


class _FullBatches(StreamFeeder):
    """Only an epoch's last micro-batch is short, as a DataLoader's is, and `drop_last` leaves out only that."""

    def _demand(self, step: int) -> tuple[int, int, int | None]:
        batching = self._batching
        return batching.wanted(step), batching.most, batching.most if batching.drop_last else None

    def _cut(self, sharing: Sharing, samples: int) -> Cut:
        size = self._batching.most
        kept = samples - samples % size if self._batching.drop_last and samples > size else samples
        return sharing.cut(kept, size, [(start, min(start + size, kept)) for start in range(0, kept, size)])


class TrainingData:
    def __init__(self, given: Any) -> None:
        if (loader := plain_loader(given)) is None:
            raise UsageError(
                f"Reknit cannot share out the batches of a {type(given).__name__}. Train on one DataLoader, whose "
                "class has no __iter__ of its own; an IterableDataset in it may read anything"
            )
        self._loader, self.dataset = loader, loader.dataset
        self.is_stream, self.has_processes = isinstance(loader.dataset, IterableDataset), loader.num_workers > 0
        #: The samples of a full batch, if they are known.
        self.batch_size: int | None = getattr(loader.batch_sampler, "batch_size", None)
        self._epochs: SamplerEpochs | None = None
        for sampler in filter(is_split_by_rank, with_inner(batches_of(loader))):
            raise UsageError(
                f"a {type(sampler).__name__} gives each rank a part of the data, and Reknit shares the whole of it "
                "out itself. Use a sampler over the whole data set"
            )

    def open(
        self, per_step: int, limit: int | None, steps: int | None, epochs: int | None, seed: int
    ) -> tuple[Settings, Feeder]:
        """A step has `per_step` of the loader's batches, and an epoch at most `limit`."""
        loader, size = self._loader, self.batch_size or 1
        if not self.is_stream:
            first = _First(batches_of(loader), limit)
            batching = Batching(per_step, None, epochs, steps, False, False, False, None, first).checked()
            required = {"batch size": str(self.batch_size), "batches in an epoch": str(limit)}
            self._epochs = SamplerEpochs(batching, counts_batches=True)
            feeder = IndexedFeeder(
                CursorOrder(self._epochs, batching), Indexed(self.dataset, 0).loader(loading_of(loader)), size
            )
            return Settings(batching.numbers() | {"streamed": True, "lanes": 1, "seed": seed}, required), feeder
        stream = (
            Stream(self.dataset) if limit is None else Stream(partial(_first_samples, self.dataset, limit * size), 1)
        )
        batching = Batching(per_step * size, size, epochs, steps, False, False, loader.drop_last, None, None).checked()
        source = Streamed(stream)
        settings, readers = source.settings(batching), source.readers(loading_of(loader), has_one_epoch=False)
        settings.numbers["seed"] = seed
        return settings, _FullBatches(readers, batching, settings.numbers["lanes"], source.may_be_whole)

    def start_at(self, position: Position, cursors: _native.Rounds, schedule: Schedule) -> None:
        step, epoch, batches, saved = position
        if self._epochs is None:
            if saved is None and batches:
                raise UsageError(
                    "the checkpoint was written without Reknit in the middle of an epoch, so it does not say how far "
                    "the stream has come. Resume from the end of an epoch, or with Trainer's ignore_data_skip=True"
                )
            return cursors.start_at((step, epoch, 0, 0), saved)
        if (digest := self._epochs.digest_at(schedule, epoch, batches)) is None:
            raise UsageError(f"the checkpoint has come to batch {batches} of an epoch, and this loader has fewer")
        cursors.start_at((step, epoch, batches, digest), None)
