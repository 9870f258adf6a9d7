"""Checkpoints of replicas open with another layout, and with none."""

import os
from pathlib import Path

import pytest
import torch
from harness import REKNIT, Command, alone, assert_same, die
from machines import first_time, run_replicas
from replica_job import (
    LAYOUTS,
    assert_close,
    make_model,
    make_optimizer,
    meshes,
    own_rank,
    parallelize,
    size_of,
    train,
    train_plainly,
    whole,
)
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import reknit

PLAIN, FSDP, TP, BOTH = (None, None), LAYOUTS["fsdp"], LAYOUTS["tp"], LAYOUTS["both"]


def run_in(layout, program, replicas=1):
    if layout == PLAIN:
        return alone(program)
    return run_replicas(program, replicas * size_of(layout), size_of(layout))[-1]


@pytest.mark.parametrize("shards", [[None], [{"copies": 1}], [{"copies": 1}, None]], ids=["whole", "sharded", "mixed"])
def test_a_job_goes_from_each_layout_to_the_next(shards, tmp_path):
    layouts = [PLAIN, FSDP, FSDP, BOTH, (4, None), (3, None), TP, FSDP, (1, None), PLAIN]
    for number, layout in enumerate(layouts):
        options = {"join": {"checkpoint_dir": tmp_path}, "shard": shards[number % len(shards)]}
        replicas = 2 if size_of(layout) == 2 else 1
        result = run_in(layout, lambda: train(layout, number + 1, **options), replicas)  # noqa: B023
        assert_close(result, train_plainly(number + 1))


@pytest.mark.parametrize("shard", [None, {"copies": 1}])
def test_load_export_and_init_from_give_whole_tensors(shard, tmp_path):
    weights, _ = run_in(BOTH, lambda: train(BOTH, 3, join={"checkpoint_dir": tmp_path / "saved"}, shard=shard), 2)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, foreach=False)
    train_plainly(3, model, optimizer)
    loaded = reknit.load(tmp_path / "saved")
    assert_same(dict(loaded["model"]), weights)
    assert_close(loaded["optimizer"]["state"], optimizer.state_dict()["state"])

    assert "whole, job default" in (said := Command(*REKNIT, "checkpoints", "verify", tmp_path / "saved").wait())
    assert "in 8 parts, from replicas of 4" in said
    Command(*REKNIT, "checkpoints", "export", tmp_path / "saved", tmp_path / "exported").wait()
    assert_same({key: load_file(tmp_path / "exported")[key] for key in weights}, weights)

    def begin(layout):
        model = parallelize(make_model(), layout)
        reknit.join({"model": model}, init_from=tmp_path / "saved")
        return whole(model.state_dict())

    for layout in PLAIN, (3, None):
        assert_same(run_in(layout, lambda: begin(layout)), weights)  # noqa: B023


def test_plain_parameters_that_differ_between_ranks_open_only_with_their_size(tmp_path):
    def program(steps):
        own = nn.Parameter(torch.full((2,), float(os.environ["RANK"])))
        state = {"own": own, "notes": {"rank": own_rank()}}
        job = reknit.join(state, checkpoint_dir=tmp_path)
        for step in job.steps(steps=steps):
            assert step.commit()
            own.data += 10
        return own.tolist(), state["notes"]

    run_replicas(lambda: program(1), 2, 2)
    assert run_replicas(lambda: program(2), 4, 2) == [([20.0] * 2, {"rank": 0}), ([21.0] * 2, {"rank": 1})] * 2
    refusal = run_replicas(lambda: program(3), 3, 3, status=1)
    assert "own is no DTensor, and differs between the ranks" in refusal and "--replica-size 2" in refusal


def test_a_moving_average_that_is_made_later_is_sharded_like_its_parameter(tmp_path):
    def program(layout, steps, folder):
        model, average = parallelize(make_model(), layout), {}
        job = reknit.join({"model": model, "average": average}, checkpoint_dir=tmp_path / folder)
        for step in job.steps(steps=steps):
            assert step.commit()
            for key, x in model.state_dict().items():
                average[key] = 0.5 * average.get(key, x) + step.index * x
            average["count"] = average.get("count", torch.zeros(2)) + 1
        return whole(average)

    for steps, layout in enumerate([PLAIN, FSDP, (3, None)], 1):
        result = run_in(layout, lambda: program(layout, steps, "saved"))  # noqa: B023
    assert_close(result, alone(lambda: program(PLAIN, 3, "other")))


def test_a_directory_on_only_one_rank_is_refused(tmp_path):
    alone(lambda: train(PLAIN, 1, join={"checkpoint_dir": tmp_path}))
    output = run_replicas(
        lambda: train(FSDP, 2, join={} if own_rank() else {"checkpoint_dir": tmp_path}), 2, 2, status=1
    )
    assert "only some ranks of the replica a-r0 have a checkpoint directory" in output


@pytest.mark.parametrize("is_sharded", [False, True], ids=["whole", "sharded"])
def test_a_save_before_the_first_loop_has_every_rank(is_sharded, tmp_path):
    def program():
        optimizer = make_optimizer(model := parallelize(make_model(), FSDP))
        state = {"model": model, "optimizer": reknit.shard(optimizer) if is_sharded else optimizer}
        reknit.join(state, checkpoint_dir=tmp_path).save()

    run_replicas(program, 4, 2)
    assert_same(dict(reknit.load(tmp_path)["model"]), dict(make_model().state_dict()))


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def test_no_worker_holds_the_whole_model_in_a_join_a_save_or_a_resume(tmp_path):
    layers, width = 48, 1024
    megabytes = layers * width * width * 4 / 2**20

    def program(size, steps):
        mesh = meshes((size, None))[0]
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_megabytes()
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cpu").requires_grad_(False)
        for one in model.parameters():
            one.to_local().fill_(own_rank() if steps == 2 else -1)
        job = reknit.join({"model": model}, checkpoint_dir=tmp_path / "saved")
        for step in job.steps(steps=steps):
            if (step.index, job.worker) == (1, "a-9") and first_time(tmp_path, "death"):
                die()
            step.commit()
        return peak_megabytes() - before, model[-1].weight.to_local()[:, 0].unique().tolist()

    peaks, _ = zip(*run_replicas(lambda: program(8, 2), 16, 8, "--min-workers 16 --restarts 1"), strict=True)
    resumed, values = zip(*run_replicas(lambda: program(7, 3), 7, 7), strict=True)
    assert values == tuple([rank, rank + 1] for rank in range(7))
    assert max(peaks + resumed) < megabytes
