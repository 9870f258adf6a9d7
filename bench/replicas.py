"""Replicas of two ranks with FSDP2: a healthy step beside torchft and plain HSDP, and a kill beside torchft.

For the step, each system trains the example transformer in processes of its own, one micro-batch a rank. All stay
running and take turns of a few steps, so that a machine whose speed drifts treats them alike. They must end with the
same loss. The kill is that of faults.py, and hits any rank of a replica.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Client, Connection, Listener

import faults
import torch
import torch.distributed as dist
from ddp import CONTEXT, GLOBAL_BATCH, MODELS, WARM_UP, Transformer, mean_time
from figures import WORKERS, Section, Target, ratios, spread, table
from fleet import PORTS, Worker
from launch import REKNIT, schedule_for, torchrun_alone
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from trainer import RANKS, average_gradients

#: Trains on the rows of a tensor, and yields after each step. It is told the number of the turn.
Turn = Callable[[torch.Tensor, int], Iterator[None]]
SYSTEMS = ("reknit", "torchft", "hsdp")


def backward(model: torch.nn.Module, batch: torch.Tensor) -> None:
    model(batch[:, :-1], batch[:, 1:]).backward()


def with_reknit(model: torch.nn.Module, optimizer: torch.optim.Optimizer, replicas: int) -> Turn:
    import reknit

    job = reknit.join(state={"model": model, "optimizer": optimizer})

    def turn(data: torch.Tensor, _: int) -> Iterator[None]:
        for step in job.steps(len(data), GLOBAL_BATCH, GLOBAL_BATCH // job.world.size, epochs=1, shuffle=False):
            for samples in step:
                backward(model, data[samples[0] : samples[-1] + 1])
            if step.commit():
                optimizer.step()
            optimizer.zero_grad()
            yield

    return turn


def with_torchft(model: torch.nn.Module, optimizer: torch.optim.Optimizer, replicas: int) -> Turn:
    """Even turns reduce in FSDP's hook, as torchtitan does. Odd ones reduce once, after the backward pass."""
    import torchft

    timeout, replica = timedelta(seconds=60), int(os.environ["REPLICA"])
    group = torchft.ProcessGroupGloo(timeout)
    manager = torchft.Manager(
        group, lambda _: None, dict, replicas, timeout=timeout, replica_id=f"r{replica}", init_sync=False
    )

    def reduce(x: torch.Tensor) -> None:
        manager.allreduce(x).wait()

    def turn(data: torch.Tensor, number: int) -> Iterator[None]:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_all_reduce_hook((lambda _: None) if number % 2 else reduce)
        for whole in data.split(GLOBAL_BATCH):
            manager.start_quorum()
            backward(model, whole.chunk(replicas * RANKS)[replica * RANKS + dist.get_rank()])
            if number % 2:
                average_gradients(model, reduce)
            assert manager.should_commit()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return turn


def with_hsdp(model: torch.nn.Module, optimizer: torch.optim.Optimizer, replicas: int) -> Turn:
    def turn(data: torch.Tensor, _: int) -> Iterator[None]:
        for whole in data.split(GLOBAL_BATCH):
            backward(model, whole.chunk(replicas * RANKS)[dist.get_rank()])
            optimizer.step()
            optimizer.zero_grad()
            yield

    return turn


def work(system: str, address: str, replicas: int, width: int, layers: int, steps: int) -> None:
    """One rank. For each number that it is sent it makes a turn, and answers with a step's time and the loss."""
    schedule_for("gloo")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Transformer(width, layers, dropout=0)
    shape = {"copies": replicas, "shards": RANKS} if system == "hsdp" else {"shards": RANKS}
    mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    turn = {"reknit": with_reknit, "torchft": with_torchft, "hsdp": with_hsdp}[system](model, optimizer, replicas)
    with Client(address) as driver:
        driver.send(system)
        for number in iter(driver.recv, None):
            shape_of_data = (WARM_UP + steps + 1) * GLOBAL_BATCH, CONTEXT + 1
            data = torch.randint(256, shape_of_data, generator=torch.Generator().manual_seed(number))
            seconds = mean_time(turn(data, number))
            with torch.no_grad():
                loss = model(data[:1, :-1], data[:1, 1:]).item()
            model.reshard()
            driver.send((seconds, loss))


