"""The gather at the end of an evaluation of a detector, from Python and outside any step.

Each rank has each of 30 classes with probability 0.7, as 1 to 99 float64 arrays of shape (3, 1 to 24). Every rank must
end with each class joined along the last dimension, in rank order. All systems take turns in the same processes.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from figures import ROUNDS, WORKERS, Section, Target, ratios, spread, table
from launch import REKNIT, SHARED, mpirun, rows_of, schedule_for

CLASSES = 30
NAMES = {"reknit": "Reknit", "mpi": "hand-packed MPI", "ignite": "ignite", "object": "`all_gather_object`"}
Found = dict[int, list[Any]]


def measure() -> Section:
    target, rows = Target("the detection gather", "time over hand-packed MPI's", 1), []
    serve = [*REKNIT, "coordinator", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
    for workers in WORKERS:
        with subprocess.Popen(serve, stdout=subprocess.PIPE) as coordinator:
            try:
                assert coordinator.stdout is not None
                address = json.loads(coordinator.stdout.readline())["listen"]
                [times] = rows_of(*mpirun(workers, SHARED[0]), sys.executable, __file__, address)
            finally:
                coordinator.terminate()
        target.values[workers] = ratios(times["reknit"], times["mpi"])
        rows.append([workers, *(spread(times[system], 1e3) for system in NAMES)])
    return Section({"detection": table(["workers", *(f"{name}, ms" for name in NAMES.values())], rows)}, [target])


def detections(rank: int) -> Found:
    random = np.random.default_rng(rank)
    present = [label for label in range(CLASSES) if random.random() < 0.7]
    return {
        label: [random.random((3, random.integers(1, 25))) for _ in range(random.integers(1, 100))] for label in present
    }


def joined(found: Found) -> dict[int, Any]:
    return {label: np.concatenate(arrays, -1) for label, arrays in found.items()}


def merged(everyone: list[Found]) -> dict[int, Any]:
    labels = sorted({label for found in everyone for label in found})
    return joined({label: [array for found in everyone for array in found.get(label, [])] for label in labels})


def with_mpi(world: Any, found: Found) -> dict[int, Any]:
    """Gathers the widths with one MPI call, and all values with another."""
    own, widths = joined(found), np.empty((world.size, CLASSES), np.int64)
    world.Allgather(np.array([own[label].shape[1] if label in own else 0 for label in range(CLASSES)]), widths)
    counts = 3 * widths.sum(1)
    values = np.empty(counts.sum())
    world.Allgatherv(np.concatenate([array.ravel() for array in own.values()]), [values, counts])
    ends = (3 * widths).cumsum().reshape(widths.shape).T.tolist()
    return {
        label: np.concatenate(
            [values[end - 3 * width : end].reshape(3, width) for end, width in zip(ends[label], column, strict=True)],
            -1,
        )
        for label, column in enumerate(widths.T.tolist())
        if any(column)
    }


def work(coordinator: str) -> None:
    import ignite.distributed as idist
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    import reknit

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    os.environ.update(REKNIT_COORDINATOR=coordinator, REKNIT_NAME=f"w{rank}", REKNIT_START_WORKERS=str(size))
    job = reknit.join()
    schedule_for("gloo")
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="29500"
    )
    dist.init_process_group("gloo")
    found, expected = detections(rank), merged(list(map(detections, range(size))))

    def with_ignite() -> dict[int, Any]:
        own, result = joined(found), {}
        for label in range(CLASSES):
            x = torch.from_numpy(own.get(label, np.empty((3, 0))))
            shapes = idist.all_gather(torch.tensor(x.shape)).view(-1, 2).tolist()
            if any(width for _, width in shapes):
                result[label] = torch.cat(idist.utils.all_gather_tensors_with_shapes(x, shapes), -1).numpy()
        return result

    def with_objects() -> dict[int, Any]:
        everyone: list[Any] = [None] * size
        dist.all_gather_object(everyone, found)
        return merged(everyone)

    systems: dict[str, tuple[Callable[[], Any], int]] = {
        "reknit": (lambda: job.world.all_gather(joined(found), concat=-1), 60),
        "mpi": (lambda: with_mpi(MPI.COMM_WORLD, found), 60),
        "ignite": (with_ignite, 2),
        "object": (with_objects, 2),
    }
    times: dict[str, list[float]] = {system: [] for system in systems}
    for system, (gather, repeats) in [*systems.items()] * (4 * ROUNDS + 1):
        schedule_for(system)
        MPI.COMM_WORLD.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            result = gather()
        times[system].append(MPI.COMM_WORLD.allreduce((time.perf_counter() - start) / repeats, MPI.MAX))
        assert result.keys() == expected.keys() and all(np.array_equal(result[key], expected[key]) for key in result)
    if rank == 0:
        print(json.dumps({system: one[1:] for system, one in times.items()}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    work(sys.argv[1])
