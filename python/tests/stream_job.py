"""A job that gives the micro-batches of a stream, and what its tests share."""

import json
from itertools import islice

from torch.utils.data import IterableDataset, get_worker_info

import reknit


class Log:
    """Lines that any process may add to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, *values):
        with self.path.open("a") as file:
            file.write(json.dumps(values) + "\n")

    def lines(self):
        return [tuple(json.loads(line)) for line in self.path.read_text().splitlines()]


def own_batches(data, global_batch=12, micro_batch=3, hook=lambda job, step: None, join=None, **options):
    """This worker's micro-batches in each step that has committed."""
    job, steps = reknit.join(**join or {}), {}
    options = {"collate_fn": list} | ({} if "steps" in options else {"epochs": 1}) | options
    for step in job.steps(data, global_batch, micro_batch, **options):
        batches = list(step)
        hook(job, step)
        if step.commit():
            steps[step.index] = batches
    return steps


def flat(*workers):
    return [one for steps in workers for batches in steps.values() for batch in batches for one in batch]


class Strided(IterableDataset):
    def __init__(self, start, end):
        self.numbers = range(start, end)

    def __iter__(self):
        return islice(self.numbers, get_worker_info().id, None, get_worker_info().num_workers)
