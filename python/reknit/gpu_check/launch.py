"""Running one function on every worker of a new job, and keeping all that the workers leave behind."""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reknit.gpu_check.processes import Session, native_threads, wait_until
from reknit.gpu_check.table import Finding, Verdict
from reknit.gpu_check.worker import STACKS_SIGNAL, name_of

#: `reknit run` merges its workers' output, and does not give their exit statuses. This keeps both for each worker.
_WRAPPER = 'to="$0/$REKNIT_NAME"; "$@" >>"$to.stdout" 2>>"$to.stderr"; code=$?; echo $code >>"$to.status"; exit $code'
_WORKER = [sys.executable, "-c", "from reknit.gpu_check.worker import main; main()"]
_KILLED = 128 + signal.SIGKILL
#: The most seconds for which a launch stops its case's clock while workers start.
_MOST_STARTING = 60
#: The most seconds for printing native stacks. Torch's handler waits two for each thread that does not answer.
_NATIVE_STACKS = 5
#: The user's settings that workers get. The others, such as a checkpoint directory, belong to a real job.
_PASSED_ON = ("REKNIT_LOG", "REKNIT_NCCL_LIBRARY", "REKNIT_TIMEOUT", "REKNIT_TRANSPORT")


@dataclass
class Machine:
    """What all cases share."""

    #: As `reknit run --device` takes it.
    device: str
    workers: int
    #: When the whole check must end, by `time.monotonic`.
    deadline: float = math.inf
    interrupted: threading.Event = field(default_factory=threading.Event)
    #: Results that several cases need, so that only the first has to compute them.
    cache: dict[str, Any] = field(default_factory=dict)


class Broken(Exception):
    """A launch did not get to its end."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.detail)
        self.finding = finding


class WorkerFiles:
    """What one worker has written so far, in all of its lives."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._folder = name, folder

    def path(self, suffix: str) -> Path:
        return self._folder / f"{self.name}.{suffix}"

    def lines(self, suffix: str) -> list[str]:
        """The complete lines of one of its files."""
        path = self.path(suffix)
        return path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []

    def records(self, key: str) -> list[dict[str, Any]]:
        return [record for record in map(json.loads, self.lines("records")) if key in record]

    def is_starting(self) -> bool:
        """Whether its current life has yet to finish its imports."""
        return len(self.records("started")) < max(len(self.records("pid")), 1)

    def failure(self) -> tuple[float, str] | None:
        """When and how it raised an error, or ended badly without having announced it."""
        for record in self.records("raised"):
            return record["time"], f"{self.name} raised {record['raised']}"
        statuses = [int(line) for line in self.lines("status")]
        for status in statuses[1:] if statuses[:1] == [_KILLED] and self.records("killed") else statuses:
            if status:
                how = f"died of signal {status - 128}" if status > 128 else f"exited with status {status}"
                return self.path("status").stat().st_mtime, f"{self.name} {how}; see {self.name}.stderr"
        return None


@dataclass
class Launch:
    workers: list[WorkerFiles]
    #: Why it did not get to its end.
    problem: Finding | None = None

    def records(self, key: str) -> list[dict[str, Any]]:
        return [record for worker in self.workers for record in worker.records(key)]

    def results(self) -> list[Any]:
        """What the function returned on each worker that lived to its end. Raises `Broken` if there was a problem."""
        if self.problem is not None:
            raise Broken(self.problem)
        return [record["returned"] for record in self.records("returned")]


