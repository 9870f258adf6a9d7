"""The program of the sharding tests. Its model has weights that are split, tied, frozen, and seldom or never used."""

import functools

import torch
from harness import alone, die
from torch import nn, optim

import reknit

STEPS, GLOBAL_BATCH, MICRO_BATCH, WORDS = 12, 16, 4, 211


class Net(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, 131), nn.Linear(131, WORDS)
        self.head.weight = self.embedding.weight
        self.body = nn.Sequential(nn.Linear(131, 139), nn.GELU(), nn.Linear(139, 131), nn.LayerNorm(131))
        self.frozen, self.seldom, self.unused = (nn.Linear(131, 131) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.to(dtype)

    def forward(self, samples, index):
        words = torch.tensor(samples) * 7 % WORDS
        x = self.frozen(self.body(self.embedding(words)))
        x = self.seldom(x) if index % 4 == 3 else x
        return nn.functional.cross_entropy(self.head(x).float(), (words + 1) % WORDS)


def by_rank(parameters):
    parameters = list(parameters)
    return [one for one in parameters if one.ndim == 2], [one for one in parameters if one.ndim != 2]


def adamw(parameters):
    matrices, others = by_rank(parameters)
    return [optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.02}], lr=0.01)]


def sgd(parameters):
    return [optim.SGD(parameters, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)]


def muon(parameters):
    matrices, others = by_rank(parameters)
    return [optim.Muon(matrices, lr=0.02), optim.AdamW(others, lr=0.01)]


def train(make=adamw, dtype=torch.float32, copies=2, fault=lambda *_: None, master_dtype=None, **options):
    """The final weights, and the steps that this worker has committed. With `copies=None`, nothing is sharded."""
    model = Net(dtype)
    optimizers, committed = make(model.parameters()), []
    if copies is not None:
        optimizers = [reknit.shard(one, copies, master_dtype) for one in optimizers]
    schedulers = [optim.lr_scheduler.ExponentialLR(one, 0.9) for one in optimizers]
    job = reknit.join({"model": model, "optimizers": optimizers, "schedulers": schedulers}, **options)
    for step in job.steps(STEPS * GLOBAL_BATCH, GLOBAL_BATCH, MICRO_BATCH, steps=STEPS, exact=True, shuffle=False):
        for samples in step:
            model(samples, step.index).backward()
        fault(job, step.index, "before the commit")
        if step.commit():
            committed.append(step.index)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            fault(job, step.index, "after the commit")
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
            fault(job, step.index, "after the update")
        model.zero_grad()
    return dict(model.state_dict()), committed


@functools.cache
def unsharded(make=adamw, dtype=torch.float32):
    return alone(lambda: train(make, dtype, None)[0])


def faults(*each):
    """Each is a worker's name, a step, a moment, and what to call with the job then. The default is `die`."""

    def fault(job, index, moment):
        for name, at, when, *action in each:
            if (name, at, when) == (job.worker, index, moment):
                action[0](job) if action else die()

    return fault
