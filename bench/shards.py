"""Sharded optimizers: a step beside ZeroRedundancyOptimizer, memory, checkpoints, and the bytes that move.

All train the example transformer with AdamW. The step is timed as in ddp.py, and both systems must end alike.
"""

import copy
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ddp import CONTEXT, GLOBAL_BATCH, MODELS, WARM_UP, Transformer, mean_time
from figures import OTHER, WORKERS, Section, Target, number, ratios, spread, table
from launch import REKNIT, reknit_run, resident, rows_of, schedule_for
from torch.distributed.optim import ZeroRedundancyOptimizer

import reknit

#: The width and the layers of the model for memory and checkpoints, and of that for moves.
LARGE, SMALL = (512, 8), (256, 2)
MEGABYTE = 1e6


def make(width: int, layers: int, copies: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """With 0 copies, nothing is sharded."""
    torch.manual_seed(0)
    model = Transformer(width, layers, dropout=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return model, reknit.shard(optimizer, copies) if copies else optimizer


def train(
    job: reknit.Job, model: torch.nn.Module, optimizer: Any, data: torch.Tensor, micro_batch: int, epochs: int = 1
) -> Iterator[None]:
    for step in job.steps(len(data), GLOBAL_BATCH, micro_batch, epochs=epochs, shuffle=False):
        for samples in step:
            batch = data[samples[0] : samples[-1] + 1]
            model(batch[:, :-1], batch[:, 1:]).backward()
        if is_committed := step.commit():
            optimizer.step()
        optimizer.zero_grad()
        if is_committed:
            yield


def step_rank(width: int, layers: int, steps: int, rounds: int, copies: int) -> None:
    model, optimizer = make(width, layers, copies)
    twin, job = copy.deepcopy(model), reknit.join(state={"model": model, "optimizer": optimizer})
    rank, size, generator = job.world.rank, job.world.size, torch.Generator().manual_seed(0)
    schedule_for("gloo")
    dist.init_process_group("gloo")
    warnings.filterwarnings("ignore", ".*broadcast_buffers")
    zero = ZeroRedundancyOptimizer(twin.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-4)
    wrapped = torch.nn.parallel.DistributedDataParallel(twin, gradient_as_bucket_view=True, broadcast_buffers=False)

    def with_zero(data: torch.Tensor) -> Iterator[None]:
        for whole in data.split(GLOBAL_BATCH):
            batch = whole.chunk(size)[rank]
            wrapped(batch[:, :-1], batch[:, 1:]).backward()
            zero.step()
            zero.zero_grad()
            yield

    turns = []
    for _ in range(2 * rounds):
        data = torch.randint(256, ((WARM_UP + steps + 1) * GLOBAL_BATCH, CONTEXT + 1), generator=generator)
        schedule_for("gloo")
        peers = mean_time(with_zero(data))
        schedule_for("reknit")
        turns.append((mean_time(train(job, model, optimizer, data, GLOBAL_BATCH // size)), peers))
    # Adam makes much of the rounding in a gradient that should be zero, so the losses are compared.
    torch.testing.assert_close(*(one(data[:8, :-1], data[:8, 1:]) for one in (model, twin)), rtol=1e-4, atol=0)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps([sum(parameter.numel() for parameter in model.parameters()), turns]))


def steps() -> Section:
    rows, summary = [], []
    for size, model in zip(("small", "larger"), MODELS, strict=True):
        work = f"a step of the {size} transformer with a sharded AdamW"
        targets = {1: Target(work, "time over DDP's with ZeRO, 1 copy", 1.1), 2: Target(work, "the same with 2", 1.1)}
        summary += targets.values()
        for workers in WORKERS:
            cells = []
            for copies, target in targets.items():
                [(parameters, turns)] = rows_of(*reknit_run(workers), __file__, "step", *model, copies)
                own, peers = zip(*turns, strict=True)
                target.values[workers] = ratios(own, peers)
                cells += [f"{spread(own, 1e3)} / {spread(peers, 1e3)}", spread(target.values[workers])]
            rows.append([f"{parameters / 1e6:.1f} M", workers, *cells])
    header = ["parameters", "workers", "1 copy, ms", "ratio", "2 copies, ms", "ratio"]
    return Section({"shard-steps": table(header, rows)}, summary)


def memory_rank(copies: int) -> None:
    model, optimizer = make(*LARGE, copies)
    job = reknit.join(state={"model": model, "optimizer": optimizer})
    for index, _ in enumerate(train(job, model, optimizer, torch.randint(256, (4 * GLOBAL_BATCH, 17)), 1)):
        if index == 2:
            peak, start = resident("VmHWM"), time.perf_counter()
            job.save()
            seconds = time.perf_counter() - start
            print(json.dumps([peak, seconds, 2 * sum(parameter.nbytes for parameter in model.parameters())]))


def memory() -> Section:
    savings, parts, target = (
        [],
        [],
        Target("a sharded AdamW", "the part of the ideal saving of memory that it misses", 0.2),
    )
    for workers in (1, 2, 4, 8):
        peaks, cells = {}, []
        for copies in (copies for copies in (0, 1, 2) if copies < max(workers, 2)):
            with tempfile.TemporaryDirectory() as folder:
                command = ["env", f"REKNIT_CHECKPOINT_DIR={folder}", *reknit_run(workers), __file__, "memory", copies]
                each, seconds, (state, *_) = zip(*rows_of(*command), strict=True)
                written = [file.stat().st_size for file in Path(folder).glob("loop-*-step-*3/part-*")]
            assert len(written) == len(each) == workers
            peaks[copies] = max(each)
            cells += [number(max(written) / MEGABYTE), number(max(seconds))] if copies < 2 else []
            if 0 < copies < workers:
                saved, ideal = peaks[0] - peaks[copies], state * (1 - copies / workers)
                sizes = (number(one / MEGABYTE) for one in (peaks[0], peaks[copies], ideal))
                savings.append([workers, copies, *sizes, f"{saved / ideal:.2f}"])
                target.values.setdefault(workers if workers in WORKERS else OTHER, [1 - saved / ideal])
        parts.append([workers, *cells])
    header = ["workers", "copies", "peak without sharding, MB", "with", "ideal saving", "part of that saved"]
    parts_header = ["workers", "the largest part, MB", "`job.save()`, s", "the same, sharded", "s"]
    return Section({"shard-memory": table(header, savings), "shard-parts": table(parts_header, parts)}, [target])


def moves_rank() -> None:
    """Prints at each commit how many bytes it has received in transfers, and how many its optimizer holds."""
    model, optimizer = make(*SMALL, 2)
    job = reknit.join(state={"model": model, "optimizer": optimizer})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in train(job, model, optimizer, torch.randint(256, (GLOBAL_BATCH, 3)), 1, epochs=10**6):
        metrics = opener.open(f"http://{os.environ['REKNIT_METRICS']}/metrics").read().decode()
        received = sum(map(float, re.findall(r'transfer_bytes_total\{direction="received".*\} (\S+)', metrics)))
        held = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
        print(json.dumps({"members": job.world.size, "received": received, "held": held}), flush=True)


class Fleet:
    """Workers of one job. The first letter of a name is its host."""

    def __init__(self, folder: Path) -> None:
        command = [*REKNIT, "coordinator", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
        self.coordinator = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self.coordinator.stdout
        self._address, self._folder = json.loads(self.coordinator.stdout.readline())["listen"], folder
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        self._port = 17470

    def add(self, names: list[str]) -> None:
        for name in names:
            self._port += 1
            settings = {"COORDINATOR": self._address, "NAME": name, "LABEL": f"host={name[0]}", "START_WORKERS": "8"}
            variables = {f"REKNIT_{key}": value for key, value in settings.items()}
            variables |= {**os.environ, "REKNIT_METRICS": f"127.0.0.1:{self._port}"}
            with (self._folder / name).open("w") as output:
                self.workers[name] = subprocess.Popen([sys.executable, __file__, "moves"], stdout=output, env=variables)

    def remove(self, names: list[str], how: signal.Signals = signal.SIGKILL) -> None:
        gone = [self.workers.pop(name) for name in names]
        for worker in gone:
            worker.send_signal(how)
        for worker in gone:
            worker.wait()

    def settled(self) -> dict[str, Any]:
        """Each worker's last line, once all have committed a few more steps together."""

        def lines() -> dict[str, list[str]]:
            return {name: (self._folder / name).read_text().split("\n")[:-1] for name in self.workers}

        before, deadline = lines(), time.monotonic() + 300
        while time.monotonic() < deadline:
            new = {name: list(map(json.loads, each[len(before[name]) :])) for name, each in lines().items()}
            if all(sum(line["members"] == len(new) for line in each) >= 3 for each in new.values()):
                return {name: each[-1] for name, each in new.items()}
            time.sleep(0.1)
        raise TimeoutError("the job has not settled")


def moves() -> Section:
    rows, weights = [], sum(parameter.nbytes for parameter in make(*SMALL, 0)[0].parameters())
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder))
        changes: dict[str, Callable[[], None]] = {
            "a worker dies": lambda: fleet.remove(["a0"]),
            "a worker joins": lambda: fleet.add(["a2"]),
            "a host of two dies": lambda: fleet.remove(["b0", "b1"]),
            "a worker joins on a new host": lambda: fleet.add(["e0"]),
            "a worker is drained": lambda: fleet.remove(["c0"], signal.SIGTERM),
        }
        try:
            fleet.add([host + index for host in "abcd" for index in "01"])
            before = fleet.settled()
            for name, change in changes.items():
                change()
                after = fleet.settled()
                # Each member needs its even share, less what it had. A joiner's weights are not counted.
                share, joiner = (
                    sum(one["held"] for one in after.values()) / len(after),
                    {"held": 0, "received": weights},
                )
                least = sum(max(0, share - before.get(worker, joiner)["held"]) for worker in after)
                moved = sum(one["received"] - before.get(worker, joiner)["received"] for worker, one in after.items())
                cells = [number(moved / MEGABYTE), number(least / MEGABYTE), f"{moved / least:.2f}"]
                fullest = max(one["held"] for one in after.values()) / share
                rows.append([name, f"{len(before)} to {len(after)}", *cells, f"{fullest:.2f}"])
                before = after
        finally:
            fleet.remove(list(fleet.workers))
            fleet.coordinator.kill()
    header = ["change", "workers", "moved, MB", "least", "ratio", "the largest share over an even one"]
    worst = {OTHER: [max(float(row[4]) for row in rows)]}
    target = Target("a sharded AdamW", "bytes moved at a change of view over the least, worst case", 1.5, worst)
    return Section({"shard-moves": table(header, rows)}, [target])


def measure() -> Section:
    each = steps(), memory(), moves()
    return Section(dict(ChainMap(*(one.tables for one in each))), [target for one in each for target in one.targets])


if __name__ == "__main__":
    ranks: dict[str, Callable[..., None]] = {"step": step_rank, "memory": memory_rank, "moves": moves_rank}
    ranks[sys.argv[1]](*map(int, sys.argv[2:]))
