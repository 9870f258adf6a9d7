"""The training loop: gradients, buffers and random streams, whoever computes them."""

import copy
import random

import numpy as np
import pytest
import torch
from harness import alone, assert_same, die, outcomes, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import reknit


class Awkward(nn.Module):
    """Tied, frozen, unused, sometimes used, sparse, complex and channels-last parameters."""

    def __init__(self):
        super().__init__()
        self.never, self.sometimes, self.frozen = nn.Linear(2, 2), nn.Linear(4, 4), nn.Linear(4, 4)
        self.table, self.phase = nn.Embedding(50, 4, sparse=True), nn.Parameter(torch.ones(4, dtype=torch.cfloat))
        self.convolution = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, samples):
        x = self.frozen(self.table(samples) + torch.sin(samples[:, None] * torch.arange(4.0)))
        if (rare := samples == 7).any():
            x = x + self.sometimes(x) * rare[:, None]
        x = self.second(self.first((x * self.phase * (1 + 1j)).real).tanh())
        return self.convolution(x.view(-1, 2, 2, 1)).square().mean()


def train_awkward(exact, batches=None):
    torch.manual_seed(0)
    model, scale = Awkward(), torch.ones((), requires_grad=True)
    optimizer = torch.optim.Adagrad([*model.parameters(), scale], lr=0.05, initial_accumulator_value=0.1)
    if batches is not None:
        for batch in batches:
            (model(torch.tensor(batch)) * scale.square()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict(), scale=scale.detach())
    job, batches = reknit.join(state={"model": model, "optimizer": optimizer, "scale": scale}), []
    for step in job.steps(45, global_batch=14, micro_batch=3, epochs=2, exact=exact):
        seen = []
        for samples in step:
            (model(torch.tensor(samples)) * scale.square()).backward()
            seen += samples
        batches.append([sample for part in job.world.all_gather(seen) for sample in part])
        assert step.commit()
        assert model.never.weight.grad is None and model.frozen.weight.grad is None
        assert (model.sometimes.weight.grad is not None) == (7 in batches[-1])
        assert model.table.weight.grad.is_sparse
        assert model.convolution.weight.grad.stride() == model.convolution.weight.stride()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict(), scale=scale.detach()), batches


@pytest.mark.parametrize("exact", [False, True])
def test_any_number_of_workers_equals_a_plain_pytorch_loop(exact, small_buckets, start_device):
    def program(rank):
        start_device(rank)
        return train_awkward(exact)

    expected, batches = alone(lambda: train_awkward(exact))
    assert [len(batch) for batch in batches] == [14, 14, 14, 3] * 2
    assert sorted(sample for batch in batches[:4] for sample in batch) == list(range(45))
    assert_same(expected, alone(lambda: train_awkward(exact, batches)), 1e-5)
    for count in (2, 3, 7):
        results = run(count, program)
        assert_same(results, [results[0]] * count)
        assert_same(results[0], (expected, batches), 0 if exact else 1e-5)


@pytest.mark.parametrize("exact", [False, True])
def test_gradients_and_metrics_are_weighted(exact, start_device):
    def program(rank):
        start_device(rank)
        weight, log = torch.zeros((), requires_grad=True), []
        job = reknit.join(state={"weight": weight})
        # One sample with gradient 4, and three with gradient 0. A mean over no tokens is NaN, and counts for nothing.
        for step in job.steps(3, global_batch=3, micro_batch=1, steps=1, shuffle=False, exact=exact):
            for (sample,) in step:
                (weight * [4.0, 0.0, torch.nan][sample]).backward()
                step.weight(torch.tensor([1, 3, 0])[sample])
                step.record(value=[4.0, 0.0, torch.nan][sample])
            step.commit()
            log += [weight.grad.item(), step.metrics["value"]]
            weight.grad = None
        # Five samples on four workers count as five, and a worker with no batch has the same metric.
        for micro_batch in (1, 2, 8):
            for step in job.steps(5, global_batch=8, micro_batch=micro_batch, epochs=1, exact=exact):
                for samples in step:
                    (weight * np.mean(samples)).backward()
                    step.record(mean=np.mean(samples))
                step.commit()
                log += [weight.grad.item(), step.metrics["mean"]]
                weight.grad = None
        return log

    assert run(4, program) == [pytest.approx([1, 1, 2, 2, 2, 2, 2, 2])] * 4


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)))


def features(samples):
    return torch.sin(torch.tensor(samples)[:, None] * torch.arange(1.0, 7))


