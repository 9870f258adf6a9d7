"""Replicas under real supervisors, whose workers are forks of the test. That saves each start the import of torch."""

import json
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from harness import REKNIT, Cluster, Command, Fork, eventually

from reknit._round.membership import joined

STAND_IN = [sys.executable, "-S", "-E", Path(__file__).with_name("stand_in.py")]


class Machines:
    """Each worker of each machine runs `program()`."""

    def __init__(self, cluster, program):
        self._cluster, self._program, self._commands = cluster, program, []
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self._path / "socket"))
            listener.listen(64)
            self._server = Fork(lambda: self._serve(listener))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in [*self._commands, self._server]:
            one.stop()
        self._folder.cleanup()

    def _serve(self, listener):
        while True:
            link = listener.accept()[0]
            Fork(lambda link=link: self._tend(link))
            link.close()

    def _tend(self, link):
        text, outputs, *_ = socket.recv_fds(link, 1 << 20, 2)
        ended, alive = os.pipe()
        worker = Fork(lambda: self._work(json.loads(text), outputs))
        os.close(alive)
        while ended not in select.select([link, ended], [], [])[0]:
            if not link.recv(16):
                return worker.stop()
            os.kill(worker.pid, signal.SIGTERM)
        eventually(worker.poll)
        link.send(str(worker.status).encode())

    def _work(self, variables, outputs):
        os.environ.clear()
        os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
        for number, output in enumerate(outputs, 1):
            os.dup2(output, number)
        sys.stdout, sys.stderr = (open(number, "w", buffering=1) for number in (1, 2))  # noqa: SIM115
        with open(self._path / f"{name()}.starts", "a") as starts:
            starts.write(".")
        try:
            (self._path / f"{name()}.outcome").write_bytes(pickle.dumps(self._program()))
            if (membership := joined()) is not None:
                membership.finish()
        except BaseException as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            if (membership := joined()) is not None:
                membership.leave()
            raise

    def start(self, machine, workers, size, options=""):
        """Starts `reknit worker -n WORKERS`, whose workers are named `MACHINE-0` and so on."""
        options = [*options.split(), *([] if size is None else ["--replica-size", size])]
        worker = [*REKNIT, "worker", "--coordinator", self._cluster.listen, "--name", machine, "-n", workers]
        self._commands.append(Command(*worker, *options, "--", *STAND_IN, self._path / "socket"))
        return self._commands[-1]

    def outcomes(self):
        """What the program has returned on each worker, by name."""
        return {path.stem: pickle.loads(path.read_bytes()) for path in sorted(self._path.glob("*.outcome"))}

    def starts(self):
        """How often each worker has been started, by name."""
        return {path.stem: len(path.read_text()) for path in sorted(self._path.glob("*.starts"))}


def name():
    return os.environ["REKNIT_NAME"]


def first_time(folder, what):
    """True only once for each `what`, in whichever process."""
    try:
        (folder / f"happened-{what}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def run_replicas(program, workers, size, options="", status=0):
    """What `program()` returns on each worker of a job on one machine; or the output, if that is to fail."""
    with Cluster() as cluster, Machines(cluster, program) as machines:
        output = machines.start("a", workers, size, f"--start-workers {workers} {options}").wait(status)
        return output if status else list(machines.outcomes().values())