@contextlib.contextmanager
def started(replicas: int, *model: int) -> Iterator[dict[str, list[Connection]]]:
    """Each system's ranks, waiting for their turns."""
    launched, lighthouse, count = list[Worker](), f"127.0.0.1:{next(PORTS)}", replicas * RANKS

    def start(*command: object, **variables: str) -> None:
        variables |= {"TORCHFT_LIGHTHOUSE": f"http://{lighthouse}", "RUST_LOG": "error"}
        # Otherwise page faults depend on the order of a system's allocations, as they do not with a GPU's allocator.
        variables |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
        launched.append(Worker(subprocess.Popen(list(map(str, command)), env=os.environ | variables, text=True)))

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/turns", backlog=3 * count) as listener:
        rest = [listener.address, replicas, *model]
        try:
            start(*REKNIT, "run", f"-n{count}", f"--replica-size={RANKS}", "--", __file__, "reknit", *rest)
            start(*torchrun_alone(count, next(PORTS)), "--monitor-interval=1", __file__, "hsdp", *rest)
            start("torchft_lighthouse", "--bind", lighthouse, "--min_replicas", replicas)
            for replica in map(str, range(replicas)):
                launcher = [*torchrun_alone(RANKS, next(PORTS)), "--monitor-interval=1"]
                start(*launcher, __file__, "torchft", *rest, REPLICA=replica)
            ranks = defaultdict(list)
            for _ in range(len(SYSTEMS) * count):
                rank = listener.accept()
                ranks[rank.recv()].append(rank)
            yield ranks
        finally:
            for one in launched:
                one.end()


def step_times(replicas: int, width: int, layers: int, steps: int, rounds: int) -> dict[str, list[float]]:
    times, losses = defaultdict(list), []
    with started(replicas, width, layers, steps) as ranks:
        for number in range(2 * rounds):
            for system in SYSTEMS:
                for rank in ranks[system]:
                    rank.send(number)
                answers = [rank.recv() for rank in ranks[system]]
                times[system].append(statistics.mean(seconds for seconds, _ in answers))
                losses += [loss for _, loss in answers]
            assert max(losses) - min(losses) < 1e-4 * max(losses), f"the systems disagree: {losses}"
            losses.clear()
    return times


def steps() -> Section:
    rows, targets = [], []
    for size, model in zip(("small", "larger"), MODELS, strict=True):
        work = f"a step of the {size} transformer with FSDP2 (the columns count replicas)"
        targets += (pair := [Target(work, "time over torchft's", 1), Target(work, "time over HSDP's", 1.05)])
        for replicas in WORKERS:
            times = step_times(replicas, *model)
            better = min(slice(0, None, 2), slice(1, None, 2), key=lambda at: statistics.median(times["torchft"][at]))
            theirs = times["torchft"][better]
            found = ratios(times["reknit"][better], theirs), ratios(times["reknit"], times["hsdp"])
            for target, values in zip(pair, found, strict=True):
                target.values[replicas] = values
            milliseconds = (spread(one, 1e3) for one in (times["reknit"], theirs, times["hsdp"]))
            rows.append([size, replicas, *milliseconds, *map(spread, found)])
            print(*rows[-1], sep=" | ", flush=True)
    header = ["model", "replicas", "Reknit, ms", "torchft", "HSDP", "over torchft's", "over HSDP's"]
    return Section({"replica-steps": table(header, rows)}, targets)


def kills() -> Section:
    rows, kill = [], "SIGKILL of a rank of FSDP2 (the columns count replicas)"
    measures = {"fsdp": "stall over torchft's", "accumulating fsdp": "the same, with 12 passes in a step"}
    targets = {work: Target(kill, measure, 0.25) for work, measure in measures.items()}
    for replicas in WORKERS:
        found = defaultdict(list)
        for system, work in [*(("reknit", work) for work in targets), ("torchft", "fsdp")] * 2:
            found[system, work] += faults.run(faults.kills, system, work, replicas)
        for work, target in targets.items():
            target.values[replicas] = [x / statistics.median(found["torchft", "fsdp"]) for x in found["reknit", work]]
        rows.append([replicas, *(spread(values, 1e3) for values in found.values())])
        print(*rows[-1], sep=" | ", flush=True)
    header = ["replicas", "Reknit, ms", "with 12 passes", "torchft"]
    return Section({"replica-kills": table(header, rows)}, list(targets.values()))


def measure() -> Section:
    parts = steps(), kills()
    return Section(parts[0].tables | parts[1].tables, parts[0].targets + parts[1].targets)


if __name__ == "__main__":
    work(*sys.argv[1:3], *map(int, sys.argv[3:]))
