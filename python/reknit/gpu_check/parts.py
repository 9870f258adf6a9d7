"""Cases that are made of parts. These share workers until one crashes or hangs, and the rest then get new ones."""

import math
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from reknit.gpu_check import worker
from reknit.gpu_check.launch import Trial
from reknit.gpu_check.table import Finding, Verdict, worst

#: A topic is given up when this many of its parts have crashed or hung.
_MOST_BREAKS = 2


@dataclass(frozen=True)
class Part:
    """A function that every worker runs. The worst finding of any worker counts."""

    function: Callable[..., Finding]
    #: Parts with the same topic share a row of the table.
    topic: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)


def in_workers(*parts: Part, workers: int | None = None) -> Callable[[Trial], Iterator[Finding]]:
    """The check that runs these parts, on all workers unless `workers` says how many."""

    def check(trial: Trial) -> Iterator[Finding]:
        findings = _run(trial, parts, workers)
        for topic in dict.fromkeys(part.topic for part in parts):
            yield _summary(topic, [(part, findings[at]) for at, part in enumerate(parts) if part.topic == topic])

    return check


def _run(trial: Trial, parts: Sequence[Part], workers: int | None) -> dict[int, Finding]:
    findings: dict[int, Finding] = {}
    queue, breaks = list(range(len(parts))), Counter[str]()
    while queue and not trial.why_stopped():
        calls = [(worker.name_of(parts[at].function), parts[at].arguments) for at in queue]
        modules = sorted({parts[at].function.__module__ for at in queue})
        stall = trial.seconds / 2 if len(queue) > 1 else math.inf
        launch = trial.launch(perform, {"calls": calls}, workers=workers, imports=modules, stall=stall)
        # What workers report beyond the last part that all have finished was disturbed by the problem.
        finished = list(zip(*(one.records("verdict") for one in launch.workers), strict=False))
        for at, records in zip(queue, finished, strict=False):
            findings[at] = worst([Finding(Verdict(record["verdict"]), record["detail"]) for record in records])
        queue = queue[len(finished) :]
        if queue and launch.problem is not None:
            broken = queue.pop(0)
            findings[broken] = launch.problem
            breaks[parts[broken].topic] += 1
            # A topic that has broken once is likely to do so again, so the others go first.
            queue = [at for at in queue if breaks[parts[at].topic] < _MOST_BREAKS]
            queue.sort(key=lambda at: breaks[parts[at].topic])
    skipped = Finding(Verdict.NOT_RUN, trial.why_stopped() or "its topic was given up")
    return {at: findings.get(at, skipped) for at in range(len(parts))}


def _summary(topic: str, outcomes: list[tuple[Part, Finding]]) -> Finding:
    findings = [finding for _, finding in outcomes]
    verdict, detail = (shown := worst(findings)).verdict, shown.detail
    if len(findings) > 1:
        counts = Counter(finding.verdict.value for finding in findings)
        tally = ", ".join(f"{count} {name}" for name, count in counts.items())
        arguments = " ".join(f"{key}={value}" for key, value in outcomes[findings.index(shown)][0].arguments.items())
        detail = tally if verdict.passes else "; ".join(filter(None, [tally, arguments, detail]))
    return Finding(verdict, detail, topic)


def perform(calls: list[tuple[str, dict[str, Any]]]) -> None:
    """The workers' side."""
    functions = [pkgutil.resolve_name(name) for name, _ in calls]
    if len(calls) > 1:
        # Setting CUDA up is slow, and must not count as a stall in the first part.
        worker.report(joined=worker.job().worker)
    for number, (function, (_, arguments)) in enumerate(zip(functions, calls, strict=True)):
        if number:
            # So that a crash in this part cannot disturb a worker that is still in the one before.
            worker.job().world.barrier()
        worker.report(**asdict(function(**arguments)) | {"arguments": arguments})
