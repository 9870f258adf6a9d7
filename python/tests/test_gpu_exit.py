"""The end of a real Python process that has used the fake GPU. The other tests' forks run no exit handlers."""

import sys
from pathlib import Path

import pytest
from harness import REKNIT, Command

START = """
import os, torch, fake_gpu, reknit
reknit._device.cuda = fake_gpu.FakeCuda(int(os.environ["RANK"]))
x = torch.ones(3)
"""
JOB = """
world = reknit.join().world
assert world.all_reduce(x).tolist() == [2] * 3
world.all_gather(x, async_op=True)
"""
BACKEND = """
import reknit.torch
torch.distributed.init_process_group("reknit")
torch.distributed.all_reduce(x)
assert x.tolist() == [2] * 3
torch.distributed.all_reduce(x, async_op=True)
"""


@pytest.mark.parametrize("program", [JOB, BACKEND], ids=["job", "backend"])
def test_a_call_in_flight_ends_and_communicators_are_freed_before_nccls_exit_handler(double, tmp_path, program):
    variables = {
        "LD_PRELOAD": double._driver,
        "REKNIT_NCCL_LIBRARY": double._library,
        "REKNIT_DOUBLE_HOST_MEMORY": "1",
        "DOUBLE_REPORTS": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parent),
    }
    Command(*REKNIT, "run", "-n2", "--device=cuda", "--", sys.executable, "-c", START + program, **variables).wait()
    for worker in ("w0", "w1"):
        (report,) = (path.read_text().splitlines() for path in tmp_path.glob(f"{worker}.*"))
        assert "group_calls 2" in report and report[-1] == "exit_handlers 1", report
        assert "communicators_alive 0" in report and "kernels_broken_off 1" not in report, report
