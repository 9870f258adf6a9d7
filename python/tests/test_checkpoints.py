"""Checkpoints, poison batches and diverged members, from Python."""

import os
import signal
import sys

import numpy as np
import pytest
import torch
from harness import REKNIT, Command, Fork, alone, assert_same, die, eventually, outcomes, run

import reknit


def train(folder, fault=lambda *_: None, loops=2):
    """Two loops with BatchNorm, dropout, Adam and a schedule, and code between them that changes the state."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler, data = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.randn(40, 3)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    job, taken = reknit.join(state, checkpoint_dir=folder, checkpoint_every=folder and 3), []
    for loop in range(loops):
        for step in job.steps(data, global_batch=12, micro_batch=2, epochs=2, exact=True):
            for x in step:
                (model(x) - 1).square().mean().backward()
            if step.commit():
                optimizer.step()
                taken.append((loop, step.index))
                fault(job, *taken[-1])
            optimizer.zero_grad()
        if optimizer.state:
            optimizer._opt_called = True
            scheduler.step()
    return {name: part.state_dict() for name, part in state.items()}, taken


def weights(outcome):
    return outcome[0]["model"], outcome[0]["optimizer"]


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 2)])
@pytest.mark.parametrize("stop", [(0, 4), (0, 7), (1, 1)])
def test_a_saved_job_resumes_with_any_number_of_workers(before, after, stop, cluster, tmp_path):
    def crash(job, *position):
        if position == stop:
            job.save()
            die()

    for worker in cluster.founders(before, lambda _: train(tmp_path, crash)):
        worker.killed()
    expected = alone(lambda: train(None))
    resumed = [alone(lambda: train(tmp_path))] if after == 1 else run(after, lambda _: train(tmp_path))
    for outcome in resumed:
        assert_same(weights(outcome), weights(expected))
        assert outcome[1] == [position for position in expected[1] if position > stop]


def test_load_needs_no_job_and_a_finished_job_trains_no_more(tmp_path):
    state, _ = run(2, lambda _: train(tmp_path))[0]
    saved = reknit.load(tmp_path)
    assert list(saved) == ["model", "optimizer", "scheduler"]
    assert_same((saved["model"], saved["optimizer"]["state"]), (state["model"], state["optimizer"]["state"]))
    newest = sorted(tmp_path.iterdir())[-1]
    assert_same(reknit.load(newest / "state.safetensors")["model"], state["model"])
    assert b'"model.1.running_mean"' in b"".join(part.read_bytes() for part in newest.glob("part-*.safetensors"))
    again = alone(lambda: train(tmp_path))
    assert_same((weights(again), again[1]), (weights((state,)), []))
    with pytest.raises(reknit.UsageError, match="there is no checkpoint"):
        reknit.load(newest.parent.parent)


def test_a_program_that_never_reaches_its_checkpoints_loop_fails(cluster, tmp_path):
    alone(lambda: train(tmp_path))
    assert "ended before the loop of its checkpoint" in cluster.fork(0, lambda _: train(tmp_path, loops=1)).outcome(1)


def test_a_save_after_a_break_resumes_after_that_loop_and_keeps_nested_parts(tmp_path):
    def program(_):
        count, layers = np.zeros(1), [torch.nn.Linear(1, 1).bfloat16()]
        job = reknit.join({"count": count, "more": {"layers": layers, "best": 0.5}}, checkpoint_dir=tmp_path)
        for step in job.steps(steps=100):
            count += step.commit()
            if step.index == 2:
                break
        job.save()
        return count.item(), layers[0].state_dict()

    first = run(2, program)[0]
    assert_same([*run(3, program), alone(lambda: program(0))], [first] * 4)
    assert_same(reknit.load(tmp_path), {"count": np.array([3.0]), "more": {"best": 0.5, "layers": [first[1]]}})


def test_misuse(tmp_path):
    with pytest.raises(reknit.UsageError, match="no checkpoint directory"):
        reknit.join().save()
    with pytest.raises(reknit.UsageError, match="needs --checkpoint-dir"):
        reknit.join(checkpoint_every=5)

    def program():
        job = reknit.join(checkpoint_dir=tmp_path)
        with pytest.raises(reknit.UsageError, match="inside a step"):
            for _ in job.steps(steps=1):
                job.save()

    alone(program)


SCRIPT = """
import sys, torch, reknit
weights = torch.zeros(3_000_000)
job = reknit.join({"weights": weights}, checkpoint_dir=sys.argv[1], checkpoint_every=1)
for step in job.steps(torch.ones(64), 8, 2, steps=10**6, num_workers=1):
    list(step)
    if step.commit():
        weights += 1
        print("committed", step.index)
