"""Deaths in the middle of a collective, and the end of a program."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import reknit
import reknit.torch
from reknit.gpu_check import cuda, timings
from reknit.gpu_check.launch import Launch, Trial
from reknit.gpu_check.table import Finding, Verdict, expect
from reknit.gpu_check.worker import die, job

#: The most seconds from the end of a program to the end of its process.
_PROMPT_EXIT = 5
#: How many calls follow the one that met the loss. They give the usual time of a call among the survivors.
_AFTERWARDS = 5
#: Objects that live until the interpreter ends.
_kept: list[object] = []


def _survive(group: reknit.Group, call: Callable[[], None]) -> dict[str, Any]:
    """Makes `call` until some time after the last member has been killed in the middle of one."""
    history: list[int] = []
    times: list[float] = []
    size, recovered = group.size, 0.0
    while history[-1 - _AFTERWARDS :] != [size - 1] * (1 + _AFTERWARDS):
        if len(times) == 5 and group.rank == size - 1:
            threading.Timer(statistics.median(times) / 2, die).start()
        start = time.time()
        call()
        times.append(time.time() - start)
        history.append(group.size)
        recovered = recovered or (time.time() if group.size < size else 0)
    return {"history": history, "recovered": recovered, "usual": statistics.median(times[-_AFTERWARDS:])}


def _recovery(launch: Launch) -> tuple[Finding, float]:
    """Whether the survivors saw the loss in the same call, and the seconds that it cost them."""
    survivors = [result for result in launch.results() if result is not None]
    (killed,) = launch.records("killed")
    cost = max(result["recovered"] - result["usual"] for result in survivors) - killed["time"]
    same = all(result["history"] == survivors[0]["history"] for result in survivors)
    return expect(same, f"the survivors {'agree' if same else 'disagree'}; it cost them {1e3 * cost:.0f} ms"), cost


def _elements() -> int:
    """Enough for a kill to fall into the call. Workers that share a GPU talk through sockets, which are far slower."""
    return 1 << (25 if cuda.is_exclusive() else 21)


def all_reduce_through_a_kill() -> dict[str, Any]:
    world, x = job().world, torch.ones(_elements(), device=job().device)

    def call() -> None:
        total = world.all_reduce(x)
        assert (total == world.size).all(), "the sum is wrong"

    return _survive(world, call)


def peers_rebuild() -> tuple[str, float]:
    """What a new group without the last worker adds to the same all-reduce, with torch's backend: the median of three.

    The peer has no death to notice, and nothing to tear down.
    """
    peer, world = timings.start_peer(), job().world
    x, costs = torch.zeros(_elements(), device=job().device), []
    dist.all_reduce(x)
    for _ in range(3):
        cuda.module().synchronize()
        world.barrier()
        ends = [time.perf_counter()]
        smaller: Any = dist.new_group(list(range(world.size - 1)))
        for _ in range(1 + _AFTERWARDS):
            if dist.get_rank() < world.size - 1:
                dist.all_reduce(x, group=smaller)
            cuda.module().synchronize()
            ends.append(time.perf_counter())
        first, *later = (end - start for start, end in itertools.pairwise(ends))
        costs.append(first - statistics.median(later))
    world.barrier()
    return peer, statistics.median(costs)


def kill_in_all_reduce(trial: Trial) -> Iterator[Finding]:
    finding, cost = _recovery(trial.launch(all_reduce_through_a_kill))
    yield finding
    peer, rebuild = trial.launch(peers_rebuild).results()[0]
    detail = f"{1e3 * cost:.0f} ms; {peer} rebuilds in {1e3 * rebuild:.0f} ms; target 100 ms more"
    yield Finding(Verdict.OK if cost <= rebuild + 0.1 else Verdict.MISSED, detail, "recovery")


def gather_through_a_kill() -> dict[str, Any] | None:
    world = job().world
    group = job().group("some", members=world.members[-max(world.size - 1, 2) :])

    def part(worker: str) -> torch.Tensor:
        return torch.full((int(worker[1:]) + 1, 1 << 20), int(worker[1:]), device=job().device, dtype=torch.int32)

    def call() -> None:
        gathered = group.all_gather(part(job().worker))
        pairs = zip(gathered.members, gathered, strict=True)
        assert all(got.equal(part(member)) for member, got in pairs), "a part is wrong"

    return _survive(group, call) if group.is_member else None


def kill_in_subgroup_gather(trial: Trial) -> Iterator[Finding]:
    yield _recovery(trial.launch(gather_through_a_kill))[0]


def end_with_communicators() -> None:
    """It closes nothing, and its groups and some results are still alive at the end."""
    world, x = job().world, torch.ones(1 << 20, device=job().device)
    dist.init_process_group("reknit")
    dist.all_reduce(x)
    _kept.append(some := job().group("some", members=world.members[1:]))
    for step in job().steps(steps=2):
        _kept.extend([world.all_reduce(x), some.all_gather(x)])
        assert step.commit(), "the step was aborted"


def clean_exit(trial: Trial) -> Iterator[Finding]:
    launch = trial.launch(end_with_communicators, await_exit=True)
    launch.results()
    slowest = max(one.path("status").stat().st_mtime - one.records("returned")[0]["time"] for one in launch.workers)
    errors = [line for one in launch.workers for line in one.lines("stderr") if "Traceback" in line or "panick" in line]
    if errors:
        yield Finding(Verdict.FAILED, f"a worker wrote: {errors[0]}")
    else:
        detail = f"all exited with status 0, within {slowest:.1f} s of the program's end; target {_PROMPT_EXIT}"
        yield Finding(Verdict.OK if slowest <= _PROMPT_EXIT else Verdict.MISSED, detail)
