"""Streams beside a plain DataLoader: throughput, bytes read, and the time of a recovery and of a resume."""

import functools
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from multiprocessing import Array
from pathlib import Path
from typing import Any

import numpy as np
import torch
from figures import ROUNDS, WORKERS, Section, Target, number, ratios, spread, table
from launch import reknit_run, rows_of
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import reknit

SHARDS, MICRO_BATCH, CONTEXT = 32, 16, 1024
#: A worker's micro-batches in a step.
ACCUMULATION = 4
FAR, NEAR = 1_000_000, 1_000


def write_shards(folder: Path) -> None:
    generator = np.random.default_rng(0)
    words = np.array([format(word, "x") for word in generator.zipf(1.3, 1 << 17) % 50_000])
    for shard in range(SHARDS):
        lines = generator.permutation(words).reshape(-1, 256)
        (folder / f"{shard}.text").write_text("\n".join(map(" ".join, lines)))
        generator.integers(0, 50_000, CONTEXT << 10, np.uint16).tofile(folder / f"{shard}.tokens")
        images = (generator.integers(0, 16, 3 * 64 * 64, np.uint8).tobytes() for _ in range(128))
        (folder / f"{shard}.images").write_bytes(b"SPLIT".join(map(zlib.compress, images)))


def text(path: Path) -> Iterator[torch.Tensor]:
    """Splits lines into words, looks those up, and packs them."""
    tokens: list[int] = []
    for line in path.read_text().splitlines():
        tokens += [int(word, 16) for word in re.findall(r"\w+", line)]
        while len(tokens) >= CONTEXT:
            yield torch.tensor(tokens[:CONTEXT])
            del tokens[:CONTEXT]


def images(path: Path) -> Iterator[dict[str, Any]]:
    """Decompresses, crops, flips and normalises."""
    for label, packed in enumerate(path.read_bytes().split(b"SPLIT")):
        image = torch.from_numpy(np.frombuffer(zlib.decompress(packed), np.uint8).reshape(3, 64, 64).copy())
        top, left, flips = torch.randint(8, (3,)).tolist()
        image = image[:, top : top + 56, left : left + 56]
        yield {"image": ((image.flip(2) if flips % 2 else image) / 8 - 1), "label": label}


def tokens(path: Path) -> Iterator[torch.Tensor]:
    """Only copies, as with data that has been tokenised before."""
    for row in np.fromfile(path, np.uint16).reshape(-1, CONTEXT):
        yield torch.from_numpy(row.astype(np.int64))


#: How each kind is read, and how many steps a turn has.
KINDS: dict[str, tuple[Callable[[Path], Iterator[Any]], int]] = {
    "text": (text, 16),
    "images": (images, 32),
    "tokens": (tokens, 256),
}


class Shards(IterableDataset[Any]):
    """Endless. A DataLoader's copy is told of its rank, and Reknit's needs only its lane."""

    def __init__(self, folder: Path, kind: str, rank: int = 0, ranks: int = 1) -> None:
        self.kind, self.paths = kind, [folder / f"{shard}.{kind}" for shard in range(rank, SHARDS, ranks)]

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        while True:
            for path in self.paths if info is None else self.paths[info.id :: info.num_workers]:
                yield from KINDS[self.kind][0](path)


