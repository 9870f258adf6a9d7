"""What users do to a model inside a replica, against plain PyTorch."""

import warnings
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from harness import assert_same, run
from machines import name, run_replicas
from replica_job import (
    GLOBAL_BATCH,
    LAYOUTS,
    MICRO_BATCH,
    assert_close,
    loss_of,
    made,
    make_data,
    make_model,
    make_optimizer,
    meshes,
    on_gradient,
    own_rank,
    parallelize,
    train,
    train_plainly,
    whole,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import reknit

FSDP, BOTH = LAYOUTS["fsdp"], LAYOUTS["both"]


def on_the_meta_device():
    with torch.device("meta"):
        model = make_model()
    parallelize(model, FSDP).to_empty(device="cpu")
    with torch.no_grad():
        for own, value in zip(model.parameters(), make_model().parameters(), strict=True):
            # Only the first replica has the weights.
            value = value if name() in ("a-0", "a-1") else torch.zeros_like(value)
            own.copy_(distribute_tensor(value, own.device_mesh, own.placements))
    return model


def with_activation_checkpoints():
    model = make_model()
    model.blocks = nn.Sequential(*map(checkpoint_wrapper, model.blocks))
    return parallelize(model, FSDP)


def compiled():
    model = make_model()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return parallelize(model, FSDP)


def with_parameters_that_fsdp_ignores():
    model = make_model()
    return parallelize(model, FSDP, ignored_params={*model.gate.parameters(), *model.blocks[0].norm.parameters()})


def with_hybrid_sharding():
    dist.init_process_group("gloo")
    model = make_model()
    ignored = set(model.gate.parameters())
    return fully_shard(
        model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")), ignored_params=ignored
    )


def with_sequence_parallel_norms():
    """Their gradients are partial sums."""
    model, (_, mesh) = make_model(), meshes((None, 2))
    for block in model.blocks:
        block.norm.register_forward_pre_hook(
            lambda _, x: torch.distributed.tensor.DTensor.from_local(x[0], mesh, [Replicate()])
        )
        plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel()}
        parallelize_module(block, mesh, plan)
    return model


MODELS = {
    "meta device": (on_the_meta_device, 2),
    "activation checkpoints": (with_activation_checkpoints, 2),
    "compiled": (compiled, 2),
    "our backend": (lambda: parallelize(make_model(), BOTH, "reknit"), 4),
    "kept gathered": (lambda: parallelize(make_model(), FSDP, reshard_after_forward=False), 2),
    "cut by columns": (lambda: parallelize(make_model(), FSDP, shard_placement_fn=lambda x: Shard(x.ndim - 1)), 2),
    "ignored parameters": (with_parameters_that_fsdp_ignores, 2),
    "offloaded": (lambda: parallelize(make_model(), FSDP, offload_policy=CPUOffloadPolicy(pin_memory=False)), 2),
    "hybrid": (with_hybrid_sharding, 4),
    "sequence parallel": (with_sequence_parallel_norms, 2),
    "not sharded": (make_model, 2),
}


@pytest.mark.parametrize(("build", "size"), MODELS.values(), ids=MODELS)
def test_two_replicas_give_the_result_of_one_process(build, size):
    results = run_replicas(lambda: train(None, 6, model=build(), num_workers=int(build is compiled)), 2 * size, size)
    assert_close(results, [train_plainly(6)] * 2 * size)


def test_mixed_precision_has_the_same_bits_with_any_replicas():
    def program():
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        return train(None, 6, model=parallelize(make_model(torch.float32), FSDP, mp_policy=policy), exact=True)

    (one, _), (three, *_) = run_replicas(program, 2, 2), run_replicas(program, 6, 2)
    assert_same(three, one)
    assert_close(one[1], train_plainly(6)[1], 0.03)


