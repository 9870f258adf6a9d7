"""Programs whose members would drift apart get an error, and similar ones that are right get their result."""

import warnings

import pytest
import torch
from harness import alone, assert_same, die, outcomes, run
from torch import nn

import reknit

X = torch.sin(torch.arange(48.0, dtype=torch.float64)).view(12, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)).double()


def loss_of(model, samples):
    return (model(X[samples]) - X[samples, :1]).square().mean()


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("exceeds_in", [0, 2])
def test_an_embedding_with_max_norm(exceeds_in, workers, start_device):
    def program(rank):
        start_device(rank)
        table = nn.Embedding.from_pretrained(torch.full((6, 2), 0.1), freeze=False, max_norm=1.0)
        table.weight.data[2 * exceeds_in + 1] = 5
        with pytest.raises(reknit.UsageError, match=r"parameter table.weight was written.*after the commit"):
            for step in reknit.join({"table": table}).steps(6, 2, 1, epochs=1, shuffle=False):
                for samples in step:
                    table(torch.tensor(samples)).sum().backward()
                assert step.commit()
                table.zero_grad()
        return step.index

    assert run(workers, program) == [exceeds_in] * workers


@pytest.mark.parametrize(("write", "index"), [("data", 0), ("in place", 2), ("frozen", 2), ("new data", 2)])
def test_any_other_parameter_that_one_micro_batch_writes(write, index, start_device):
    def program(rank):
        start_device(rank)
        model = network()
        bias = model[2].bias.requires_grad_(write != "frozen")
        with pytest.raises(reknit.UsageError, match=r"parameter model.2.bias was written"):
            for step in reknit.join({"model": model}).steps(4, 4, 1, steps=4, shuffle=False):
                for samples in step:
                    loss_of(model, samples).backward()
                    if (step.index, samples) == (index, [3]) and write == "new data":
                        bias.data = -bias.data
                    elif (step.index, samples) == (index, [3]):
                        (bias.data if write == "data" else bias.detach()).neg_()
                assert step.commit()
                model.zero_grad()
        return step.index

    assert run(2, program) == [index] * 2


@pytest.mark.parametrize("rows", [512, 1 << 17])
def test_a_write_whose_changes_would_cancel_in_a_sum_of_wider_words(rows):
    def program():
        model = nn.Linear(64, rows)
        with pytest.raises(reknit.UsageError, match=r"parameter model.weight was written"):
            for step in reknit.join({"model": model}).steps(1, 1, 1, steps=1):
                for _ in step:
                    model.weight.data[:, 1] *= 2
                step.commit()

    alone(program)


def test_a_write_in_an_aborted_attempt_that_the_next_one_only_repeats(start_device, cluster):
    def program(rank):
        start_device(rank)
        model = network()
        job = reknit.join({"model": model})
        with pytest.raises(reknit.UsageError, match=r"parameter model.2.bias was written"):
            for step in job.steps(3, 3, 1, steps=2, shuffle=False):
                for samples in step:
                    if samples == [0]:
                        model[2].bias.detach().fill_(7)
                with step:
                    # The third member dies once the first has written.
                    job.world.barrier()
                    if rank == 2:
                        die()
                step.commit()
        return step.index

    assert outcomes(cluster.founders(3, program)[:2]) == [0, 0]


def test_parameters_without_a_version_or_a_storage():
    def program():
        with torch.inference_mode():
            constant = nn.Parameter(torch.ones(2), requires_grad=False)
        sparse, weight = nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False), nn.Parameter(torch.ones(2))
        for step in reknit.join({"parameters": [constant, sparse, weight]}).steps(2, 2, 1, steps=2):
            for _ in step:
                (weight + constant + sparse.to_dense()[0]).sum().backward()
            assert step.commit()
        return weight.grad.tolist()

    assert alone(program) == [2, 2]


def test_a_parameter_may_be_perturbed_and_put_back(start_device):
    def backward(model, samples):
        weight = model[0].weight.detach()
        saved = weight.clone()
        weight += 0.1
        loss_of(model, samples).backward()
        weight.copy_(saved)

    def train(loop):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in reknit.join({"model": model}).steps(12, 12, 3, steps=3) if loop else [[list(range(12))]] * 3:
            for samples in step:
                backward(model, samples)
            assert not loop or step.commit()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    assert_same(run(2, lambda rank: (start_device(rank), train(True))[1]), [train(False)] * 2, 1e-9)