class Trial:
    """One case's folder and time. Its clock stops while workers import torch, so that a slow disk is not a hang."""

    def __init__(self, machine: Machine, folder: Path, seconds: float) -> None:
        self.machine, self.seconds = machine, seconds
        self._folder, self._deadline, self._launches = folder, time.monotonic() + seconds, 0

    def why_stopped(self) -> str | None:
        """Why nothing more can be launched."""
        if self.machine.interrupted.is_set():
            return "the check was interrupted"
        return "no time was left" if time.monotonic() >= min(self._deadline, self.machine.deadline) else None

    def launch(
        self,
        function: Callable[..., object],
        arguments: Mapping[str, Any] | None = None,
        *,
        workers: int | None = None,
        imports: Sequence[str] = (),
        restart: bool = False,
        await_exit: bool = False,
        stall: float = math.inf,
        replica_size: int | None = None,
    ) -> Launch:
        """Calls `function` in each worker of a new job. Its arguments and its result must fit into JSON.

        With `restart`, a worker that calls `die` comes back as a joiner, and the job waits for it. Unless `await_exit`,
        the workers are killed once all have returned, so that a fault in exiting fails only the case that is about it.
        `imports` are modules that the function needs besides its own.
        A launch has hung if the case's time is up, or if no worker has reported anything for `stall` seconds.
        """
        if reason := self.why_stopped():
            return Launch([], Finding(Verdict.NOT_RUN, reason))
        self._launches += 1
        count, folder = workers or self.machine.workers, self._folder / f"{self._launches}-{function.__name__}"
        folder.mkdir(parents=True)
        call = {"function": name_of(function), "arguments": arguments or {}, "imports": list(imports)}
        (folder / "call.json").write_text(json.dumps(call))
        command = [sys.executable, "-m", "reknit", "run", f"-n{count}", f"--device={self.machine.device}"]
        command += ["--restarts=1", f"--min-workers={count}"] if restart else []
        command += [] if replica_size is None else [f"--replica-size={replica_size}"]
        command += ["--", "sh", "-c", _WRAPPER, str(folder), *_WORKER, str(folder)]
        launch = Launch([WorkerFiles(folder, f"w{number}") for number in range(count)])
        session = Session(command, _variables(folder), folder / "launcher.log")
        try:
            launch.problem = self._watch(session, launch, restart, await_exit, stall)
            if launch.problem is not None:
                _save_stacks(session, launch)
        finally:
            left = session.kill(seconds=10)
        if left and launch.problem is None:
            launch.problem = Finding(Verdict.HUNG, f"SIGKILL has not ended the processes {left}")
        return launch

    def _watch(self, session: Session, launch: Launch, restart: bool, await_exit: bool, stall: float) -> Finding | None:
        def is_done(worker: WorkerFiles) -> bool:
            if worker.records("returned"):
                return not await_exit or worker.lines("status")[-1:] == ["0"]
            return not restart and bool(worker.records("killed"))

        records, paused = 0, 0.0
        progress = before = time.monotonic()
        while True:
            has_ended = session.leader.poll() is not None
            if not (waiting := [worker for worker in launch.workers if not is_done(worker)]):
                return None
            if failures := [failure for worker in waiting if (failure := worker.failure())]:
                return Finding(Verdict.FAILED, min(failures)[1])
            names, now = ", ".join(worker.name for worker in waiting), time.monotonic()
            if has_ended:
                said = session.log.read_text(errors="replace").splitlines()[-1:]
                return Finding(Verdict.FAILED, f"the job ended before {names} had finished: {''.join(said)}")
            if self.machine.interrupted.is_set():
                return Finding(Verdict.NOT_RUN, f"the check was interrupted while it waited for {names}")
            if (seen := sum(len(worker.lines("records")) for worker in launch.workers)) > records:
                records, progress = seen, now
            if paused < _MOST_STARTING and any(worker.is_starting() for worker in waiting):
                paused, progress = paused + now - before, now
                self._deadline += now - before
            before = now
            if now >= self.machine.deadline:
                return Finding(Verdict.NOT_RUN, f"the budget ran out while the check waited for {names}")
            if now >= self._deadline and stall < math.inf and now - progress < stall / 2:
                return Finding(Verdict.NOT_RUN, f"the case's {self.seconds:.0f} s were up while it still made progress")
            if now >= self._deadline:
                return Finding(Verdict.HUNG, f"{names} had not finished when the case's {self.seconds:.0f} s were up")
            if now - progress >= stall:
                return Finding(Verdict.HUNG, f"{names} made no progress for {stall:.0f} s")
            time.sleep(0.1)


def _variables(folder: Path) -> dict[str, str]:
    defaults = {"NCCL_SOCKET_IFNAME": "lo", "RUST_BACKTRACE": "1"}
    fixed = {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "TRACE" if os.environ.get("NCCL_DEBUG") == "TRACE" else "INFO",
        "NCCL_DEBUG_FILE": str(folder / "nccl.%h.%p.log"),
    }
    own = {name for name in os.environ if not name.startswith("REKNIT_") or name in _PASSED_ON}
    return defaults | {name: os.environ[name] for name in own} | fixed


def _save_stacks(session: Session, launch: Launch) -> None:
    """Saves the stacks of each live worker. The least disturbing method comes first, and the last ends the worker."""
    members = session.members()
    pids = {one: record["pid"] for one in launch.workers for record in one.records("pid") if record["pid"] in members}
    for worker, pid in pids.items():
        worker.path("threads").write_text(native_threads(pid))
    _signal(pids.values(), STACKS_SIGNAL)
    wait_until(lambda: all(worker.lines("stacks") for worker in pids), seconds=2)
    # faulthandler does not mark the end of what it writes.
    time.sleep(0.2)
    willing = {pid for worker, pid in pids.items() if not worker.is_starting() and _prints_native_stacks(worker)}
    _signal(willing, signal.SIGABRT)
    wait_until(lambda: willing.isdisjoint(session.members()), seconds=_NATIVE_STACKS)


def _prints_native_stacks(worker: WorkerFiles) -> bool:
    return bool(worker.records("started")[-1]["prints_native_stacks"])


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
