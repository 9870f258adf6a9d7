"""One coordinator with thousands of light workers, and 32 real ones. `src/bin/scale` does the work."""

import statistics

from figures import OTHER, Section, Target, number, ratios, spread, table
from launch import rows_of


def measure() -> Section:
    *jobs, real = rows_of("scale")
    lines = {
        "forming the job, s": lambda job: number(job["forming"]),
        "a step's agreement, ms": lambda job: spread(job["steps"], 1e3),
        "the same for each worker, µs": lambda job: number(statistics.median(job["steps"]) / job["workers"] * 1e6),
        "bare sockets, ms": lambda job: spread(job["bare"], 1e3),
        "ratio": lambda job: spread(ratios(job["steps"], job["bare"])),
        "bytes for each worker and step, up / down": lambda job: "{:.0f} / {:.0f}".format(*job["bytes"]),
        "bytes down when one shape changes": lambda job: f"{job['shape_bytes']:.0f}",
        "losing 1: ms, views, bytes down": lambda job: "{:.1f}, {}, {:,.0f}".format(*job["one"]),
        "losing a tenth, or 400: ms, views, bytes down": lambda job: "{:.1f}, {}, {:,.0f}".format(*job["many"]),
        "the coordinator's peak, MiB": lambda job: f"{job['peak'] / 1024:.0f}",
    }
    light = table(
        ["workers", *(f"{job['workers']:,}" for job in jobs)],
        ([name, *map(line, jobs)] for name, line in lines.items()),
    )
    rows, most = ([name, *values] for name, values in real.items()), jobs[-1]
    limits = {
        "a step's agreement over bare sockets'": (2, ratios(most["steps"], most["bare"])),
        "forming the job, s": (10, [most["forming"]]),
        "a view after the loss of 400, ms": (1000, [most["many"][0]]),
        "the coordinator's peak, MiB": (256, [most["peak"] / 1024]),
    }
    return Section(
        {"scale": light, "real": table(["work", "links of a worker", "kept after a kill", "new", "step, ms"], rows)},
        [Target(f"{most['workers']:,} light workers", name, limit, {OTHER: x}) for name, (limit, x) in limits.items()],
    )
