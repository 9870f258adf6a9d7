"""Calls that a step's plan covers, on the fake GPU: they are launched before their members have met."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from harness import Cluster, assert_same, eventually, outcomes, run

import reknit


def rows(rank, count):
    return torch.arange(count * 3.0).view(count, 3) + 1000 * rank


def rounds(job):
    return job._membership.counters()["rounds_before_launch"]


@pytest.mark.parametrize("concat", [None, 0])
@pytest.mark.parametrize("background", [False, True])
def test_a_gather_of_declared_tensors_is_launched_at_once_and_a_changed_shape_is_still_right(
    cluster, double, concat, background
):
    # The rows of rank 1 in each step.
    counts = [2, 2, 2, 5, 5, 5, 0, 7, 1, 1, 1]

    def program(rank):
        double.install(rank)
        job, late = reknit.join(), []
        job.world.declare("x", rows(rank, counts[0] if rank == 1 else rank))
        for step in job.steps(steps=len(counts)):
            expected, before = [rows(0, 0), rows(1, counts[step.index]), rows(2, 2)], rounds(job)
            got = job.world.all_gather(expected[rank], name="x", concat=concat, async_op=background)
            got = got.wait() if background else got
            assert_same(list(got) if concat is None else got, expected if concat is None else torch.cat(expected))
            late.append(rounds(job) > before)
            assert step.commit()
        return late

    # The first makes the communicator. After a wrong guess, there is no other until the shape has held for a step.
    late = [True, False, False, False, True, False, False, True, True, True, False]
    assert outcomes(cluster.founders(3, program))[0] == late
    assert cluster.aborts() == 0


@pytest.mark.parametrize("stray", ["name", "verb", "dtype", "host", "none"])
def test_a_member_that_makes_another_call_gets_everyone_a_mismatch(double, stray):
    def program(rank):
        double.install(rank)
        job, x, commits = reknit.join(), rows(rank, 4), []
        world = job.world
        instead = {
            "name": lambda: world.all_gather(x, name="y"),
            "verb": lambda: world.all_reduce(x),
            "dtype": lambda: world.all_gather(x.long(), name="x"),
            "host": world.barrier,
            "none": lambda: None,
        }
        with pytest.raises(reknit.MismatchError):
            for step in job.steps(steps=5):
                if (step.index, rank) == (3, 1):
                    instead[stray]()
                else:
                    world.all_gather(x, name="x"), world.all_gather(x, name="y")
                commits.append(bool(step.commit()))
        return commits

    assert run(3, program) == [[True] * 3] * 3


def test_a_mismatch_that_is_caught_commits_no_garbage(double):
    def program(rank):
        double.install(rank)
        job, kept = reknit.join(), []
        for step in job.steps(steps=5):
            with step:
                first = job.world.all_gather(rows(rank, 4) + step.index, name="x", concat=0)
                if step.index == 3:
                    with pytest.raises(reknit.MismatchError):
                        job.world.all_gather(rows(rank, 4), name="y" if rank else "x")
                second = job.world.all_gather(rows(rank, 4) - step.index, name="y", concat=0)
            if step.commit():
                kept.append((first.clone(), second.clone()))
        return kept

    whole = torch.cat([rows(rank, 4) for rank in range(3)])
    assert_same(run(3, program), [[(whole + index, whole - index) for index in range(5)]] * 3)


def test_groups_that_share_a_communicator_may_start_their_gathers_in_different_orders(double):
    def program(rank):
        double.install(rank)
        job, kept = reknit.join(), []
        groups = {1: job.world, -1: job.group("other", ["w0", "w1", "w2"])}
        for step in job.steps(steps=30):
            with step:
                handles = {
                    sign: groups[sign].all_gather(sign * rows(rank, 4) + step.index, name="x", concat=0, async_op=True)
                    for sign in sorted(groups, reverse=rank == step.index % 3)
                }
                got = [handles[sign].wait() for sign in groups]
            if step.commit():
                kept.append([x.clone() for x in got])
        return kept

    whole = torch.cat([rows(rank, 4) for rank in range(3)])
    assert_same(run(3, program), [[[whole + index, index - whole] for index in range(30)]] * 3)


def test_a_call_that_waits_for_one_members_driver_holds_up_no_other_launch(double):
    def program(rank):
        cuda, is_allocating, has_summed = double.install(rank), threading.Event(), threading.Event()
        job, new_storage = reknit.join(), cuda.new_storage

        def allocate(*arguments):
            if threading.current_thread() is not threading.main_thread():
                is_allocating.set()
                # A thread that loads a kernel would hold the driver's lock until the sum has left the GPU.
                if rank == 0:
                    has_summed.wait()
            return new_storage(*arguments)

        cuda.new_storage = allocate
        gathering = job.group("other", ["w0", "w1", "w2"]).all_gather(rows(rank, rank + 1), concat=0, async_op=True)
        is_allocating.wait()
        total = job.world.all_reduce(torch.ones(4))
        has_summed.set()
        return total.clone(), gathering.wait().clone()

    expected = torch.full((4,), 3.0), torch.cat([rows(rank, rank + 1) for rank in range(3)])
    assert_same(run(3, program), [expected] * 3)


def has_a_communicator():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_text().strip())
    return "reknit-keeper" in names


def test_a_launch_that_nobody_matches_is_given_up_while_its_program_waits_for_the_device(double, tmp_path):
    freed = tmp_path / "freed"

    def program(rank):
        # On one host, rank 0's abort would not return before rank 1 has disconnected.
        os.environ["NCCL_HOSTID"] = str(rank)
        double.install(rank)
        job, attempts = reknit.join(), []
        for step in job.steps(steps=4):
            attempts.append(step.index)
            with step:
                if (rank, attempts) == (1, [0, 1, 2, 3]):
                    eventually(freed.exists)
                handle = job.world.all_gather(rows(rank, 4), name="x", concat=0, async_op=True)
                if (rank, attempts) == (0, [0, 1, 2, 3]):
                    eventually(lambda: not has_a_communicator())
                    freed.touch()
                got = handle.wait()
            step.commit()
        return attempts, got.clone()

    with Cluster("--timeout=2s") as cluster:
        expected = ([0, 1, 2, 3, 3], torch.cat([rows(0, 4), rows(1, 4)]))
        assert_same(outcomes(cluster.founders(2, program)), [expected] * 2)


def test_a_subgroups_call_after_buckets_that_only_some_members_launched_early_loses_no_attempt(
    cluster, double, small_buckets
):
    def program(rank):
        double.install(rank)
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(6)))
        job = reknit.join(state={"model": model})
        pair = job.group("pair", ["w1", "w2"])
        for step in job.steps(3, global_batch=3, micro_batch=1, steps=8):
            # Work in the background makes w2 launch its buckets late. This ends only after w1 has launched its own.
            handle = pair.barrier(async_op=True) if rank == 2 else None
            for _ in step:
                model(torch.ones(16)).sum().backward()
            handle = pair.barrier(async_op=True) if rank == 1 else handle
            total = pair.all_reduce(rows(rank, 1))
            if rank:
                handle.wait()
                assert_same(total, rows(1, 1) + rows(2, 1))
            assert step.commit()
            model.zero_grad()

    outcomes(cluster.founders(3, program))
