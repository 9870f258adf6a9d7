"""Replicas against plain PyTorch, and against one replica while ranks die and replicas join."""

import functools
import json
import signal
from contextlib import ExitStack

import pytest
from harness import PATIENCE, Cluster, assert_same, die, eventually
from machines import Machines, first_time, name, run_replicas
from release.etcd import OWN_HOST, Etcd
from replica_job import LAYOUTS, assert_close, made, make_model, own_rank, size_of, train, train_plainly

STEPS = 35
POINTS = ["begin", "forward", "backward", "pass", "commit", "update", "end"]
FSDP, WAITING = LAYOUTS["fsdp"], ("waits for the next step",)
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@functools.cache
def one_replica(layout, steps):
    first, *others = run_replicas(lambda: train(layout, steps, exact=True), size_of(layout), size_of(layout))
    assert_same(others, [first] * (size_of(layout) - 1))
    return first


@every_layout
def test_one_replica_gives_the_result_of_one_process(layout):
    assert_close(one_replica(layout, STEPS), train_plainly(STEPS))


@pytest.mark.parametrize(("layout", "replicas"), [((2, None), 3), ((3, None), 2), ((1, 2), 2), ((1, None), 2)])
def test_several_replicas_give_it_without_exact_mode(layout, replicas):
    results = run_replicas(lambda: train(layout, 7), replicas * size_of(layout), size_of(layout))
    assert_close(results, [train_plainly(7)] * replicas * size_of(layout))


@every_layout
def test_the_bits_stay_through_a_kill_of_any_rank_at_any_point(layout, cluster, tmp_path):
    size = size_of(layout)
    # Each point has its turn on two ranks. The job pauses for the replica, so each kill is followed by a join.
    # A joiner has no micro-batch in its first step, nor has the second replica in an epoch's short last one.
    # No life is long enough for its speed to be measured, so the shares stay equal.
    steps = [index for index in range(1, 35) if index % 5 in (1, 3)]
    kills = {index: (POINTS[turn % 7], turn % size) for turn, index in enumerate(steps)}

    def at(point, step):
        is_due = kills.get(step.index) == (point, own_rank()) and name().startswith("b")
        if is_due and first_time(tmp_path, step.index):
            die()

    with Machines(cluster, lambda: train(layout, STEPS, exact=True, at=at)) as machines:
        options = f"--min-workers {2 * size} --restarts 2"
        survivor = machines.start("a", size, size, options)
        # A supervisor slows down after three short runs, so each has only that many.
        while (other := machines.start("b", size, size, options)).process.wait(PATIENCE):
            assert other.process.returncode == 128 + signal.SIGKILL, other.output
        survivor.wait()
        assert len(list(tmp_path.glob("happened-*"))) == len(kills)
        assert machines.starts() == {f"{one}-{rank}": n for one, n in [("a", 1), ("b", 15)] for rank in range(size)}
        assert_same(list(machines.outcomes().values()), [one_replica(layout, STEPS)] * 2 * size)
    losses = [event["text"] for event in cluster.job()["events"] if event["kind"] == "death"]
    assert len(losses) == len(kills) and all(f"has {size} members" in text for text in losses)


@every_layout
def test_the_bits_stay_through_a_join_and_a_resume_with_other_replicas(layout, tmp_path):
    size, saving = size_of(layout), {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 4}

    def program(cluster):
        def at(point, step):
            if (point, step.index) == ("end", 3) and name().startswith("a"):
                (tmp_path / "is-running").touch()
                eventually(lambda: sum(one.get("doing") in WAITING for one in cluster.job()["candidates"]) == size)
            if (point, step.index) == ("end", 21) and first_time(tmp_path, name()):
                die()

        return lambda: train(layout, STEPS, exact=True, at=at, join=saving)

    with Cluster() as cluster, Machines(cluster, program(cluster)) as machines:
        first = machines.start("a", size, size)
        eventually((tmp_path / "is-running").exists)
        for command in first, machines.start("b", size, size):
            assert command.process.wait(PATIENCE), command.output
        assert any(f"has {2 * size} members" in event["text"] for event in cluster.job()["events"])
    replicas = 3 if size == 2 else 1
    resumed = run_replicas(lambda: train(layout, STEPS, exact=True, join=saving), replicas * size, size)
    assert_same(resumed, [one_replica(layout, STEPS)] * replicas * size)


def test_the_last_replica_goes_back_to_its_checkpoint(tmp_path):
    def at(point, step):
        if (point, step.index, own_rank()) == ("backward", 13, 1) and first_time(tmp_path, "death"):
            die()

    saving = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 4}
    results = run_replicas(lambda: train(FSDP, STEPS, exact=True, at=at, join=saving), 2, 2, "--restarts 1")
    assert_same(results, [one_replica(FSDP, STEPS)] * 2)
    assert (tmp_path / "happened-death").exists()


@pytest.mark.parametrize("copies", [1, 2])
def test_a_sharded_optimizer_is_spread_over_the_replicas(copies, cluster, tmp_path):
    def at(point, step):
        if (point, step.index, name()) == ("update", 9, "a-3") and copies == 2 and first_time(tmp_path, "death"):
            die()
        if (point, step.index, name()) == ("end", 5, "a-0"):
            (tmp_path / "shards").write_text(json.dumps(cluster.job()["shards"]))

    def program():
        result = train(FSDP, STEPS, exact=True, at=at, shard={"copies": copies})
        return result, sum(state["exp_avg"].numel() for state in made["optimizer"].state.values())

    with Machines(cluster, program) as machines:
        machines.start("a", 6, 2, "--min-workers 6 --restarts 1").wait()
        results, kept = zip(*machines.outcomes().values(), strict=True)
    assert_same(list(results), [one_replica(FSDP, STEPS)] * 6)
    elements = sum(one.numel() for one in make_model().parameters())
    assert sum(kept) == copies * elements and max(kept) < elements / 2 * (copies + 1) / 3
    assert json.loads((tmp_path / "shards").read_text())["fewest_copies"] == copies


def test_the_bits_stay_while_coordinators_die(tmp_path):
    def at(point, step):
        # The ranks of a replica then stand at different points when the next leader settles the step.
        is_due = step.index % 4 == 1 and (point, name()) == (POINTS[step.index // 4], f"a-{step.index // 4 % 2}")
        if is_due and first_time(tmp_path, step.index):
            eventually((tmp_path / f"replaced-{step.index}").exists)

    with Etcd(tmp_path / "etcd") as etcd:
        start = functools.partial(Cluster, *etcd.options("/replicas"), listen=f"{OWN_HOST}:7470")
        with ExitStack() as stack:
            cluster = stack.enter_context(start())
            machines = stack.enter_context(Machines(cluster, lambda: train(FSDP, 28, exact=True, at=at)))
            command = machines.start("a", 4, 2, "--start-workers 4")
            for index in range(1, 28, 4):
                eventually((tmp_path / f"happened-{index}").exists)
                cluster.terminate()
                cluster = stack.enter_context(start())
                eventually(lambda cluster=cluster: cluster.job().get("state") == "running")
                (tmp_path / f"replaced-{index}").touch()
            command.wait()
            assert set(machines.starts().values()) == {1}
            assert_same(list(machines.outcomes().values()), [one_replica(FSDP, 28)] * 4)
