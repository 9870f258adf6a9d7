"""Workers that run out of descriptors, threads or address space."""

import contextlib
import importlib
import mmap
import os
import pkgutil
import re
import resource
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from harness import REKNIT, Command, Fork, eventually, outcomes

import reknit

ONE = np.ones(1)

# A worker without descriptors could not import these at their first use.
for module in pkgutil.walk_packages(reknit.__path__, "reknit."):
    if module.name.startswith("reknit._"):
        importlib.import_module(module.name)


def use_up_descriptors(spare):
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    for file in files[:spare]:
        os.close(file)


def limit_threads(count):
    """The limit does not bind root, so this process becomes a user who has no other."""
    if os.getuid() == 0:
        os.setuid(1_000_000 + os.getpid())
    resource.setrlimit(resource.RLIMIT_NPROC, (count, count))


def with_one_sick(cluster, size, sick, sicken, **variables):
    """Has all sum in steps, with no link open yet. Returns the sick worker's error, or None if it has kept up."""

    is_sick = mmap.mmap(-1, 1)

    def program(rank):
        job = reknit.join()
        if rank == sick:
            sicken()
            is_sick[0] = 1
        eventually(lambda: is_sick[0])
        for step in job.steps(steps=4):
            # A worker may fail after the others have its part of a sum. They see it gone in the next step.
            if step.index < 3:
                with step:
                    job.world.all_reduce(ONE)
            step.commit()
        return job.world.members

    forks = [cluster.fork(rank, program, size, **variables) for rank in range(size)]
    ill = forks.pop(sick)
    healthy = outcomes(forks)
    eventually(ill.poll)
    names = [f"w{rank}" for rank in range(size) if rank != sick or ill.status == 0]
    assert healthy == [names] * (size - 1), ill.outcome(ill.status)
    return ill.outcome(1) if ill.status else None


# Of two workers, one dials and the other accepts. A few spare descriptors fail at later points: the
# copy of a socket, making or receiving the segment, and the event that a call sleeps on.
@pytest.mark.parametrize(("transport", "spare"), [("auto", 0), ("tcp", 1), ("shm", 1), ("shm", 2), ("auto", 3)])
@pytest.mark.parametrize(("size", "sick"), [(2, 0), (2, 1), (3, 0)])
def test_the_worker_that_is_out_of_descriptors_goes(cluster, size, sick, spare, transport):
    error = with_one_sick(cluster, size, sick, lambda: use_up_descriptors(spare), TRANSPORT=transport)
    assert (error is None and spare >= 2) or "run out of file descriptors" in error


@pytest.mark.parametrize("sick", [0, 1])
def test_a_worker_that_is_out_of_descriptors_does_not_blame_a_joiner(cluster, sick, tmp_path):
    def program(rank):
        job = reknit.join()
        for step in job.steps(steps=10**6):
            with step:
                job.world.all_reduce(ONE)
            if step.commit() and rank == sick and step.index == 5:
                use_up_descriptors(0)
            if "w2" in job.world.members and len(job.world.members) == 2:
                return job.world.members

    forks = cluster.founders(2, program)
    # Its links are open, so it works on until it needs another.
    eventually(lambda: cluster.job().get("step", 0) > 100)
    forks.append(cluster.fork(2, program, 2))
    assert "run out of file descriptors" in forks.pop(sick).outcome(1)
    assert forks[0].outcome() == [f"w{1 - sick}", "w2"]


@pytest.mark.parametrize("sick", [0, 1])
def test_the_worker_that_has_no_thread_for_a_link_goes(cluster, sick):
    assert "cannot start a thread" in with_one_sick(cluster, 2, sick, lambda: limit_threads(1))


def test_a_worker_that_has_no_thread_for_a_lane_leaves_with_a_message(cluster):
    def program(rank):
        job = reknit.join()
        job.world.barrier()
        if rank == 1:
            limit_threads(1)
        return job.world.all_reduce(ONE, async_op=True).wait().tolist()

    healthy, sick = cluster.founders(2, program)
    assert "reknit.Error: cannot start a thread for asynchronous calls" in sick.outcome(1)
    assert healthy.outcome() == [1]


def test_a_program_that_ends_with_no_thread_to_spare_finishes_its_job(cluster):
    script = "import os, resource, reknit; job = reknit.join(); [step.commit() for step in job.steps(steps=2)]\n"
    script += "os.getuid() or os.setuid(1_000_000 + os.getpid()); resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))"
    Command(sys.executable, "-c", script, REKNIT_COORDINATOR=cluster.listen).wait()
    assert cluster.job()["state"] == "complete"


@pytest.mark.skipif(os.getuid() != 0, reason="counting threads needs a user of the test's own")
def test_run_works_or_says_why_not_under_any_limit_on_threads(tmp_path):
    def run(limit):
        os.dup2(os.open(tmp_path / str(limit), os.O_WRONLY | os.O_CREAT), 2)
        limit_threads(limit)
        return reknit._native.main(["reknit", "run", "-n", "2", "--", "/bin/true"], REKNIT)

    statuses = outcomes([Fork(lambda limit=limit: run(limit)) for limit in range(1, 22)])
    for limit, status in enumerate(statuses, 1):
        assert status == 0 or (tmp_path / str(limit)).read_text().splitlines()[-1].startswith("error: cannot ")
    assert (statuses[0], statuses[-1]) == (1, 0)


def test_a_process_group_works_again_once_it_can_have_a_thread(ranks, monkeypatch):
    def program(_):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            patch.setattr("threading.Thread.start", Mock(side_effect=RuntimeError("can't start new thread")))
            torch.distributed.all_reduce(torch.ones(1), async_op=True)
        torch.distributed.all_reduce(x := torch.ones(1), async_op=True).wait()
        return x.item()

    assert outcomes(ranks(2, program)) == [2, 2]


GROUPS = """
import resource, sys, numpy as np, reknit
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
job, count, reverse = reknit.join(), int(sys.argv[1]), sys.argv[2] == "opposite"
groups = [job.group(f"g{number}") for number in range(count)][:: -1 if reverse and job.world.rank else 1]
handles = [group.all_reduce(np.ones(1), async_op=True) for group in groups]
print("total", sum(int(handle.wait()[0]) for handle in handles))
"""


def run_groups(count, order):
    return Command(*REKNIT, "run", "-n", 2, "--", sys.executable, "-c", GROUPS, count, order, OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize(("count", "order"), [(3000, "same"), (300, "opposite")])
def test_many_groups_have_calls_in_flight_in_3_gb(count, order):
    assert run_groups(count, order).wait().count(f"total {2 * count}\n") == 2


def test_calls_that_need_more_threads_than_fit_in_3_gb_are_refused():
    refusal = run_groups(3000, "opposite").line("reknit.Error: ")
    assert re.search("groups have calls in flight|run out of file descriptors", refusal)


def test_lanes_give_their_threads_back():
    def program():
        job = reknit.join()
        job.world.barrier(async_op=True).wait()
        names = lambda: [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]  # noqa: E731
        had_one = "reknit-lane\n" in names()
        return had_one and eventually(lambda: "reknit-lane\n" not in names())

    assert Fork(program).outcome()
