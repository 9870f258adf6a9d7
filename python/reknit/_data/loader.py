"""Turning a micro-batch's indices into its data, here or ahead of time in loader processes."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from reknit import _device
from reknit._arrays.kinds import uses_torch
from reknit._data.schedule import Key, Share
from reknit._data.seeds import LOADING, seed_all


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

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self.collate = collate_fn
        if collate_fn is None and uses_torch() and not AheadLoader.imported_torch:
            from torch.utils.data import default_collate

            self.collate = default_collate

    def __getitem__(self, key: Key | None) -> Any:
        if key is None:
            return None
        samples, seed = key
        seed_all(seed ^ LOADING)
        several = getattr(self.dataset, "__getitems__", None)
        return (self.collate or _collate_arrays)(several(samples) if several else [self.dataset[i] for i in samples])


class Loader:
    """Loads each micro-batch when it is asked for."""

    def __init__(self, read: Callable[[Key], Any], pin_memory: bool) -> None:
        self._read = read
        self._pin_memory = pin_memory

    def load(self, share: Share, step: int, number: int, key: Key) -> Any:
        batch = self._read(key)
        return _device.pinned(batch) if self._pin_memory else batch

    def close(self) -> None:
        pass


def _unchanged(batch: Any) -> Any:
    return batch


def _end_on_parents_sigterm(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


def _start_process(worker_init_fn: Callable[[int], None] | None, parent: int, number: int) -> None:
    from torch.utils.data import get_worker_info

    # SIGTERM is blocked here. Sent to the whole process group it drains the worker, which needs its loaders till then.
    threading.Thread(target=_end_on_parents_sigterm, args=(parent,), daemon=True).start()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(number)


class _Forecast:
    """The micro-batches that come next if this worker's share stays as it is. It never ends."""

    def __init__(self) -> None:
        self.share: Share | None = None
        self.next = (0, 0)
        #: What has been handed out and not yet received, in order.
        self.ordered: deque[tuple[int, int] | None] = deque()

    def __iter__(self) -> Iterator[Key | None]:
        while True:
            step, number = self.next
            batch = None if self.share is None else self.share.micro_batch(step, number)
            if batch is None and self.share is not None:
                step, number = step + 1, self.share.of(step + 1).start
                batch = self.share.micro_batch(step, number)
            self.ordered.append(None if batch is None else (step, number))
            if batch is not None:
                self.next = step, number + 1
            yield batch


class AheadLoader(Loader):
    """Loads ahead in a DataLoader's processes. When a share changes, what was loaded for the old one is thrown away."""

    #: Whether torch is only here for its loader processes, in a program that expects NumPy arrays.
    imported_torch = False

    def __init__(self, batches: Batches, pin_memory: bool, options: dict[str, Any]) -> None:
        AheadLoader.imported_torch |= not uses_torch()
        import torch

        self._forecast = _Forecast()
        options["worker_init_fn"] = partial(_start_process, options["worker_init_fn"], os.getpid())
        loader = torch.utils.data.DataLoader(
            batches,  # type: ignore[arg-type, var-annotated]
            batch_size=None,
            sampler=self._forecast,
            collate_fn=_unchanged,
            pin_memory=pin_memory,
            generator=torch.Generator(),
            **options,
        )
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            self._results: Any = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def load(self, share: Share, step: int, number: int, key: Key) -> Any:
        forecast = self._forecast
        forecast.share = share
        if (step, number) not in forecast.ordered:
            forecast.next = step, number
        while forecast.ordered.popleft() != (step, number):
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