def throughput(folder: Path) -> None:
    """A worker's program. The loops do nothing with their batches, and both are timed once they run steadily."""
    job = reknit.join()
    world = job.world

    def plainly(kind: str, loaders: int, steps: int) -> Iterator[None]:
        batches = iter(DataLoader(Shards(folder, kind, world.rank, world.size), MICRO_BATCH, num_workers=loaders))
        for _ in range(steps):
            for _ in range(ACCUMULATION):
                next(batches)
            yield

    def in_steps(kind: str, loaders: int, steps: int) -> Iterator[None]:
        samples = MICRO_BATCH * ACCUMULATION * world.size
        for step in job.steps(Shards(folder, kind), samples, MICRO_BATCH, steps=steps, num_workers=loaders):
            for _ in step:
                pass
            assert step.commit()
            yield

    def with_votes(kind: str, loaders: int, steps: int) -> Iterator[None]:
        """The least that any agreed step adds to a DataLoader."""
        batches = plainly(kind, loaders, steps)
        for step in job.steps(steps=steps):
            next(batches)
            assert step.commit()
            yield

    def seconds(loop: Callable[[str, int, int], Iterator[None]], kind: str, loaders: int) -> float:
        steps, marks = KINDS[kind][1], []
        for index, _ in enumerate(loop(kind, loaders, 2 * steps)):
            # Loaders work ahead until the end, so the last steps are left out too.
            if index in (steps // 2, steps // 2 + steps):
                world.barrier()
                marks.append(time.perf_counter())
        return float(world.all_reduce((marks[1] - marks[0]) / steps / ACCUMULATION / world.size, "max"))

    for kind in KINDS:
        for loaders in 0, 1:
            loops = (in_steps, plainly) if loaders else (in_steps, plainly, with_votes)
            turns = [[seconds(loop, kind, loaders) for loop in loops] for _ in range(2 * ROUNDS)]
            if world.rank == 0:
                print(json.dumps([kind, loaders, *zip(*turns, strict=True)]))


def bytes_read(folder: Path) -> None:
    """A worker's program. Each shard is read whole, as from an object store."""
    job, read = reknit.join(), Array("q", 1)
    paths = [folder / f"{shard}.tokens" for shard in range(SHARDS)]

    def fetch(path: Path, part: int = 1) -> Any:
        rows = np.fromfile(path, np.uint16, (CONTEXT << 10) // part).reshape(-1, CONTEXT)
        with read.get_lock():
            read[0] += rows.nbytes
        return rows

    def even(lane: int, lanes: int, epoch: int) -> Iterator[Any]:
        return (row for path in paths[lane::lanes] for row in fetch(path))

    def uneven(lane: int, lanes: int, epoch: int) -> Iterator[Any]:
        return (row for path in paths[lane::lanes] for row in fetch(path, 1 << lane % 4))

    class Cached:
        """It keeps as many shards as a worker has micro-batches in a step."""

        shard = staticmethod(functools.lru_cache(ACCUMULATION)(fetch))

        def __len__(self) -> int:
            return SHARDS << 10

        def __getitem__(self, index: int) -> Any:
            return self.shard(paths[index >> 10])[index % 1024]

    cases = {
        "even lanes": (reknit.Stream(even), {}),
        "uneven lanes, with a loader process": (reknit.Stream(uneven), {"num_workers": 1}),
        "one lane": (reknit.Stream(even, lanes=1), {}),
        "a shuffle by shard": (Cached(), {"shuffle": reknit.ShardShuffle(1024)}),
        "a whole shuffle": (Cached(), {"steps": 16, "epochs": None}),
    }
    for name, (data, options) in cases.items():
        read[0] = used = 0
        samples = MICRO_BATCH * ACCUMULATION * job.world.size
        for step in job.steps(data, samples, MICRO_BATCH, collate_fn=np.stack, **{"epochs": 1} | options):
            used += sum(batch.nbytes for batch in step)
            assert step.commit()
        fetched, used = job.world.all_reduce(np.array([read[0], used])).tolist()
        if job.world.rank == 0:
            print(json.dumps([name, fetched / used]))


class Rows:
    """An endless lane over one file, which seeks by its state."""

    def __init__(self, folder: Path, lane: int, lanes: int, epoch: int) -> None:
        self.rows, self.position = np.memmap(folder / f"{lane}.tokens", np.uint16, "r", shape=(1024, CONTEXT)), 0

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.position += 1
            yield np.array(self.rows[self.position % 1024])

    def state_dict(self) -> int:
        return self.position

    def load_state_dict(self, position: int) -> None:
        self.position = position


def recovery(folder: Path, saved: Path, samples: int, seeks: bool, phase: str) -> None:
    """A worker's program. It trains up to `samples`; or resumes from there, and then the last rank is killed."""
    state = {"weights": np.zeros(1000)}
    job, first = reknit.join(state, checkpoint_dir=saved, checkpoint_every=10**9), samples // 250
    lanes = functools.partial(Rows, folder)
    stream = reknit.Stream(lanes if seeks else lambda *lane: (row for row in lanes(*lane)), lanes=4)
    job.world.barrier()
    victim, marks = job.world.members[-1], [time.perf_counter()]
    for step in job.steps(stream, 250, 63, steps=first if phase == "train" else first + 4, collate_fn=np.stack):
        list(step)
        if step.index == first + 2 and job.worker == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        if step.commit():
            marks.append(time.perf_counter())
            if step.index == first + 2:
                break
    if phase != "train" and job.world.rank == 0:
        print(json.dumps([marks[1] - marks[0], marks[3] - marks[2]]))


def time_recoveries(folder: Path, workers: int, seeks: bool) -> dict[int, list[list[float]]]:
    """For each number of samples: the seconds of each resume, and of each recovery."""
    turns: dict[int, list[Any]] = {NEAR: [], FAR: []}

    def run(samples: int, phase: str) -> list[Any]:
        saved = folder / f"saved-{workers}-{seeks}-{samples}"
        return rows_of(*reknit_run(workers), __file__, "recovery", folder, saved, samples, int(seeks), phase)

    for samples in turns:
        run(samples, "train")
    for _ in range(3 * ROUNDS if seeks else 1):
        for samples in turns:
            turns[samples] += run(samples, "resume")
    return {samples: [list(each) for each in zip(*own, strict=True)] for samples, own in turns.items()}


def measure() -> Section:
    slower = {
        kind: Target(f"loading a stream of {kind}", "time over a DataLoader's, worst cell", 1.05) for kind in KINDS
    }
    once = Target("an epoch of a stream, or of a shuffle by shard", "bytes read over bytes used, worst case", 1.05)
    later = [
        Target(f"a {what} of a stream that seeks", "time after 10⁶ samples over that after 10³", 1)
        for what in ("resume", "recovery")
    ]
    speeds, fetches, stalls = [], {}, []
    with tempfile.TemporaryDirectory() as name:
        write_shards(folder := Path(name))
        for workers in 1, *WORKERS:
            for kind, loaders, own, peer, *voting in rows_of(*reknit_run(workers), __file__, "throughput", folder):
                rates = [spread([MICRO_BATCH / time for time in times], 1e-3) for times in (own, peer)]
                least = spread(ratios(peer, voting[0])) if voting else ""
                speeds.append([kind, workers, loaders, *rates, spread(ratios(peer, own)), least])
                if workers in WORKERS:
                    known = slower[kind].values.get(workers, [0])
                    slower[kind].values[workers] = max(known, ratios(own, peer), key=statistics.median)
        for workers in WORKERS:
            for case, ratio in rows_of(*reknit_run(workers), __file__, "bytes", folder):
                fetches.setdefault(case, []).append(number(ratio))
                if case != "a whole shuffle":
                    once.values[workers] = max(once.values.get(workers, [0]), [ratio])
            for seeks in True, False:
                times = time_recoveries(folder, workers, seeks)
                cells = [spread(times[samples][what], 1e3) for what in (0, 1) for samples in (NEAR, FAR)]
                stalls.append([workers, "seeks" if seeks else "reads forward", *cells])
                for what, target in enumerate(later if seeks else []):
                    target.values[workers] = ratios(times[FAR][what], times[NEAR][what])
    tables = {
        "data-speed": table(
            [
                "data",
                "workers",
                "loaders each",
                "Reknit, 1,000 samples/s",
                "DataLoader",
                "ratio",
                "ratio of votes alone",
            ],
            sorted(speeds),
        ),
        "data-bytes": table(
            ["data", *(f"{n} workers" for n in WORKERS)], ([case, *each] for case, each in fetches.items())
        ),
        "data-stalls": table(
            ["workers", "lane", "resume at 10³, ms", "at 10⁶", "recovery at 10³, ms", "at 10⁶"], stalls
        ),
    }
    return Section(tables, [*slower.values(), once, *later])


if __name__ == "__main__":
    _, program, where, *rest = sys.argv
    if program == "recovery":
        recovery(Path(where), Path(rest[0]), int(rest[1]), rest[2] == "1", rest[3])
    else:
        {"throughput": throughput, "bytes": bytes_read}[program](Path(where))
