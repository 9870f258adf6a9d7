"""Seeding the global random streams: Python's, NumPy's and torch's."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

#: One seed makes several streams. Each constant is mixed into the seed of one of them.
LOADING = 0x9E3779B97F4A7C15
AFTER_BATCHES = 0xBF58476D1CE4E5B9


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    # Directly, because `torch.manual_seed` takes fifty times as long.
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


@contextmanager
def kept_streams() -> Iterator[None]:
    """Puts back what `seed_all` changes."""
    generators = []
    if (torch := sys.modules.get("torch")) is not None:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), [one.get_state() for one in generators]
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, state in zip(generators, torchs, strict=True):
            generator.set_state(state)
