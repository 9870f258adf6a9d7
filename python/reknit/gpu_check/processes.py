"""Starting, inspecting and ending the processes of one session, through /proc."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _read(path: Path) -> str:
    """Empty if the process has ended, or the kernel does not let this user read the file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _stat(folder: Path) -> list[str]:
    """The fields after the name: state, parent, process group, session and so on."""
    return _read(folder / "stat").rpartition(")")[2].split()


def native_threads(pid: int) -> str:
    """Each thread's name, state and place in the kernel."""
    lines = [f"process {pid}: thread, name, state, seconds on a CPU, wchan, system call"]
    for task in sorted(Path(f"/proc/{pid}/task").glob("*"), key=lambda task: int(task.name)):
        if stat := _stat(task):
            seconds = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
            name, wchan, call = (_read(task / file) or "?" for file in ("comm", "wchan", "syscall"))
            lines.append(f"{task.name:>8} {name:<16} {stat[0]} {seconds:7.2f} {wchan:<28} {call.split()[0]}")
            lines += [f"{'':>12}{frame}" for frame in _read(task / "stack").splitlines()]
    return "\n".join(lines) + "\n"


class Session:
    """A command and all that it starts. Ctrl-C does not reach it, and it is killed if this process is."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self.log, prctl = log, ctypes.CDLL(None).prctl
        with log.open("w") as output:
            self.leader = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
            )

    def members(self) -> list[int]:
        """A zombie counts while it has other threads, since those may still hold a GPU."""
        stats = {int(name): _stat(Path("/proc", name)) for name in os.listdir("/proc") if name.isdigit()}
        own = {pid: stat for pid, stat in stats.items() if stat and int(stat[3]) == self.leader.pid}
        return [pid for pid, stat in own.items() if stat[0] != "Z" or int(stat[17]) > 1]

    def kill(self, seconds: float) -> list[int]:
        """Kills every member, and returns those that are still there after `seconds`."""

        def is_empty() -> bool:
            for pid in (members := self.members()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not members

        wait_until(is_empty, seconds)
        self.leader.poll()
        return self.members()
