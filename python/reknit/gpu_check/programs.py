"""The workers of the GPU check: `programs.py NAME FOLDER`. Each checks its own results, and reports a line of JSON."""

import copy
import json
import os
import random
import signal
import statistics
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import reknit

_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int16, torch.int64]
_FOLDS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda terms: terms.sum(0),
    "prod": lambda terms: terms.prod(0),
    "min": lambda terms: terms.amin(0),
    "max": lambda terms: terms.amax(0),
    "avg": lambda terms: terms.mean(0),
}


def report(**record: Any) -> None:
    print(json.dumps(record), flush=True)


def die() -> None:
    report(killed=time.time())
    os.kill(os.getpid(), signal.SIGKILL)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def check_case(group: reknit.Group, device: torch.device, seed: int) -> None:
    """Every collective on random shapes. All members draw all inputs, so each has its own reference."""
    draw, generator, rank, size = random.Random(seed), torch.Generator().manual_seed(seed), group.rank or 0, group.size
    dtype, op, root = draw.choice(_DTYPES), draw.choice(list(_FOLDS)), draw.randrange(size)

    def values(*shape: int) -> Tensor:
        return torch.randint(-2, 2, shape, generator=generator).to(dtype)

    def same(got: Any, expected: Any) -> None:
        assert all(part.device == device for part in (got if isinstance(got, list) else [got]))
        torch.testing.assert_close(got, expected, check_device=False, equal_nan=True)

    terms = values(size, 2 * size, draw.choice([0, 1, 7, 40_000]))
    if dtype.is_floating_point and terms.numel():
        terms[root, 0, 0] = torch.nan
    whole = _FOLDS[op](terms.double())
    whole = whole.to(dtype) if dtype.is_floating_point else whole.long().to(dtype)
    x = terms[rank].to(device)
    same(group.all_reduce(x, op), whole)
    same(group.all_reduce(x.t(), op, async_op=True).wait(), whole.t())
    same(group.reduce_scatter(x, op), whole[2 * rank : 2 * rank + 2])
    same(group.broadcast(x if rank == root else None, root), terms[root])
    same(group.all_reduce(x > 0, "max"), (terms > 0).any(0))
    same(group.all_reduce(x, op, out=x), whole)

    grid = [[values(3, draw.choice([0, 1, 5, 3000])) for _ in range(size)] for _ in range(size)]
    parts = [part.to(device) for part in grid[rank]]
    same(list(group.all_gather(parts[0])), [row[0] for row in grid])
    same(group.all_gather({"x": parts[0], "rank": rank}, concat=-1)["x"], torch.cat([row[0] for row in grid], -1))
    same(list(group.all_to_all(parts)), [row[rank] for row in grid])
    same(group.scatter(parts, root), grid[root][rank])
    if size > 1:
        sending = group.send(parts[0], (rank + 1) % size, async_op=True)
        same(group.recv((rank - 1) % size), grid[rank - 1][0])
        sending.wait()


def collectives(_: Path) -> None:
    job = reknit.join()
    groups, cases = [job.world, job.group("some", members=job.world.members[1:])], 30
    for step in job.steps(steps=cases):
        check_case(job.world, job.device, step.index)
        assert step.commit()
        if (group := groups[step.index % 2]).is_member:
            check_case(group, job.device, cases + step.index)
    report(cases=2 * cases)


def survive(group: reknit.Group, call: Callable[[], None]) -> None:
    """Makes `call` until some time after the last member has been killed in the middle of one."""
    history: list[int] = []
    times: list[float] = []
    size, recovered = group.size, 0.0
    while history[-3:] != [size - 1] * 3:
        if len(times) == 5 and group.rank == size - 1:
            threading.Timer(statistics.median(times) / 2, die).start()
        start = time.time()
        call()
        times.append(time.time() - start)
        history.append(group.size)
        recovered = recovered or (time.time() if group.size < size else 0)
    report(history=history, recovered=recovered, usual=statistics.median(times))


def kill_in_all_reduce(_: Path) -> None:
    job = reknit.join()
    x = torch.ones(1 << 23, device=job.device)

    def call() -> None:
        total = job.world.all_reduce(x)
        assert (total == job.world.size).all()

    survive(job.world, call)


