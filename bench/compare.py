"""The empty step, the kill and 4,096 workers, for two builds in turns. `bench/compare` runs this."""

import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from faults import empty_steps, kills, run
from figures import ROUNDS, WORKERS, ratios, spread, table
from launch import rows_of


def take_turn(build: Path) -> dict[str, float]:
    """Seconds, by what was measured."""
    os.environ["PYTHONPATH"] = str(build)
    found = {}
    for name, experiment, work in (("an empty step", empty_steps, "empty"), ("a kill", kills, "short")):
        for workers in WORKERS:
            found[f"{name}, {workers} workers"] = statistics.median(run(experiment, "reknit", work, workers))
    job = next(row for row in rows_of(build / "scale") if row.get("workers") == 4096)
    return found | {
        "a step, 4,096 workers": statistics.median(job["steps"]),
        "losing 1 of 4,096": job["one"][0] / 1e3,
        "losing 400 of 4,096": job["many"][0] / 1e3,
        "forming a job of 4,096": job["forming"],
    }


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", REKNIT_LOG="error", PYTHONWARNINGS="ignore")
    old, new = map(Path, sys.argv[1:])
    times: dict[str, dict[Path, list[float]]] = defaultdict(lambda: {old: [], new: []})
    for turn in range(ROUNDS):
        for build in (new, old) if turn % 2 else (old, new):
            for name, seconds in take_turn(build).items():
                times[name][build].append(seconds)
    rows = (
        [name, spread(both[old], 1e3), spread(both[new], 1e3), spread(ratios(both[new], both[old]))]
        for name, both in times.items()
    )
    print(table(["", f"{old.name}, ms", f"{new.name}, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
