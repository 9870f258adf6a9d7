"""How a torch `IterableDataset` is shared out among lanes."""

import mmap
import os
import random
import threading
import warnings
from functools import cache, partial

import numpy as np
import pytest
import torch
from harness import Fork, alone, assert_same, run
from stream_job import Log, Strided, flat, own_batches
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

import reknit


class Split(IterableDataset):
    """Torch's own example of sharing out in a `worker_init_fn`."""

    def __init__(self, start, end):
        self.start, self.end, self.lock = start, end, threading.Lock()

    def __iter__(self):
        return iter(range(self.start, self.end))


def split(number):
    info = get_worker_info()
    size = -(-(info.dataset.end - info.dataset.start) // info.num_workers)
    info.dataset.start += number * size
    info.dataset.end = min(info.dataset.end, info.dataset.start + size)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("data", "init", "second"),
    [
        (Split(0, 50), split, [13, 14, 15]),
        (Split(0, 50), lambda _: random.seed(get_worker_info().id), [3, 4, 5]),
        (Strided(0, 50), None, [1, 5, 9]),
        (ChainDataset([Split(0, 20), Strided(20, 50)]), None, [3, 4, 5]),
    ],
)
def test_a_torch_data_set_has_lanes_only_if_it_asks(data, init, second, num_workers):
    steps = alone(lambda: (own_batches(data, num_workers=num_workers, worker_init_fn=init), get_worker_info()))
    assert sorted(flat(steps[0])) == list(range(50)) and steps[0][0][1] == second and steps[1] is None


def test_a_lambda_over_self_follows_the_lanes_copy():
    class Closing(Split):
        def __init__(self):
            super().__init__(0, 50)
            self.numbers = lambda: range(self.start, self.end)

        def __iter__(self):
            return iter(self.numbers())

    assert sorted(flat(alone(lambda: own_batches(Closing(), worker_init_fn=split)))) == list(range(50))


def test_a_lane_that_is_kept_in_a_cache_a_global_or_a_thread_is_named(capfd):
    class Calling(IterableDataset):
        def __init__(self, function):
            self.function = function

        def __iter__(self):
            return iter(self.function())

    def own():
        return range(get_worker_info().id, 40, get_worker_info().num_workers)

    def with_thread():
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return own()

    assert "and not for this one" in Fork(partial(own_batches, Calling(cache(own)))).outcome(1)
    kept = []
    alone(lambda: own_batches(Calling(lambda: kept[-1]), worker_init_fn=lambda _: kept.append(own())))
    assert capfd.readouterr().err.count("reads get_worker_info().num_workers and not dataset") == 1
    alone(lambda: own_batches(Calling(with_thread)))
    assert capfd.readouterr().err.count("has started a thread") == 1


def test_a_worker_init_fn_that_would_lose_samples_is_refused():
    data = Split(0, 50)

    def by_own_count(number):
        get_worker_info().dataset.start, get_worker_info().dataset.end = 25 * number, 25 * number + 25

    def on_the_original(number):
        data.end = 50 // get_worker_info().num_workers

    for init, message in (by_own_count, "take the number of parts from there"), (on_the_original, "reads a copy"):
        assert message in Fork(partial(own_batches, data, worker_init_fn=init)).outcome(1)
    assert flat(alone(lambda: own_batches(reknit.Stream(data, 1), worker_init_fn=by_own_count))) == list(range(25))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_lane_has_its_own_position_in_a_memory_map(num_workers):
    class Mapped(IterableDataset):
        def __init__(self):
            self.bytes = mmap.mmap(-1, 48)
            self.bytes[:] = bytes(range(48))

        def __iter__(self):
            size = 48 // get_worker_info().num_workers
            end = size * (get_worker_info().id + 1)
            self.bytes.seek(end - size, os.SEEK_CUR)
            while self.bytes.tell() < end:
                yield self.bytes.read_byte()

    steps = alone(lambda: own_batches(Mapped(), epochs=2, num_workers=num_workers))
    assert sorted(flat(steps)) == sorted([*range(48)] * 2)


def test_the_seed_less_the_id_is_the_same_in_all_lanes():
    class Shuffled(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return iter(random.Random(info.seed - info.id).sample(range(50), 50)[info.id :: info.num_workers])

    assert sorted(flat(alone(lambda: own_batches(Shuffled())))) == list(range(50))


def test_one_that_never_asks_is_opened_once_an_epoch(tmp_path):
    log = Log(tmp_path / "log")

    class Plain(IterableDataset):
        def __iter__(self):
            log.add("opened")
            return iter(range(30))

    assert sorted(flat(*run(3, lambda _: own_batches(Plain(), epochs=2)))) == sorted([*range(30)] * 2)
    assert len(log.lines()) == 2


def test_a_data_set_that_asks_only_for_its_id_gets_a_warning(capfd):
    class Seeded(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng(get_worker_info().id).permutation(9))

    alone(lambda: own_batches(Seeded()))
    assert capfd.readouterr().err.count("reads get_worker_info().id and not num_workers") == 1


def test_lanes_are_a_data_loaders_workers():
    class Seeded(IterableDataset):
        def __iter__(self):
            torch.manual_seed(get_worker_info().id), np.random.seed(get_worker_info().id)
            return ({"x": torch.randn(2), "y": np.random.randn()} for _ in range(9))

    def plainly():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(DataLoader(Seeded(), 3, num_workers=4))

    steps = alone(lambda: own_batches(Seeded(), collate_fn=None))
    assert_same([batch for batches in steps.values() for batch in batches], alone(plainly))
