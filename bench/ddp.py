"""A healthy training step, beside DistributedDataParallel over Gloo: `python bench/ddp.py`.

Both train the example transformer on the same batches, one micro-batch a worker, and must end with the same weights.
They take turns in the same processes, a few steps at a time, so that a machine whose speed drifts treats them alike. A
ratio is the median over all pairs of neighbouring turns. Gloo gets its best settings: the batch scheduling class,
gradients as bucket views, and no broadcast of buffers.
"""

import copy
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import reknit

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from transformer import CONTEXT, Transformer

#: Each model's width and layers, the timed steps in a turn, and the rounds of turns.
MODELS = [(64, 2, 8, 20), (512, 4, 2, 6)]
GLOBAL_BATCH = 8
#: Steps at the start of each turn that are not timed.
WARM_UP = 1


def schedule_as(policy: int) -> None:
    os.sched_setscheduler(0, policy, os.sched_param(0))


def mean_time(steps: Iterator[None]) -> float:
    ends = [time.perf_counter() for _ in steps][WARM_UP - 1 :]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def work(width: int, layers: int, steps: int, rounds: int) -> None:
    torch.manual_seed(0)
    model = Transformer(width, layers, dropout=0)
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = (torch.optim.SGD(one.parameters(), lr=0.01, momentum=0.9) for one in (model, twin))
    job = reknit.join(state={"model": model, "optimizer": optimizer})
    rank, size, generator = job.world.rank, job.world.size, torch.Generator().manual_seed(0)
    # Gloo's threads inherit the class.
    schedule_as(os.SCHED_BATCH)
    dist.init_process_group("gloo")
    warnings.filterwarnings("ignore", ".*broadcast_buffers")
    wrapped = torch.nn.parallel.DistributedDataParallel(twin, gradient_as_bucket_view=True, broadcast_buffers=False)

    def with_ddp(data: torch.Tensor) -> Iterator[None]:
        schedule_as(os.SCHED_BATCH)
        for whole in data.split(GLOBAL_BATCH):
            batch = whole.chunk(size)[rank]
            wrapped(batch[:, :-1], batch[:, 1:]).backward()
            twins_optimizer.step()
            twins_optimizer.zero_grad()
            yield

    def with_reknit(data: torch.Tensor, exact: bool) -> Iterator[None]:
        schedule_as(os.SCHED_OTHER)
        for step in job.steps(len(data), GLOBAL_BATCH, GLOBAL_BATCH // size, epochs=1, shuffle=False, exact=exact):
            for samples in step:
                batch = data[samples[0] : samples[-1] + 1]
                model(batch[:, :-1], batch[:, 1:]).backward()
            if step.commit():
                optimizer.step()
            optimizer.zero_grad()
            yield

    turns: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for exact in [False, True] * rounds:
        data = torch.randint(256, ((WARM_UP + steps) * GLOBAL_BATCH, CONTEXT + 1), generator=generator)
        turns[exact].append((mean_time(with_ddp(data)), mean_time(with_reknit(data, exact))))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    dist.destroy_process_group()
    if rank == 0:
        ddp, own = (1e3 * statistics.median(times) for times in zip(*turns[False], strict=True))
        ratio, exact_ratio = (statistics.median(own / ddp for ddp, own in pairs) for pairs in turns.values())
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        print(f"| {millions:.1f} M | {size} | {ddp:.1f} ms | {own:.1f} ms | {ratio:.2f} | {exact_ratio:.2f} |")


def main() -> int:
    print("| parameters | workers | DDP over Gloo | Reknit | ratio | ratio in exact mode |\n" + "| --- " * 6 + "|")
    met = True
    for model in MODELS:
        for workers in (2, 4):
            run = [sys.executable, "-m", "reknit", "run", f"-n{workers}", "--", __file__, *map(str, model)]
            row = subprocess.check_output(
                run, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "REKNIT_LOG": "warn"}
            )
            print(row.splitlines()[-1], flush=True)
            met &= float(row.split("|")[-3]) <= 1
    print(f"\nTarget (no slower than DDP): {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(*map(int, sys.argv[1:]))
    else:
        sys.exit(main())
