"""The check's results."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class Verdict(str, Enum):
    """From the worst to the best."""

    FAILED = "FAILED"
    HUNG = "HUNG"
    NOT_RUN = "NOT RUN"
    #: The results were right, and a target for speed was not met.
    MISSED = "missed"
    NOT_APPLICABLE = "not applicable"
    OK = "ok"

    @property
    def passes(self) -> bool:
        return self not in (Verdict.FAILED, Verdict.HUNG, Verdict.NOT_RUN)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str = ""
    #: What it is about, in a case that has several rows.
    topic: str = ""


def expect(good: bool, detail: str, topic: str = "") -> Finding:
    return Finding(Verdict.OK if good else Verdict.FAILED, detail, topic)


def worst(findings: list[Finding]) -> Finding:
    """The first of those with the worst verdict."""
    return min(findings, key=lambda finding: list(Verdict).index(finding.verdict))


class Table:
    """Prints each line and appends it to a file at once, so that an interruption loses nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.verdicts: list[Verdict] = []

    def say(self, line: str) -> None:
        with self._path.open("a") as file:
            print(line, file=file)
        print(line, flush=True)

    def add(self, case: str, finding: Finding) -> None:
        self.verdicts.append(finding.verdict)
        name = f"{case}: {finding.topic}" if finding.topic else case
        self.say(f"{name:<40}  {finding.verdict.value:<14}  {' '.join(finding.detail.split())[:240]}".rstrip())
