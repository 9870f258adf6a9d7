"""Runs PyTorch's own `distributed_test`, from the installed torch, against the backend.

    torch_suite.py OUTCOMES.json [TESTS TO LEAVE OUT]

The suite reads its settings as it is imported, so this is a program of its own.
"""

import json
import multiprocessing
import os
import socket
import sys
import unittest
from pathlib import Path

# Newer versions decide at the import which tests have too few ranks. `run` sets the real number.
os.environ |= {"BACKEND": "reknit", "WORLD_SIZE": "8", "OMP_NUM_THREADS": "1"}

import torch._dynamo  # noqa: F401
from torch.testing._internal.common_distributed import DistTestCases

import reknit.torch  # noqa: F401

for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("reknit")

from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend  # noqa: E402


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Forks, because a fresh interpreter for each rank of each test would take ten times as long.
        self._start_processes(multiprocessing.get_context("fork").Process)


# Many tests of plain CPU behaviour are switched off for every backend but one or two. They apply to this one too.
for name in dir(Suite):
    if name.startswith("test_") and "cuda" not in name and "nccl" not in name:
        getattr(Suite, name).__unittest_skip__ = False


def run(names, world_size):
    os.environ["WORLD_SIZE"], result = str(world_size), unittest.TestResult()
    unittest.TestSuite(map(Suite, names)).run(result)
    skipped = {test._testMethodName: f"skipped: {reason}" for test, reason in result.skipped}
    # Newer versions give no reason for these in a subprocess.
    skipped |= {name: "skipped: needs CUDA" for name in skipped if hasattr(getattr(Suite, name), "_min_gpus_required")}
    failed = {test._testMethodName: f"failed: {trace}" for test, trace in result.failures + result.errors}
    return dict.fromkeys(names, "passed") | skipped | failed


if __name__ == "__main__":
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # It never listens. Torch's store needs the port on every address.
        reservation.bind(("", 0))
        os.environ["MASTER_PORT"] = str(reservation.getsockname()[1])
        names = [name for name in unittest.defaultTestLoader.getTestCaseNames(Suite) if name not in sys.argv[2:]]
        outcomes = run(names, 4)
        outcomes |= run([name for name, outcome in outcomes.items() if "small world size" in outcome], 8)
    Path(sys.argv[1]).write_text(json.dumps(outcomes))