def train_with_extras(model, steps):
    """A regulariser, accumulation over two steps, clipping, totals, and micro-batches whose loss is NaN.

    `steps` gives the steps of a job, or None for plain PyTorch.
    """
    optimizer, data, totals = make_optimizer(model), make_data(), []
    data.tensors[1][[0, 1, 12, 13, 14, 15]] = -100
    batches = list(torch.utils.data.DataLoader(data, GLOBAL_BATCH))
    probe = torch.arange(4)[None]
    for index, step in enumerate(steps(optimizer, data) if steps else batches):
        for tokens, targets in step if steps else [step]:
            if steps:
                step.weight((targets >= 0).sum())
                step.add(tokens=int((targets >= 0).sum()))
            loss_of(model, tokens, targets).backward()
        (0.01 * model(probe).square().mean()).backward()
        assert not steps or step.commit()
        totals.append(step.totals["tokens"] if steps else int((targets >= 0).sum()))
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=index == 1)
    return whole(model.state_dict()), totals


def test_the_features_of_a_step_give_the_result_of_one_process():
    def program():
        model = parallelize(make_model(), FSDP)

        def steps(optimizer, data):
            job = reknit.join({"model": model, "optimizer": optimizer})
            return job.steps(data, GLOBAL_BATCH, MICRO_BATCH, epochs=1, shuffle=False)

        return train_with_extras(model, steps)

    assert_close(run_replicas(program, 4, 2), [train_with_extras(make_model(), None)] * 4)


def train_against_a_critic(model, steps):
    """Two models and optimizers, a scaler, a schedule, a frozen layer, and a critic that is frozen after its pass."""
    critic, data = nn.Linear(11, 1).double(), make_data()
    model.blocks[0].up.requires_grad_(False)
    optimizers, scaler = [make_optimizer(model), make_optimizer(critic)], torch.amp.GradScaler("cpu", growth_interval=2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizers[0], 2, 0.5)
    state = {"model": model, "critic": critic, "optimizers": optimizers, "scaler": scaler, "schedule": schedule}
    for step in steps(state, data) if steps else torch.utils.data.DataLoader(data, GLOBAL_BATCH):
        for tokens, _ in step if steps else [step]:
            logits = model(tokens)
            scaler.scale(critic.requires_grad_()(logits.detach()).square().mean()).backward()
            scaler.scale(critic.requires_grad_(False)(logits).tanh().mean()).backward()
        assert not steps or step.commit()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update(), schedule.step()
    return whole(model.state_dict() | critic.state_dict())


def test_several_models_with_frozen_parts_give_the_result_of_one_process():
    def steps(state, data):
        return reknit.join(state).steps(data, GLOBAL_BATCH, MICRO_BATCH, epochs=1, shuffle=False)

    results = run_replicas(lambda: train_against_a_critic(parallelize(make_model(), FSDP), steps), 4, 2)
    assert_close(results, [train_against_a_critic(make_model(), None)] * 4)


def test_buffers_and_dropout_are_those_of_one_worker():
    def program(shard):
        torch.manual_seed(0)
        model = shard(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 1)).double())
        optimizer = make_optimizer(model)
        job = reknit.join({"model": model, "optimizer": optimizer})
        for step in job.steps(torch.randn(40, 3).double(), 20, 4, steps=4):
            for x in step:
                # In two of the steps, the buffers must be those of the second micro-batch.
                step.weight(int(step._attempt._number >= step.index % 2))
                model(x).square().mean().backward()
            assert step.commit()
            optimizer.step()
            optimizer.zero_grad()
        return whole(model.state_dict())

    results = run_replicas(lambda: program(lambda model: fully_shard(model, mesh=meshes(FSDP)[0])), 4, 2)
    assert_close(results, run(1, lambda _: program(lambda model: model)) * 4, 1e-6)


