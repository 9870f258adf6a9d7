"""An all-gather inside a step, with pushed shapes beside discovered ones, on links with and without a delay.

All ways take turns in the same processes, a step each, in a shuffled order. A step has one gather between two barriers.
Its time is the slowest worker's, and a ratio is the median over the rounds of turns.
"""

import json
import random
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from figures import ROUNDS, WORKERS, Section, Target, ratios, size_name, spread, table
from launch import REKNIT
from links import Host, network

import reknit

WAYS = ["discovered", "pushed", "undeclared", "changed"]
#: The size of the result that the targets are about.
SIZE = 256 << 10
#: Rounds that are not timed. Links are opened in them, and TCP's windows grow.
WARM_UP = 10
#: Each round declares one more name, and a worker may declare 1,024.
MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Links:
    name: str
    transport: str
    #: Seconds each way, through the relay. With None, all processes are on one host.
    delay: float | None


DELAYED = Links("5 ms", "tcp", 0.005)
UNDELAYED = [Links("relay, 0 ms", "tcp", 0), Links("loopback", "tcp", None), Links("shared memory", "shm", None)]


def measure() -> Section:
    work = f"a gather of {size_name(SIZE)} in a step, with pushed shapes"
    far = Target(work, "time over discovered shapes', with 5 ms of delay", 0.6)
    near = Target(work, "the same with no delay, on the worst kind of link", 1)
    settings = [(DELAYED, size) for size in (16 << 10, SIZE, 4 << 20)] + [(links, SIZE) for links in UNDELAYED]
    rows = []
    for workers in WORKERS:
        pushed = {}
        for links, size in settings:
            times = run(workers, links, size, min((10 if links.delay else 200) * ROUNDS, MOST_ROUNDS))
            over = {way: ratios(times[way], times["discovered"]) for way in WAYS[1:]}
            pushed[links, size] = over["pushed"]
            shown = [spread(times[name], 1e3) for name in ("barrier", "discovered", "pushed")]
            rows.append([workers, links.name, size_name(size), *shown, *map(spread, over.values())])
        far.values[workers] = pushed[DELAYED, SIZE]
        near.values[workers] = max((pushed[links, SIZE] for links in UNDELAYED), key=np.median)
    header = ["workers", "links", "size", "a barrier, ms", "discovered, ms", "pushed, ms", "ratio", *WAYS[2:]]
    return Section({"shapes": table(header, rows)}, [far, near])


def run(workers: int, links: Links, size: int, rounds: int) -> dict[str, list[float]]:
    """Each way's seconds in each round. Through the relay, the coordinator and each worker have a host of their own."""
    with ExitStack() as stack:

        def start(host: Host, *arguments: object) -> subprocess.Popen[str]:
            with host.entered():
                process = subprocess.Popen([*REKNIT, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        hosts = stack.enter_context(network(1 if links.delay is None else workers + 1, links.delay or 0))
        token = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print(secrets.token_hex(), file=token, flush=True)
        secured = f"--token-file={token.name}"
        coordinator = start(hosts[-1], "coordinator", f"--listen={hosts[-1].address}:0", "--http=127.0.0.1:0", secured)
        assert coordinator.stdout is not None
        options = [f"--coordinator={json.loads(coordinator.stdout.readline())['listen']}", secured]
        options += [f"--min-workers={workers}", f"--transport={links.transport}"]
        program = ["--", sys.executable, __file__, size, rounds]
        ranks = [start(hosts[at % len(hosts)], "worker", f"--name=w{at}", *options, *program) for at in range(workers)]
        printed = [rank.communicate(timeout=600)[0] for rank in ranks]
        assert not any(rank.returncode for rank in ranks), "a worker has failed"
    everyone = [json.loads(text.splitlines()[-1]) for text in printed]
    return {name: list(map(max, *(times[name] for times in everyone))) for name in everyone[0]}


def work(size: int, rounds: int) -> None:
    job = reknit.join()
    world, rank, draw = job.world, job.world.rank, random.Random(0)
    turns = [(number, way) for number in range(WARM_UP + rounds) for way in draw.sample(WAYS, len(WAYS))]
    times: dict[str, list[float]] = {name: [] for name in (*WAYS, "barrier")}

    def part(member: int, number: int, way: str) -> np.ndarray:
        """The last member's "changed" tensor has another length in each round than in the one before."""
        shorter = number % 2 if way == "changed" and member == world.size - 1 else 0
        return np.full(size // 4 // world.size - shorter, 100 * number + member, np.float32)

    world.declare("pushed", part(rank, 0, "pushed"))
    for step in job.steps(steps=len(turns)):
        number, way = turns[step.index]
        name = {"discovered": None, "undeclared": f"new-{number}"}.get(way, way)
        x, exchanges = part(rank, number, way), job.shape_exchanges
        world.barrier()
        start = time.perf_counter()
        gathered = world.all_gather(x, name=name)
        middle = time.perf_counter()
        # So that no worker's checking takes a core from one that is still gathering.
        world.barrier()
        end = time.perf_counter()
        assert all(np.array_equal(got, part(member, number, way)) for member, got in enumerate(gathered))
        assert len(gathered) == world.size and step.commit()
        # Free the result now, so that every gather starts from the same heap.
        del gathered
        if number >= WARM_UP:
            assert job.shape_exchanges - exchanges == (way != "pushed"), f"a gather was not really {way}"
            times[way].append(middle - start)
            times["barrier"].append(end - middle)
    print(json.dumps(times))


if __name__ == "__main__":
    work(*map(int, sys.argv[1:]))
