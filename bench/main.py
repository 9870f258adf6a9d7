"""Runs the benchmarks, and writes their tables and plots into docs/. `bench/run` sets up what they need."""

import importlib
import os
import re
import sys
from pathlib import Path

from figures import WORKERS, Section, number, spread, table

SECTIONS = [
    "faults",
    "large",
    "shapes",
    "small",
    "detection",
    "ddp",
    "shards",
    "replicas",
    "data",
    "scale",
    "churn",
    "coco",
]
PAGE = Path(__file__).parents[1] / "docs/performance.md"
SUMMARY = ["work", "measure", "target", *(f"{workers} workers" for workers in WORKERS), ""]


def place(name: str) -> re.Pattern[str]:
    return re.compile(rf"<!-- {name} -->\n(.*?)<!-- end -->", re.DOTALL)


def publish(section: Section) -> None:
    """Rewrites the section's own tables, and its rows of the summary."""
    page = PAGE.read_text()
    old = [line[2:-2].split(" | ") for line in place("summary").findall(page)[0].splitlines()[2:]]
    rows = {(row[0], row[1]): row for row in old}
    for target in section.targets:
        cells = [spread(target.values[workers]) for workers in WORKERS]
        limit = f"≤ {number(target.limit).rstrip('0').rstrip('.') if target.limit % 1 else int(target.limit)}"
        rows[target.work, target.measure] = row = [target.work, target.measure, limit, *cells, target.verdict()]
        print(" | ".join(row))
    for name, text in (section.tables | {"summary": table(SUMMARY, rows.values())}).items():
        found = place(name).search(page)
        assert found, f"{PAGE} has no place for {name}"
        page = f"{page[: found.start(1)]}{text}\n{page[found.end(1) :]}"
    print(*section.tables.values(), sep="\n\n", flush=True)
    PAGE.write_text(page)


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", REKNIT_LOG="error", PYTHONWARNINGS="ignore")
    os.environ.update(TORCH_CPP_LOG_LEVEL="ERROR")
    for name in sys.argv[1:] or SECTIONS:
        print(f"\n## {name}", flush=True)
        publish(importlib.import_module(name).measure())


if __name__ == "__main__":
    main()
