"""One worker of the benchmark of faults, under Reknit, torchft or torchrun: trainer.py SYSTEM WORK NAME WORKERS

Computation is a sleep, as a GPU's would be to the host, so that workers on few cores do not slow each other. The model,
its gradients and its optimizer are real. Each commit prints a line, with a checksum of the state.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from launch import schedule_for

EMPTY_STEPS = 300
#: The ranks of a replica, where the work's name ends in `fsdp`.
RANKS = 2


class Work(NamedTuple):
    #: The seconds that a step takes with all workers.
    step: float
    #: Reknit's micro-batches in a step, if not one for each worker. With fewer workers a step takes longer.
    micro_batches: int | None = None
    #: Whether a worker's step takes as long whatever its share, as it does under the peers.
    is_constant: bool = False
    ballast: int = 1000


WORKS = {
    "empty": Work(0),
    "short": Work(0.03),
    "accumulating": Work(0.03, 12),
    "long": Work(2, 16),
    "heavy": Work(1, 12, is_constant=True, ballast=125_000_000),
    "compiled": Work(1, 12, is_constant=True),
}


def work_of(name: str) -> Work:
    return WORKS[name.removesuffix("fsdp").strip() or "short"]


class Training:
    """Each step changes every megabyte of the ballast, so a joiner can use none of what it has fetched ahead.

    A third of it is a parameter, as with Adam.
    """

    def __init__(self, work: str) -> None:
        torch.manual_seed(0)
        self.name, self.work = work, work_of(work)
        self.model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
        self.shard()
        self.forward: Callable[[torch.Tensor], torch.Tensor] = self.model.__call__
        if work == "compiled":
            # A new worker traces and lowers the model afresh, and finds only the C++ compiler's output cached.
            os.environ.update(TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")
            self.forward = torch.compile(lambda x: self.model(x))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.weights = torch.nn.ParameterList([torch.ones(self.work.ballast // 3)]).requires_grad_(False)
        self.ballast = torch.ones(self.work.ballast - len(self.weights[0]))
        #: The micro-batches that this worker has computed since its last commit.
        self.computed: list[int] = []

    def shard(self) -> None:
        """This model stays whole."""

    def compute(self, part: float = 1) -> None:
        """That part of a step."""
        self.forward(torch.randn(8, 256)).square().mean().backward()
        time.sleep(self.work.step * part)

    def apply(self, step: int, members: int) -> None:
        self.optimizer.step()
        probes = [one[:: len(one) // 333].add_(step % 7).sum().item() for one in (*self.weights, self.ballast)]
        self.report(step, members, sum(probes))
        self.computed = []

    def report(self, step: int, members: int, probes: float) -> None:
        report(step=step, members=members, computed=self.computed, digest=(self.model[0].weight.sum().item(), probes))

    def state_dict(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "weights": self.weights}
        return {name: part.state_dict() for name, part in parts.items()} | {"ballast": self.ballast}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.weights.load_state_dict(state["weights"])
        self.ballast = state["ballast"]


def average_gradients(model: torch.nn.Module, all_reduce: Callable[[torch.Tensor], object]) -> None:
    gradients = [getattr(one.grad, "_local_tensor", one.grad) for one in model.parameters() if one.grad is not None]
    all_reduce(flat := torch.cat([gradient.ravel() for gradient in gradients]))
    for gradient, part in zip(gradients, flat.split([one.numel() for one in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


class ShardedTraining(Training):
    """`short`, with FSDP2 over the ranks of a replica. Rank 0 reports for all, and names any one of them."""

    def shard(self) -> None:
        from torch.distributed.fsdp import fully_shard

        schedule_for("gloo")
        dist.init_process_group("gloo")
        schedule_for(sys.argv[1])
        self._processes = [0] * RANKS
        dist.all_gather_object(self._processes, os.getpid())
        fully_shard(self.model)

    def report(self, step: int, members: int, probes: float) -> None:
        if dist.get_rank() == 0:
            digest = self.model[0].weight.to_local().sum().item(), probes
            report(step=step, members=members, digest=digest, pid=random.choice(self._processes))


def report(**fields: object) -> None:
    sys.stdout.write(json.dumps({"time": time.monotonic(), "pid": os.getpid(), **fields}) + "\n")
    sys.stdout.flush()


def with_reknit(training: Training, name: str) -> None:
    import reknit

    if training.name == "empty":
        job = reknit.join()
        for step in job.steps(steps=10**12):
            if step.commit() and step.index % EMPTY_STEPS == 0:
                report(step=step.index, members=job.world.size, digest=0)
    job = reknit.join(state={"training": training})
    ranks, workers = job.replica.size, int(sys.argv[4])
    passes = training.work.micro_batches or workers
    for step in job.steps(10**6, global_batch=passes * ranks, micro_batch=1, steps=10**9, shuffle=False):
        for number, [sample] in enumerate(step):
            if not training.work.is_constant:
                training.compute(workers / passes)
            elif number == 0:
                training.compute()
            training.computed += [sample] if job.world.is_member else []
        if step.commit():
            training.apply(step.index, job.world.size // ranks)
        training.optimizer.zero_grad()


def with_torchft(training: Training, name: str) -> None:
    import torchft

    schedule_for("torchft")
    # In a replica, torchft finds its rank and its store in torchrun's variables.
    alone: dict[str, Any] = {}
    if training.name != "fsdp":
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        alone = {"rank": 0, "world_size": 1, "store_addr": "127.0.0.1", "store_port": store.port}
    # A quarter of a second is too short for a step of a second, or for 500 MB.
    timeout = timedelta(seconds=20 if training.work.step >= 1 else 0.25)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        training.load_state_dict,
        training.state_dict,
        min_replica_size=1,
        timeout=timeout,
        replica_id=name,
        heartbeat_interval=timedelta(milliseconds=20),
        **alone,
    )
    while True:
        manager.start_quorum()
        if training.name == "empty":
            if manager.should_commit() and manager.current_step() % EMPTY_STEPS == 0:
                report(step=manager.current_step(), members=manager.num_participants(), digest=0)
            continue
        training.compute()
        average_gradients(training.model, lambda flat: manager.allreduce(flat).wait())
        members = manager.num_participants()
        if manager.should_commit():
            training.apply(manager.current_step() - 1, members)
        training.optimizer.zero_grad()


def with_torchrun(training: Training, name: str) -> None:
    """It saves at every step, so that a restart loses as little as it can."""
    schedule_for("torchrun")
    dist.init_process_group("gloo", timeout=timedelta(seconds=2 + training.work.step))
    members, path, first = dist.get_world_size(), Path(os.environ["CHECKPOINT"]), 0
    if path.exists():
        first, state = torch.load(path)
        training.load_state_dict(state)
    for step in range(first, 10**9):
        training.compute()
        average_gradients(training.model, lambda flat: dist.all_reduce(flat.div_(members)))
        training.apply(step, members)
        training.optimizer.zero_grad()
        if dist.get_rank() == 0:
            torch.save((step + 1, training.state_dict()), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)


if __name__ == "__main__":
    systems = {"reknit": with_reknit, "torchft": with_torchft, "torchrun": with_torchrun}
    system, work, name = sys.argv[1:4]
    systems[system]((ShardedTraining if work.endswith("fsdp") else Training)(work), name)
