"""Training: exact runs with a death, beside an undisturbed one, and half-precision gradients."""

import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import reknit
from reknit.gpu_check import cuda
from reknit.gpu_check.launch import Launch, Trial
from reknit.gpu_check.parts import Part
from reknit.gpu_check.table import Finding, Verdict, expect
from reknit.gpu_check.worker import die, job, state


def network(width: int, *extras: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers, *extras).to(job().device)


def train(dies_in: int | None = None, dies_after: float | None = None, copies: int | None = None) -> dict[str, Any]:
    """w0 dies before its commit of the step `dies_in`, or `dies_after` seconds into the loop if that comes first."""
    torch.use_deterministic_algorithms(True)
    joined = job().world.rank is None
    is_victim = job().worker == "w0" and not joined
    # On a GPU it is wide enough for two buckets, so that one leaves during the backward pass.
    width = 1024 if cuda.on_gpu() else 128
    model = state["model"] = network(width, nn.BatchNorm1d(width), nn.Dropout(0.1))
    optimizer = state["optimizer"] = torch.optim.Adam(model.parameters())
    if copies is not None:
        reknit.shard(optimizer, copies)
    data = torch.randn(64, width)
    if dies_after is not None:
        job().world.barrier()
        if is_victim:
            threading.Timer(dies_after, die).start()
    for step in job().steps(data, global_batch=28, micro_batch=4, steps=6, exact=True):
        for x in step:
            loss = (model(x.to(job().device)) - 1).square().mean()
            loss.backward()
            step.record(loss=loss)
        if is_victim and step.index == dies_in:
            # The others get ahead, and launch kernels that wait for this worker.
            time.sleep(0.3)
            die()
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()
    digest = zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values()))
    return {"digest": f"{digest:08x}", "joined": joined}


def _beside_undisturbed(trial: Trial, launch: Launch, topic: str = "") -> Finding:
    digests = sorted({result["digest"] for result in launch.results()})
    assert launch.records("killed"), "no worker was killed"
    if "undisturbed" not in trial.machine.cache:
        trial.machine.cache["undisturbed"] = trial.launch(train, workers=1).results()[0]["digest"]
    alone = trial.machine.cache["undisturbed"]
    return expect(digests == [alone], f"weights {', '.join(digests)}; one undisturbed worker has {alone}", topic)


def kill_and_join(trial: Trial) -> Iterator[Finding]:
    launch = trial.launch(train, {"dies_in": 3}, restart=True)
    joiners = sum(result["joined"] for result in launch.results())
    yield expect(joiners == 1, f"{joiners} killed worker came back and fetched the state", "join")
    yield _beside_undisturbed(trial, launch, "exact training")


def kill_sharded(trial: Trial) -> Iterator[Finding]:
    """The same with a sharded optimizer, whose pieces move at the death and at the join. The peer is not sharded."""
    launch = trial.launch(train, {"dies_in": 3, "copies": 2}, restart=True)
    joiners = sum(result["joined"] for result in launch.results())
    yield expect(joiners == 1, f"{joiners} killed worker came back and fetched its pieces", "join")
    yield _beside_undisturbed(trial, launch, "exact training")


def kill_at_start(trial: Trial) -> Iterator[Finding]:
    """A worker dies while the first communicator is being made, which takes NCCL longer than this delay."""
    yield _beside_undisturbed(trial, trial.launch(train, {"dies_in": 0, "dies_after": 0.2}))


def kill_in_first_step(trial: Trial) -> Iterator[Finding]:
    """A worker dies while the others wait in their first reduction, and still have kernels to load."""
    yield _beside_undisturbed(trial, trial.launch(train, {"dies_in": 0}))


def bf16_gradients(**options: Any) -> Finding:
    """Each sample's gradient is a random vector, so their mean is known. `options` are those of `job.steps`."""
    device, samples, sizes = job().device, job().world.size, [3, 1001, 70_001]
    terms = torch.randn(samples, sum(sizes), generator=torch.Generator().manual_seed(0)).bfloat16()
    model = state["model"] = nn.ParameterList(torch.ones(size, dtype=torch.bfloat16, device=device) for size in sizes)
    gradients = []
    for step in job().steps(samples, global_batch=samples, micro_batch=1, steps=4, **options):
        for (sample,) in step:
            (torch.cat(list(model)) * terms[sample].to(device)).sum().backward()
        assert step.commit(), "the step was aborted"
        gradients.append(torch.cat([parameter.grad for parameter in model]).cpu())
        model.zero_grad()
    got, mean, scale = torch.stack(gradients), terms.double().mean(0), terms.double().abs().mean(0)
    if not all(other.equal(got) for other in job().world.all_gather(got)):
        return Finding(Verdict.FAILED, "the workers have different gradients")
    # One rounding to bf16 is off by at most 2^-8 of its result. A sum in bf16 has one for each term, and for scaling.
    in_float32 = options.get("reduce_in_float32", True)
    bound = 2**-8 * mean.abs() + 2**-18 * scale if in_float32 else 2**-8 * (samples + 2) * scale
    wrong = int((~((got.double() - mean).abs() <= bound)).sum())
    roundings = "one rounding" if in_float32 else "a rounding for each term"
    return expect(not wrong, f"{wrong} of {got.numel()} elements are off by more than {roundings}")


BF16 = [
    Part(bf16_gradients, "in float32"),
    Part(bf16_gradients, "as they are", {"reduce_in_float32": False}),
]
