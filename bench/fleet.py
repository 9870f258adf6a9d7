"""A running job of `trainer.py` under one system, whose workers can be added and signalled."""

import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from launch import REKNIT, torchrun_alone
from trainer import RANKS, work_of

TRAINER = Path(__file__).with_name("trainer.py")
#: The network namespace is the benchmark's own, so any port is free.
PORTS = itertools.count(20000)


class Step(NamedTuple):
    time: float
    members: int
    #: Under Reknit: the micro-batches that each worker which has committed it has computed, in all attempts.
    computed: list[list[int]]


@dataclass
class Worker:
    launcher: subprocess.Popen[str]
    commits: list[dict[str, Any]] = field(default_factory=list)

    def signal(self, number: int) -> None:
        os.kill(self.commits[-1]["pid"], number)

    def end(self) -> None:
        """Kills the launcher and its children, as the loss of their machine would."""
        if self.launcher.poll() is None:
            tasks = Path(f"/proc/{self.launcher.pid}/task").glob("*/children")
            for child in [int(pid) for task in tasks for pid in task.read_text().split()]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
        self.launcher.kill()
        self.launcher.wait()


class Fleet:
    def __init__(self, system: str, work: str, workers: int) -> None:
        self.system, self.size, self._work = system, workers, work
        self.workers: list[Worker] = []
        self._started: list[Worker] = []
        self._changed, self._folder = threading.Condition(), tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log").open("w+")  # noqa: SIM115
        self._address = f"127.0.0.1:{next(PORTS)}"
        self._services = [self._spawn(command) for command in self._service_commands()]

    def _service_commands(self) -> list[list[str]]:
        if self.system == "reknit":
            client, peer = (f"http://127.0.0.1:{next(PORTS)}" for _ in range(2))
            etcd = [os.environ["ETCD"], f"--data-dir={self._folder.name}/etcd", f"--listen-peer-urls={peer}"]
            etcd += [f"--{kind}-client-urls={client}" for kind in ("listen", "advertise")]
            return [
                etcd,
                [*REKNIT, "coordinator", f"--listen={self._address}", "--http=127.0.0.1:0", f"--etcd={client}"],
            ]
        if self.system == "torchft":
            # With long steps, short timeouts make every quorum leave out some workers, so the job never settles.
            silence, join = (1000, 5000) if work_of(self._work).step >= 1 else (100, 50)
            tuned = f"--heartbeat_timeout_ms {silence} --join_timeout_ms {join} --quorum_tick_ms 5"
            return [["torchft_lighthouse", "--bind", self._address, "--min_replicas", "1", *tuned.split()]]
        # torchrun's store has a process of its own, so that it survives the kill of any worker.
        store = f"torch.distributed.TCPStore('127.0.0.1', {self._address.split(':')[1]}, None, True)"
        return [[sys.executable, "-c", f"import signal, torch; store = {store}; signal.pause()"]]

    def _spawn(self, command: list[Any]) -> subprocess.Popen[str]:
        variables = {"TORCHFT_LIGHTHOUSE": f"http://{self._address}", "CHECKPOINT": f"{self._folder.name}/state.pt"}
        variables |= {"TORCHINDUCTOR_CACHE_DIR": f"{self._folder.name}/inductor", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        variables |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "RUST_LOG": "error", "RUST_BACKTRACE": "0"}
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=os.environ | variables
        )

    def __enter__(self) -> "Fleet":
        try:
            for _ in range(self.size):
                self.add()
            self.settle(2)
        except BaseException as error:
            self.__exit__(error)
            raise
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for worker in self._started:
            worker.end()
        for service in self._services:
            service.kill()
            service.wait()
        if error:
            print(Path(self._log.name).read_text()[-4000:], file=sys.stderr)
        else:
            self._check()
        self._folder.cleanup()

    def _check(self) -> None:
        """Checks that all workers have the same state. A peer may run a step twice, so only its last is compared."""
        last = min(worker.commits[-1]["step"] for worker in self.workers)
        digests: dict[int, object] = {}
        for commit in self.commits():
            if self.system == "reknit" or commit["step"] == last:
                assert digests.setdefault(commit["step"], commit["digest"]) == commit["digest"], f"{commit} differs"

    def add(self) -> None:
        name = f"w{len(self._started)}"
        tuned = "is_host=0,last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=3"
        launchers = {
            "reknit": [*REKNIT, "worker", f"--coordinator={self._address}", f"--name={name}", "--", sys.executable],
            "torchft": [sys.executable],
            "torchrun": [
                "torchrun",
                f"--nnodes=1:{self.size}",
                "--max-restarts=1000",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={self._address}",
                f"--rdzv-conf={tuned}",
                "--local-addr=127.0.0.1",
            ],
        }
        if self._work.endswith("fsdp"):
            launchers["reknit"][-2:-2] = [f"-n{RANKS}", f"--replica-size={RANKS}"]
            launchers["torchft"] = torchrun_alone(RANKS, next(PORTS))
        worker = Worker(self._spawn([*launchers[self.system], TRAINER, self.system, self._work, name, str(self.size)]))

        def follow() -> None:
            for line in worker.launcher.stdout or ():
                if line.startswith('{"time"'):
                    with self._changed:
                        worker.commits.append(json.loads(line))
                        self._changed.notify_all()

        threading.Thread(target=follow, daemon=True).start()
        self.workers.append(worker)
        self._started.append(worker)

    def steps(self) -> list[Step]:
        """Each step that has committed, once."""
        by_step: dict[int, list[dict[str, Any]]] = {}
        for commit in self.commits():
            by_step.setdefault(commit["step"], []).append(commit)
        computed = ([commit.get("computed", []) for commit in commits] for commits in by_step.values())
        return [
            Step(one[0]["time"], one[0]["members"], own) for one, own in zip(by_step.values(), computed, strict=True)
        ]

    def commits(self) -> list[dict[str, Any]]:
        return sorted((commit for worker in self._started for commit in worker.commits), key=lambda one: one["time"])

    def wait(self, condition: Callable[[], object]) -> None:
        with self._changed:
            assert self._changed.wait_for(
                condition, 90 if self.system == "torchrun" or self._work == "compiled" else 40
            ), f"{self.system} has stopped"

    def settle(self, steps: int = 3) -> float:
        """Waits until the present workers have made some steps together, and returns the usual time of one."""
        since, count = time.monotonic(), len(self.workers)

        def is_calm(worker: Worker) -> bool:
            recent = worker.commits[-steps - 1 :]
            return len(recent) > steps and all(one["members"] == count and one["time"] > since for one in recent)

        self.wait(lambda: all(map(is_calm, self.workers)))
        times = [commit["time"] for commit in self.workers[0].commits[-steps - 1 :]]
        return statistics.median(after - before for before, after in itertools.pairwise(times))
