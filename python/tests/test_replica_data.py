"""Streams, samplers, skips and lockstep in replicas."""

import lockstep_job
import pytest
import torch
from harness import Cluster, alone, die
from machines import Machines, first_time, name, run_replicas
from replica_job import (
    LAYOUTS,
    assert_close,
    loss_of,
    made,
    make_data,
    make_model,
    meshes,
    own_rank,
    size_of,
    train,
    train_plainly,
)
from torch.distributed.fsdp import fully_shard

import reknit

PLAIN = (None, None)


def in_lanes(lanes):
    data = make_data()
    return reknit.Stream(lambda lane, *_: (data[at] for at in range(len(data)) if at * at % 7 % lanes == lane), lanes)


def through_a_kill(program, size):
    with Cluster() as cluster, Machines(cluster, program) as machines:
        machines.start("a", 2 * size, size, f"--min-workers {2 * size} --restarts 2").wait()
        assert sorted(set(machines.starts().values())) == [1, 2]
        return list(machines.outcomes().values())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["stream", "sampler"])
def test_through_a_kill_with_a_skip_by_one_rank_and_a_resume_in_another_layout(kind, layout, tmp_path, monkeypatch):
    options = {"sampler": torch.utils.data.RandomSampler(range(43))} if kind == "sampler" else {}
    if kind == "stream":
        monkeypatch.setattr("replica_job.make_data", lambda stream=in_lanes(5): stream)  # noqa: B008

    def program(layout, steps, folder=None):
        def at(point, step):
            if (point, step.index) == ("commit", 1) and (layout == PLAIN or name() == "a-1"):
                step.skip()
            if (
                (point, step.index) == ("pass", 3)
                and layout != PLAIN
                and name() == "a-1"
                and first_time(tmp_path, "kill")
            ):
                die()

        return train(layout, steps, at=at, join={"checkpoint_dir": folder}, **options)

    expected = alone(lambda: program(PLAIN, 7))
    assert sorted(expected[1]) == [0, 2, 3, 4, 5, 6]
    size = size_of(LAYOUTS[layout])
    assert_close(through_a_kill(lambda: program(LAYOUTS[layout], 7, tmp_path / "saved"), size), [expected] * 2 * size)
    assert_close(alone(lambda: program(PLAIN, 9, tmp_path / "saved")), alone(lambda: program(PLAIN, 9)))


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_a_map_over_a_stream(layout):
    def evaluate(job, model):
        with torch.no_grad():
            return job.map(in_lanes(5), lambda batch: loss_of(model, *batch).item(), 3)

    def program():
        train(LAYOUTS[layout], 2)
        return evaluate(made["job"], made["model"])

    def plainly():
        train_plainly(2, model := make_model())
        return evaluate(reknit.join(), model)

    assert_close(run_replicas(program, 4, 2), [alone(plainly)] * 4)


@pytest.mark.parametrize("point", ["forward", "gather", "backward", "within backward"])
def test_a_contrastive_loss_with_fsdp_through_a_kill(point, tmp_path):
    def at(now, step):
        if (now, step.index, own_rank()) == (point, 2, 1) and first_time(tmp_path, "kill"):
            die()

    def program():
        model, (mesh, _) = lockstep_job.Towers(), meshes(LAYOUTS["fsdp"])
        for module in model.images, model.texts, model:
            fully_shard(module, mesh=mesh)
        return lockstep_job.train(at=at, model=model)

    assert_close(through_a_kill(program, 2), [alone(lockstep_job.train_plainly)] * 4)


def test_lockstep_refuses_tensor_parallelism():
    output = run_replicas(lambda: train(LAYOUTS["tp"], 1, lockstep=True), 2, 2, status=1)
    assert "Shard the model with FSDP alone" in output
