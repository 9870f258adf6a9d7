"""What kills, freezes and joins cost PyTorch workers, beside torchft and torchrun."""

import itertools
import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from figures import ROUNDS, WORKERS, Section, Target, spread, table
from fleet import Fleet, Step
from trainer import EMPTY_STEPS, WORKS

TIMEOUT, PERIOD = 5, 15
#: How often a slow experiment is repeated.
FEW = max(3, ROUNDS - 2)
SYSTEMS = ("reknit", "torchft", "torchrun")


def lose_one(fleet: Fleet, number: int) -> float:
    """Seconds from the signal to the next commit without its victim, less one step of the survivors.

    Reknit keeps the work from before a kill, so its time counts from the commit before.
    """
    time.sleep(random.random() * fleet.settle())
    victim, start = fleet.workers.pop(random.randrange(fleet.size)), time.monotonic()
    victim.signal(number)
    step = fleet.settle(10)
    victim.end()
    pairs = itertools.pairwise(fleet.workers[0].commits)
    before, after = next((one, two) for one, two in pairs if two["time"] > start and two["members"] < fleet.size)
    fleet.add()
    return float(
        after["time"] - (before["time"] if (fleet.system, number) == ("reknit", signal.SIGKILL) else start) - step
    )


def kills(fleet: Fleet) -> list[float]:
    return [lose_one(fleet, signal.SIGKILL) for _ in range(2 * ROUNDS)]


def kills_between_micro_batches(fleet: Fleet) -> list[float]:
    return kills(fleet)


def freezes(fleet: Fleet) -> list[float]:
    return [lose_one(fleet, signal.SIGSTOP) for _ in range(FEW)]


def empty_steps(fleet: Fleet) -> list[float]:
    return [fleet.settle(1) / EMPTY_STEPS for _ in range(ROUNDS)]


def joins(fleet: Fleet) -> list[float]:
    """How much longer than usual a survivor's steps take in all, from a joiner's start to its second commit."""
    stalls = []
    for _ in range(FEW):
        fleet.workers.pop().end()
        usual, survivor = fleet.settle(3), fleet.workers[0]
        start = survivor.commits[-1]
        fleet.add()
        fleet.wait(lambda: len(fleet.workers[-1].commits) > 1)
        last = fleet.workers[-1].commits[1]["step"]
        fleet.wait(lambda last=last: fleet.workers[0].commits[-1]["step"] >= last)  # type: ignore[misc]
        end = next(commit for commit in survivor.commits if commit["step"] >= last)
        stalls.append(end["time"] - start["time"] - (end["step"] - start["step"]) * usual)
    return stalls


def compiled_joins(fleet: Fleet) -> list[float]:
    return joins(fleet)


