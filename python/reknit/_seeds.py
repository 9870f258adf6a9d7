"""Seeding the global random streams: Python's, NumPy's and torch's."""

import random
import sys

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
