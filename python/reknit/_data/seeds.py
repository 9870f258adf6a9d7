"""Seeding the global random streams: Python's, NumPy's and torch's."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from reknit import _device

#: One seed makes several streams. Each constant is mixed into the seed of one of them.
LOADING = 0x9E3779B97F4A7C15
AFTER_BATCHES = 0xBF58476D1CE4E5B9
_ODD = 0x9E3779B97F4A7C15


def seed_of_batch(seed: int, start: int) -> int:
    """The seed of the batch of a map that begins at the sample `start`, or of the lane with that number."""
    return ((seed + 1) * _ODD + start) * _ODD % 2**64


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    # Directly, because `torch.manual_seed` takes fifty times as long.
    for generator in _device.generators():
        generator.manual_seed(seed)


def host_streams() -> list[Any]:
    """The states of the global streams on the host."""
    name, key, *rest = np.random.get_state()
    # NumPy loads a list four times as fast as an array.
    numpys = name, key.tolist(), *rest
    return [random.getstate(), numpys, *(one.get_state().numpy().tobytes() for one in _device.generators()[:1])]


def set_host_streams(states: list[Any]) -> None:
    """Those that are None are left alone."""
    pythons, numpys, *torchs = states
    if pythons is not None:
        random.setstate(pythons)
    if numpys is not None:
        np.random.set_state(numpys)
    for generator, state in zip(_device.generators(), filter(None, torchs), strict=False):
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))


class OwnStreams:
    """Global streams for a reader or a sampler that draws now and then, as if it had a process to itself.

    The streams are not put back after `with`, since whatever runs next is seeded.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] | None = None

    def __enter__(self) -> None:
        if self._states is None:
            seed_all(self._seed)
        else:
            set_host_streams(self._states)

    def __exit__(self, *_: object) -> None:
        self._states = host_streams()


@contextmanager
def kept_streams() -> Iterator[None]:
    """Puts back what `seed_all` changes."""
    generators = _device.generators()
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), [one.get_state() for one in generators]
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, state in zip(generators, torchs, strict=True):
            generator.set_state(state)