def slept(fleet: Fleet, step: Step) -> float:
    """What the step would take without any fault or overhead, with the workers that have had a part in it."""
    work, busy = WORKS["long"], sum(map(bool, step.computed))
    count = work.micro_batches or 0
    return work.step * fleet.size / count * -(-count // busy) if fleet.system == "reknit" else work.step


def churn(fleet: Fleet) -> list[float]:
    """A kill at a random moment of a step and a replacement, in each period. For each this gives three numbers: the
    part of the period that was lost, the time of the step with the kill over its ideal, and the micro-batches that
    survivors computed twice."""
    start, kills = time.monotonic(), []
    for _ in range(FEW + 1):
        # The victim must not be the only one that has the state.
        fleet.wait(lambda: all(worker.commits for worker in fleet.workers))
        time.sleep(random.random() * WORKS["long"].step)
        kills.append(time.monotonic())
        fleet.workers.pop(random.randrange(fleet.size)).end()
        fleet.add()
        time.sleep(max(0, (start := start + PERIOD) - time.monotonic()))
    last = max(time.monotonic(), kills[-1] + PERIOD)
    fleet.settle(2)
    timed = [(after, after.time - before.time) for before, after in itertools.pairwise(fleet.steps())]
    overhead = statistics.median(took - slept(fleet, step) for step, took in timed)
    found = []
    for kill, end in itertools.pairwise([*kills, last]):
        own = [(step, took) for step, took in timed if kill < step.time <= end]
        # A period without any commit is lost whole.
        ideal = [slept(fleet, step) + overhead for step, _ in own]
        twice = sum(sum(map(len, step.computed)) - len(set().union(*step.computed)) for step, _ in own)
        found += (
            [1 - sum(ideal) / sum(took for _, took in own), own[0][1] / ideal[0], twice] if own else [1, PERIOD / 2, 0]
        )
    return found


#: Each experiment's work, its systems, and how many jobs of each take turns.
EXPERIMENTS = {
    kills: ("short", SYSTEMS[:2], 1),
    kills_between_micro_batches: ("accumulating", SYSTEMS[:1], 1),
    freezes: ("short", SYSTEMS[:2], 1),
    empty_steps: ("empty", SYSTEMS[:2], 2),
    joins: ("heavy", SYSTEMS[:2], 1),
    compiled_joins: ("compiled", SYSTEMS[:2], 1),
    churn: ("long", SYSTEMS, 1),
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
            values = run(experiment, system, work, workers)
            for at, key in enumerate(keys := ("lost", "long kill", "twice") if experiment is churn else [experiment]):
                found[key, system, workers] += values[at :: len(keys)]
            print(experiment.__name__, workers, system, [round(value, 5) for value in values], flush=True)

    for workers in WORKERS:
        found[kills_between_micro_batches, "torchft", workers] = found[kills, "torchft", workers]
        for system in SYSTEMS:
            found["goodput", system, workers] = [100 * (1 - lost) for lost in found["lost", system, workers]]

    def over_torchft(key: object) -> dict[int, list[float]]:
        theirs = {workers: statistics.median(found[key, "torchft", workers]) for workers in WORKERS}
        return {workers: [one / theirs[workers] for one in found[key, "reknit", workers]] for workers in WORKERS}

    def own(key: object, scale: float = 1, less: float = 0) -> dict[int, list[float]]:
        return {workers: [(one - less) * scale for one in found[key, "reknit", workers]] for workers in WORKERS}

    long, short, ratio = "a kill in a 2 s step of 16 micro-batches", "a kill in a step of 30 ms", "over torchft's"
    churning = "2 s steps, with a kill and a replacement every 15 s"
    twice = {workers: [sum(values)] for workers, values in own("twice").items()}
    targets = [
        Target(long, "micro-batches that survivors compute twice", 0, twice),
        Target(long, "time over the ideal", 1.1, own("long kill")),
        Target(short, f"stall {ratio}", 0.1, over_torchft(kills)),
        Target(short, "the same with 12 micro-batches", 0.1, over_torchft(kills_between_micro_batches)),
        Target("a freeze", "stall beyond `--timeout`, ms", 50, own(freezes, 1e3, TIMEOUT)),
    ]
    for work, experiment in ("a join with 500 MB of state", joins), ("a join with a compiled model", compiled_joins):
        targets += [Target(work, "survivors' stall, ms", 25, own(experiment, 1e3))]
        targets += [Target(work, f"stall {ratio}", 0.1, over_torchft(experiment))]
    targets += [
        Target(churning, "% of goodput lost", 3, own("lost", 100)),
        Target(churning, f"loss {ratio}", 0.25, over_torchft("lost")),
        Target("an empty step, from Python", f"time {ratio}", 0.05, over_torchft(empty_steps)),
    ]
    lines = {
        "a kill in a long step, over the ideal": ("long kill", 1),
        "stall at a kill in a short step, ms": (kills, 1e3),
        "the same, with 12 micro-batches": (kills_between_micro_batches, 1e3),
        "stall at a freeze, ms": (freezes, 1e3),
        "stall at a join with 500 MB, ms": (joins, 1e3),
        "stall at a join with a compiled model, ms": (compiled_joins, 1e3),
        "goodput with a kill every 15 s, %": ("goodput", 1),
        "an empty step, ms": (empty_steps, 1e3),
    }
    rows = [
        [name, workers, *(spread(values, scale) if (values := found[key, one, workers]) else "" for one in SYSTEMS)]
        for name, (key, scale) in lines.items()
        for workers in WORKERS
    ]
    plotted = {name: line for name, line in lines.items() if line[0] not in (kills_between_micro_batches, freezes)}
    plot_faults(
        {
            title: {one: [scale * value for value in found[key, one, WORKERS[-1]]] for one in SYSTEMS}
            for title, (key, scale) in plotted.items()
        }
    )
    return Section({"faults": table(["", "workers", "Reknit", "torchft", "torchrun"], rows)}, targets)
