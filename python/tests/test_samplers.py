"""Samplers, ramps and Reknit's own orders."""

import multiprocessing
import random
import resource
from collections import Counter

import numpy as np
import pytest
import torch
from data_job import Indexed, train
from harness import alone, assert_same, die, outcomes, run
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler

import reknit
from reknit._data.loader import AheadLoader, Batches, Loading


def steps_of(data, *sizes, **options):
    """This worker's micro-batches in each step, once the loop's length has been checked."""
    loop, steps = reknit.join().steps(data, *sizes, **options), []
    for step in loop:
        steps.append(list(step))
        assert step.commit()
    assert ("global_batch" in options and "batch_sampler" in options) or len(loop) == len(steps)
    return steps


def test_a_batch_samplers_batches_are_micro_batches_or_without_a_global_batch_steps():
    batches = [[0], [1, 2, 3], [], [4, 5], [6, 7, 8, 9, 10], [11]]
    assert steps_of(12, global_batch=4, batch_sampler=batches, epochs=1) == [batches[:2], batches[3:5], [[11]]]
    del batches[2]
    cut = [[[0]], [[1, 2, 3]], [[4, 5]], [[6, 7, 8], [9, 10]], [[11]]]
    assert steps_of(12, micro_batch=3, batch_sampler=batches, epochs=1) == cut


def test_micro_batches_of_varying_size_give_plain_pytorchs_gradient():
    x = torch.linspace(-1, 1, 24, dtype=torch.float64).reshape(12, 2)
    batches = [[3], [0, 7, 2], [5, 1], [4, 6, 8, 9, 10], [11]]

    def program(_):
        weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
        for step in reknit.join({"weight": weight}).steps(x, 12, batch_sampler=batches, epochs=1):
            for batch in step:
                (batch @ weight).exp().mean().backward()
            assert step.commit()
        return weight.grad

    assert_same(run(3, program), [(x * x.sum(1, keepdim=True).exp()).mean(0)] * 3, 1e-12)


@pytest.mark.parametrize("drop_last", [False, True])
def test_lengths(drop_last):
    options = {"epochs": 3, "drop_last": drop_last}
    steps_of(50, lambda step: 3 + 2 * step, **options)
    steps_of(50, lambda step: 3 + 2 * step, replacement=True, **options)
    steps_of(50, 8, sampler=SubsetRandomSampler(range(21)), **options)
    for drops in True, False:
        steps_of(50, 8, batch_sampler=BatchSampler(SequentialSampler(range(50)), 3, drops), **options)


@pytest.mark.parametrize("order", [{}, {"replacement": True}, {"shuffle": reknit.ShardShuffle(9)}])
def test_a_ramp_that_is_flat_gives_the_bits_of_a_number(order):
    assert_same(
        alone(lambda: train(Indexed(), global_batch=lambda _: 12, **order)), alone(lambda: train(Indexed(), **order))
    )


def test_a_resumed_job_goes_on_from_its_position_with_another_ramp(tmp_path):
    def until(steps, ramp):
        return train(Indexed(), checkpoints=tmp_path, global_batch=ramp, epochs=None, steps=steps, shuffle=False)[1]

    alone(lambda: until(3, lambda step: 2 + step))
    assert [ids for _, _, ids in alone(lambda: until(4, lambda _: 2))] == [[0, 1], [2, 3, 4], [5, 6, 7, 8], [9, 10]]


class Own:
    """It has generators of every kind, none of them seeded."""

    def __init__(self):
        self.generators = self.first, self.second, self.third = (
            random.Random(),
            np.random.default_rng(),
            np.random.RandomState(),
        )
        self.epochs = []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epochs.append(self.epoch)
        draws = [random.random, np.random.rand, lambda: torch.rand(()).item(), *(one.random for one in self.generators)]
        return iter(sorted(range(30), key=lambda _: sum(draw() for draw in draws)))

    def __len__(self):
        return 30


def test_every_worker_gets_the_same_order_and_set_epoch_counts_on_from_the_programs():
    def program(rank):
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
        job, sampler, seen = reknit.join(), Own(), []
        sampler.set_epoch(5)
        for epochs in 2, 1:
            for step in job.steps(30, 30, 10, sampler=sampler, epochs=epochs):
                seen.append(list(step))
                assert step.commit()
        return seen, sampler.epochs

    workers = run(3, program)
    orders = [[number for seen, _ in workers for number in seen[epoch][0]] for epoch in range(3)]
    assert all(sorted(order) == list(range(30)) for order in orders) and len(set(map(tuple, orders))) == 3
    assert [epochs for _, epochs in workers] == [[5, 6, 5]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda rank: {"global_batch": 4, "sampler": [0, 1, 2, 3, 4 + rank]},
            "gives w1 another order than w0 in step 1",
        ),
        (lambda rank: {"global_batch": lambda step: 2 + rank * step}, "global batch of step 1 is 2 on w0, and 3 on w1"),
    ],
)
def test_members_that_differ_are_told(options, message):
    def program(rank):
        with pytest.raises(reknit.MismatchError, match=message):
            steps_of(8, epochs=1, **options(rank))

    run(2, program)


