"""The bits of exact mode's gradients, with uneven weights.

The gradients are given and not computed, so all arithmetic is Reknit's own, and is the same on every machine.
"""

import hashlib

import torch
from harness import run

import reknit

#: A small parameter, one that is large enough for a kernel of its own, and one that is summed in a wider dtype.
FORMS = [(7, torch.float32), (1 << 15, torch.float64), (33, torch.bfloat16)]


def _gradient(size, dtype, step, sample):
    """Whole numbers over 997, which rounds."""
    return (((torch.arange(size) * 7919 + step * 104729 + sample * 1299709) % 2003 - 1001).double() / 997).to(dtype)


def _train(start, rank):
    start(rank)
    parameters = [torch.zeros(size, dtype=dtype, requires_grad=True) for size, dtype in FORMS]
    job, digests = reknit.join({"parameters": parameters}), []
    for step in job.steps(61, global_batch=22, micro_batch=2, epochs=1, shuffle=False, exact=True):
        for sample, *_ in step:
            for parameter, form in zip(parameters, FORMS, strict=True):
                parameter.grad = _gradient(*form, step.index, sample)
            step.weight(torch.tensor(sample * 13 % 7 * 1.7, dtype=torch.float64))
        assert step.commit()
        for parameter in parameters:
            digests.append(hashlib.sha256(parameter.grad.view(torch.uint8).numpy()).hexdigest()[:16])
            parameter.grad = None
    return digests


def describe(workers=1, start=lambda _: None):
    """For each worker, a digest of each gradient of each step. Each worker first calls `start` with its rank."""
    return run(workers, lambda rank: _train(start, rank))
