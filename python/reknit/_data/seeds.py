"""Seeding the global random streams: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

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
