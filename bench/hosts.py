"""An all-reduce over two hosts of two workers each, on a link of limited rate, beside Gloo.

Both take turns in the same processes. Gloo's ring crosses the link least often if a host's ranks are adjacent, and
Gloo gets the better of that order and the interleaved one. A time is the slowest worker's.
"""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

from figures import ROUNDS, Section, Target, ratios, size_name, spread, table
from launch import REKNIT, schedule_for
from links import INTERFACE, Host, limited_pair

import reknit

WORKERS = 4
#: Bits a second, each way. At this rate the link is the limit, and the cores are not.
RATE = 1e9
SIZES = [1 << 20, 4 << 20, 16 << 20, 64 << 20]
#: Each worker's rank in Gloo. The first two workers are on one host.
GLOO_RANKS = {"gloo, adjacent": [0, 1, 2, 3], "gloo, interleaved": [0, 2, 1, 3]}


def measure() -> Section:
    target = Target("all-reduce over two hosts, on a link of 1 Gbit/s", "time over Gloo's, worst cell", 0.7)
    rows, cells = [], []
    for size, times in zip(SIZES, run(), strict=True):
        gloo = min((times[order] for order in GLOO_RANKS), key=statistics.median)
        cells.append(ratios(times["reknit"], gloo))
        # Each way, the link must carry half of the buffer as partial sums, and half as results.
        over_link = spread(times["reknit"], RATE / 8 / size)
        rows.append([size_name(size), *(spread(one, 1e3) for one in times.values()), spread(cells[-1]), over_link])
    target.values[WORKERS] = max(cells, key=statistics.median)
    header = ["size", "Reknit, ms", "Gloo, adjacent ranks", "Gloo, interleaved", "ratio", "time over the link's"]
    return Section({"hosts": table(header, rows)}, [target])


def run() -> list[dict[str, list[float]]]:
    """For each size, each system's seconds in each round."""
    with ExitStack() as stack:

        def start(host: Host, *arguments: object) -> subprocess.Popen[str]:
            command, variables = [*REKNIT, *map(str, arguments)], os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE}
            with host.entered():
                process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        hosts, folder = stack.enter_context(limited_pair(RATE)), stack.enter_context(tempfile.TemporaryDirectory())
        token = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print(secrets.token_hex(), file=token, flush=True)
        secured = f"--token-file={token.name}"
        coordinator = start(hosts[0], "coordinator", f"--listen={hosts[0].address}:0", "--http=127.0.0.1:0", secured)
        assert coordinator.stdout is not None
        options = [f"--coordinator={json.loads(coordinator.stdout.readline())['listen']}", secured]
        options += [f"--min-workers={WORKERS}", "--", sys.executable, __file__, folder]
        workers = [start(hosts[at // 2], "worker", f"--name=w{at}", *options) for at in range(WORKERS)]
        printed = [worker.communicate(timeout=1800)[0] for worker in workers]
        assert not any(worker.returncode for worker in workers), "a worker has failed"
    rows: list[dict[str, list[float]]] = json.loads(printed[0].splitlines()[-1])
    return rows


def work(folder: str) -> None:
    import torch
    import torch.distributed as dist

    def gloo(order: str) -> Callable[[torch.Tensor], object]:
        store = dist.FileStore(f"{folder}/{order}", WORKERS)
        group = dist.ProcessGroupGloo(store, GLOO_RANKS[order][rank], WORKERS)
        return lambda x: group.allreduce([x]).wait()

    job = reknit.join()
    world, rank = job.world, job.world.rank
    assert rank is not None
    schedule_for("gloo")
    calls = {"reknit": lambda x: world.all_reduce(x, out=x)} | {order: gloo(order) for order in GLOO_RANKS}
    # A result is written in place only inside a step, which is where gradients are summed.
    rows: list[dict[str, list[float]]] = [{system: [] for system in calls} for _ in SIZES]
    for step in job.steps(steps=len(SIZES) * ROUNDS):
        size, times = SIZES[step.index // ROUNDS], rows[step.index // ROUNDS]
        for system, call in calls.items():
            schedule_for("reknit" if system == "reknit" else "gloo")
            x, repeats = torch.ones(size // 4), max(1, (16 << 20) // size)
            # The first call is not timed. It opens links, and TCP's windows grow.
            call(x)
            world.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call(x)
            seconds = (time.perf_counter() - start) / repeats
            times[system].append(float(world.all_reduce(torch.tensor(seconds), op="max")))
            assert (x == float(WORKERS ** (repeats + 1))).all(), f"{system} has a wrong result"
        assert step.commit()
    print(json.dumps(rows))


if __name__ == "__main__":
    work(sys.argv[1])
