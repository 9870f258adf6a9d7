"""Replicas: FSDP2 over torch's backend inside, Reknit across, and a death while a rank waits in FSDP's collective."""

import os
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from reknit._arrays.dtensors import whole
from reknit.gpu_check import cuda
from reknit.gpu_check.launch import Trial
from reknit.gpu_check.table import Finding, Verdict, expect
from reknit.gpu_check.worker import die, job, state

_SIZE, _STEPS, _BATCH = 2, 5, 20


def _network(width: int) -> nn.Sequential:
    """An odd width makes the shards uneven."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4))).to(cuda.device())


def _train(model: nn.Module, data: torch.Tensor, dies: bool) -> None:
    state.update(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)))
    for step in job().steps(data, global_batch=_BATCH, micro_batch=4, steps=_STEPS, shuffle=False, exact=True):
        for x in step:
            step.weight(torch.full((), len(x), device=job().device))
            if dies and step.index == 2:
                die()
            (model(x.to(job().device)) - 1).square().mean().backward()
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()


def train(kills: bool) -> dict[str, Any]:
    """If it `kills`, w1 dies in its first life, and leaves w0 in an all-gather."""
    torch.use_deterministic_algorithms(True)
    worker, width = os.environ["REKNIT_NAME"], 1025 if cuda.on_gpu() else 65
    is_first_life = kills and '"killed"' not in "".join(one.read_text() for one in Path(sys.argv[1]).glob("w1.records"))
    cuda.module().set_device(cuda.device())
    dist.init_process_group("nccl" if cuda.on_gpu() else "gloo")
    model, plain, mesh = _network(width), _network(width), init_device_mesh(cuda.device().type, (_SIZE,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    data = torch.randn(_STEPS * _BATCH, width, generator=torch.Generator().manual_seed(0))
    try:
        _train(model, data, dies=is_first_life and worker == "w1")
    except Exception:
        if is_first_life and worker == "w0":
            # Gloo raises where NCCL hangs. Either way, it is the supervisor that has to end this rank.
            threading.Event().wait()
        raise
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5)
    for x in data.split(_BATCH):
        optimizer.zero_grad()
        (plain(x.to(cuda.device())) - 1).square().mean().backward()
        optimizer.step()
    got, expected = (torch.cat([whole(one).detach().flatten() for one in own.parameters()]) for own in (model, plain))
    return {"digest": f"{zlib.crc32(got.cpu().numpy().tobytes()):08x}", "error": float((got - expected).abs().max())}


def kill_and_join(trial: Trial) -> Iterator[Finding]:
    if not hasattr(FSDPModule, "reset_iter_state"):
        yield Finding(Verdict.NOT_APPLICABLE, "FSDP2 in replicas needs torch 2.13 or later", "one replica")
        return
    alone = trial.launch(train, {"kills": False}, workers=_SIZE, replica_size=_SIZE).results()[0]
    yield expect(
        alone["error"] < 1e-4, f"the weights are within {alone['error']:.0e} of plain PyTorch's", "one replica"
    )
    # Workers that do not have a GPU each can be more than the other cases have.
    workers = 2 * _SIZE if trial.machine.device != "cuda" else trial.machine.workers // _SIZE * _SIZE
    if workers < 2 * _SIZE:
        yield Finding(Verdict.NOT_APPLICABLE, f"two replicas need {2 * _SIZE} GPUs, or one that they share", "kill")
        return
    launch = trial.launch(train, {"kills": True}, workers=workers, replica_size=_SIZE, restart=True)
    digests = sorted({result["digest"] for result in launch.results()})
    assert launch.records("killed"), "no worker was killed"
    yield expect(
        digests == [alone["digest"]], f"weights {', '.join(digests)}; one replica has {alone['digest']}", "kill"
    )
