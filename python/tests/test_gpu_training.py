"""The training loop on the fake GPU: what a step costs, and that its results are those of plain PyTorch."""

import copy
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from fake_gpu import watched
from harness import Cluster, alone, assert_same, die, outcomes, run
from torch import nn

import reknit

SAMPLES, GLOBAL_BATCH, MICRO_BATCH = 200, 20, 4


def network(depth=3, dtype=torch.float32):
    """No tensor's size is a multiple of 16 bytes."""
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.BatchNorm1d(5)) for _ in range(depth))
    return nn.Sequential(*layers).to(dtype)


def loss_and_tokens(model, samples):
    """Every third micro-batch has no tokens, and so a mean loss of NaN."""
    x = torch.sin(torch.tensor(samples)[:, None] * torch.arange(1.0, 6)).to(model[0][0].weight.dtype)
    mask = torch.arange(len(samples)) < (samples[0] // MICRO_BATCH + 1) % 3 * 2
    return ((model(x) - x).square().mean(1) * mask).sum() / mask.sum(), mask.sum()


def steps_of(job, count, **options):
    return job.steps(SAMPLES, GLOBAL_BATCH, MICRO_BATCH, steps=count, shuffle=False, **options)


def micro_batches(step, model):
    for samples in step:
        loss, tokens = loss_and_tokens(model, samples)
        step.weight(tokens)
        loss.backward()
        step.record(loss=loss, tokens=tokens)


def train(count, exact, fault=lambda *_: None, **checkpoints):
    model, log = network(), {"losses": []}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    job = reknit.join({"model": model, "optimizer": optimizer, "log": log}, **checkpoints)
    for step in steps_of(job, count, exact=exact):
        micro_batches(step, model)
        fault(job, step.index, "before the commit")
        if step.commit():
            optimizer.step()
            log["losses"].append(step.metrics["loss"])
            fault(job, step.index, "after the optimizer")
        optimizer.zero_grad()
    return dict(model.state_dict()), torch.tensor(log["losses"])


def train_in_plain_pytorch(count):
    model, losses = network(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for start in range(0, count * GLOBAL_BATCH, GLOBAL_BATCH):
        committed, parts, adopted = dict(model.named_buffers()), [], None
        for first in range(start, start + GLOBAL_BATCH, MICRO_BATCH):
            # Each micro-batch starts from the committed buffers, and the step adopts those of the first with weight.
            twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
            parts.append(loss_and_tokens(twin, list(range(first, first + MICRO_BATCH))))
            adopted = adopted or (parts[-1][1] > 0 and dict(twin.named_buffers()))
        loss = sum(loss * tokens for loss, tokens in parts if tokens) / sum(tokens for _, tokens in parts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        for name, buffer in committed.items():
            buffer.copy_(adopted[name])
    return dict(model.state_dict()), torch.tensor(losses)


@contextmanager
def counted(job, cuda):
    """Gives what the block has added to the counters, once it has ended."""
    added, before, downloads = {}, job._membership.counters(), cuda.downloads
    yield added
    added.update({name: count - before[name] for name, count in job._membership.counters().items()})
    added["downloads"] = cuda.downloads - downloads


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"exact": True}),
        (torch.bfloat16, {}),
        (torch.float16, {"reduce_in_float32": False}),
    ],
)
def test_a_steady_step_has_no_round_before_a_launch_and_one_wait_for_the_device(dtype, options, double, small_buckets):
    def program(rank):
        cuda, model, steps = double.install(rank), network(dtype=dtype), []
        job = reknit.join({"model": model})
        loop, download = iter(steps_of(job, 6, **options)), cuda.to_host

        def to_host(x):
            # The stream must be behind all calls by now, or a real GPU would be waited for a second time.
            assert step._attempt._participant._launched == []
            return download(x)

        cuda.to_host = to_host
        for _ in range(6):
            with watched():
                # Now and then this includes an audit, which downloads the state.
                step = next(loop)
                with counted(job, cuda) as whole:
                    with counted(job, cuda) as in_loop:
                        micro_batches(step, model)
                    calls = len(step._attempt._participant._batches.buckets) + 1
                    assert step.commit()
            assert all(parameter.grad.data_ptr() % 16 == 0 for parameter in model.parameters())
            model.zero_grad()
            steps.append((calls, in_loop, whole))
        assert next(loop, None) is None
        return steps

    # The first step makes the communicator, and shows which buffers change.
    for calls, in_loop, whole in (step for steps in run(3, program) for step in steps[2:]):
        assert calls == 4
        assert in_loop == {"rounds_before_launch": 0, "launches": calls, "device_waits": 0, "downloads": 0}
        assert (whole["rounds_before_launch"], whole["launches"]) == (0, calls)
        assert whole["device_waits"] + whole["downloads"] == 1


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_of_a_steady_step_do_not_grow_with_the_number_of_tensors(dtype, exact, double):
    def kernels(rank, depth):
        double.install(rank)
        model = network(depth, dtype)
        loop = iter(steps_of(reknit.join({"model": model}), 4, exact=exact))
        for _ in range(4):
            with watched() as counts:
                step = next(loop)
                micro_batches(step, model)
                assert step.commit()
            model.zero_grad()
        assert next(loop, None) is None
        return Counter(counts)

    few = run(2, lambda rank: kernels(rank, 2))
    assert few == run(2, lambda rank: kernels(rank, 9))
    assert all(counts["aten._foreach_copy_.default"] for counts in few)