def test_buckets_leave_during_the_last_backward_pass(small_buckets):
    def program(_):
        model, launched = mlp(), []
        job = reknit.join(state={"model": model})
        for step in job.steps(8, global_batch=8, micro_batch=2, steps=2):
            for samples in step:
                x = features(samples).requires_grad_()
                x.register_hook(lambda _, step=step: launched.append(len(step._attempt._participant._launched)))
                model(x).sum().backward()
            assert step.commit()
            model.zero_grad()
        return launched

    assert run(2, program) == [[0, 3, 0, 3]] * 2


HABITS = ["two backward passes", "checkpointing", "late weight", "clipping", "regulariser", "accumulation", "zeroing"]
HABITS += ["clamping data", "replacing data", "thawing"]


@pytest.mark.parametrize("habit", HABITS)
def test_habits_that_could_upset_the_overlap(habit, small_buckets, start_device):
    """Each starts in the middle of the loop, when gradients are already leaving early."""

    def micro_batch(model, samples, index, weigh):
        x = features(samples).requires_grad_()
        if habit == "checkpointing" and index > 1:
            return checkpoint(model, model(x), use_reentrant=True).square().mean().backward()
        model.requires_grad_(True)
        model(x).square().mean().backward()
        model[1].requires_grad_(habit != "thawing")
        if habit == "clamping data" and index > 1:
            model[3][0].weight.grad.data.clamp_(-1e-3, 1e-3)
        elif habit == "replacing data" and index > 1:
            model[3][0].weight.grad.data = model[3][0].weight.grad.data.sign()
        elif habit == "two backward passes" and index > 1:
            model(x).mean().backward()
        elif habit == "late weight" and index > 1:
            weigh(torch.tensor(1 + samples[0]))
        elif habit == "clipping" and index > 1:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    def before(model):
        if habit == "regulariser":
            model[0][0].weight.square().sum().backward()
        elif habit == "zeroing":
            model.zero_grad(set_to_none=False)

    def after(model, optimizer, index):
        if habit != "accumulation" or index % 2:
            optimizer.step()
            if habit != "zeroing":
                optimizer.zero_grad()

    def program(rank):
        start_device(rank)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in reknit.join(state={"model": model}).steps(8, 8, 2, steps=4, shuffle=False):
            before(model)
            for samples in step:
                micro_batch(model, samples, step.index, step.weight)
            if step.commit():
                after(model, optimizer, step.index)
        return model.state_dict()

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(4):
        before(model)
        parts = []
        for start in range(0, 8, 2):
            twin, weights = copy.deepcopy(model), [2]
            twin.zero_grad()
            micro_batch(twin, [start, start + 1], index, weights.append)
            parts.append((weights[-1], [parameter.grad for parameter in twin.parameters()]))
        for at, parameter in enumerate(model.parameters()):
            mean = sum(weight * grads[at] for weight, grads in parts) / sum(weight for weight, _ in parts)
            parameter.grad = mean if parameter.grad is None else parameter.grad + mean
        after(model, optimizer, index)
    assert_same(run(2, program), [model.state_dict()] * 2, 1e-5)


def test_a_loop_without_data_averages_gradients_over_the_members(start_device):
    def program(rank):
        start_device(rank)
        weight, unused, log = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
        for step in reknit.join(state={"weights": [weight, unused]}).steps(steps=5):
            if rank and step.index not in (2, 3):
                (weight * rank).sum().backward()
            assert list(step) == [] and step.commit()
            log.append(None if weight.grad is None else weight.grad.tolist())
            weight.grad = None
        return log, unused.grad

    assert run(3, program) == [([[1, 1], [1, 1], None, None, [1, 1]], None)] * 3


