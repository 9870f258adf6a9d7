"""A healthy training step, beside DistributedDataParallel over Gloo.

Both train the example transformer on the same batches, one micro-batch a worker, and must end with the same weights.
They take turns in the same processes, a few steps at a time, so that a machine whose speed drifts treats them alike. A
ratio is the median over all pairs of neighbouring turns. Gloo gets its best settings: the batch scheduling class,
gradients as bucket views, and no broadcast of buffers.
"""

import copy
import json
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from figures import ROUNDS, WORKERS, Section, Target, ratios, spread, table
from launch import reknit_run, rows_of, schedule_for

import reknit

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from transformer import CONTEXT, Transformer

#: Each model's width and layers, the tokens of a sample, the timed steps in a turn, and the rounds of turns. The
#: targets are for the first, which has so few tokens for its parameters that communication matters.
MODELS = [(512, 4, 8, 4, 2 * ROUNDS), (64, 2, CONTEXT, 10, 4 * ROUNDS), (512, 4, CONTEXT, 2, max(2, ROUNDS - 2))]
GLOBAL_BATCH = 8
#: Steps at the start of each turn that are not timed, as a loop sets itself up in them. Nor is the last, which ends it.
WARM_UP = 2


def mean_time(steps: Iterator[None]) -> float:
    ends = [time.perf_counter() for _ in steps][WARM_UP - 1 : -1]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def work(width: int, layers: int, tokens: int, steps: int, rounds: int) -> None:
    torch.manual_seed(0)
    model = Transformer(width, layers, dropout=0)
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = (torch.optim.SGD(one.parameters(), lr=0.01, momentum=0.9) for one in (model, twin))
    job = reknit.join(state={"model": model, "optimizer": optimizer})
    rank, size, generator = job.world.rank, job.world.size, torch.Generator().manual_seed(0)
    schedule_for("gloo")
    dist.init_process_group("gloo")
    warnings.filterwarnings("ignore", ".*broadcast_buffers")
    wrapped = torch.nn.parallel.DistributedDataParallel(twin, gradient_as_bucket_view=True, broadcast_buffers=False)

    def with_ddp(data: torch.Tensor) -> Iterator[None]:
        schedule_for("gloo")
        for whole in data.split(GLOBAL_BATCH):
            batch = whole.chunk(size)[rank]
            wrapped(batch[:, :-1], batch[:, 1:]).backward()
            twins_optimizer.step()
            twins_optimizer.zero_grad()
            yield

    def with_reknit(data: torch.Tensor, exact: bool) -> Iterator[None]:
        schedule_for("reknit")
        for step in job.steps(len(data), GLOBAL_BATCH, GLOBAL_BATCH // size, epochs=1, shuffle=False, exact=exact):
            for samples in step:
                batch = data[samples[0] : samples[-1] + 1]
                model(batch[:, :-1], batch[:, 1:]).backward()
            if step.commit():
                optimizer.step()
            optimizer.zero_grad()
            yield

    loner = copy.deepcopy(model)
    loners_optimizer = torch.optim.SGD(loner.parameters(), lr=0.01, momentum=0.9)

    def with_neither(data: torch.Tensor) -> Iterator[None]:
        """The same computation, with only a barrier between the steps."""
        for whole in data.split(GLOBAL_BATCH):
            batch = whole.chunk(size)[rank]
            loner(batch[:, :-1], batch[:, 1:]).backward()
            job.world.barrier()
            loners_optimizer.step()
            loners_optimizer.zero_grad()
            yield

    floors = []
    turns: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for exact in [False, True] * rounds:
        data = torch.randint(256, ((WARM_UP + steps + 1) * GLOBAL_BATCH, tokens + 1), generator=generator)
        turns[exact].append((mean_time(with_ddp(data)), mean_time(with_reknit(data, exact))))
        if not exact:
            floors.append(mean_time(with_neither(data)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    dist.destroy_process_group()
    if rank == 0:
        print(
            json.dumps([sum(parameter.numel() for parameter in model.parameters()), floors, turns[False], turns[True]])
        )


def measure() -> Section:
    work, rows = "a training step in which communication matters", []
    targets = [Target(work, "time over DDP's", 0.9), Target(work, "the same in exact mode", 1.3)]
    for model in MODELS:
        for workers in WORKERS:
            [(parameters, floors, *modes)] = rows_of(*reknit_run(workers), __file__, *model)
            ddp, own = zip(*modes[0], strict=True)
            found = [ratios(*reversed([*zip(*turns, strict=True)])) for turns in modes]
            rows.append([f"{parameters / 1e6:.1f} M", model[2], workers, spread(own, 1e3), spread(ddp, 1e3)])
            rows[-1] += map(spread, [*found, ratios(floors, ddp)])
            for target, values in zip(targets, found, strict=True):
                target.values.setdefault(workers, values)
    header = ["parameters", "tokens", "workers", "Reknit, ms", "DDP over Gloo", "ratio", "in exact mode"]
    return Section({"ddp": table([*header, "computation alone"], rows)}, targets)


if __name__ == "__main__":
    work(*map(int, sys.argv[1:]))
