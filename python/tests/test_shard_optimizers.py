"""What `reknit.shard` does with optimizers of all kinds, and with the ways in which programs use them."""

import copy
import pickle

import pytest
import torch
from harness import alone, assert_same, die, outcomes, run
from sharded_job import Net, faults, train
from torch import nn, optim

import reknit


class Lion(optim.Optimizer):
    """A user's own optimizer, with plain numbers in its state, and a norm of each whole parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            for one in (one for one in group["params"] if one.grad is not None):
                state = self.state[one]
                state["count"] = state.get("count", 0) + 1
                state["momentum"] = 0.9 * state.get("momentum", 0) + one.grad / (one.grad.norm() + 1e-6)
                one.sub_(state["momentum"].sign(), alpha=group["lr"] / (state["count"] + self.state["steps"]))


class ByName(optim.Optimizer):
    """It knows a parameter by its name, by a list of the group's, and by an attribute."""

    def __init__(self, named):
        super().__init__(named, {})
        self.param_groups[0]["rates"] = [0.01 * (1 + at % 3) for at in range(len(self.param_groups[0]["params"]))]

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        for name, rate, one in zip(group["param_names"], group["rates"], group["params"], strict=True):
            if one.grad is not None and name != "head.bias":
                one.sub_(one.grad, alpha=rate * getattr(one, "factor", 1))


class CountsInItsGroup(optim.SGD):
    def step(self, closure=None):
        for group in (group for group in self.param_groups if group["params"]):
            group["count"] = group.get("count", 0) + 1


