"""Starting each system's ranks, with the settings that suit it best here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

REKNIT = [sys.executable, "-m", "reknit"]
#: Open MPI's settings. Each cell of a table takes the best of those for its transport.
_RINGS = " ".join(
    f"--mca coll_tuned_{one}" for one in ("use_dynamic_rules 1", "reduce_scatter_algorithm 3", "allreduce_algorithm 4")
)
_KEEP_MEMORY = "-x MALLOC_MMAP_MAX_=0 -x MALLOC_TRIM_THRESHOLD_=1073741824"
SHARED = [
    f"--mca btl self,sm {_KEEP_MEMORY} {more}".split() for more in ("", "--mca smsc ^cma", f"--mca smsc ^cma {_RINGS}")
]
TCP = ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]


def mpirun(ranks: int, settings: list[str]) -> list[str]:
    crowded = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    placing = crowded if ranks > len(os.sched_getaffinity(0)) else ["--bind-to", "core"]
    return ["mpirun", "--allow-run-as-root", "-n", str(ranks), "--mca", "pml", "ob1", *placing, *settings]


def reknit_run(ranks: int) -> list[str]:
    return [*REKNIT, "run", f"-n{ranks}", "--"]


def torchrun_alone(ranks: int, port: int) -> list[str]:
    """Starts one replica of torchft, or a whole job of plain PyTorch. It notices a dead rank within 10 ms."""
    store = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["torchrun", f"--nproc-per-node={ranks}", *store, "--monitor-interval=0.01"]


def rows_of(*command: object) -> list[Any]:
    """The lines of JSON that a command prints."""
    output = subprocess.check_output(list(map(str, command)), text=True, timeout=1800)
    return [json.loads(line) for line in output.splitlines() if line.startswith(("{", "["))]


def schedule_for(system: str) -> None:
    """Gloo is several times faster under SCHED_BATCH when ranks outnumber cores. Its threads inherit that."""
    os.sched_setscheduler(0, os.SCHED_OTHER if system in ("reknit", "mpi") else os.SCHED_BATCH, os.sched_param(0))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
