"""Medians with their spread, and tables of them."""

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

WORKERS = (2, 4)
#: The column of the targets that have other numbers of workers.
OTHER = 0
#: How often each system takes its turn.
ROUNDS = int(os.environ.get("ROUNDS", 5))


def number(value: float) -> str:
    """Three digits, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}" if abs(value) >= 0.001 else "0"


def spread(values: Sequence[float], scale: float = 1) -> str:
    """The median, and half the distance between the quartiles."""
    low, middle, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3
    text = number(middle * scale)
    return f"{text} ± {(high - low) / 2 * scale:,.{len(text.partition('.')[2])}f}"


def ratios(own: Sequence[float], peer: Sequence[float]) -> list[float]:
    """Of neighbouring turns, so that a machine whose speed drifts treats both alike."""
    return [a / b for a, b in zip(own, peer, strict=True)]


def size_name(size: int) -> str:
    return next(f"{size >> shift} {unit}" for shift, unit in ((20, "MiB"), (10, "KiB"), (0, "B")) if size >> shift)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


@dataclass
class Target:
    """One row of the summary: values for each number of workers, which must be at most `limit`."""

    work: str
    measure: str
    limit: float
    values: dict[int, list[float]] = field(default_factory=dict)

    def verdict(self) -> str:
        if any(statistics.median(values) > self.limit for values in self.values.values()):
            return "**missed**"
        highs = [statistics.quantiles(values * 2, method="inclusive")[2] for values in self.values.values()]
        return "met" if max(highs) <= self.limit else "within noise"


@dataclass
class Section:
    """What one benchmark gives: tables by name, and rows of the page's table of targets."""

    tables: dict[str, str]
    targets: list[Target]
