"""Gradients that a program keeps from step to step belong to the state, and those that it has used do not."""

import warnings

import pytest
import torch
from harness import Cluster, Fork, alone, assert_same, die, outcomes, run
from torch import nn

import reknit

STEPS = 9


def make():
    torch.manual_seed(0)
    # The second layer is large enough to be sent to a joiner from where it is.
    model = nn.Sequential(nn.Embedding(40, 130, sparse=True), nn.Linear(130, 130), nn.Tanh()).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def loss(model, samples):
    return (model(torch.tensor(samples)) - 1).square().mean()


def before(habit, optimizer, index):
    if habit == "zeroes first" or (habit == "accumulates, and zeroes first" and index % 3 == 0):
        optimizer.zero_grad(set_to_none=habit == "zeroes first")


def after(habit, optimizer, index, save=lambda: None):
    updates = not habit.startswith("accumulates") or index % 3 == 2
    if updates:
        optimizer.step()
    save()
    if updates and habit in ("accumulates", "zeroes last"):
        optimizer.zero_grad()


def plain(habit):
    model, optimizer = make()
    for index in range(STEPS):
        before(habit, optimizer, index)
        loss(model, list(range(4 * index, 4 * index + 4))).backward()
        after(habit, optimizer, index)
    return dict(model.state_dict())


def train(habit, dies_in=None, saves_in=None, with_data=True, **checkpoints):
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".*[Ss]parse")
    model, optimizer = make()
    job = reknit.join({"model": model, "optimizer": optimizer}, **checkpoints)
    for step in job.steps(4 * STEPS, 4, 2, epochs=1, shuffle=False) if with_data else job.steps(steps=STEPS):
        if step.index == dies_in:
            die()
        before(habit, optimizer, step.index)
        for samples in step if with_data else [list(range(4 * step.index, 4 * step.index + 4))]:
            loss(model, samples).backward()
        if step.commit():
            after(habit, optimizer, step.index, job.save if step.index == saves_in else lambda: None)
    return dict(model.state_dict())


@pytest.mark.parametrize(
    ("habit", "with_data"), [("accumulates", False), ("accumulates, and zeroes first", False), ("never zeroes", True)]
)
def test_a_joiner_gets_the_gradients(habit, with_data, start_device, cluster):
    def program(number):
        start_device(number)
        return train(habit, dies_in={0: 5, 1: 4}.get(number), with_data=with_data)

    first, second = cluster.founders(2, program, least=2)
    second.killed()
    cluster.wait_for("paused")
    joiner = cluster.fork(2, program)
    first.killed()
    assert_same(outcomes([joiner, cluster.fork(3, program)]), [plain(habit)] * 2, 1e-9)


@pytest.mark.parametrize("saves_in", [0, 2, 3, 4])
@pytest.mark.parametrize("habit", ["accumulates", "accumulates, and zeroes first", "zeroes first", "zeroes last"])
def test_a_job_resumes_from_a_save_that_comes_before_zero_grad(habit, saves_in, tmp_path):
    Fork(lambda: train(habit, saves_in + 1, saves_in, checkpoint_dir=tmp_path)).killed()
    assert_same(run(2, lambda _: train(habit, checkpoint_dir=tmp_path)), [plain(habit)] * 2, 1e-9)


def test_a_loop_without_data_resumes_from_a_save_between_two_updates(tmp_path):
    Fork(lambda: train("accumulates", 4, 3, False, checkpoint_dir=tmp_path)).killed()
    resumed = run(2, lambda _: train("accumulates", with_data=False, checkpoint_dir=tmp_path))
    assert_same(resumed, [plain("accumulates")] * 2, 1e-9)


@pytest.mark.parametrize("habit", ["accumulates", "never zeroes", "zeroes first"])
def test_a_job_resumes_from_the_checkpoint_of_a_drain(habit, tmp_path):
    def drained():
        model, optimizer = make()
        job = reknit.join({"model": model, "optimizer": optimizer}, checkpoint_dir=tmp_path)
        for step in job.steps(4 * STEPS, 4, 2, epochs=1, shuffle=False):
            before(habit, optimizer, step.index)
            for samples in step:
                loss(model, samples).backward()
            if step.index == 3:
                job.drain()
            assert step.commit()
            after(habit, optimizer, step.index)

    assert alone(drained) == "drained"
    has_gradients = any("gradients" in name for name in reknit._native.load(str(tmp_path)))
    assert has_gradients == (habit != "zeroes first")
    assert list(reknit.load(tmp_path)) == ["model", "optimizer"]
    with Cluster() as cluster:
        resumed = outcomes(cluster.founders(2, lambda _: train(habit, checkpoint_dir=tmp_path)))
    assert_same(resumed, [plain(habit)] * 2, 1e-9)


def test_a_save_of_gradients_that_are_then_cleared_warns(tmp_path):
    def program():
        model, optimizer = make()
        job = reknit.join({"model": model, "optimizer": optimizer}, checkpoint_dir=tmp_path)
        with pytest.warns(UserWarning, match=r"gradients of model.0.weight.* after zero_grad\(\)") as said:
            for step in job.steps(4, 4, 2, steps=1):
                for samples in step:
                    loss(model, samples).backward()
                assert step.commit()
                job.save()
                optimizer.zero_grad()
        return [warning.filename for warning in said if "job.save" in str(warning.message)]

    assert alone(program) == [__file__]