def lbfgs():
    model = network()
    return model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def local(model, samples):
    model.zero_grad()
    (loss := loss_of(model, samples)).backward()
    return loss


def train_on_the_last_micro_batch(model, optimizer, by_keyword=False):
    for step in reknit.join({"model": model, "optimizer": optimizer}).steps(12, 12, 4, steps=2):
        for samples in step:
            local(model, samples)
        closure = lambda samples=samples: local(model, samples)  # noqa: E731
        assert step.commit()
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["LBFGS", "SGD"])
def test_a_closure_over_a_workers_own_micro_batch(kind, start_device):
    def program(rank):
        start_device(rank)
        model, optimizer = lbfgs()
        optimizer = optimizer if kind == "LBFGS" else torch.optim.SGD(model.parameters())
        with pytest.raises(reknit.UsageError, match=rf"closure of {kind}.step\(\) gave w1, w2 other.*job.map"):
            train_on_the_last_micro_batch(model, optimizer, by_keyword=kind == "SGD")
        return dict(model.state_dict())

    assert_same(run(3, program), [dict(network().state_dict())] * 3)


def test_such_a_closure_on_one_worker_warns():
    def program():
        with pytest.warns(UserWarning, match=r"closure of LBFGS.step\(\).*job.map") as said:
            train_on_the_last_micro_batch(*lbfgs())
        return len(said)

    assert alone(program) == 1


@pytest.mark.parametrize("form", ["map", "whole batch"])
def test_a_closure_that_gives_all_members_the_same_gradients(form):
    def program(_):
        warnings.simplefilter("error", UserWarning)
        model, optimizer = lbfgs()
        job = reknit.join({"model": model, "optimizer": optimizer})

        def part(samples):
            loss = loss_of(model, samples) / 3
            return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

        def mapped():
            loss, *gradients = map(sum, zip(*job.map(12, part, batch=4), strict=True))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            return loss

        for step in job.steps(steps=2):
            assert step.commit()
            optimizer.step(mapped if form == "map" else lambda: local(model, list(range(12))))
            optimizer.zero_grad()
        return dict(model.state_dict())

    model, optimizer = lbfgs()
    for _ in range(2):
        optimizer.step(lambda: local(model, list(range(12))))
    assert_same(run(2, program), [dict(model.state_dict())] * 2, 1e-7)


def one_ahead(batches):
    held = []
    for batch in batches:
        yield from held
        held = [batch]
    yield from held


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("wrapper", [one_ahead, list])
def test_a_wrapper_that_fetches_ahead(wrapper, workers, start_device):
    def program(rank):
        start_device(rank)
        model = network()
        with pytest.raises(reknit.UsageError, match=r"made other gradients than.*before the next batch is taken"):
            for step in reknit.join({"model": model}).steps(12, 12, 3, steps=2):
                for samples in wrapper(step):
                    loss_of(model, samples).backward()
                step.commit()
        return step.index

    assert run(workers, program) == [0] * workers


@pytest.mark.parametrize("habit", ["weight 0", "a later skip", "a collective"])
def test_gradients_after_the_micro_batch_loop_that_are_right_on_one_worker(habit):
    def program():
        weight, log = torch.ones((), requires_grad=True), []
        job = reknit.join({"weight": weight})
        for step in job.steps(2, 2, 1, steps=2, shuffle=False):
            for (sample,) in step:
                if (habit, sample) == ("weight 0", 0):
                    step.weight(0)
                elif habit != "a collective" and (step.index, sample) != (1, 0):
                    (weight * 2).backward()
            (weight * (job.world.all_reduce(10) if habit == "a collective" else 10)).backward()
            assert step.commit()
            log.append(weight.grad.item())
            weight.grad = None
        return log

    assert alone(program) == {"weight 0": [12, 12], "a later skip": [12, 11], "a collective": [10, 10]}[habit]
