"""Data of every kind, and a job that trains on it and says which samples each step has committed."""

import random
from functools import partial

import numpy as np
import torch
from harness import Cluster, alone, die, outcomes
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

import reknit

#: Uneven shards of the samples 0 to 102, two of them empty.
SHARDS = [range(0, 31), range(31, 31), range(31, 36), range(36, 60), range(60, 61), range(61, 61), range(61, 103)]
SAMPLES = 103


def sample(number):
    """It has a random transform."""
    return {"id": number, "x": torch.tensor([number / 50, np.random.randn(), random.random(), torch.rand(()).item()])}


def shuffled(items, size, rng):
    buffer = []
    for item in items:
        buffer.append(item)
        if len(buffer) > size:
            yield buffer.pop(rng.randrange(len(buffer)))
    rng.shuffle(buffer)
    yield from buffer


def ids_of(lane, lanes):
    return [number for shard in SHARDS[lane::lanes] for number in shard]


def open_lane(lane, lanes, epoch):
    """It has a shuffle buffer on the global generator, and cannot seek."""
    return map(sample, shuffled(ids_of(lane, lanes), 6, random))


class Seeking:
    """It has a shuffle buffer in its state. One that is `lossy` leaves that out."""

    def __init__(self, lane, lanes, epoch, lossy=False):
        self.ids, self.next, self.buffer, self.lossy = ids_of(lane, lanes), 0, [], lossy
        self.rng = np.random.default_rng([lane, epoch])

    def __iter__(self):
        while self.next < len(self.ids) or self.buffer:
            while self.next < len(self.ids) and len(self.buffer) < 5:
                self.buffer.append(self.ids[self.next])
                self.next += 1
            yield sample(self.buffer.pop(self.rng.integers(len(self.buffer))))

    def state_dict(self):
        return {"next": self.next, "buffer": [] if self.lossy else self.buffer, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.next, self.buffer, self.rng.bit_generator.state = state["next"], state["buffer"], state["rng"]


class Asking(IterableDataset):
    def __init__(self):
        self.epoch, self.rng = 0, random.Random()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        self.rng.seed(self.epoch)
        return map(sample, shuffled(ids_of(info.id, info.num_workers), 4, self.rng))


class NeverAsking(IterableDataset):
    def __iter__(self):
        return map(sample, shuffled(range(SAMPLES), 9, random))


def rows(shards):
    yield from ({"id": number} for shard in shards for number in shard)


def hugging_face(buffer):
    import datasets

    data = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [*SHARDS, range(200, 210)]})
    data = data.filter(lambda row: row["id"] < 200).map(lambda row: {"x": torch.full((4,), row["id"] / 50)})
    return data.shuffle(seed=1, buffer_size=buffer) if buffer else data


class Indexed:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        return sample(number)


def train(data, hook=lambda job, step: None, checkpoints=None, exact=True, **options):
    """Gives the state: the model, and each committed step's epoch, `ends_epoch` and samples."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01), []
    state = {"model": model, "optimizer": optimizer, "history": history}
    job = reknit.join(state, checkpoint_dir=checkpoints, checkpoint_every=checkpoints and 2)
    options = {"global_batch": 12, "micro_batch": 3, "epochs": 2} | options
    for step in job.steps(data, exact=exact, **options):
        for batch in step:
            (model(batch["x"].float()) - batch["x"][:, :1]).square().mean().backward()
            step.add(counts=batch["id"].bincount(minlength=SAMPLES))
        hook(job, step)
        if step.commit():
            optimizer.step()
            history.append([step.epoch, step.ends_epoch, torch.repeat_interleave(step.totals["counts"]).tolist()])
        optimizer.zero_grad()
    return model.state_dict(), history


def dying(deaths):
    """A hook with which each worker in `deaths` dies in that step, before the commit."""
    return lambda job, step: die() if deaths.get(job.worker) == step.index else None


def through_churn(run, folder):
    """What `run(hook, checkpoints)` gives through kills, a join, a crash of all, and a resume with more workers."""
    first = partial(run, dying({"w0": 2, "w2": 4, "w3": 13}), folder)
    with Cluster() as cluster:
        founders = cluster.founders(3, lambda _: first(), least=2)
        founders[0].killed(), founders[2].killed()
        cluster.fork(3, lambda _: first(), 3, 2).killed(), founders[1].stop()
    assert list(folder.glob("*step*"))
    with Cluster() as cluster:
        workers = cluster.founders(5, lambda _: run(dying({"w1": 14}), folder))
        workers.pop(1).killed()
        return outcomes(workers)


def undisturbed(run):
    return alone(lambda: run(lambda job, step: None, None))


def epochs_of(history):
    """Each epoch's samples, sorted, once the steps that end epochs have been checked."""
    last = [at for at, (epoch, _, _) in enumerate(history) if at + 1 == len(history) or history[at + 1][0] != epoch]
    assert [at for at, (_, ends_epoch, _) in enumerate(history) if ends_epoch] == last
    return [sorted(n for own, _, ids in history if own == epoch for n in ids) for epoch in range(history[-1][0] + 1)]
