"""Output that is read slowly, never, or no more."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from harness import PATIENCE, REKNIT, ROOT, Cluster, Fork, eventually

import reknit

TRAIN = ["train", "--data", ROOT / "LICENSE", "--hidden", 16, "--json"]
ENDLESS = [*TRAIN, "--steps", 10**8, "--checkpoint-every", 10**8]
#: Far more than Reknit keeps for a reader.
FLOOD = "import sys\nfor n in range(100_000): print(n, 'x' * 1000, file=sys.{})"
CHATTY = """
import os, sys, reknit
job = reknit.join(state={"n": [0]}, checkpoint_dir=sys.argv[1], checkpoint_every=10**8)
for step in job.steps(steps=10**8):
    print("x" * 100_000, file=getattr(sys, sys.argv[2]))
    if job.worker == "w1" and os.path.exists(sys.argv[1] + ".fail"):
        raise RuntimeError("w1 fails")
    step.commit()
"""


class Pipe:
    """A pipe that the test reads only when it says so."""

    def __init__(self, full=False):
        self.out, self.into = os.pipe()
        if full:
            os.write(self.into, b"\n" * fcntl.fcntl(self.into, fcntl.F_GETPIPE_SZ))

    def reader(self):
        os.close(self.into)
        return open(self.out, "rb")


@pytest.fixture
def start(tmp_path):
    """Starts `reknit`. What is not redirected goes to the file `log`."""
    processes = []

    def start(*arguments, **streams):
        with open(tmp_path / "log", "a") as log:
            streams = {"stdout": log, "stderr": log} | streams
            processes.append(subprocess.Popen([*REKNIT, *map(str, arguments)], **streams))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def program_of(supervisor):
    is_guardian = lambda pid: "guardian" in Path(f"/proc/{pid}/comm").read_text()  # noqa: E731
    return next(pid for pid in children(supervisor.pid) if not is_guardian(pid))


def watch(process):
    """A view of the coordinator in `process`, whose address cannot be taken from its output."""

    def find():
        sockets = set()
        for file in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                sockets.add(os.readlink(file))
        rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        own = {row[1][:8]: int(row[1][9:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
        return len(own) == 2 and own

    cluster, ports = Cluster.__new__(Cluster), eventually(find)
    cluster.listen, cluster._http = f"127.0.0.1:{ports['0100007F']}", f"127.0.0.2:{ports['0200007F']}"
    return cluster


ADDRESSES = ["--listen=127.0.0.1:0", "--http=127.0.0.2:0"]


def advances(cluster, steps, members):
    goal = cluster.job().get("step", 0) + steps
    eventually(lambda: (job := cluster.job()).get("step", 0) >= goal and len(job["members"]) == members)


def has_checkpoint(folder):
    return reknit.load(folder) is not None


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_unread_output_stops_neither_training_nor_the_report_of_a_failure_nor_a_drain(start, tmp_path, stream):
    program = [sys.executable, "-c", CHATTY, tmp_path / "saved", stream]
    run = start("run", "-n", 2, *ADDRESSES, "--", *program, **{stream: Pipe(full=True).into})
    cluster = watch(run)
    advances(cluster, 400, members=2)
    (tmp_path / "saved.fail").touch()
    advances(cluster, 50, members=1)
    run.terminate()
    assert run.wait(PATIENCE) == 143
    assert has_checkpoint(tmp_path / "saved")
    if stream == "stdout":
        assert re.search(r"\d+ lines of stdout were dropped", (tmp_path / "log").read_text())


def test_a_coordinator_and_supervisors_whose_output_is_unread_handle_a_death_and_a_drain(start, tmp_path):
    unread = dict.fromkeys(["stdout", "stderr"], Pipe(full=True).into)
    coordinator = start("coordinator", *ADDRESSES, **unread)
    cluster = watch(coordinator)
    options = ["worker", "--coordinator", cluster.listen, "--start-workers", 2, "--restarts", 1]
    train = ["reknit", *ENDLESS, "--checkpoint-dir", tmp_path / "saved"]
    workers = [start(*options, "--name", name, "--", *train, **unread) for name in "ab"]
    advances(cluster, 500, members=2)
    view = cluster.job()["view"]
    os.kill(program_of(workers[1]), signal.SIGKILL)
    eventually(lambda: cluster.job()["view"] >= view + 2)
    advances(cluster, 50, members=2)
    for process in [*workers, coordinator]:
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert has_checkpoint(tmp_path / "saved")


def test_train_goes_on_and_drains_while_its_own_output_is_unread(start, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("REKNIT_COORDINATOR", cluster.listen)
    unread = dict.fromkeys(["stdout", "stderr"], Pipe(full=True).into)
    train = start(*ENDLESS, "--checkpoint-dir", tmp_path / "saved", **unread)
    advances(cluster, 100, members=1)
    train.terminate()
    assert train.wait(PATIENCE) == 0
    assert has_checkpoint(tmp_path / "saved")


@pytest.mark.parametrize("command", ["run", "worker", "train"])
def test_a_closed_stdout_ends_with_a_checkpoint(start, cluster, tmp_path, command):
    launcher = {
        "run": ["run", "-n", 2, "--", "reknit"],
        "worker": ["worker", "--coordinator", cluster.listen, "--", "reknit"],
        "train": [],
    }
    process = start(*launcher[command], *ENDLESS, "--checkpoint-dir", tmp_path / "saved", stdout=subprocess.PIPE)
    assert json.loads(process.stdout.readline())["event"] == "commit"
    process.stdout.close()
    assert process.wait(PATIENCE) == 141
    assert has_checkpoint(tmp_path / "saved")
    assert "stdout has been closed" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_slow_reader_loses_nothing(start, stream):
    pipe, text = Pipe(), bytearray()
    start("run", "-n", 1, "--", sys.executable, "-c", FLOOD.format(stream), **{stream: pipe.into})
    with pipe.reader() as reader:
        while piece := reader.read(1 << 18):
            text += piece
            time.sleep(0.01)
    assert [int(line.split()[0]) for line in text.splitlines() if line.endswith(b"xx")] == list(range(100_000))


def test_memory_is_bounded_and_the_lines_that_are_dropped_are_counted(start, tmp_path):
    pipe, program = Pipe(), FLOOD.format("stdout") + "\nprint('printed', file=sys.stderr); import time; time.sleep(999)"
    run = start("run", "-n", 1, "--", sys.executable, "-c", program, stdout=pipe.into)
    log = (tmp_path / "log").read_text
    eventually(lambda: "printed" in log())
    assert int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{run.pid}/status").read_text())[1]) < 70_000
    stopper = threading.Thread(target=lambda: (eventually(lambda: "were dropped" in log()), run.terminate()))
    stopper.start()
    with pipe.reader() as reader:
        lines = reader.read().splitlines()
    stopper.join()
    assert all(line.endswith(b" " + b"x" * 1000) for line in lines)
    assert len(lines) + sum(map(int, re.findall(r"(\d+) lines of stdout were dropped", log()))) == 100_000


def test_logs_that_have_waited_come_before_the_final_error(start, tmp_path):
    pipe, marker = Pipe(full=True), tmp_path / "ended"
    script = f"echo own >&2; [ -e {marker}.1 ] && touch {marker}; touch {marker}.1; exit 7"
    run = start("run", "-n", 1, "--restarts", 1, "--", "sh", "-c", script, stderr=pipe.into)
    eventually(marker.exists)
    with pipe.reader() as reader:
        lines = reader.read().decode().strip().splitlines()
    expected = ["coordinator on", "own", "starting it again", "own", "error: the job did not finish"]
    assert [text for line in lines for text in expected[:3] + expected[4:] if text in line] == expected
    assert lines[-1].startswith("error: ") and run.wait(PATIENCE) == 1


def test_a_forked_child_has_logs_of_its_own_while_its_parents_wait_for_a_reader(tmp_path):
    def drain_alone():
        job = reknit.join()
        job.drain()
        with pytest.raises(SystemExit):
            for step in job.steps(steps=2):
                step.commit()
        job._membership.leave()

    def child():
        os.dup2(os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT), 2)
        drain_alone()
        return eventually((tmp_path / "log").read_text)

    def parent():
        os.dup2(Pipe(full=True).into, 2)
        drain_alone()
        return Fork(child).outcome()

    fork = Fork(parent)
    try:
        assert fork.outcome().count("leaving the job") == 1
    finally:
        fork.stop()
