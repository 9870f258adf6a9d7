"""Turning a micro-batch's indices into its data, here or ahead of time in loader processes."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from reknit import _device, _native
from reknit._arrays.kinds import uses_torch
from reknit._data.seeds import LOADING, seed_all

Collate = Callable[[list[Any]], Any]
#: A micro-batch's samples, and its seed or one for each sample.
Key = tuple[list[Any], int | list[int]]


class Loading(NamedTuple):
    """How micro-batches are loaded. The options are a DataLoader's."""

    collate_fn: Collate | None
    pin_memory: bool
    num_workers: int
    prefetch_factor: int | None
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    timeout: float

    def collator(self) -> Collate:
        if self.collate_fn is None and uses_torch() and not AheadLoader.imported_torch:
            from torch.utils.data import default_collate

            return default_collate
        return self.collate_fn or _collate_arrays

    def placed(self, batch: Any) -> Any:
        return _device.pinned(batch) if self.pin_memory else batch


def _collate_arrays(samples: list[Any]) -> Any:
    """What stands in for torch's default where a program uses NumPy alone."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _collate_arrays([sample[key] for sample in samples]) for key in first}
    if isinstance(first, list | tuple):
        return [_collate_arrays(list(column)) for column in zip(*samples, strict=True)]
    return np.stack(samples) if isinstance(first, np.ndarray | np.generic | int | float) else samples


class Batches:
    """A data set of whole micro-batches. Its transforms draw the same numbers in whichever process they run."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self.dataset, self._collate = dataset, collate

    def _read(self, samples: list[Any], seed: int) -> list[Any]:
        seed_all(seed ^ LOADING)
        several = getattr(self.dataset, "__getitems__", None)
        return several(samples) if several else [self.dataset[i] for i in samples]

    def __getitem__(self, key: Key | None) -> Any:
        if key is None:
            return None
        samples, seed = key
        if isinstance(seed, int):
            return self._collate(self._read(samples, seed))
        return self._collate([self._read([i], own)[0] for i, own in zip(samples, seed, strict=True)])


class Loader:
    """Loads each micro-batch when it is asked for."""

    def __init__(self, read: Callable[[Key], Any]) -> None:
        self._read = read

    def load(self, key: Key, following: Callable[[], Iterator[Key]]) -> Any:
        """`following` gives the micro-batches that probably come after this one."""
        return self._read(key)

    def close(self) -> None:
        pass


def _unchanged(batch: Any) -> Any:
    return batch


def _end_on_parents_sigterm(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


@contextmanager
def starting_processes() -> Iterator[None]:
    """Blocks SIGTERM in loader processes. Sent to the whole process group it drains the worker, which needs them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_parents_sigterm(parent: int) -> None:
    threading.Thread(target=_end_on_parents_sigterm, args=(parent,), daemon=True).start()


def _start_process(worker_init_fn: Callable[[int], None] | None, parent: int, number: int) -> None:
    from torch.utils.data import get_worker_info

    obey_parents_sigterm(parent)
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(number)


class _Forecast:
    """The micro-batches that are expected next, and then None without end."""

    def __init__(self) -> None:
        self.keys: Iterator[Key] = iter(())
        #: What has been handed out and not yet received, in order.
        self.ordered: deque[Key | None] = deque()

    def __iter__(self) -> Iterator[Key | None]:
        while True:
            self.ordered.append(next(self.keys, None))
            yield self.ordered[-1]


def _is_same(key: Key, other: Key | None) -> bool:
    return other is not None and key[1] == other[1] and _native.digest(0, key[0]) == _native.digest(0, other[0])


class AheadLoader(Loader):
    """Loads ahead in a DataLoader's processes. When a share changes, what was loaded for the old one is thrown away."""

    #: Whether torch is only here for its loader processes, in a program that expects NumPy arrays.
    imported_torch = False

    def __init__(self, batches: Batches, loading: Loading) -> None:
        AheadLoader.imported_torch |= not uses_torch()
        import torch

        self._forecast = _Forecast()
        start = partial(_start_process, loading.worker_init_fn, os.getpid())
        loader = torch.utils.data.DataLoader(
            batches,  # type: ignore[arg-type, var-annotated]
            batch_size=None,
            sampler=self._forecast,
            generator=torch.Generator(),
            **loading._replace(collate_fn=_unchanged, worker_init_fn=start)._asdict(),
        )
        with starting_processes():
            self._results: Any = iter(loader)

    def load(self, key: Key, following: Callable[[], Iterator[Key]]) -> Any:
        forecast = self._forecast
        if not _is_same(key, forecast.ordered[0]):
            ordered = list(forecast.ordered)
            kept = ordered[next((at for at, other in enumerate(ordered) if _is_same(key, other)), len(ordered)) :]
            forecast.keys = (
                one for one in chain([key], following()) if not any(_is_same(one, other) for other in kept)
            )
        while not _is_same(key, forecast.ordered.popleft()):
            # This batch is discarded. If it has a bad sample, the worker that now has the batch raises the error.
            waiting = len(forecast.ordered)
            try:
                next(self._results)
            except Exception:
                if len(forecast.ordered) == waiting:
                    raise
        return next(self._results)

    def close(self) -> None:
        results, self._results = self._results, None
        with suppress(AttributeError):
            results._shutdown_workers()
