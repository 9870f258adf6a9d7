"""Small collectives through `torch.distributed`, beside Gloo. Both backends take turns in the same processes."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from figures import ROUNDS, WORKERS, Section, Target, number, ratios, size_name, spread, table
from launch import reknit_run, rows_of, schedule_for

SIZES = (16, 256, 4096)


def measure() -> Section:
    work = "collectives up to 4 KiB, through `torch.distributed`"
    mean, worst = Target(work, "time over Gloo's, geometric mean", 0.1), Target(work, "the worst cell", 0.1)
    columns = []
    for workers in WORKERS:
        rows = rows_of(*reknit_run(workers), __file__)
        cells = [ratios(row["reknit"], row["gloo"]) for row in rows]
        mean.values[workers] = list(map(statistics.geometric_mean, zip(*cells, strict=True)))
        worst.values[workers] = max(cells, key=statistics.median)
        times = [" / ".join(number(statistics.median(row[system])) for system in ("reknit", "gloo")) for row in rows]
        columns.append(list(zip(times, map(spread, cells), strict=True)))
    header = ["collective", "size", *(name for workers in WORKERS for name in (f"{workers} workers, µs", "ratio"))]
    lines = [[row["name"], size_name(row["size"]), *two, *four] for row, two, four in zip(rows, *columns, strict=True)]
    return Section({"small": table(header, lines)}, [mean, worst])


def work() -> None:
    import torch
    import torch.distributed as dist

    import reknit.torch  # noqa: F401

    schedule_for("gloo")
    dist.init_process_group("gloo")
    schedule_for("reknit")
    groups = {"reknit": dist.new_group(backend="reknit"), "gloo": dist.group.WORLD}
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def case(name: str, size: int) -> tuple[Callable[[Any], object], torch.Tensor, torch.Tensor]:
        """A function that makes the call, its output tensor, and the expected value of that."""
        whole, part = torch.full((size // 4,), float(rank)), torch.full((size // 4 // ranks,), float(rank))
        if name == "all_reduce":
            return lambda group: dist.all_reduce(whole, dist.ReduceOp.MAX, group), whole, torch.tensor(ranks - 1)
        if name == "all_gather":
            expected = torch.arange(ranks).repeat_interleave(len(part))
            return lambda group: dist.all_gather_single(whole, part, group), whole, expected
        if name == "reduce_scatter":
            return lambda group: dist.reduce_scatter_single(part, whole, group=group), part, torch.arange(ranks).sum()
        return lambda group: dist.broadcast(whole, 0, group), whole, torch.tensor(0)

    for name in ("all_reduce", "all_gather", "reduce_scatter", "broadcast"):
        for size in SIZES:
            times: dict[str, list[float]] = {system: [] for system in groups}
            for system, group in [*groups.items()] * (2 * ROUNDS + 1):
                schedule_for(system)
                (call, result, expected), repeats = case(name, size), 400 if system == "reknit" else 60
                dist.barrier(group)
                start = time.perf_counter()
                for _ in range(repeats):
                    call(group)
                slowest = torch.tensor((time.perf_counter() - start) / repeats * 1e6)
                assert (result == expected).all(), f"{system}'s {name} is wrong"
                dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
                times[system].append(slowest.item())
            if rank == 0:
                print(json.dumps({"name": name, "size": size} | {system: one[1:] for system, one in times.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    work()
