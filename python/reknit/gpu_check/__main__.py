"""Checks Reknit on this machine's GPUs, and times it beside torch's own NCCL backend. It needs no network.

With one GPU, four workers share it: that checks results, and its timings say little. With several, it uses them all.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

#: Together they stay under eight minutes.
PATIENCE = 65

Row = tuple[str, str, str]
Records = list[dict[str, Any]]


class Machine:
    def __init__(self, on_cpu: bool) -> None:
        gpus = torch.cuda.device_count()
        self.device = "cpu" if on_cpu else "cuda:0" if gpus == 1 else "cuda"
        self.workers = 4 if on_cpu or gpus == 1 else gpus
        self.notes: dict[str, Any] = {}

    def run(self, program: str, *options: str, workers: int | None = None) -> Records:
        """What the workers of `program` have reported."""
        launcher = [sys.executable, "-m", "reknit", "run", f"-n{workers or self.workers}", "--device", self.device]
        with tempfile.TemporaryDirectory() as folder:
            worker = [sys.executable, "-m", "reknit.gpu_check.programs", program, folder]
            variables = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "GLOO_SOCKET_IFNAME": "lo"}
            variables.setdefault("NCCL_SOCKET_IFNAME", "lo")
            variables.setdefault("NCCL_DEBUG", "WARN")
            command = [*launcher, *options, "--", *worker]
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=variables)
        if done.returncode or "Traceback" in done.stderr:
            raise RuntimeError(done.stderr[-3000:])
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def verdict(good: bool, otherwise: str = "FAILED") -> str:
    return "ok" if good else otherwise


def collectives(machine: Machine) -> list[Row]:
    records = machine.run("collectives")
    figure = f"{records[0]['cases']} cases on each of {len(records)} workers"
    return [("collectives", verdict(len(records) == machine.workers), figure)]


def kill(program: str, what: str) -> Callable[[Machine], list[Row]]:
    def check(machine: Machine) -> list[Row]:
        records = machine.run(program)
        (killed,) = (record["killed"] for record in records if "killed" in record)
        survivors = [record for record in records if "history" in record]
        same = all(record["history"] == survivors[0]["history"] for record in survivors)
        machine.notes[program] = cost = max(record["recovered"] - record["usual"] for record in survivors) - killed
        return [(f"kill in {what}", verdict(same), f"survivors agree; it cost them {1e3 * cost:.0f} ms")]

    return check


def training(machine: Machine) -> list[Row]:
    churned = machine.run("train", "--restarts=1", f"--min-workers={machine.workers}")
    (alone,) = machine.run("train", workers=1)
    same = all(record["digest"] == alone["digest"] for record in churned)
    joined = sum(record["joined"] for record in churned) == 1 and len(churned) == machine.workers
    return [
        ("join", verdict(joined), "a killed worker came back and fetched the state"),
        ("exact training", verdict(same), f"weights {churned[0]['digest']}; one worker has {alone['digest']}"),
    ]


def timings(machine: Machine) -> list[Row]:
    (record,) = machine.run("time")
    rows = []
    for name in ("all-reduce", "training step"):
        own, peer = record[name]
        figure = f"{1e3 * own:.2f} ms; {record['peer']} {1e3 * peer:.2f} ms; ratio {own / peer:.3f}, target 1.03"
        rows.append((name, verdict(own <= 1.03 * peer, "missed"), figure))
    if (cost := machine.notes.get("kill_in_all_reduce")) is not None:
        figure = (
            f"{1e3 * cost:.0f} ms; {record['peer']} rebuilds in {1e3 * record['rebuild']:.0f} ms; target 100 ms more"
        )
        rows.append(("recovery", verdict(cost <= record["rebuild"] + 0.1, "missed"), figure))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser("python -m reknit.gpu_check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same checks on the CPU, beside Gloo")
    on_cpu = parser.parse_args().cpu
    if not on_cpu and not torch.cuda.is_available():
        print("error: torch sees no GPU; run `reknit doctor` to find out why", file=sys.stderr)
        return 1
    machine, start, failed = Machine(on_cpu), time.monotonic(), False
    name = "the CPU" if on_cpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"{machine.workers} workers on {name}, torch {torch.__version__}\n", flush=True)
    checks = {
        "collectives": collectives,
        "kill in an all-reduce": kill("kill_in_all_reduce", "an all-reduce"),
        "kill in a subgroup gather": kill("kill_in_gather", "a subgroup gather"),
        "training": training,
        "timings": timings,
    }
    for topic, check in checks.items():
        try:
            rows = check(machine)
        except (RuntimeError, ValueError, LookupError, subprocess.TimeoutExpired) as error:
            print(error, (getattr(error, "stderr", None) or b"")[-3000:].decode(errors="replace"), file=sys.stderr)
            rows = [(topic, "FAILED", "see the error above")]
        for row in rows:
            print("{:<26} {:<7} {}".format(*row), flush=True)
            failed |= row[1] == "FAILED"
    outcome = "Some checks FAILED" if failed else "Every result was right; the table shows which targets were met"
    print(f"\n{outcome}. It took {time.monotonic() - start:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
