"""A step holds one copy of the gradients, unless the program needs another."""

import weakref

import pytest
import torch
from harness import alone, assert_same, run
from torch import nn

import reknit
import reknit._gradients.kept

STEPS, BATCHES = 5, 6


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(5))).to(dtype)


def loss_of(model, sample):
    return model(torch.sin(torch.arange(6.0) * (sample + 1)).to(model[0].weight.dtype)).square().sum()


def train(after=lambda *_: None, zeroes_first=False, **options):
    model, attempts, norms = network(), 0, []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job = reknit.join({"model": model, "optimizer": optimizer})
    for step in job.steps(STEPS * BATCHES, BATCHES, 1, epochs=1, shuffle=False, **options):
        attempts += 1
        if zeroes_first:
            optimizer.zero_grad()
        for [sample] in step:
            loss_of(model, sample).backward()
            step.record(norm=after(model, step.index, sample) or 0)
        if step.commit():
            optimizer.step()
            norms.append(torch.tensor(step.metrics["norm"], dtype=torch.float64))
        if not zeroes_first:
            optimizer.zero_grad()
    return (dict(model.state_dict()), norms), attempts


def train_plainly(after=lambda *_: None):
    model, norms = network(), []
    for index in range(STEPS):
        sums, each = [0] * 5, []
        for sample in range(index * BATCHES, (index + 1) * BATCHES):
            loss_of(model, sample).backward()
            each.append(after(model, index, sample) or 0)
            sums = [total + one.grad for total, one in zip(sums, model.parameters(), strict=True)]
            model.zero_grad()
        for total, one in zip(sums, model.parameters(), strict=True):
            one.data -= 0.1 * total / BATCHES
        norms.append(torch.tensor(sum(each) / BATCHES, dtype=torch.float64))
    return dict(model.state_dict()), norms


@pytest.mark.parametrize("exact", [False, True])
def test_a_buckets_gradients_are_freed_during_the_backward_pass(exact, small_buckets):
    def program(_):
        def watch(model, index, sample):
            for one in model.parameters() if not alive else ():
                # A hook before the accumulation sees the gradient's memory, and does not touch `.grad`.
                one.register_hook(lambda x: storages.append(weakref.ref(x.untyped_storage())))
            alive.append(sum(storage() is not None for storage in storages))
            storages.clear()

        alive, storages = [], []
        return *train(watch, exact=exact), alive[1:]

    for state, attempts, alive in run(2, program):
        assert_same(state, train_plainly(), 1e-12)
        assert (attempts, set(alive)) == (STEPS, {1})


def read(model):
    return model[3].weight.grad.norm().item()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def drop(model):
    model[3].weight.grad = torch.zeros(6, 6, dtype=torch.float64)


def again(model):
    loss_of(model, 99).backward()


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("use", [read, clip, drop, again])
def test_a_program_that_uses_a_micro_batchs_gradients_gets_them(use, first, small_buckets, capfd):
    def after(model, index, _):
        return use(model) if index >= first else None

    for state, attempts in run(2, lambda _: train(after)):
        assert_same(state, train_plainly(after), 1e-12)
        # The first worker to notice may abort the attempt before the other has.
        assert attempts - STEPS in ((1, 2) if first else (0,))
    assert ("so this step is tried again" in capfd.readouterr().err) == bool(first)


def test_a_gradient_that_the_program_keeps_is_real_or_an_error(small_buckets):
    def keep_from(first):
        kept = []
        train(lambda model, index, _: kept.append(model[3].weight.grad) if index >= first else None)
        return [one.abs().sum().item() for one in kept]

    assert all(alone(lambda: keep_from(0)))
    with pytest.raises(AssertionError, match="was kept beyond its micro-batch"):
        alone(lambda: keep_from(2))


def test_a_step_that_begins_with_zero_grad_makes_no_copy_of_them(small_buckets, monkeypatch):
    def program(_):
        copies, real = [], reknit._gradients.kept.copy_all
        monkeypatch.setattr(reknit._gradients.kept, "copy_all", lambda *both: copies.append(real(*both)))
        return train(zeroes_first=True)[0], len(copies)

    assert_same(run(2, program), [(train_plainly(), 1)] * 2, 1e-12)


def test_half_precision_gradients_take_the_place_of_their_sums():
    def program():
        model = network(torch.bfloat16)
        for step in reknit.join({"model": model}).steps(4, 4, 1, steps=1, shuffle=False):
            for [sample] in step:
                loss_of(model, sample).backward()
            assert step.commit()
        return [one.grad.clone() for one in model.parameters()], model[0].weight.grad.untyped_storage().nbytes()

    model, terms = network(torch.bfloat16), []
    for sample in range(4):
        terms.append(torch.stack(torch.autograd.grad(loss_of(model, sample), [*model.parameters()])).float() / 4)
    assert_same(alone(program), (list(sum(terms).bfloat16()), 5 * 40 * 4))
