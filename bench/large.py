"""Large collectives beside Open MPI and Gloo, through shared memory and over TCP."""

import json
import statistics
import sys
import time
from collections import defaultdict

from figures import ROUNDS, WORKERS, Section, Target, number, ratios, size_name, spread, table
from launch import REKNIT, SHARED, TCP, mpirun, reknit_run, rows_of, schedule_for

COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast"]
SIZES = [256 << 10 << 2 * step for step in range(5)]
Times = dict[tuple[str, int], list[float]]


def in_turns(commands: dict[str, list[object]]) -> dict[str, Times]:
    """Each command's microseconds in each round, by collective and size."""
    times: dict[str, Times] = {name: defaultdict(list) for name in commands}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            for row in rows_of(*command):
                assert not row["wrong"], f"{name} has a wrong result: {row}"
                times[name][row["collective"], row["size"]].append(row["time_us"])
    return times


def own(workers: int, collectives: list[str]) -> list[object]:
    sizes = ["-b256K", "-e64M", "-f4"]
    return [*REKNIT, "bench", "--json", f"-n{workers}", f"--collectives={','.join(collectives)}", *sizes]


def mpi(workers: int, collectives: list[str], settings: list[str]) -> list[object]:
    return [*mpirun(workers, settings), "mpi-bench", ",".join(collectives), SIZES[0], SIZES[-1], 4]


def best(*times: list[float]) -> list[float]:
    return min(times, key=statistics.median)


def through_shared_memory() -> Section:
    from plots import plot_collectives

    work = "large collectives, shared memory"
    mean, worst = Target(work, "time over Open MPI's, geometric mean", 0.8), Target(work, "the worst cell", 1.2)
    columns, plotted = [], {}
    for workers in WORKERS:
        peers = {f"mpi {at}": mpi(workers, COLLECTIVES, settings) for at, settings in enumerate(SHARED)}
        times = in_turns({"own": own(workers, COLLECTIVES), **peers, "copy": mpi(1, ["copy"], SHARED[0])})
        theirs = {cell: best(*(times[peer][cell] for peer in peers)) for cell in times["own"]}
        plotted[workers] = cells = {cell: ratios(times["own"][cell], theirs[cell]) for cell in theirs}
        mean.values[workers] = list(map(statistics.geometric_mean, zip(*cells.values(), strict=True)))
        worst.values[workers] = max(cells.values(), key=statistics.median)
        copies = {cell: ratios(times["own"][cell], times["copy"]["copy", cell[1]]) for cell in cells}
        median = statistics.median
        columns.append(
            [
                [
                    f"{number(median(times['own'][cell]))} / {number(median(theirs[cell]))}",
                    spread(cells[cell]),
                    f"{median(copies[cell]):.1f}",
                ]
                for cell in cells
            ]
        )
    plot_collectives(plotted)
    header = [
        "collective",
        "size",
        *(name for workers in WORKERS for name in (f"{workers} workers, µs", "ratio", "copies")),
    ]
    rows = [[name, size_name(size), *two, *four] for (name, size), two, four in zip(cells, *columns, strict=True)]
    rates = [number(size / statistics.median(times["copy"]["copy", size]) / 1e3) for size in SIZES]
    copy = table(["size", *map(size_name, SIZES)], [["GB/s", *rates]])
    return Section({"shared": table(header, rows), "copy": copy}, [mean, worst])


def over_tcp() -> Section:
    target, rows = Target("all-reduce over TCP", "time over the better of Gloo and Open MPI, worst cell", 1), []
    for workers in WORKERS:
        commands = {"own": [*own(workers, ["all_reduce"]), "--transport=tcp"], "mpi": mpi(workers, ["all_reduce"], TCP)}
        times = in_turns(commands | {"gloo": [*reknit_run(workers), __file__]})
        cells = {cell: ratios(one, best(times["mpi"][cell], times["gloo"][cell])) for cell, one in times["own"].items()}
        target.values[workers] = max(cells.values(), key=statistics.median)
        for cell, ratio in cells.items():
            rows.append([workers, size_name(cell[1]), *(spread(one[cell]) for one in times.values()), spread(ratio)])
    return Section({"tcp": table(["workers", "size", "Reknit, µs", "Open MPI", "Gloo", "ratio"], rows)}, [target])


def measure() -> Section:
    shared, tcp = through_shared_memory(), over_tcp()
    return Section(shared.tables | tcp.tables, shared.targets + tcp.targets)


def gloo_rank() -> None:
    """Gloo works in place, so sums of zeros are timed and one more call is checked."""
    import torch
    import torch.distributed as dist

    schedule_for("gloo")
    dist.init_process_group("gloo")
    for size in SIZES:
        x, repeats = torch.zeros(size // 4), max(10, min(200, (64 << 20) // size))
        for _ in range(3):
            dist.all_reduce(x)
        start = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(x)
        time_us = (time.perf_counter() - start) / repeats * 1e6
        dist.all_reduce(x.fill_(1))
        wrong = int((x != dist.get_world_size()).sum())
        if dist.get_rank() == 0:
            print(json.dumps({"collective": "all_reduce", "size": size, "time_us": time_us, "wrong": wrong}))
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(gloo_rank())