@pytest.mark.parametrize("is_split", [True, False])
def test_rounds(is_split):
    tokens, targets = make_data(16).tensors

    def program():
        model = with_parameters_that_fsdp_ignores()
        job = reknit.join({"model": model})
        with job.rounds(1) as rounds:
            round = rounds.begin()
            for number in round.split(3) if is_split else [job.world.rank]:
                loss_of(model, tokens[number][None], targets[number][None]).backward()
            assert round.commit()
            share = list(round.share) if is_split else None
        return whole({key: one.grad for key, one in model.named_parameters()}), share

    model, count = make_model(), 3 if is_split else 4
    sum(loss_of(model, tokens[at][None], targets[at][None]) / count for at in range(count)).backward()
    gradients, shares = zip(*run_replicas(program, 4, 2), strict=True)
    assert_close(list(gradients), [{key: one.grad for key, one in model.named_parameters()}] * 4)
    assert not is_split or shares == ([0], [1], [2], [])


@pytest.mark.parametrize(
    "where", ["in the forward pass", "in the backward pass", "before the micro-batches on one rank"]
)
def test_an_aborted_attempt_leaves_fsdp_ready(where):
    def program():
        model = parallelize(make_model(), FSDP)
        optimizer, attempts = make_optimizer(model), []
        job = reknit.join({"model": model, "optimizer": optimizer})

        def lose_a_member(*_):
            if len(attempts) == 3:
                # What a collective of Reknit's does that has been broken off.
                step._attempt._native.abort()
                raise reknit.StepAborted

        if "forward" in where:
            model.blocks[1].up.register_forward_hook(lose_a_member)
        if "backward" in where:
            on_gradient(model.blocks[1].up, lose_a_member)
        for step in job.steps(make_data(), GLOBAL_BATCH, MICRO_BATCH, steps=4, shuffle=False):
            attempts.append(step.index)
            with suppress(reknit.StepAborted):
                if "one rank" in where and name() == "a-1":
                    lose_a_member()
                for tokens, targets in step:
                    step.weight((targets >= 0).sum())
                    loss_of(model, tokens, targets).backward()
                if step.commit():
                    optimizer.step()
            step._attempt.abandon()
            optimizer.zero_grad()
        return whole(model.state_dict()), attempts

    assert_close(run_replicas(program, 4, 2), [(train_plainly(4)[0], [0, 1, 2, 2, 3])] * 4)


def test_a_moving_average_of_dtensors_goes_to_a_joiner(tmp_path):
    def program(layout):
        model = parallelize(make_model(), layout)
        optimizer, average = make_optimizer(model), {}
        job = reknit.join({"model": model, "optimizer": optimizer, "average": average})
        for step in job.steps(make_data(), GLOBAL_BATCH, MICRO_BATCH, steps=5):
            for tokens, targets in step:
                loss_of(model, tokens, targets).backward()
            if step.commit():
                optimizer.step()
                for key, x in model.state_dict().items():
                    average[key] = 0.9 * average.get(key, x) + 0.1 * x
                if (step.index, name()) == (2, "a-3") and not (tmp_path / "died").exists():
                    (tmp_path / "died").touch()
                    raise SystemExit(3)
            optimizer.zero_grad()
        return whole(average)

    results = run_replicas(lambda: program(FSDP), 4, 2, "--min-workers 4 --restarts 1")
    assert_close(results, run(1, lambda _: program((None, None))) * 4)


def late_weight(point, step):
    if point == "pass":
        step.weight(99)


def no_sync(point, step):
    made["model"].set_requires_gradient_sync(False)


def after_backward(change):
    return lambda point, step: change(made["model"]) if point == "pass" else None


def replace_a_gradient(model):
    model.gate.weight.grad = model.gate.weight.grad / 2


def penalty_on_shards(point, step):
    if point == "forward":
        made["model"].blocks[0].up.weight.square().sum().full_tensor().backward()


def divide_otherwise(point, step):
    if point == "forward":
        made["model"].set_gradient_divide_factor(2)


