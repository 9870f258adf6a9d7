"""Losses across workers equal plain PyTorch on the whole batch."""

import warnings

import numpy as np
import pytest
import torch
from harness import Cluster, alone, assert_same, die, eventually, run
from lockstep_job import Towers, all_rows, assert_close, make_data, own_rows, train, train_plainly
from torch import nn

import reknit


@pytest.mark.parametrize("loss_of", [own_rows, all_rows])
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_a_contrastive_loss_with_sync_batch_norm(workers, loss_of):
    def program(_):
        warnings.simplefilter("error", UserWarning)
        return train(loss_of)

    assert_close(run(workers, program), [alone(train_plainly)] * workers)


@pytest.mark.parametrize("point", ["forward", "gather", "backward", "within backward", "commit"])
def test_through_kills_a_join_and_a_resume(point, start_device, tmp_path):
    def program(number):
        def at(now, step):
            if now == point and step.index == {0: 1, 2: 3, 3: 6}.get(number):
                die()

        start_device(number)
        return train(at=at, join={"checkpoint_dir": tmp_path, "checkpoint_every": 2}, num_workers=number % 2)

    with Cluster() as cluster:
        founders = cluster.founders(3, program, least=2)
        founders[0].killed(), founders[2].killed()
        cluster.fork(3, program, 3, 2).killed(), founders[1].stop()
    assert_close(run(4, lambda number: program(4 + number)), [alone(train_plainly)] * 4)


@pytest.mark.parametrize("workers", [1, 3, 7])
def test_several_passes_each_have_their_part_of_the_batch(workers, monkeypatch):
    monkeypatch.setattr("lockstep_job.SAMPLES", 33)

    def program(_):
        warnings.simplefilter("ignore")
        return train(lockstep=2)

    assert_close(run(workers, program), [alone(lambda: train_plainly(2))] * workers)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_with_a_stream(num_workers):
    def program(_, lanes):
        data = make_data()
        stream = reknit.Stream(lambda lane, *_: (data[at] for at in range(lane, len(data), lanes)), lanes)
        return train(data=stream, num_workers=num_workers)

    assert_close(run(3, lambda rank: program(rank, 1)), [alone(train_plainly)] * 3)
    assert_close(run(3, lambda rank: program(rank, 4)), [alone(lambda: program(0, 4))] * 3)


def test_sync_batch_norm_survives_a_death_without_with_step_and_is_put_back(cluster):
    def program(rank):
        model, forward = Towers().images, nn.SyncBatchNorm.forward
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        job = reknit.join({"model": model})
        for step in job.steps(make_data(), 11, steps=3, lockstep=True):
            for images, _ in step:
                if rank == step.index == 1:
                    die()
                loss = model(images).square().mean()
                if rank == step.index == 2:
                    die()
                loss.backward()
            if step.commit():
                optimizer.step()
            optimizer.zero_grad()
        assert nn.SyncBatchNorm.forward is forward
        return dict(model.state_dict())

    assert_close(cluster.founders(3, program)[0].outcome(), alone(lambda: program(0)))


#: Each gives a member's result: from its group and its own tensor, and from all members' tensors and its rank.
CALLS = {
    "all_gather": (lambda g, x: torch.stack(g.all_gather(x)), lambda xs, _: torch.stack(xs)),
    "async": (lambda g, x: g.all_gather(x, concat=0, async_op=True).wait(), lambda xs, _: torch.cat(xs)),
    "sum": (lambda g, x: g.all_reduce(x), lambda xs, _: sum(xs)),
    "avg": (lambda g, x: g.all_reduce(x, "avg"), lambda xs, _: sum(xs) / len(xs)),
    "max": (lambda g, x: g.all_reduce(x, op="max"), lambda xs, _: torch.stack(xs).amax(0)),
    "prod": (lambda g, x: g.all_reduce(x, "prod"), lambda xs, _: torch.stack(xs).prod(0)),
    "reduce_scatter": (lambda g, x: g.reduce_scatter(x), lambda xs, rank: sum(xs).tensor_split(len(xs))[rank]),
    "all_to_all": (
        lambda g, x: torch.cat(g.all_to_all([x[: 1 + (to + g.rank) % 3] for to in range(g.size)])),
        lambda xs, rank: torch.cat([x[: 1 + (rank + source) % 3] for source, x in enumerate(xs)]),
    ),
}


@pytest.mark.parametrize("samples", [3, 2, 1])
def test_each_collective_is_differentiable_with_unequal_weights(samples, start_device):
    inputs, weights = torch.linspace(0.5, 2, 21, dtype=torch.float64).reshape(3, 7).sin(), [1.0, 5.0, 0.25]

    def fresh():
        return torch.linspace(1, 2, 7, dtype=torch.float64).requires_grad_()

    def program(rank):
        start_device(rank)
        parameter, gradients = fresh(), {}
        job = reknit.join({"parameter": parameter})
        for name, (call, _) in CALLS.items():
            for step in job.steps(samples, samples, epochs=1, lockstep=True, shuffle=False):
                for [own] in step:
                    step.weight(weights[own])
                    assert (job.world.rank, job.world.size) == (own, samples)
                    (call(job.world, parameter * inputs[own]) * (1 + own)).sin().sum().backward()
                assert step.commit() and job.world.size == 3
            gradients[name], parameter.grad = parameter.grad.clone(), None
        return gradients

    def plainly(result_of):
        parameter = fresh()
        xs = list(parameter * inputs[:samples])
        total = sum(weights[own] * (result_of(xs, own) * (1 + own)).sin().sum() for own in range(samples))
        return torch.autograd.grad(total / sum(weights[:samples]), parameter)[0]

    assert_close(run(3, program), [alone(lambda: {name: plainly(each) for name, (_, each) in CALLS.items()})] * 3)


