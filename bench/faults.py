"""What kills, freezes and joins cost PyTorch workers, beside torchft and torchrun."""

import itertools
import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from figures import ROUNDS, WORKERS, Section, Target, spread, table
from fleet import Fleet
from trainer import EMPTY_STEPS

TIMEOUT, PERIOD = 5, 15
#: How often a slow experiment is repeated.
FEW = max(1, ROUNDS - 2)
SYSTEMS = ("reknit", "torchft", "torchrun")


def lose_one(fleet: Fleet, number: int) -> float:
    """Seconds from the signal to the next commit without its victim, less one step of the survivors."""
    time.sleep(random.random() * fleet.settle())
    victim, start = fleet.workers.pop(random.randrange(fleet.size)), time.monotonic()
    victim.signal(number)
    step = fleet.settle(10)
    victim.end()
    after = next(one for one in fleet.workers[0].commits if one["time"] > start and one["members"] < fleet.size)
    fleet.add()
    return float(after["time"] - start - step)


def kills(fleet: Fleet) -> list[float]:
    return [lose_one(fleet, signal.SIGKILL) for _ in range(ROUNDS)]


def kills_between_micro_batches(fleet: Fleet) -> list[float]:
    return kills(fleet)


def freezes(fleet: Fleet) -> list[float]:
    return [lose_one(fleet, signal.SIGSTOP) for _ in range(FEW)]


def empty_steps(fleet: Fleet) -> list[float]:
    return [fleet.settle(1) / EMPTY_STEPS for _ in range(ROUNDS)]


def joins(fleet: Fleet) -> list[float]:
    """How much longer than usual a survivor's steps take in all, from the last before a join to the second after."""
    stalls = []
    for _ in range(FEW):
        fleet.workers.pop().end()
        usual = fleet.settle(2)
        fleet.add()
        fleet.wait(lambda: len(fleet.workers[-1].commits) > 1)
        first = fleet.workers[-1].commits[0]["step"]
        fleet.wait(lambda first=first: fleet.workers[0].commits[-1]["step"] > first)  # type: ignore[misc]
        times = {commit["step"]: commit["time"] for commit in fleet.workers[0].commits}
        stalls.append(times[first + 1] - times[first - 1] - 2 * usual)
    return stalls


def lost_shares(fleet: Fleet) -> list[float]:
    """For each period: the part of it beyond what its steps take undisturbed, with as many workers."""
    starts = []
    for _ in range(FEW):
        starts.append(time.monotonic())
        fleet.workers.pop(random.randrange(fleet.size)).end()
        fleet.add()
        time.sleep(starts[-1] + PERIOD - time.monotonic())
    fleet.settle(10)
    steps: dict[int, tuple[float, int]] = {}
    for commit in fleet.commits():
        steps.setdefault(commit["step"], (commit["time"], commit["members"]))
    durations = defaultdict(list)
    for (before, _), (after, members) in itertools.pairwise(steps.values()):
        durations[members].append(after - before)
    usual = {members: statistics.median(times) for members, times in durations.items()}
    shares = []
    for start in starts:
        first, last = (
            max((when for when, _ in steps.values() if when <= end), default=end) for end in (start, start + PERIOD)
        )
        useful = sum(usual[members] for when, members in steps.values() if first < when <= last)
        # A period that ends in a stall is charged for it.
        span = last - first if start + PERIOD - last < 0.2 and start - first < 0.2 else PERIOD
        shares.append(1 - useful / span)
    return shares


#: Each experiment's work, its systems, and how many jobs of each take turns.
EXPERIMENTS = {
    kills: ("short", SYSTEMS[:2], 2),
    kills_between_micro_batches: ("accumulating", SYSTEMS[:1], 2),
    freezes: ("short", SYSTEMS[:2], 1),
    empty_steps: ("empty", SYSTEMS[:2], 2),
    joins: ("heavy", SYSTEMS[:2], 1),
    lost_shares: ("short", SYSTEMS, 1),
}


def run(
    experiment: Callable[[Fleet], list[float]], system: str, work: str, workers: int, tries: int = 3
) -> list[float]:
    """A peer with such short timeouts can get stuck. Such a run is reported and repeated, and is not counted."""
    try:
        with Fleet(system, work, workers) as fleet:
            values = experiment(fleet)
            fleet.settle(1)
        return values
    except AssertionError as error:
        if system == "reknit" or tries == 1:
            raise
        print(f"{experiment.__name__} with {workers} workers: {error}; starting it again", flush=True)
        return run(experiment, system, work, workers, tries - 1)


def measure() -> Section:
    from plots import plot_faults

    found: dict[tuple[object, str, int], list[float]] = defaultdict(list)
    for (experiment, (work, systems, turns)), workers in itertools.product(EXPERIMENTS.items(), WORKERS):
        for system in systems * turns:
            found[experiment, system, workers] += run(experiment, system, work, workers)
        print(
            experiment.__name__, workers, [spread(found[experiment, one, workers], 1e3) for one in systems], flush=True
        )

    for workers in WORKERS:
        found[kills_between_micro_batches, "torchft", workers] = found[kills, "torchft", workers]

    def over_torchft(experiment: object) -> dict[int, list[float]]:
        theirs = {workers: statistics.median(found[experiment, "torchft", workers]) for workers in WORKERS}
        return {workers: [one / theirs[workers] for one in found[experiment, "reknit", workers]] for workers in WORKERS}

    def own(experiment: object, scale: float, less: float = 0) -> dict[int, list[float]]:
        return {workers: [(one - less) * scale for one in found[experiment, "reknit", workers]] for workers in WORKERS}

    targets = [
        Target("SIGKILL to the next commit, less a step", "time over torchft's", 0.1, over_torchft(kills)),
        Target(
            "the same, with 12 micro-batches in a step",
            "time over torchft's",
            0.1,
            over_torchft(kills_between_micro_batches),
        ),
        Target("a freeze to the next commit, less a step", "ms beyond `--timeout`", 50, own(freezes, 1e3, TIMEOUT)),
        Target("an empty step, from Python", "time over torchft's", 0.05, over_torchft(empty_steps)),
        Target("survivors' stall at a join, 500 MB", "ms", 50, own(joins, 1e3)),
        Target("a kill and a replacement every 15 s", "% of goodput lost", 3, own(lost_shares, 100)),
    ]
    names = ["SIGKILL, ms", "the same, with 12 micro-batches", "freeze, ms", "empty step, ms", "join, ms", "goodput, %"]
    for key in [key for key in found if key[0] is lost_shares]:
        found[key] = [(1 - share) / 10 for share in found[key]]
    rows = [
        [
            name,
            workers,
            *(spread(values, 1e3) if (values := found[experiment, one, workers]) else "" for one in SYSTEMS),
        ]
        for name, experiment in zip(names, EXPERIMENTS, strict=True)
        for workers in WORKERS
    ]
    panels = {"SIGKILL to the next commit, ms": kills, "an empty step, ms": empty_steps}
    panels |= {"stall at a join with 500 MB, ms": joins, "goodput with a kill every 15 s, %": lost_shares}
    plot_faults(
        {
            title: {one: [1e3 * value for value in found[experiment, one, 4]] for one in SYSTEMS}
            for title, experiment in panels.items()
        }
    )
    return Section({"faults": table(["", "workers", "Reknit", "torchft", "torchrun"], rows)}, targets)
