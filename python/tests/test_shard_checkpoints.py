"""Checkpoints in parts: who opens them, which are kept, `init_from`, and `reknit checkpoints`."""

import json
import os
import resource
import signal

import pytest
import torch
from harness import REKNIT, Cluster, Command, alone, assert_same, die, eventually, outcomes, run
from safetensors.torch import load_file
from sharded_job import STEPS, Net, faults, train, unsharded

import reknit


def at(index):
    return f"loop-0000-step-{index:09}"


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("loop-*"))


def stop_after(index, folder, count, copies, **options):
    """Leaves the checkpoint that `count` workers have saved after the step `index`."""

    def fault(job, *moment):
        if moment == (index, "after the update"):
            job.save()
            job.world.barrier()
            os._exit(3)

    with Cluster() as cluster:
        for worker in cluster.founders(
            count, lambda _: train(copies=copies, fault=fault, checkpoint_dir=folder, **options)
        ):
            eventually(worker.poll)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The directory of a sharded job of three that has run to its end."""
    folder = tmp_path_factory.mktemp("finished")
    run(3, lambda _: train(checkpoint_dir=folder, checkpoint_every=5))
    return folder


@pytest.mark.parametrize(("count", "copies"), [(1, None), (2, None), (1, 2), (3, 1), (5, 2)])
@pytest.mark.parametrize(("first_count", "first_copies"), [(3, None), (4, 2)])
def test_any_workers_resume_sharded_or_not(first_count, first_copies, count, copies, tmp_path):
    stop_after(5, tmp_path, first_count, first_copies)
    for weights, committed in run(count, lambda _: train(copies=copies, checkpoint_dir=tmp_path)):
        assert_same(weights, unsharded())
        assert committed == list(range(6, STEPS))


@pytest.mark.parametrize("copies", [None, 2])
def test_each_member_writes_a_like_part_and_nothing_twice(copies, tmp_path):
    run(4, lambda _: train(copies=copies, checkpoint_dir=tmp_path / "four", checkpoint_every=8))
    alone(lambda: train(copies=None, checkpoint_dir=tmp_path / "one", checkpoint_every=8))
    for name in (at(8), at(STEPS)):
        parts, (whole,) = (
            [x.stat().st_size for x in (tmp_path / job / name).glob("part-*")] for job in ("four", "one")
        )
        assert len(parts) == 4 and sum(parts) < 1.1 * whole and max(parts) < 0.35 * whole


def test_plain_pytorch_takes_what_load_gives(finished):
    saved, model = reknit.load(finished), Net()
    model.load_state_dict(saved["model"])
    matrices, others = ([one for one in model.parameters() if (one.ndim == 2) == is_matrix] for is_matrix in (1, 0))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others}])
    optimizer.load_state_dict(saved["optimizers"][0])
    assert_same(dict(model.state_dict()), unsharded())
    assert optimizer.state[model.head.weight]["exp_avg"].shape == model.head.weight.shape
    assert [optimizer.state[one.weight]["step"] for one in (model.head, model.seldom)] == [STEPS, STEPS // 4]


def test_a_death_during_a_save_leaves_only_whole_checkpoints(cluster, tmp_path):
    def fault(job, index, moment):
        if (index, moment) == (2, "after the update"):
            die() if job.worker == "w1" else job.save()
        # Its part of the periodic checkpoint is still in its memory.
        faults(("w2", 6, "after the commit"))(job, index, moment)

    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 6, "checkpoint_keep": 9}
    workers = cluster.founders(4, lambda _: train(fault=fault, **options))
    outcomes(workers[::3])
    assert {at(3), at(STEPS)} <= set(checkpoints(tmp_path))
    assert Command(*REKNIT, "checkpoints", "verify", tmp_path).wait().count("whole") == len(checkpoints(tmp_path))


def test_the_last_keepers_drain_into_one_checkpoint(tmp_path):
    draining = faults(*((f"w{number}", 4, "after the update", lambda job: job.drain()) for number in range(3)))
    run(3, lambda _: train(copies=1, fault=draining, checkpoint_dir=tmp_path))
    for weights, committed in run(2, lambda _: train(checkpoint_dir=tmp_path)):
        assert_same(weights, unsharded())
        assert committed[0] >= 5


@pytest.mark.parametrize("copies", [None, 2])
@pytest.mark.parametrize("odd", ["w0", "w3"])
def test_a_drain_of_all_saves_the_state_of_the_majority(odd, copies, tmp_path):
    def program(_):
        weights = torch.nn.Parameter(torch.ones(80_000))
        optimizer, note = torch.optim.Adam([weights]), {"number": 0}
        state = {"weights": weights, "optimizer": reknit.shard(optimizer) if copies else optimizer, "note": note}
        job = reknit.join(state, checkpoint_dir=tmp_path)
        for step in job.steps(steps=5):
            weights.sum().backward()
            if step.index == 2:
                job.drain()
                job.world.barrier()
            assert step.commit()
            optimizer.step()
            note["number"] = 1 if (job.worker, step.index) == (odd, 2) else 2

    run(4, program)
    assert checkpoints(tmp_path) == [at(3)] and reknit.load(tmp_path)["note"] == {"number": 2}


@pytest.mark.parametrize("copies", [None, 2])
def test_the_others_write_without_a_member_that_cannot(copies, tmp_path):
    def program(number):
        if number == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, resource.RLIM_INFINITY))
        weights = torch.nn.Parameter(torch.ones(2_000_000))
        optimizer = torch.optim.Adam([weights])
        state = {"weights": weights, "optimizer": reknit.shard(optimizer) if copies else optimizer}
        job = reknit.join(state, checkpoint_dir=tmp_path, checkpoint_every=2)
        for step in job.steps(steps=2000):
            weights.sum().backward()
            assert step.commit()
            optimizer.step()
            if step.index > 1 and job.world.broadcast(len(checkpoints(tmp_path))):
                return len(list((tmp_path / checkpoints(tmp_path)[-1]).glob("part-*")))

    assert run(3, program) == [2] * 3


def test_keepers_that_lose_their_coordinator_write_one_checkpoint_between_them(tmp_path):
    with Cluster("--step-timeout=6s") as cluster:

        def kill_the_coordinator(_):
            os.kill(cluster._coordinator.process.pid, signal.SIGKILL)

        def program(_):
            return train(fault=faults(("w0", 5, "before the commit", kill_the_coordinator)), checkpoint_dir=tmp_path)

        for worker in cluster.founders(4, program):
            eventually(worker.poll)
    assert checkpoints(tmp_path) == [at(5)]
    assert_same(alone(lambda: train(checkpoint_dir=tmp_path)), (unsharded(), list(range(5, STEPS))))


def test_the_last_few_are_kept_and_one_in_so_many_for_good(tmp_path):
    def save_each_step(job, _, moment):
        if moment == "after the update":
            job.save()

    run(2, lambda _: train(fault=save_each_step, checkpoint_dir=tmp_path, checkpoint_keep=2, checkpoint_keep_every=5))
    assert checkpoints(tmp_path) == [at(5), at(10), at(11), at(STEPS)]


def test_those_for_good_are_written_whatever_the_period(tmp_path):
    run(2, lambda _: train(checkpoint_dir=tmp_path, checkpoint_every=4, checkpoint_keep=1, checkpoint_keep_every=5))
    assert checkpoints(tmp_path) == [at(5), at(10), at(STEPS)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"checkpoint_keep": 0}, "kept"), ({"checkpoint_keep_every": 0}, "apart"), ({"checkpoint_keep": "2"}, "keep")],
)
def test_bad_retention_is_refused(options, complaint, tmp_path):
    def program():
        with pytest.raises(reknit.UsageError, match=complaint):
            reknit.join(checkpoint_dir=tmp_path, **options)

    alone(program)


def test_init_from_takes_the_weights_and_nothing_else(finished, tmp_path):
    def program(init_from):
        model = Net()
        if init_from is None:
            model.load_state_dict(unsharded())
        optimizer = reknit.shard(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        job = reknit.join({"model": model, "optimizer": optimizer}, init_from=init_from, **saving if init_from else {})
        for step in job.steps(24, 8, 2, steps=3, exact=True):
            for samples in step:
                model(samples, step.index).backward()
            assert step.commit()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    saving, before = {"checkpoint_dir": tmp_path}, checkpoints(finished)
    expected = alone(lambda: program(None))
    assert_same(run(3, lambda _: program(finished)), [expected] * 3)
    # The job's own checkpoint comes first.
    assert_same(run(2, lambda _: program(finished / at(5))), [expected] * 2)
    assert checkpoints(finished) == before
    assert_same(alone(lambda: program(tmp_path / "gone")), expected)


@pytest.mark.parametrize(
    ("state", "place", "complaint"),
    [
        (lambda: {"net": Net()}, "", r"has no state\['net'\]"),
        (lambda: {"model": torch.nn.Linear(2, 2)}, "", "does not fit"),
        (lambda: {"model": Net()}, "nothing", "nothing"),
        (lambda: {}, "", "needs weights"),
    ],
)
def test_init_from_says_what_is_wrong(state, place, complaint, finished):
    def program():
        with pytest.raises(reknit.Error, match=complaint):
            reknit.join(state(), init_from=finished / place)

    alone(program)


def test_a_model_is_exported_as_one_file(finished, tmp_path):
    Command(*REKNIT, "checkpoints", "export", finished, tmp_path / "model.safetensors").wait()
    assert_same(dict(sorted(load_file(tmp_path / "model.safetensors").items())), dict(sorted(unsharded().items())))
    assert "among model" in Command(*REKNIT, "checkpoints", "export", finished, tmp_path / "x", "--entry=ema").wait(1)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_compiled_model_beside_values_that_json_lacks_is_exported_and_begun_from(tmp_path):
    def save():
        odd = {"best": float("inf"), "NaN": float("nan"), "huge": 10**400, "text": '"-Infinity \ud800'}
        reknit.join({"model": torch.compile(Net()), "odd": odd}, checkpoint_dir=tmp_path / "saved").save()

    def begin():
        (model := Net()).head.bias.data.zero_()
        reknit.join({"model": model}, init_from=tmp_path / "saved")
        return dict(model.state_dict())

    alone(save)
    export = [*REKNIT, "checkpoints", "export", tmp_path / "saved"]
    Command(*export, tmp_path / "model").wait()
    assert load_file(tmp_path / "model").keys() == Net().state_dict().keys()
    assert_same(alone(begin), dict(Net().state_dict()))
    assert "inside a checkpoint" in Command(*export, next(tmp_path.glob("saved/*/part-*"))).wait(1)


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_part_is_found_and_passed_over(damage, tmp_path):
    stop_after(7, tmp_path, 3, 2, checkpoint_every=4)
    assert checkpoints(tmp_path) == [at(4), at(8)]
    listed = Command(*REKNIT, "checkpoints", "list", tmp_path).wait()
    assert listed.count("in 3 parts, with optimizers.0 sharded") == 2
    part = tmp_path / at(8) / "part-00001.safetensors"
    assert json.loads((tmp_path / at(8) / "manifest.json").read_text())["format"] == 2 and load_file(part)
    data = part.read_bytes()
    part.unlink()
    if damage != "remove":
        part.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flip" else b""))
    good, bad = Command(*REKNIT, "checkpoints", "verify", tmp_path).wait(1).splitlines()
    assert "whole" in good and part.name in bad
    for outcome in run(4, lambda _: train(checkpoint_dir=tmp_path)):
        assert_same(outcome, (unsharded(), list(range(4, STEPS))))
