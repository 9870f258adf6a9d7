"""Buffers of every kind, which change in some steps and not in others, on a CPU and on the fake GPU."""

import copy
from collections import deque

import pytest
import torch
from harness import Cluster, assert_same, die, outcomes
from torch import nn

import reknit


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        buffers = {
            "always": torch.zeros(3),
            "sometimes": torch.zeros(3, dtype=torch.bfloat16),
            "never": torch.tensor([torch.nan]),
            "sign": torch.zeros(()),
            "flags": torch.zeros(5, dtype=torch.bool),
            "phase": torch.ones(2, dtype=torch.cdouble),
            "large": torch.zeros(20_000),
            "transposed": torch.zeros(2, 3).t(),
            "expanded": torch.ones(1).expand(4),
            "empty": torch.zeros(0),
            "replaced": torch.zeros(2),
            "repointed": torch.zeros(2),
            "growing": torch.zeros(1),
            "retyped": torch.zeros(2),
            "optional": None,
            "sparse": torch.eye(2).to_sparse(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=name != "expanded")

    def forward(self, index, sample):
        self.always += sample + 1
        self.sign.neg_()
        self.flags[sample % 5] = True
        self.phase *= 1j
        self.transposed[sample % 3] += 1
        self.replaced = self.replaced + sample
        self.repointed.data = self.repointed - sample
        if index % 3 == 1:
            self.sometimes += 1
            self.large[sample] = 1
            self.sparse = self.sparse * 2
        if index in (1, 2, 5):
            self.growing = torch.cat([self.growing, self.always[:1]])
        self.retyped = (self.retyped + 1).to(torch.int32 if index > 3 else torch.float32)
        self.optional = self.always * 2 if index % 4 < 2 else None
        return self.weight * sample


def values(model):
    return copy.deepcopy(dict(model.named_buffers())), model.sign.signbit().item()


@pytest.mark.parametrize("with_data", [True, False])
def test_a_commit_adopts_one_micro_batchs_buffers_and_an_abort_none(with_data, start_device, cluster):
    expected, reference = [], Restless()
    for index in range(8):
        reference(index, 6 * index)
        expected.append(values(reference))

    def program(rank):
        start_device(rank)
        model = Restless()
        job, aborts = reknit.join({"model": model}), 0
        for step in job.steps(48, 6, 1, steps=8, shuffle=False) if with_data else job.steps(steps=8):
            committed = values(model)
            for (sample,) in step if with_data else [[6 * step.index + job.world.rank]]:
                assert_same(values(model), committed)
                model(step.index, sample).backward()
            if (rank, step.index) == (0, 5):
                die()
            has_committed = step.commit()
            assert_same(values(model), expected[step.index] if has_committed else committed)
            aborts += not has_committed
            model.zero_grad()
        return aborts

    assert all(outcomes(cluster.founders(3, program)[1:]))


def test_what_the_program_does_to_a_buffer_between_steps_stays(start_device, cluster):
    def program(rank):
        start_device(rank)
        counts = {"inside": torch.zeros(()), "outside": torch.zeros(())}
        for step in reknit.join({"counts": counts}).steps(4, 4, 1, steps=4):
            for _ in step:
                counts["inside"] += 1
                counts["outside"] += step.index == 0
            counts["outside"] += 10
            assert step.commit()
            counts["inside"] *= 2
        return counts["inside"].item(), counts["outside"].item()

    assert outcomes(cluster.founders(2, program)) == [(30, 31)] * 2


class Parting(nn.Module):
    """Its buffers begin as one tensor, as its weight, or in another form than they come to have."""

    def __init__(self):
        super().__init__()
        self.weight, zeros = nn.Parameter(torch.ones(2)), torch.zeros(2)
        for name in ("low", "high", "transient", "unchanged"):
            self.register_buffer(name, zeros, persistent=name != "transient")
        self.register_buffer("scaled", self.weight.detach())
        self.register_buffer("mean", torch.tensor(0))
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("last", None)

    def forward(self, index):
        self.low, self.high, self.transient = self.low - index, self.high + 1, self.transient + 2
        self.scaled, self.mean = self.scaled * 3, 0.5 * self.mean + 0.25
        self.seen, self.last = torch.cat([self.seen, self.high]), self.high * 2
        return self.weight.sum()

    def everything(self):
        return copy.deepcopy({"weight": self.weight.detach(), **self._buffers})


@pytest.mark.parametrize("with_data", [True, False])
def test_buffers_that_part_or_change_their_form_go_through_a_resume_and_a_join(with_data, start_device, tmp_path):
    expected = Parting()
    for index in range(6):
        expected(index)

    def program(rank, dies_in=None):
        start_device(rank)
        model = Parting()
        job = reknit.join({"model": model}, checkpoint_dir=tmp_path)
        for step in job.steps(2, 2, 1, steps=6) if with_data else job.steps(steps=6):
            if step.index == dies_in:
                die()
            for _ in step if with_data else [0]:
                model(step.index).backward()
            model.zero_grad() if step.commit() else None
            if step.index == 1:
                job.save()
        return model.everything()

    with Cluster() as cluster:
        for worker in cluster.founders(2, lambda rank: program(rank, 2)):
            worker.killed()
    with Cluster() as cluster:
        stays, _ = cluster.founders(2, lambda rank: program(rank, 4 if rank else None), least=2)
        cluster.wait_for("paused")
        assert_same(outcomes([stays, cluster.fork(2, program)]), [expected.everything()] * 2)


@pytest.mark.filterwarnings("ignore:.*changed in a micro-batch")
@pytest.mark.parametrize(
    "holder",
    [
        lambda x: [None, x],
        lambda x: [0.5] * 5000 + [x],
        lambda x: {"pair": ("name", x)},
        lambda x: [1, [2, {"x": x}]],
        lambda x: deque([None, x]),
    ],
    ids=["list", "long list", "tuple", "nested", "deque"],
)
def test_an_abort_puts_back_a_tensor_that_follows_a_plain_item(holder, cluster):
    def program(rank):
        x, log = torch.zeros(()), []
        for step in reknit.join({"holder": holder(x)}).steps(steps=3):
            x += 1
            if (rank, step.index) == (1, 1):
                die()
            log.append((step.commit(), x.item()))
        return log

    assert outcomes(cluster.founders(2, program)[:1]) == [[(True, 1), (False, 1), (True, 2), (True, 3)]]
