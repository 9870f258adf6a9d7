"""Replicas on the fake GPU. Two communicators can deadlock only if both have work on a GPU at the same time.

Torch's collectives run on Gloo here. Each checks that the double has none of Reknit's kernels, and gets none meanwhile.
"""

import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import assert_same, die
from machines import first_time, name, run_replicas
from replica_job import LAYOUTS, assert_close, made, make_model, parallelize, train, train_plainly

FSDP = LAYOUTS["fsdp"]


def kernels():
    """How many of Reknit's the double has been given, and how many of those have ended."""
    report = Path(os.environ["DOUBLE_REPORTS"], f"{name()}.{os.getpid()}")
    lines = report.read_text().split("\n")[:-1] if report.exists() else []
    counts = dict(line.split() for line in lines)
    return int(counts.get("group_calls", 0)), int(counts.get("kernels_ended", 0))


def check_torchs_collectives():
    """Gives a count of them."""
    seen = Counter()

    def checked(verb, collective):
        def call(*arguments, **keywords):
            launched, ended = kernels()
            assert launched == ended, f"{verb} began beside a kernel of Reknit's"
            work = collective(*arguments, **keywords)
            assert kernels()[0] == launched, f"Reknit launched a kernel beside {verb}"
            seen[verb] += 1
            return work

        return call

    for verb in "all_gather_single", "reduce_scatter_single", "all_reduce":
        setattr(dist, verb, checked(verb, getattr(dist, verb)))
    return seen


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("shard", [None, {"copies": 2}], ids=["whole", "sharded"])
def test_reknits_kernels_never_run_beside_torchs(shard, double, tmp_path):
    def program():
        os.environ.update(DOUBLE_REPORTS=str(tmp_path), DOUBLE_KERNEL_MS="3")
        double.install(int(os.environ["LOCAL_RANK"]))
        seen, started = check_torchs_collectives(), []
        model = parallelize(make_model(), FSDP)

        def at(point, step):
            # The program's own calls: one of Reknit's that it does not wait for, and one of torch's before the commit.
            if point == "begin" and step.index == 1:
                started.append(made["job"].world.all_reduce(torch.ones(1 << 16), async_op=True))
            if point == "commit" and step.index == 0:
                dist.all_reduce(torch.ones(1))
            if (point, step.index, name()) == ("end", 2, "a-3") and first_time(tmp_path, "death"):
                die()

        return train(None, 6, model=model, exact=True, at=at, shard=shard), len(seen), kernels()[0] > 0

    results = run_replicas(program, 6, 2, "--min-workers 6 --restarts 1")
    assert_close([result for result, *_ in results], [train_plainly(6)] * 6)
    assert_same(results[0][1:], (3, True))
