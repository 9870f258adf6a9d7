"""Running the cases one after another, within one budget of time."""

import signal
import tarfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reknit.gpu_check.launch import Broken, Machine, Trial
from reknit.gpu_check.table import Finding, Table, Verdict

#: Seconds that are kept back from each case's share, for taking the stacks of hung workers and killing them.
_CLEANUP = 3
#: About the seconds that a healthy case needs, with the start of its workers.
_RESERVE = 22
#: With fewer seconds than this a slow case would be taken for a hung one, so it is better to leave the last ones out.
_LEAST = 15


@dataclass(frozen=True)
class Case:
    name: str
    #: Launches workers, and gives the case's rows of the table.
    check: Callable[[Trial], Iterable[Finding]]
    #: The most seconds that it may take. If the budget is too short for all limits, it is shared in their proportion.
    limit: float = 60


def allowance(limits: Sequence[float], left: float) -> float:
    """The seconds for the first of the cases that remain. What a case does not use goes to those after it.

    Most cases need far less than their share. So one may take twice that, if this leaves the others their reserve.
    """
    share, spare = left * limits[0] / sum(limits), left - _RESERVE * (len(limits) - 1)
    return min(limits[0], max(_LEAST, max(share, min(2 * share, spare)) - _CLEANUP))


def _findings(case: Case, trial: Trial) -> Iterator[Finding]:
    if reason := trial.why_stopped():
        yield Finding(Verdict.NOT_RUN, reason)
        return
    try:
        yield from case.check(trial)
    except Broken as broken:
        yield broken.finding
    except Exception as error:
        traceback.print_exc()
        yield Finding(Verdict.FAILED, f"the check itself raised {error!r}")


def _pack(output: Path) -> None:
    """One file to take away from a borrowed machine, or to attach to a report."""
    entries = sorted(output.iterdir())
    with tarfile.open(output / "all.tar.gz", "w:gz", compresslevel=1) as archive:
        for entry in entries:
            archive.add(entry, f"gpu-check/{entry.name}")


def run(cases: Sequence[Case], machine: Machine, output: Path, budget: float, heading: str) -> int:
    """Prints the table and saves it in `output`. Returns the exit status."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: machine.interrupted.set())
    table, start = Table(output / "table.txt"), time.monotonic()
    machine.deadline = start + budget
    table.say(f"{heading}\nLogs and this table are kept in {output}\n")
    for at, case in enumerate(cases):
        seconds = allowance([later.limit for later in cases[at:]], machine.deadline - time.monotonic())
        for finding in _findings(case, Trial(machine, output / case.name, seconds)):
            table.add(case.name, finding)
    bad = sum(not verdict.passes for verdict in table.verdicts)
    outcome = f"{bad} of {len(table.verdicts)} rows failed, hung or did not run" if bad else "Every result was right"
    missed = f"; targets for speed that were missed: {n}" if (n := table.verdicts.count(Verdict.MISSED)) else ""
    table.say(f"\n{outcome}{missed}. It took {time.monotonic() - start:.0f} s.")
    _pack(output)
    return 1 if bad else 0