class Counting(nn.Module):
    """Has a buffer that is not persistent, and that forward replaces."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return self.norm(x)


def test_an_abort_restores_buffers_and_clears_gradients_and_a_commit_adopts_micro_batch_0s(cluster):
    def program(rank):
        model, verdicts = Counting(), []
        for step in reknit.join(state={"model": model}).steps(12, 12, 2, steps=2, shuffle=False):
            committed = copy.deepcopy(list(model.buffers()))
            for samples in step:
                assert_same(list(model.buffers()), committed)
                model(features(samples)).square().sum().backward()
            if (rank, step.index) == (0, 1):
                die()
            verdicts.append(step.commit())
            if not verdicts[-1]:
                assert_same(list(model.buffers()), committed)
                assert model.norm.weight.grad is None
            model.zero_grad()
        return verdicts, list(model.buffers())

    reference = Counting()
    for _ in range(2):
        reference(features([0, 1]))
    assert_same(outcomes(cluster.founders(3, program)[1:]), [([True, False, True], list(reference.buffers()))] * 2)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand(()) + np.random.rand() + random.random()}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_each_sample_is_committed_once_with_the_same_noise_while_shares_change(num_workers, cluster, tmp_path):
    def program(number, num_workers=num_workers):
        job = reknit.join()
        for step in job.steps(Noisy(), global_batch=12, micro_batch=2, epochs=2, num_workers=num_workers):
            lines = []
            for batch in step:
                dropout = f"{torch.rand(())} {np.random.rand()} {random.random()}"
                lines += [f"{step.epoch} {i} {x} {dropout}\n" for i, x in zip(*batch.values(), strict=True)]
                if (number, step.index) == (0, 3):
                    die()
            if (number, step.index) == (1, 6):
                job.drain()
            if step.commit():
                lines += [f"after {step.index} {torch.rand(())}\n"] if job.world.rank == 0 else []
                with open(tmp_path / ("alone" if number is None else "churn"), "a") as log:
                    log.write("".join(lines))

    workers = cluster.founders(3, program, least=2)
    assert workers[1].outcome() == "drained"
    cluster.wait_for("paused")
    outcomes([workers[2], cluster.fork(3, program)])
    alone(lambda: program(None, 0))
    churn, expected = (sorted((tmp_path / name).read_text().splitlines()) for name in ("churn", "alone"))
    assert churn == expected
    assert sorted(int(line.split()[1]) for line in churn if line.startswith("0 ")) == list(range(100))
    assert len({line.split()[2] for line in churn}) > 200


def test_a_joiner_gets_adams_moments_the_warm_up_and_the_scale(cluster):
    def program(number):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        model[0].requires_grad_(False)
        # One micro-batch a step, so the second worker never has one.
        for step in reknit.join(state=state).steps(16, global_batch=4, micro_batch=4, steps=14, exact=True):
            for samples in step:
                with torch.autocast("cpu", torch.float16):
                    scaler.scale(model(features(samples)).float().square().mean() * 10).backward()
            if (number, step.index) == (1, 5):
                die()
            if step.commit():
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                if step.index == 2:
                    model.requires_grad_(True)
            optimizer.zero_grad()
        return {name: part.state_dict() for name, part in state.items()}

    workers = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    expected = alone(lambda: program(None))
    assert_same(outcomes([workers[0], cluster.fork(2, program)]), [expected] * 2)
    assert expected["scaler"]["scale"] < 2.0**20 and 0 < expected["optimizer"]["state"][0]["step"] < 14


def test_a_worker_without_micro_batches_follows_what_they_freeze_and_switch(start_device, cluster):
    def backward(model, samples):
        model.train().requires_grad_(True)
        model[2:](features(samples)).square().mean().backward()
        model[2:].requires_grad_(False)
        model(features(samples)).mean().backward()

    def flags(model):
        return [one.requires_grad for one in model.parameters()], [one.training for one in model.modules()]

    def program(rank):
        start_device(rank)
        model = mlp().eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in reknit.join({"model": model}).steps(4, 4, 2, steps=3, shuffle=False):
            before = flags(model)
            for samples in step:
                backward(model, samples)
            if (rank, step.index) == (3, 0):
                die()
            if step.commit():
                optimizer.step()
            else:
                assert flags(model) == before
            optimizer.zero_grad()
        return model.state_dict(), flags(model)

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        backward(model, [0, 1, 2, 3])
        optimizer.step()
        optimizer.zero_grad()
    assert_same(outcomes(cluster.founders(4, program)[:3]), [(model.state_dict(), flags(model))] * 3, 1e-6)


def test_compiled_autograd_with_several_buckets():
    def train(has_job):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 1100), nn.Tanh(), nn.Linear(1100, 1100), nn.Linear(1100, 1100)).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def work(x):
            model(x).square().mean().backward()

        if has_job:
            torch._dynamo.config.compiled_autograd = True
            work = torch.compile(work, backend="aot_eager")
        for step in reknit.join({"model": model}).steps(8, 8, 2, steps=3) if has_job else [[list(range(8))]] * 3:
            for samples in step:
                work(features(samples).double())
            assert not has_job or step.commit()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(run(2, lambda _: train(True)), [alone(lambda: train(False))] * 2, 1e-6)