class KnowsItsParameters(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.without_decay = {id(parameters[0])}


class NormalisedSGD(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        parameters = [one for group in self.param_groups for one in group["params"]]
        nn.utils.clip_grad_norm_(parameters, 1.0)
        super().step()


class Noisy(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for one in self.param_groups[0]["params"]:
            one.add_(torch.randn_like(one))


KINDS = {
    **{name: getattr(optim, name) for name in ("ASGD", "Rprop", "RMSprop", "Adagrad", "Adadelta", "Adamax")},
    **{name: getattr(optim, name) for name in ("NAdam", "RAdam", "Adafactor")},
    "amsgrad": lambda parameters: optim.Adam(parameters, amsgrad=True, weight_decay=0.1),
    "foreach": lambda parameters: optim.AdamW(parameters, foreach=True),
    "fused": lambda parameters: optim.AdamW(parameters, fused=True),
    "own": Lion,
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_optimizer_gives_its_own_bits_and_its_own_checkpoint(kind, cluster, tmp_path):
    def program(folder, **options):
        return train(lambda parameters: [KINDS[kind](parameters)], checkpoint_dir=tmp_path / folder, **options)[0]

    workers = cluster.founders(4, lambda _: program("sharded", fault=faults(("w0", 4, "after the commit"))))
    assert_same(outcomes(workers[1:]), [alone(lambda: program("plain", copies=None))] * 3)
    got, plain = (reknit.load(tmp_path / name)["optimizers"][0] for name in ("sharded", "plain"))
    assert_same({key: got["state"][key] for key in plain["state"]}, plain["state"])
    assert got["state"].keys() == plain["state"].keys()
    assert got["param_groups"] == plain["param_groups"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.RMSprop, optim.AdamW])
def test_several_threads_give_the_bits_of_the_unsharded_optimizer(kind, dtype):
    def program(shard):
        torch.set_num_threads(3)
        torch.manual_seed(0)
        weights = nn.Parameter(torch.randn(401, 333).to(dtype))
        optimizer = shard(kind([weights], lr=0.01, weight_decay=0.01))
        for _ in range(30):
            weights.grad = torch.randn_like(weights)
            optimizer.step()
        return weights.detach()

    assert_same(alone(lambda: program(reknit.shard)), alone(lambda: program(lambda optimizer: optimizer)))


def loop(job, steps=8):
    return job.steps(8 * steps, 8, 2, steps=steps, exact=True, shuffle=False)


def through_a_kill_and_a_join(cluster, program):
    """`program(shard, maybe_die)` gives the same on all survivors as on one worker that shards nothing."""

    def start(number):
        def maybe_die(step):
            if (number, step.index) == (1, 5):
                die()

        return cluster.fork(number, lambda _: program(reknit.shard, maybe_die), 3, least=3)

    workers = [start(number) for number in range(3)]
    workers.pop(1).killed()
    expected = alone(lambda: program(lambda optimizer, **_: optimizer, lambda _: None))
    assert_same(outcomes([*workers, start(3)]), [expected] * 3)
    return expected


def test_a_joiner_gets_the_state_that_belongs_to_no_parameter(cluster):
    def program(number):
        return train(lambda parameters: [Lion(parameters)], fault=faults(("w1", 4, "after the commit")))[0]

    workers = cluster.founders(3, program, least=3)
    workers.pop(1).killed()
    expected = alone(lambda: train(lambda parameters: [Lion(parameters)], copies=None)[0])
    assert_same(outcomes([*workers, cluster.fork(3, program, 3, least=3)]), [expected] * 3)


@pytest.mark.parametrize("master_dtype", [None, torch.float64])
def test_an_optimizer_still_knows_which_parameter_is_which(master_dtype):
    def program(shard):
        model = Net()
        model.body[0].weight.factor = 0
        optimizer = shard(ByName(model.named_parameters()))
        for step in loop(reknit.join({"model": model, "optimizer": optimizer})):
            for samples in step:
                model(samples, step.index).backward()
            assert step.commit()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    got = run(3, lambda _: program(lambda optimizer: reknit.shard(optimizer, 1, master_dtype)))
    assert_same(got, [alone(lambda: program(lambda optimizer: optimizer))] * 3, 1e-5 if master_dtype else 0)
    assert all(got[0][name].equal(Net().state_dict()[name]) for name in ("body.0.weight", "head.bias"))


def test_hooks_see_all_parameters_and_a_program_that_would_be_misled_is_warned():
    class Derived(optim.AdamW):
        def step(self, closure=None):
            super().step()

    def program():
        weights, seen = nn.Parameter(torch.ones(36_000, dtype=torch.bfloat16)), []
        weights.grad = torch.ones_like(weights)
        optim.AdamW([weights])
        optimizer = reknit.shard(Derived([weights]), master_dtype=torch.float32)
        optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.param_groups[0]["params"][0] is weights))
        with pytest.warns(UserWarning, match="they run once"):
            optimizer.step()
        assert seen == [True]
        with pytest.warns(UserWarning, match="by parameter"):
            optimizer.state.pop(weights, None)
        with pytest.warns(UserWarning, match="master weights, which are dropped"):
            reknit.shard(optim.AdamW([weights])).load_state_dict(optimizer.state_dict())
        weights.data = weights.double()
        with pytest.raises(reknit.UsageError, match=r"Derived cannot be sharded: .*dtypes have changed"):
            optimizer.step()

    alone(program)


def test_groups_may_be_added_and_layers_thawed_within_the_loop(cluster):
    def program(shard, maybe_die):
        model = Net()
        optimizer = shard(optim.AdamW([*model.embedding.parameters(), *model.frozen.parameters()], lr=0.01))
        job = reknit.join({"model": model, "optimizer": optimizer})
        for step in loop(job):
            for samples in step:
                model(samples, step.index).backward()
            maybe_die(step)
            if step.commit():
                if step.index == 2:
                    optimizer.add_param_group({"params": model.body.parameters(), "lr": 0.02})
                optimizer.step()
                if step.index == 3:
                    model.frozen.requires_grad_(True)
            model.zero_grad()
        return dict(model.state_dict())

    weights = through_a_kill_and_a_join(cluster, program)
    assert not any(weights[name].equal(Net().state_dict()[name]) for name in ("frozen.weight", "body.0.weight"))


@pytest.mark.parametrize(("fused", "master_dtype"), [(False, None), (True, None), (False, torch.float32)])
def test_a_grad_scaler_skips_the_same_steps(fused, master_dtype, cluster):
    def program(shard, maybe_die):
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        optimizer = shard(optim.AdamW(model.parameters(), lr=0.01, fused=fused), master_dtype=master_dtype)
        job = reknit.join({"model": model, "optimizer": optimizer, "scaler": scaler})
        for step in loop(job):
            for samples in step:
                scaler.scale(model(samples, step.index) * (torch.inf if 26 in samples else 1)).backward()
            maybe_die(step)
            if step.commit():
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
        return dict(model.state_dict()), scaler.get_scale()

    weights, scale = through_a_kill_and_a_join(cluster, program)
    assert scale == 16 and all(one.isfinite().all() for one in weights.values())


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_float16_gradients_into_master_weights(fused):
    def program(_):
        weights, scaler = nn.Parameter(torch.ones(36_000).half()), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizer = reknit.shard(optim.SGD([weights], lr=1.0, fused=fused), 1, torch.float32)
        for step in reknit.join({"weights": weights, "optimizer": optimizer, "scaler": scaler}).steps(2, 2, 1, steps=9):
            for _ in step:
                scaler.scale(weights.float().sum() * (torch.inf if step.index == 3 else 2**-13)).backward()
            assert step.commit()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return weights.detach()

    # Each update by itself is too small for float16.
    assert_same(run(2, program), [torch.full((36_000,), 1 - 2**-10).half()] * 2)


def test_a_scheduler_from_before_hooks_a_closure_and_channels_last(cluster):
    def program(shard, maybe_die):
        torch.manual_seed(0)
        model, calls = nn.Conv2d(24, 79, 3).to(memory_format=torch.channels_last), {"count": 0}
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        optimizer.register_step_post_hook(lambda *_: calls.update(count=calls["count"] + 1))
        assert shard(optimizer) is optimizer and isinstance(optimizer, optim.Adam)
        job = reknit.join({"model": model, "optimizer": optimizer, "scheduler": scheduler, "calls": calls})
        for step in loop(job):
            for samples in step:
                model(torch.sin(torch.arange(24 * 25.0) * samples[0]).view(1, 24, 5, 5)).square().mean().backward()
            maybe_die(step)
            if step.commit():
                assert optimizer.step(lambda: 7) == 7
                scheduler.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), calls

    assert through_a_kill_and_a_join(cluster, program)[1] == {"count": 8}


