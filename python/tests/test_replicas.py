"""Replicas against plain PyTorch, and against one replica while ranks die and replicas join."""

import functools
import os
import signal

import pytest
from harness import assert_same, die, eventually
from machines import Machines, first_time, name, run_replicas
from replica_job import LAYOUTS, assert_close, own_rank, size_of, train, train_plainly

POINTS = ["begin", "forward", "backward", "pass", "commit", "update", "end"]
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@functools.cache
def one_replica(layout, steps):
    first, *others = run_replicas(lambda: train(layout, steps, exact=True), size_of(layout), size_of(layout))
    assert_same(others, [first] * (size_of(layout) - 1))
    return first


@every_layout
def test_one_replica_gives_the_result_of_one_process(layout):
    assert_close(one_replica(layout, 30), train_plainly(30))


@pytest.mark.parametrize(("layout", "replicas"), [((2, None), 3), ((3, None), 2), ((1, 2), 2), ((1, None), 2)])
def test_several_replicas_give_it_without_exact_mode(layout, replicas):
    results = run_replicas(lambda: train(layout, 7), replicas * size_of(layout), size_of(layout))
    assert_close(results, [train_plainly(7)] * replicas * size_of(layout))


@every_layout
def test_the_bits_stay_through_a_kill_of_any_rank_at_any_point(layout, cluster, tmp_path):
    size = size_of(layout)
    # Each point has its turn on two ranks. The job pauses for the replica, so each kill is followed by a join.
    kills = {2 * turn + 1: (point, turn % size) for turn, point in enumerate(POINTS * 2)}

    def at(point, step):
        is_due = kills.get(step.index) == (point, own_rank()) and name().startswith("b")
        if is_due and first_time(tmp_path, step.index):
            die()

    with Machines(cluster, lambda: train(layout, 30, exact=True, at=at)) as machines:
        commands = [machines.start(one, size, size, f"--min-workers {2 * size} --restarts 14") for one in "ab"]
        for command in commands:
            command.wait()
        happened = len(list(tmp_path.glob("happened-*")))
        # A joiner has no micro-batch in its first step, and in the short last batch of an epoch there is only one pass.
        assert happened >= 11
        assert machines.starts() == {
            f"{one}-{rank}": 1 + happened * (one == "b") for one in "ab" for rank in range(size)
        }
        assert_same(list(machines.outcomes().values()), [one_replica(layout, 30)] * 2 * size)
    losses = [event["text"] for event in cluster.job()["events"] if event["kind"] == "death"]
    assert len(losses) == happened and all(f"has {size} members" in text for text in losses)