def test_a_samplers_other_attributes_do_not_change_its_generators_seed():
    def order(**others):
        sampler = RandomSampler(range(30), generator=torch.Generator())
        sampler.__dict__ = others | sampler.__dict__
        return steps_of(30, 30, sampler=sampler, epochs=1)

    assert order() == order(added_by_a_later_version=1)


def test_a_joiner_with_another_order_fails_alone(cluster):
    def program(rank):
        job, order = reknit.join(), list(range(20))[:: -1 if rank == 2 else 1]
        for step in job.steps(20, 4, 2, sampler=order, epochs=1):
            list(step)
            if (rank, step.index) == (1, 2):
                die()
            step.commit()
        return step.index

    first, second = cluster.founders(2, program, least=2)
    second.killed()
    assert "another order than the job has had, in epoch 0 before position 8" in cluster.fork(2, program, 2, 2).outcome(
        1
    )
    assert outcomes([first, cluster.fork(3, program, 2, 2)]) == [4, 4]


def test_loader_processes_stop_loading_a_share_that_has_shrunk():
    class Counting:
        loads = multiprocessing.Value("i")

        def __getitem__(self, index):
            with self.loads.get_lock():
                self.loads.value += 1
            return index

    def program():
        loader = AheadLoader(Batches(Counting(), list), Loading(None, False, 2, None, None, None, 0))
        for index in [0, *range(2, 200, 2)]:
            stride = 2 if index else 1
            later = [([one], one) for one in range(index + stride, 200, stride)]
            assert loader.load(([index], index), later.__iter__) == [index]
        return Counting.loads.value

    assert alone(program) < 110


def test_a_shuffle_by_shard_has_one_worker_read_each_shard_in_one_stretch():
    workers = run(2, lambda _: steps_of(4000, 16, 4, shuffle=reknit.ShardShuffle(50), epochs=1))
    visits = Counter()
    for steps in workers:
        for slot in range(2):
            numbers = [number for batches in steps for number in batches[slot]]
            assert numbers[:50] != sorted(numbers[:50])
            visits.update(b // 50 for a, b in zip([-1, *numbers], numbers, strict=False) if a // 50 != b // 50)
    assert visits == Counter(range(80)) and list(visits) != sorted(visits)


@pytest.mark.parametrize("order", [{"replacement": True}, {"shuffle": reknit.ShardShuffle(100_000)}])
def test_ten_billion_samples_need_no_list(order):
    def program():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        batches = steps_of(10**10, lambda step: 64 + step, steps=3, **order)[2]
        return max(map(max, batches)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    highest, kibibytes = alone(program)
    assert 2**31 < highest < 10**10 and kibibytes < 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": DistributedSampler(range(8), 1, 0)}, "Leave the DistributedSampler out"),
        ({"batch_sampler": BatchSampler(DistributedSampler(range(8), 2, 0), 2, False)}, "Leave the DistributedSampler"),
        ({"sampler": iter(range(8))}, "iterable again in each epoch"),
        ({"sampler": [1], "batch_sampler": [[1]]}, "choose one"),
        ({"sampler": RandomSampler(range(8)), "replacement": True}, "choose one"),
        ({"replacement": True, "shuffle": False}, "choose one"),
        ({"sampler": []}, "the sampler is empty"),
        ({"sampler": [1], "drop_last": True}, "drop_last leaves nothing"),
        ({"sampler": [1], "global_batch": None}, "needs a global batch"),
        ({"batch_sampler": [1, 2]}, "must give lists of indices"),
        ({"shuffle": reknit.ShardShuffle([4, 3])}, "the shards have 7 samples together, and the data set has 8"),
        ({"global_batch": lambda step: 2 - step * 2}, r"global_batch\(1\) must be a whole number of 1 or more"),
        ({"global_batch": lambda step: 2.5}, r"global_batch\(0\) must be a whole number"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(reknit.UsageError, match=message):
        steps_of(8, **{"global_batch": 4, "epochs": 1} | options)
