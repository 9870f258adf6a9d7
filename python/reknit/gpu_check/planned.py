"""Calls that a step's plan covers, and members that depart from it."""

import torch
from torch import Tensor, nn

import reknit
from reknit._job import counters
from reknit.gpu_check import cuda
from reknit.gpu_check.parts import Part
from reknit.gpu_check.table import Finding, Verdict, expect
from reknit.gpu_check.training import network
from reknit.gpu_check.worker import job, state

#: The step at which something changes. Those before it make the loop steady.
_CHANGE = 4


def pushed_gather() -> Finding:
    """A ragged declared tensor, whose shape changes once on one member."""
    world, rank = job().world, job().world.rank or 0

    def part(member: int, index: int) -> Tensor:
        rows = member + 1 + (3 if index >= _CHANGE and member == world.size - 1 else 0)
        return (torch.arange(rows * 20_001.0).view(rows, -1) + 100 * member + index).to(job().device)

    world.declare("boxes", part(rank, 0))
    wrong, exchanged = [], []
    for step in job().steps(steps=2 * _CHANGE):
        before = job().shape_exchanges
        gathered = world.all_gather(part(rank, step.index), name="boxes")
        assert step.commit(), "the step was aborted"
        exchanged += [step.index] if job().shape_exchanges > before else []
        if not all(gathered[member].equal(part(member, step.index)) for member in range(world.size)):
            wrong.append(step.index)
    if wrong:
        return Finding(Verdict.FAILED, f"wrong results in the steps {wrong}")
    return expect(exchanged == [_CHANGE], f"a shape changed in step {_CHANGE}; shapes travelled in {exchanged}")


def steady_step() -> Finding:
    """The counters of a step with several buckets, buffers, a pushed gather, and a weight and a loss on the device."""
    world, device, width = job().world, job().device, 1024 if cuda.on_gpu() else 128
    model = state["model"] = network(width, nn.BatchNorm1d(width))
    optimizer = state["optimizer"] = torch.optim.Adam(model.parameters())
    batch, tokens, samples = torch.randn(64, width).to(device), torch.tensor(64).to(device), 2 * world.size
    world.declare("batch", batch)
    steady: list[tuple[int, int, int, list[str]]] = []
    for step in job().steps(samples, global_batch=samples, micro_batch=1, steps=2 * _CHANGE):
        before = counters(job())
        with cuda.torchs_waits() as places:
            world.all_gather(batch, name="batch")
            for _ in step:
                loss = model(batch).square().mean()
                step.weight(tokens)
                loss.backward()
                step.record(loss=loss)
            assert step.commit(), "the step was aborted"
            optimizer.step()
            optimizer.zero_grad()
        grown = {name: count - before[name] for name, count in counters(job()).items()}
        if step.index >= _CHANGE:
            waits = places + ["the engine"] * grown["device_waits"]
            steady.append((grown["rounds_before_launch"], len(waits), grown["launches"], waits))
    rounds, count, launches, waits = max(steady)
    detail = f"rounds before a launch: {rounds}; launches: {launches}; waits for the device: {count}"
    good = rounds == 0 and count <= 1 and (launches > 0) == cuda.on_gpu()
    if cuda.on_gpu() and count == waits.count("the engine"):
        return Finding(Verdict.FAILED, f"{detail}. The commit has one, so torch has not reported its waits")
    return expect(good, f"{detail} ({', '.join(waits)})" if waits else detail)


def mismatch(departure: str) -> Finding:
    """The last member departs from a steady step, which has a pushed gather and gradients."""
    world, device = job().world, job().device
    model = state["model"] = nn.ParameterList(torch.ones(50_000, device=device) for _ in range(2))
    x, committed = torch.ones(100_000, device=device), 0
    for name in ("planned", "other"):
        world.declare(name, x)
    try:
        for step in job().steps(steps=_CHANGE + 1):
            mine = departure if step.index == _CHANGE and world.rank == world.size - 1 else None
            model[1].requires_grad_(mine != "other gradients")
            torch.stack([parameter.sum() for parameter in model]).sum().backward()
            if mine == "another operation":
                world.all_reduce(x)
            else:
                name = "other" if mine == "another name" else "planned"
                world.all_gather(x.int() if mine == "another dtype" else x, name=name)
            assert step.commit(), f"step {step.index} was aborted without a MismatchError"
            committed += 1
            model.zero_grad()
    except reknit.MismatchError:
        usable = bool((world.all_reduce(x) == world.size).all())
        after = "the group still works" if usable else "the next all-reduce was wrong"
        return expect(committed == _CHANGE and usable, f"MismatchError after {committed} steady steps, and {after}")
    return Finding(Verdict.FAILED, "the step was committed")


MISMATCHES = [
    Part(mismatch, departure, {"departure": departure})
    for departure in ("another operation", "another name", "another dtype", "other gradients")
]