def kill_in_gather(_: Path) -> None:
    job = reknit.join()
    group = job.group("some", members=job.world.members[-max(job.world.size - 1, 2) :])

    def part(worker: str) -> Tensor:
        return torch.full((int(worker[1:]) + 1, 1 << 20), int(worker[1:]), device=job.device, dtype=torch.int32)

    def call() -> None:
        gathered = group.all_gather(part(job.worker))
        assert all(got.equal(part(member)) for member, got in zip(gathered.members, gathered, strict=True))

    if group.is_member:
        survive(group, call)


def network(width: int, device: torch.device, *extras: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers, *extras).to(device)


def train(folder: Path) -> None:
    torch.use_deterministic_algorithms(True)
    state: dict[str, Any] = {}
    job = reknit.join(state)
    # Wide enough for two buckets, so that one leaves during the backward pass.
    model = state["model"] = network(1024, job.device, nn.BatchNorm1d(1024), nn.Dropout(0.1))
    optimizer = state["optimizer"] = torch.optim.Adam(model.parameters())
    data, joined = torch.randn(64, 1024), job.world.rank is None
    for step in job.steps(data, global_batch=28, micro_batch=4, steps=6, exact=True):
        for x in step:
            loss = (model(x.to(job.device)) - 1).square().mean()
            loss.backward()
            step.record(loss=loss)
        if (job.worker, step.index) == ("w0", 3) and job.world.size > 1 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()
    digest = zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values()))
    report(digest=f"{digest:08x}", joined=joined)


def timings(_: Path) -> None:
    state: dict[str, Any] = {}
    job = reknit.join(state)
    device, size, on_gpu = job.device, job.world.size, job.device.type == "cuda"
    has_own_gpu = on_gpu and torch.cuda.device_count() >= size
    dist.init_process_group("nccl" if on_gpu else "gloo")

    def mean_time(work: Callable[[int], object], count: int) -> float:
        work(2)
        synchronize(device)
        job.world.barrier()
        start = time.perf_counter()
        work(count)
        synchronize(device)
        return (time.perf_counter() - start) / count

    def compare(own: Callable[[int], object], peer: Callable[[int], object], count: int) -> list[float]:
        turns = [(mean_time(own, count), mean_time(peer, count)) for _ in range(3)]
        return [statistics.median(times) for times in zip(*turns, strict=True)]

    x = torch.zeros(1 << (25 if has_own_gpu else 20), device=device)

    def all_reduces(count: int) -> None:
        for step in job.steps(steps=1):
            for _ in range(count):
                job.world.all_reduce(x, out=x)
            assert step.commit()

    record = {"all-reduce": compare(all_reduces, lambda count: [dist.all_reduce(x) for _ in range(count)], 5)}

    width, samples = (2048, 2048) if has_own_gpu else (128, 16)
    model = state["model"] = network(width, device)
    twin, batch = nn.parallel.DistributedDataParallel(copy.deepcopy(model)), torch.randn(samples, width, device=device)
    optimizer, twins_optimizer = (torch.optim.SGD(one.parameters(), lr=0.01) for one in (model, twin))

    def own_steps(count: int) -> None:
        for step in job.steps(size, global_batch=size, micro_batch=1, steps=count):
            for _ in step:
                model(batch).square().mean().backward()
            assert step.commit()
            optimizer.step()
            optimizer.zero_grad()

    def ddp_steps(count: int) -> None:
        for _ in range(count):
            twin(batch).square().mean().backward()
            twins_optimizer.step()
            twins_optimizer.zero_grad()

    record["training step"] = compare(own_steps, ddp_steps, 8)

    job.world.barrier()
    start = time.perf_counter()
    smaller: Any = dist.new_group(list(range(size - 1)))
    if dist.get_rank() < size - 1:
        dist.all_reduce(x[:1], group=smaller)
    synchronize(device)
    if job.world.rank == 0:
        report(**record, rebuild=time.perf_counter() - start, peer=f"torch's {dist.get_backend()}")
    job.world.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    programs = {program.__name__: program for program in (collectives, kill_in_all_reduce, kill_in_gather, train)}
    (programs | {"time": timings})[sys.argv[1]](Path(sys.argv[2]))
