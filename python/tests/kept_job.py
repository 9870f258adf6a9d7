"""A job whose micro-batches make everything that a survivor can keep, and the same in plain PyTorch."""

import copy

import torch
from harness import Cluster, die, eventually, outcomes
from torch import nn

import reknit

STEPS, BATCHES, SIZE, FATAL = 5, 16, 3, 2


class Net(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.words = nn.Linear(5, 5), nn.Embedding(7, 5, sparse=True)
        self.body = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 6), nn.Linear(6, 5))
        self.seldom = nn.Linear(5, 5)
        self.to(dtype)

    def forward(self, samples):
        ids = torch.tensor(samples)
        x = torch.sin(ids[:, None] * torch.arange(1.0, 6)).to(self.first.weight.dtype)
        y = self.body(self.first(x) + self.words(ids % 7))
        return ((self.seldom(y) if number_of(samples) == 13 else y) - x).square().mean()


def number_of(samples):
    return samples[0] // SIZE % BATCHES


def weight_of(samples):
    """The first micro-batch has none, so the buffers come from the second."""
    return number_of(samples) % 5


def penalty(model):
    return 0.01 * model.first.weight.square().sum()


def train(at=lambda point, step, model, number: None, dtype=torch.float64, **options):
    """The state, and the step and the number of each micro-batch that this worker has computed."""
    model, log, computed, own = Net(dtype), [], [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job = reknit.join({"model": model, "optimizer": optimizer, "log": log})
    for step in job.steps(STEPS * BATCHES * SIZE, BATCHES * SIZE, SIZE, epochs=1, shuffle=False, **options):
        assert step.kept in (0, len(own))
        del own[step.kept :]
        for samples in step:
            own.append(samples)
            at("before", step, model, number := number_of(samples))
            step.weight(weight_of(samples))
            (loss := model(samples)).backward()
            step.record(loss=loss)
            step.add(ids=sum(samples))
            computed.append((step.index, number))
            at("after", step, model, number)
        penalty(model).backward()
        at("commit", step, model, None)
        if step.commit():
            optimizer.step()
            at("committed", step, model, own)
            log.append([torch.tensor(step.metrics["loss"], dtype=torch.float64), step.totals["ids"]])
        optimizer.zero_grad()
    return (dict(model.state_dict()), log), computed


def train_plainly():
    model, log = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for ids in torch.arange(STEPS * BATCHES * SIZE).view(STEPS, BATCHES, SIZE).tolist():
        twins = [copy.deepcopy(model, {id(one): one for one in model.parameters()}) for _ in ids]
        loss = sum(twin(one) * weight_of(one) for twin, one in zip(twins, ids, strict=True)) / sum(map(weight_of, ids))
        (loss + penalty(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for buffer, adopted in zip(model.buffers(), twins[1].buffers(), strict=True):
            buffer.copy_(adopted)
        log.append([loss.detach(), sum(map(sum, ids))])
    return dict(model.state_dict()), log


def die_when_reduced(step):
    """Dies once the buckets that this worker has sent are summed."""
    step._attempt._participant._wait()
    die()


def through_a_death(folder, victim, moment, workers=4, start=lambda _: None, also=lambda *_: None, **options):
    """What the survivors give if `victim` dies in the step FATAL, after each has finished a micro-batch of it."""

    def program(rank):
        def at(point, step, model, number):
            also(rank, point, step, model, number)
            if step.index != FATAL:
                return
            if point == "after":
                (folder / f"worked-{rank}").touch()
            if rank != victim:
                return
            is_last = number == (rank + 1) * BATCHES // workers - 1
            if (moment, point) in [("first", "before"), ("commit", "commit")] or (moment, point, is_last) == (
                "last",
                "after",
                True,
            ):
                eventually(lambda: len({*folder.glob("worked-*")} - {folder / f"worked-{rank}"}) == workers - 1)
                die_when_reduced(step) if moment == "commit" else die()
            if (moment, point) == ("summary", "commit"):
                step._attempt._participant._summarise = lambda _: die_when_reduced(step)

        start(rank)
        return train(at, **options)

    with Cluster() as cluster:
        forks = cluster.founders(workers, program)
        forks.pop(victim).killed()
        return outcomes(forks)


def computed_twice(results):
    """The micro-batches that the survivors have computed more than once between them."""
    computed = [one for _, own in results for one in own]
    return sorted({one for one in computed if computed.count(one) > 1})