def test_several_loops_a_map_and_a_second_optimizer_that_is_not_sharded(cluster):
    def program(shard, maybe_die):
        model, scores = Net(), {"all": []}
        sharded, plain = shard(optim.AdamW(model.body.parameters())), optim.Adam(model.head.parameters())
        job = reknit.join({"model": model, "sharded": sharded, "plain": plain, "scores": scores})
        for steps in (3, 8, 2):
            for step in loop(job, steps):
                for samples in step:
                    model(samples, step.index).backward()
                maybe_die(step)
                if step.commit():
                    sharded.step()
                    plain.step()
                model.zero_grad()
            with torch.no_grad():
                scores["all"] += job.map(12, lambda samples: model(samples, 0).item(), 3, progress=False) or []
        return dict(model.state_dict()), scores

    assert len(through_a_kill_and_a_join(cluster, program)[1]["all"]) == 12


def test_a_state_dict_goes_in_and_comes_out_of_a_worker_that_keeps_everything():
    def program():
        def take_a_step(model, optimizer):
            model([1, 2, 3], 3).backward()
            optimizer.step()
            optimizer.zero_grad()

        model = Net()
        take_a_step(model, plain := optim.AdamW(model.parameters()))
        twin = copy.deepcopy(model)
        sharded = reknit.shard(optim.AdamW(twin.parameters()))
        sharded.load_state_dict(copy.deepcopy(plain.state_dict()))
        take_a_step(model, plain)
        take_a_step(twin, sharded)
        assert_same(sharded.state_dict(), plain.state_dict())
        reknit.shard(plain)
        assert_same(plain.state_dict(), sharded.state_dict())
        with pytest.raises(reknit.UsageError, match="cannot be copied or pickled"):
            pickle.dumps(sharded)

    alone(program)


def test_a_worker_with_some_pieces_has_no_state_dict():
    def program(_):
        held = []
        train(lambda parameters: held.append(optim.AdamW(parameters)) or held)
        with pytest.raises(reknit.UsageError, match=r"keeps only some pieces.*job.save"):
            held[0].state_dict()

    run(3, program)


def overlapping():
    memory = torch.zeros(8)
    return [nn.Parameter(memory[:6]), nn.Parameter(memory[4:])]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda all: reknit.shard(optim.LBFGS(all)), "LBFGS cannot be sharded: it needs a closure"),
        (lambda all: reknit.shard(NormalisedSGD(all)), "NormalisedSGD cannot be sharded: .*other parameters"),
        (lambda all: reknit.shard(CountsInItsGroup(all)), "CountsInItsGroup cannot be sharded: .*its groups"),
        (lambda all: reknit.shard(KnowsItsParameters(all), 1, torch.float64), "its without_decay refers to parameters"),
        (lambda all: reknit.shard(Noisy(all)), "Noisy cannot be sharded: .*random"),
        (lambda all: reknit.shard(optim.SGD(all, differentiable=True)), "SGD cannot be sharded: with differentiable"),
        (lambda _: reknit.shard(optim.SGD(overlapping())), "parameters 0 and 1 share memory"),
        (lambda _: reknit.shard(optim.SGD(nn.LazyLinear(3).parameters())), "lazy layer"),
        (lambda all: reknit.shard(reknit.shard(optim.SGD(all))), "sharded already"),
        (lambda all: reknit.shard(all), "takes a torch optimizer"),
        (lambda all: reknit.shard(optim.SGD(all), copies=0), "copies must be a whole number of at least 1"),
        (lambda all: reknit.shard(optim.SGD(all), copies=1.5), "copies"),
        (lambda all: reknit.shard(optim.SGD(all), master_dtype="float32"), "master_dtype must be"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(make, complaint):
    def program():
        with pytest.raises(reknit.UsageError, match=complaint):
            make(list(Net().parameters()))

    alone(program)


def test_workers_that_shard_differently_are_refused(cluster):
    workers = cluster.founders(3, lambda number: train(copies=3 if number == 2 else 2))
    assert "3 copies" in workers[2].outcome(1)
    outcomes(workers[:2])
