"""random_programs.py FIRST [COUNT]: runs seeded programs through kills, joins, drains and total losses.

Each must end with the state of its undisturbed run, or be refused with a reason. One that follows the docs is
never refused.
"""

import json
import os
import random
import signal
import sys
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

# NumPy imports these at their first use, which would take most of each fork's time.
import numpy.ma
import numpy.random  # noqa: F401
from harness import Fork, alone, die, eventually
from program_text import Program

import reknit

FAULTS = ["kill", "kill", "kill", "join", "lose all", "lose all", "drain all"]
#: A worker that gets one of these does not count as refused: a supervisor starts it again, and it goes on.
RESTARTS = ("start it again", "start this worker again", "has lost its state")
REFUSALS = ("The job is at `", "without passing that call again", "has only", "are not trained", "does not match job")


def execute(text, folder, every, tick):
    """The program's last state."""
    state = {"w": 0}
    job = reknit.join({"state": state}, checkpoint_dir=folder, checkpoint_every=every)
    names = {"job": job, "state": state, "zlib": zlib, "random": random}
    exec(compile(text, "program", "exec"), names | {"tick": lambda *place: tick(job, repr((state["w"], place)))})
    return state["w"]


class Trial:
    """One program under one series of faults."""

    def __init__(self, seed, folder, options):
        self._options = options
        self._program, self._random, self._folder = Program(seed), random.Random(-seed - 1), Path(folder)
        self._every, self._size = self._random.choice([1, 2, 100]), self._random.randint(1, 3)
        # With that many as its minimum, the job waits for each joiner at its next step.
        self._least = self._random.choice([1, self._size, self._size])
        self._expected, ticks = alone(self._undisturbed)
        chosen = self._random.sample(ticks, min(len(ticks), self._random.randint(1, 4)))
        self._faults = {tick: (number, self._random.choice(FAULTS)) for number, tick in enumerate(chosen)}
        self._workers, self._coordinator, self._served, self._starts = {}, None, set(), 0

    def _quiet(self):
        os.dup2(os.open(self._folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)

    def _undisturbed(self):
        ticks = {}
        self._quiet()
        last = execute(self._program.text, self._folder / "undisturbed", 100, lambda _, tick: ticks.setdefault(tick))
        return last, list(ticks)

    def _tick(self, job, tick):
        if tick not in self._faults or job.world.rank is None:
            return
        number, fault = self._faults[tick]
        with suppress(FileExistsError):
            (self._folder / f"struck-{number}").touch(exist_ok=False)
            print(f"{job.worker}: {fault} at {tick}", file=sys.stderr, flush=True)
            if fault == "kill":
                die()
            (self._folder / f"wanted-{number}").touch()
            eventually((self._folder / f"served-{number}").exists)

    def _start(self, name):
        def work():
            self._quiet()
            return execute(self._program.text, self._folder / "saved", self._every, self._tick)

        self._starts += 1
        assert self._starts < 100, "workers keep failing"
        settings = {"COORDINATOR": self._listen, "NAME": name, "START_WORKERS": self._size, "MIN_WORKERS": self._least}
        self._workers[name] = Fork(work, **{f"REKNIT_{key}": value for key, value in settings.items()})

    def stop(self):
        processes = [*self._workers.values(), *filter(None, [self._coordinator])]
        for how in signal.SIGSTOP, signal.SIGKILL:
            for process in processes:
                if not process.poll():
                    os.kill(process.pid, how)
        eventually(lambda: all([process.poll() for process in processes]))
        self._workers = {}

    def _start_afresh(self):
        """Starts all processes, with a coordinator that knows nothing of the job."""
        self.stop()
        self._is_draining = False
        read, write = os.pipe()

        def serve():
            self._quiet()
            os.dup2(write, 1)
            reknit._native.main(
                ["reknit", "coordinator", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", *self._options], []
            )

        self._coordinator = Fork(serve)
        os.close(write)
        with open(read) as output:
            self._listen = json.loads(output.readline())["listen"]
        for number in range(self._size):
            self._start(f"w{number}")

    def _serve_faults(self):
        for number, fault in self._faults.values():
            if number not in self._served and (self._folder / f"wanted-{number}").exists():
                self._served.add(number)
                if fault == "lose all":
                    self._start_afresh()
                elif fault == "join" and not self._is_draining:
                    self._start(f"j{number}")
                else:
                    self._is_draining = True
                    for worker in self._workers.values():
                        if not worker.poll():
                            os.kill(worker.pid, signal.SIGTERM)
                (self._folder / f"served-{number}").touch()

    def _attend(self):
        """Does what a cluster's scheduler would. Gives the trial's outcome once there is one."""
        self._serve_faults()
        for name, worker in [(name, worker) for name, worker in self._workers.items() if worker.poll()]:
            del self._workers[name]
            outcome = worker.outcome(worker.status)
            if isinstance(outcome, int):
                assert outcome == self._expected, f"{name} has ended with a wrong state"
                self._has_finished = True
            elif worker.status > 0 and not any(text in outcome for text in RESTARTS):
                assert any(text in outcome for text in REFUSALS) and not self._program.follows_docs, outcome
                return "refused"
            elif worker.status > 0 and "has lost its state" in outcome:
                # A save before the first loop has no place, and no job resumes from it.
                manifests = [json.loads(path.read_text()) for path in self._folder.glob("saved/loop-*/manifest.json")]
                assert not any(manifest["checkpoint"]["trail"] for manifest in manifests), outcome
                return self._start_afresh()
            elif worker.status and not self._has_finished and not self._is_draining:
                # The coordinator would wait for the dead, since no supervisor has told it of them.
                return self._start(name) if self._workers else self._start_afresh()
        if self._workers:
            return None
        if self._has_finished:
            return "same"
        assert self._is_draining, "all workers have left a job that is not complete"
        self._is_draining = False
        for number in range(self._size):
            self._start(f"w{number}")
        return None

    def run(self):
        self._has_finished = False
        self._start_afresh()
        return eventually(self._attend)

    def describe(self):
        return (
            f"{self._program.text}\n{self._size} workers, at least {self._least}\n{(self._folder / 'log').read_text()}"
        )


def check(seed, *options):
    """Whether the program of `seed` ends the "same" or is "refused", and how many faults have struck it."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(seed, folder, options)
        try:
            return trial.run(), len(list(Path(folder).glob("struck-*")))
        except AssertionError as failure:
            raise AssertionError(f"{trial.describe()}\nseed {seed}: {failure}") from None
        finally:
            trial.stop()


if __name__ == "__main__":
    first, count = [*map(int, sys.argv[1:]), 1][:2]
    totals = Counter()
    for seed in range(first, first + count):
        try:
            # The coordinator waits that long for holders that have died, since they have no supervisor.
            outcome, faults = check(seed, "--timeout=1s")
        except AssertionError as failure:
            outcome, faults = "failed", 0
            print(failure, flush=True)
        totals.update({outcome: 1, "faults": faults})
    print(dict(totals))
    sys.exit("failed" in totals)
