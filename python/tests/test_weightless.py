"""Micro-batches and steps of weight 0."""

import copy

import pytest
import torch
from fake_gpu import on_host
from harness import assert_same, run
from torch import nn

import reknit

#: For each step: its first micro-batch with weight. In two steps none has any.
FIRSTS = [1, 0, 0, 1, 2, 5, 6, 3, 0, 6, 4]


class Mixed(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(2)
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("hosts", on_host(torch.zeros(2)))

    def forward(self, x):
        self.replaced = self.replaced + x[0]
        self.hosts += x[1]
        return super().forward(x)


def inputs(index, sample):
    return torch.tensor([[sample, 1.0], [index, -sample]]) * (torch.nan if sample < FIRSTS[index] else 1)


@pytest.mark.filterwarnings("ignore:.*changed in a micro-batch")
@pytest.mark.parametrize("workers", [1, 2, 7])
@pytest.mark.parametrize("weights", ["numbers", "tensors", "only zeros", "tensors and numbers"])
def test_a_step_adopts_the_buffers_of_its_first_micro_batch_with_weight(weights, workers, start_device):
    reference, expected = Mixed(), []
    for index, first in enumerate(FIRSTS):
        if first < 6:
            reference(inputs(index, first))
        expected.append(copy.deepcopy(list(reference.buffers())))

    def program(rank):
        start_device(rank)
        model, log = Mixed(), []
        for step in reknit.join({"model": model}).steps(6, 6, 1, steps=len(FIRSTS), shuffle=False):
            for (sample,) in step:
                weight = int(sample >= FIRSTS[step.index])
                if weights != "only zeros" or not weight:
                    is_number = weights == "numbers" or (weights == "tensors and numbers" and sample % 2)
                    step.weight(weight if is_number else torch.tensor(weight))
                model(inputs(step.index, sample)).sum().backward()
            assert step.commit()
            log.append([buffer.clone() for buffer in model.buffers()])
            model.zero_grad()
        return log

    assert_same(run(workers, program), [expected] * workers)


@pytest.mark.parametrize("exact", [False, True])
def test_a_step_that_is_all_padding_has_zero_gradients_under_a_scaler(exact, start_device):
    targets = torch.tensor([0, 1, -100, -100, 1, -100])

    def train(has_job):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Linear(3, 2))
        unused, gradients = nn.Parameter(torch.ones(())), []
        optimizer, scaler = torch.optim.SGD([*model.parameters(), unused], lr=0.1), torch.amp.GradScaler("cpu")
        job = reknit.join({"model": model, "optimizer": optimizer, "scaler": scaler}) if has_job else None
        for step in job.steps(6, 2, 1, epochs=1, shuffle=False, exact=exact) if job else [[[0, 1]], [[2, 3]], [[4, 5]]]:
            for samples in step:
                if job:
                    step.weight((targets[samples] >= 0).sum())
                scaler.scale(nn.functional.cross_entropy(model(torch.tensor(samples)), targets[samples])).backward()
            assert not job or step.commit()
            scaler.step(optimizer)
            scaler.update()
            assert unused.grad is None and model[0].weight.grad.is_sparse
            gradients.append([parameter.grad.to_dense().clone() for parameter in model.parameters()])
            optimizer.zero_grad()
        return gradients, dict(model.state_dict()), scaler.state_dict()

    assert_same(run(3, lambda rank: (start_device(rank), train(True))[1]), [train(False)] * 3, 1e-6)