@pytest.mark.parametrize("exact", [False, True])
def test_training_through_a_kill_a_join_and_a_resume_equals_plain_pytorch(exact, double, small_buckets, tmp_path):
    def program(number):
        def fault(job, *moment):
            if (number, *moment) == (0, 3, "before the commit"):
                die()
            if moment == (6, "after the optimizer"):
                job.save()
                die()

        double.install(number)
        return train(10, exact, fault, checkpoint_dir=tmp_path)

    with Cluster() as cluster:
        workers = cluster.founders(3, program, least=3)
        workers[0].killed()
        cluster.wait_for("paused")
        for worker in [*workers[1:], cluster.fork(3, program)]:
            worker.killed()
    results = run(2, lambda rank: program(4 + rank))
    assert_same(results[0], results[1])
    assert_same(results[0], train_in_plain_pytorch(10), 1e-4)
    if exact:
        # There the weights are on the host.
        assert_same(results[0], alone(lambda: train(10, exact)))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("slip", ["fewer buckets", "a smaller bucket", "the same sizes"])
def test_a_member_that_sums_other_gradients_gets_everyone_a_mismatch(slip, exact, double, small_buckets):
    def program(rank):
        double.install(rank)
        model, commits = network(), 0
        model[0][2].bias.requires_grad_(False)
        with pytest.raises(reknit.MismatchError, match="must train the same parameters"):
            for step in steps_of(reknit.join({"model": model}), 4, exact=exact):
                if (rank, step.index) == (1, 3):
                    frozen = {"fewer buckets": model[0], "a smaller bucket": model[0][0].bias}
                    frozen.get(slip, model[0][2].weight).requires_grad_(False)
                    model[0][2].bias.requires_grad_(slip == "the same sizes")
                micro_batches(step, model)
                commits += step.commit()
                model.zero_grad()
        assert all(parameter.grad is None for parameter in model.parameters())
        return commits, model[0][2].num_batches_tracked.item()

    assert run(3, program) == [(3, 3)] * 3


@pytest.mark.parametrize("other", ["all_reduce", "another name"])
def test_a_member_that_makes_another_call_than_the_planned_gather_gets_everyone_a_mismatch(other, double):
    def program(rank):
        cuda, job, rounds = double.install(rank), reknit.join(), []
        world, x = job.world, torch.full((rank + 1, 3), rank + 0.5)
        world.declare("x", x)
        world.declare("y", x)
        with pytest.raises(reknit.MismatchError):
            for step in job.steps(steps=4):
                with counted(job, cuda) as added:
                    if (rank, step.index) != (1, 3):
                        parts = world.all_gather(x, name="x")
                    else:
                        parts = world.all_reduce(x) if other == "all_reduce" else world.all_gather(x, name="y")
                assert step.commit()
                assert_same(list(parts), [torch.full((r + 1, 3), r + 0.5) for r in range(3)])
                rounds.append(added["rounds_before_launch"])
        return rounds[1:]

    assert run(3, program) == [[0, 0]] * 3


@pytest.mark.parametrize("weight", [-1.0, torch.nan, torch.inf])
def test_a_bad_weight_on_the_device_is_an_error_at_the_commit(weight, double):
    def program():
        double.install(0)
        model = network()
        for step in steps_of(reknit.join({"model": model}), 1):
            for samples in step:
                step.weight(torch.tensor(weight))
                loss_and_tokens(model, samples)[0].backward()
            with pytest.raises(reknit.UsageError, match="must be finite, and at least 0"):
                step.commit()
            return [parameter.grad for parameter in model.parameters()]

    assert alone(program) == [None] * 12


def test_weights_and_records_keep_the_values_that_they_had_at_the_call(double, cluster):
    def program(rank):
        double.install(rank)
        reused = torch.zeros(1)
        for step in reknit.join().steps(4, 4, 1, steps=1, shuffle=False):
            for (sample,) in step:
                step.weight(reused.fill_(sample))
                step.record(value=reused.mul_(10))
            assert step.commit()
        return step.metrics

    assert outcomes(cluster.founders(2, program)) == [{"value": pytest.approx(140 / 6)}] * 2
