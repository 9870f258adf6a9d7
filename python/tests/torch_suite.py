"""Runs PyTorch's own `distributed_test`, from the installed torch, against the backend. It prints the outcomes as JSON.

The suite reads its settings as it is imported, so this is a program of its own.
"""

import json
import multiprocessing
import os
import sys
import unittest

os.environ |= {"BACKEND": "reknit", "WORLD_SIZE": "4", "OMP_NUM_THREADS": "1"}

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

if __name__ == "__main__":
    names = sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(Suite)
    result = unittest.TestResult()
    unittest.TestSuite(map(Suite, names)).run(result)
    skipped = {test._testMethodName: reason for test, reason in result.skipped}
    failed = {test._testMethodName: trace for test, trace in result.failures + result.errors}
    passed = [name for name in names if name not in skipped | failed]
    with open(sys.argv[1], "w") as report:
        json.dump({"passed": passed, "skipped": skipped, "failed": failed}, report)