CHANGES = {
    "clipped": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "foreach": lambda model: torch._foreach_mul_([model.gate.weight.grad], 2),
    "through data": lambda model: model.gate.weight.grad.data.mul_(2),
    "as a shard": lambda model: model.gate.weight.grad.to_local().mul_(2),
    "replaced": replace_a_gradient,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_gradient_that_fsdp_has_summed_is_refused(change):
    output = run_replicas(lambda: train(FSDP, 2, at=after_backward(change)), 2, 2, status=1)
    assert "Clip or scale gradients after the commit" in output


def test_a_gradient_may_be_read_in_a_micro_batch():
    look = after_backward(lambda model: nn.utils.get_total_norm([one.grad for one in model.parameters()]).full_tensor())
    assert_close(run_replicas(lambda: train(FSDP, 2, at=look), 2, 2), [train_plainly(2)] * 2)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (late_weight, "call weight() before that"),
        (no_sync, "leave out set_requires_gradient_sync"),
        (penalty_on_shards, "uses the shard of model.blocks.0.up.weight"),
        (divide_otherwise, "call neither set_gradient_divide_factor"),
    ],
)
def test_what_would_give_another_gradient_is_refused(at, message):
    assert message in run_replicas(lambda: train(FSDP, 2, at=at), 2, 2, status=1)


def test_a_penalty_on_the_shards_is_right_after_the_micro_batches():
    def program(layout):
        def at(point, step):
            if point == "commit":
                whole_of = (lambda x: x.full_tensor()) if layout[0] else (lambda x: x)
                (0.1 * whole_of(sum(one.square().sum() for one in made["model"].parameters()))).backward()

        return train(layout, 3, at=at)

    assert_close(run_replicas(lambda: program(FSDP), 4, 2), run(1, lambda _: program((None, None))) * 4)


def test_a_sync_batch_norm_is_refused():
    def program():
        model = make_model()
        model.norm = nn.SyncBatchNorm(3)
        train(None, 1, model=parallelize(model, FSDP))

    assert "the SyncBatchNorm model.norm would mix" in run_replicas(program, 2, 2, status=1)


def unseeded(layout):
    model = make_model()
    torch.manual_seed(own_rank())
    model.gate.reset_parameters()
    return parallelize(model, layout, ignored_params=set(model.gate.parameters()))


def test_copies_that_differ_between_fsdps_ranks_are_refused():
    output = run_replicas(lambda: train(None, 1, model=unseeded(FSDP)), 2, 2, status=1)
    assert "UsageError: model.gate.weight, model.gate.bias is not sharded over the ranks" in output


@pytest.mark.parametrize("layout", [LAYOUTS["tp"], (None, None)], ids=["tp", "not sharded"])
def test_copies_that_differ_between_other_ranks_get_a_warning(layout):
    def program():
        if layout == (None, None):
            dist.init_process_group("gloo")
        with warnings.catch_warnings(record=True, action="always") as given:
            train(None, 2, model=unseeded(layout))
        return sum("model.gate.weight, model.gate.bias is not sharded" in str(one.message) for one in given)

    assert run_replicas(program, 2, 2) == [1, 0]


def test_a_model_that_is_sharded_over_workers_in_no_replica_is_refused(tmp_path):
    def program():
        rank = int(name()[-1])
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        reknit.join({"model": fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))})

    assert "Start the workers with --replica-size" in run_replicas(program, 2, None, status=1)


def test_a_replica_that_shards_otherwise_is_refused():
    def program():
        return train(FSDP if name() in ("a-0", "a-1") else LAYOUTS["tp"], 2)

    assert "its layout in a replica is FSDP over 1 of 2 ranks" in run_replicas(program, 4, 2, status=1)


def test_a_model_without_memory_is_refused():
    def program():
        with torch.device("meta"):
            model = make_model()
        reknit.join({"model": parallelize(model, FSDP)})

    assert "give the model memory first, with to_empty" in run_replicas(program, 2, 2, status=1)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.delattr(FSDPModule, "reset_iter_state", raising=False)
    assert "needs torch 2.13 or later" in run_replicas(lambda: train(FSDP, 1), 2, 2, status=1)


@pytest.mark.parametrize("part", [make_optimizer, lambda model: model.state_dict(), lambda model: model.blocks[0].up])
def test_a_state_without_the_sharded_module_is_refused(part):
    def program():
        reknit.join({"part": part(model := parallelize(make_model(), FSDP))})
        return model

    assert "and its module is not in the state" in run_replicas(program, 2, 2, status=1)