def test_a_member_without_a_sample_sees_what_the_first_sees_and_counts_for_nothing():
    def program(_):
        job = reknit.join()
        world, pair = job.world, job.group("pair", ["w1", "w2"])
        for step in job.steps(2, 2, epochs=1, lockstep=True, shuffle=False):
            for [own] in step:
                step.add(samples=1)
                out = np.zeros(1)
                world.barrier(), world.all_reduce(np.array([own + 1.0]), out=out)
                seen = [own, world.members, out[0], world.all_reduce(own + 1, "min"), list(world.all_gather(own))]
                seen += [world.broadcast(own, 1), world.reduce(own + 1), world.gather(own, 1), world.scatter([7, 8])]
                seen += [pair.all_reduce(own + 1)]
            assert step.commit() and step.totals == {"samples": 2}
        return seen

    first = [0, ["w0", "w1"], 3, 1, [0, 1], 1, 3, None, 7]
    assert run(3, program) == [[*first, None], [1, *first[1:6], None, [0, 1], 8, 2], [*first, 2]]


def test_a_compiled_model_and_loss():
    def program(_):
        warnings.filterwarnings("error", ".*Dynamo")
        model = Towers()
        model.compile(backend="aot_eager")
        return train(torch.compile(all_rows, backend="aot_eager"), model=model)

    assert_close(run(2, program), [alone(train_plainly)] * 2)


def test_gathered_labels_need_no_gradient():
    def program(rank):
        x = torch.ones(1, requires_grad=True)
        job = reknit.join({"x": x})
        for step in job.steps(steps=1, lockstep=True):
            gathered = job.world.all_gather({"labels": torch.tensor([1.0 + rank]), "x": x}, concat=0)
            (gathered["x"] @ gathered["labels"]).backward()
            assert step.commit()
        return gathered["labels"].numpy().tolist(), x.grad.item()

    assert run(2, program) == [([1, 2], 3)] * 2


def test_a_loop_without_data():
    def program(rank):
        model, (images, texts) = Towers(), make_data()[:9]
        job = reknit.join({"model": model})
        for step in job.steps(steps=1, lockstep=True):
            own_rows(
                job.world, *model(images.chunk(job.world.size)[rank], texts.chunk(job.world.size)[rank])
            ).backward()
            assert step.commit()
        return [one.grad for one in model.parameters()]

    assert_close(run(3, program), [alone(lambda: program(0))] * 3)


def test_transforms_draw_the_same_numbers_with_any_workers():
    class Noisy:
        def __len__(self):
            return 7

        def __getitem__(self, _):
            return torch.rand(())

    def program(_):
        job = reknit.join()
        for step in job.steps(Noisy(), 7, epochs=1, lockstep=True):
            seen = [job.world.all_gather(batch, concat=0) for batch in step]
            step.commit()
        return seen

    assert_same(run(3, program)[0], alone(lambda: program(0)))


def test_what_depends_on_the_workers_gets_one_warning():
    def program(_):
        model = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout()).double()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for step in reknit.join({"model": model}).steps(make_data(), 8, 2, steps=3, lockstep=True):
                for _, texts in step:
                    model(texts).sum().backward()
                step.commit()
        return [str(one.message) for one in said]

    large, norm, random = run(2, program)[0]
    assert "takes 4 samples at once" in large and "BatchNorm model.0" in norm and "random numbers" in random


def weightless(job, step, x):
    step.weight(job.world.rank)
    job.world.all_reduce(x).backward()


def crossed(job, step, x):
    results = [job.world.all_reduce(x * 2), job.world.all_reduce(x * 3)]
    results[job.world.rank].backward()


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (lambda job, _, x: job.world.all_gather(x), {"lockstep": False}, "lockstep=True"),
        (lambda *_: None, {"exact": True}, "exact=True cannot hold with lockstep"),
        (lambda job, step, x: (job.world.all_reduce(x).backward(), step.weight(5)), {}, "call step.weight.. before"),
        (lambda job, _, x: job.world.broadcast(x), {}, "it is not differentiable"),
        (lambda job, _, x: job.world.all_reduce(x, out=torch.zeros(())), {}, "cannot go to out="),
        (weightless, {}, "the micro-batch of w0 has weight 0"),
        (crossed, {}, "has come to another collective"),
    ],
)
def test_misuse_is_named(body, options, message, cluster):
    def program(rank):
        x = torch.ones((), requires_grad=True)
        job = reknit.join({"x": x})
        with pytest.raises(reknit.Error, match=message):
            for step in job.steps(4, 4, 2, epochs=1, **{"lockstep": True} | options):
                with step:
                    for _ in step:
                        body(job, step, x)
                step.commit()
        raise SystemExit(3)

    # The first to raise aborts the step, and the other may go on alone.
    workers = cluster.founders(2, program)
    eventually(lambda: all(one.poll() for one in workers))
    assert 3 in [one.status for one in workers], [one.outcome(one.status) for one in workers]
