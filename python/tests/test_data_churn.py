"""Every kind of data gives each sample once, and one worker's bits, through kills, a join and a resume."""

import importlib
import os
import random
from functools import partial

import pytest
import torch
from data_job import (
    SAMPLES,
    SHARDS,
    Asking,
    Indexed,
    NeverAsking,
    Seeking,
    epochs_of,
    hugging_face,
    open_lane,
    through_churn,
    train,
    undisturbed,
)
from harness import alone, assert_same, die, outcomes
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

import reknit
from reknit._data.streams.feeder import StreamFeeder


class Buckets:
    """Batches of varying size, and another number of them in each epoch. It counts the epochs itself."""

    def __init__(self):
        self.calls, self.order = 0, list(range(SAMPLES))

    def __iter__(self):
        self.calls += 1
        random.shuffle(self.order)
        start = 0
        while start < SAMPLES:
            size = random.randint(1, 3 + self.calls)
            yield self.order[start : start + size]
            start += size


def by_process():
    return torch.Generator().manual_seed(os.getpid())


def ramp(step):
    return min(6 + 2 * step, 14)


STREAMS = {
    "a function": lambda: (reknit.Stream(open_lane), {}),
    "more lanes than shards, in processes": lambda: (reknit.Stream(open_lane, lanes=9), {"num_workers": 2}),
    "seeking": lambda: (reknit.Stream(Seeking, lanes=3), {}),
    "seeking, in processes": lambda: (reknit.Stream(Seeking), {"num_workers": 1}),
    "a state that loses its buffer": lambda: (reknit.Stream(partial(Seeking, lossy=True), lanes=2), {}),
    "torch's": lambda: (Asking(), {}),
    "torch's, in processes": lambda: (reknit.Stream(Asking(), lanes=7), {"num_workers": 2}),
    "torch's that never asks": lambda: (NeverAsking(), {}),
    "torch's that never asks, in processes": lambda: (NeverAsking(), {"num_workers": 2}),
    "Hugging Face's": lambda: (hugging_face(buffer=0), {}),
    "Hugging Face's with a buffer, in processes": lambda: (hugging_face(buffer=8), {"num_workers": 1}),
}
INDEXED = {
    "a shuffle by shard": lambda: {"shuffle": reknit.ShardShuffle(map(len, SHARDS))},
    "a sampler": lambda: {"sampler": RandomSampler(range(SAMPLES), generator=by_process())},
    "a batch sampler": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(SAMPLES)), 3, False)},
    "a ramp": lambda: {"global_batch": ramp, "num_workers": 1},
    "a ramp with a shuffle by shard": lambda: {"global_batch": ramp, "shuffle": reknit.ShardShuffle(10, lanes=3)},
    "buckets": lambda: {"batch_sampler": Buckets(), "micro_batch": None, "num_workers": 1, "global_batch": 10},
}
OTHERS = {"a stream with a ramp": lambda: (reknit.Stream(Seeking, lanes=4), {"global_batch": ramp, "num_workers": 1})}
KINDS = STREAMS | OTHERS | {name: lambda make=make: (Indexed(), make()) for name, make in INDEXED.items()}


def history_through_churn(make, folder):
    def run(hook, checkpoints):
        data, options = make()
        return train(data, hook, checkpoints, **options)

    expected = undisturbed(run)
    for outcome in through_churn(run, folder):
        assert_same(outcome, expected)
    return expected[1]


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_once(kind, tmp_path):
    def measure():
        # It takes seconds, and starts a thread that the other tests' forks should not inherit.
        "Hugging Face" in kind and importlib.import_module("datasets")
        return history_through_churn(KINDS[kind], tmp_path)

    history = alone(measure)
    assert epochs_of(history) == [list(range(SAMPLES))] * 2
    sizes = [(step, len(ids)) for step, (_, ends_epoch, ids) in enumerate(history) if not ends_epoch]
    assert kind == "buckets" or all(size == (ramp(step) if "ramp" in kind else 12) for step, size in sizes)
    # Only that one has no shuffle at all.
    assert kind == "Hugging Face's" or history[0][2] != next(ids for epoch, _, ids in history if epoch == 1)


@pytest.mark.parametrize("method", ["serve", "_exchange", "_forecast"])
def test_an_owner_dies_after_a_vote_before_it_sends_its_samples_or_after_that(method, cluster):
    def program(rank):
        usual, calls = getattr(StreamFeeder, method), iter(range(3))
        if rank == 0:
            setattr(StreamFeeder, method, lambda *all: die() if next(calls, None) is None else usual(*all))
        return train(reknit.Stream(Seeking, lanes=2), num_workers=1)

    victim, *others = cluster.founders(3, program)
    victim.killed()
    assert_same(outcomes(others), [alone(lambda: program(1))] * 2)


def test_a_weighted_sampler(tmp_path):
    weights = [0.0] * 50 + [1.0] * 52 + [30.0]
    history = history_through_churn(lambda: (Indexed(), {"sampler": WeightedRandomSampler(weights, 110)}), tmp_path)
    first, second = epochs_of(history)
    assert len(first) == len(second) == 110 and first != second
    assert min(first + second) >= 50 and 50 < (first + second).count(102) < 110


def test_draws_with_replacement(tmp_path):
    history = history_through_churn(lambda: (Indexed(), {"replacement": True, "epochs": None, "steps": 20}), tmp_path)
    drawn = [number for _, _, ids in history for number in ids]
    assert len(drawn) == 240 and 80 < len(set(drawn)) < SAMPLES


@pytest.mark.parametrize("stream", [True, False])
def test_drop_last(stream, tmp_path):
    data = (reknit.Stream(Seeking), {}) if stream else (Indexed(), {"sampler": RandomSampler(range(SAMPLES))})
    history = history_through_churn(lambda: (data[0], data[1] | {"drop_last": True, "num_workers": 1}), tmp_path)
    assert [len(ids) for _, _, ids in history] == [12] * 16
    assert [len(set(ids)) for ids in epochs_of(history)] == [96, 96]


def test_an_endless_stream(tmp_path):
    def endless(lane, lanes, epoch):
        while True:
            yield from open_lane(lane % 2 * 3, 7, epoch)

    history = history_through_churn(lambda: (reknit.Stream(endless, 3), {"epochs": None, "steps": 20}), tmp_path)
    assert [(epoch, ends_epoch, len(ids)) for epoch, ends_epoch, ids in history] == [(0, False, 12)] * 20