"""


def test_sigterm_to_every_process_during_a_checkpoint_is_a_clean_drain(tmp_path):
    job = Command(*REKNIT, "run", "-n2", "--", sys.executable, "-c", SCRIPT, tmp_path)
    job.line("committed 5")
    eventually(lambda: list(tmp_path.glob(".writing-*/loop*")))
    for pid in os.listdir("/proc"):
        try:
            if pid.isdigit() and os.getsid(int(pid)) == job.process.pid:
                os.kill(int(pid), signal.SIGTERM)
        except ProcessLookupError:
            pass
    output = job.wait(143)
    steps = 1 + max(int(line.split()[1]) for line in output.splitlines() if line.startswith("committed"))
    assert "Traceback" not in output and "ERROR cannot" not in output
    assert reknit.load(tmp_path)["weights"].unique().tolist() == [steps]


@pytest.mark.parametrize(("count", "deaths"), [(3, 2), (6, 3)])
@pytest.mark.parametrize("how", [die, lambda: 1 / 0])
def test_a_poison_batch_is_named_and_the_state_is_saved(count, deaths, how, cluster, tmp_path):
    def program(_):
        done = np.zeros(1)
        job = reknit.join({"done": done}, checkpoint_dir=tmp_path)
        for step in job.steps(120, global_batch=24, micro_batch=2, epochs=1, shuffle=False):
            for samples in step:
                if 61 in samples:
                    how()
            done += step.commit()

    workers = cluster.founders(count, program)
    eventually(lambda: all([worker.poll() for worker in workers]))
    named = [worker for worker in workers if "Its samples are [60, 61]" in (worker.outcome(worker.status) or "")]
    assert len(named) == count - deaths and all(worker.status == 1 for worker in named)
    assert reknit.load(tmp_path)["done"] == 2
    assert "micro-batch 6 of step 2" in cluster.fork(9, program).outcome(1)


def test_many_deaths_in_one_attempt_are_no_poison(cluster, tmp_path):
    def program(rank):
        job = reknit.join()
        for step in job.steps(40, global_batch=8, micro_batch=2, epochs=1):
            for _ in step:
                if rank < 3 and step.index == 1:
                    (tmp_path / str(rank)).touch()
                    eventually(lambda: len(list(tmp_path.iterdir())) == 3)
                    die()
            step.commit()
        return job.world.size

    assert outcomes(cluster.founders(4, program)[3:]) == [1]


def test_a_diverged_member_is_named_and_healed_before_a_checkpoint(cluster, tmp_path):
    def flip(job, *position):
        if (job.worker, position) == ("w0", (0, 2)):
            job._state._entries["model"][0].bias.data += 1

    expected = weights(alone(lambda: train(None)))
    assert_same(list(map(weights, outcomes(cluster.founders(3, lambda _: train(tmp_path, flip))))), [expected] * 3)
    assert (
        "the state of w0 has diverged before step 3, and is healed from that of w1, w2" in cluster._coordinator.output
    )


def test_a_lone_worker_saves_when_it_drains(tmp_path):
    def program():
        return train(tmp_path, lambda job, *position: position == (0, 4) and job.drain())

    assert Fork(program).outcome() == "drained"
    assert alone(lambda: train(tmp_path))[1][0] == (0, 5)
