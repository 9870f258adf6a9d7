"""How the `torch.distributed` backend orders its work with the caller's streams."""

import functools

import torch
import torch.distributed as dist
from torch import nn

import reknit.torch  # noqa: F401
from reknit.gpu_check import cuda
from reknit.gpu_check.parts import Part
from reknit.gpu_check.table import Finding, Verdict, expect

_WIDTH = 1 << 18


@functools.cache
def _start() -> None:
    cuda.module().set_device(cuda.device())
    dist.init_process_group("reknit")


def backend_wait() -> Finding:
    """The input is written late on one stream, and the result is waited for and read on another."""
    _start()
    api, device = cuda.module(), cuda.device()
    size, reader = dist.get_world_size(), api.Stream()
    x, seen = torch.zeros(1 << 20, device=device), torch.zeros(1 << 20, device=device)
    # The first round makes the communicator and loads the kernels, which may block the host.
    for value, delay in ((1, 0), (2, 2)):
        cuda.occupy_stream(delay)
        x.fill_(value)
        written = api.Event()
        written.record()
        work = dist.all_reduce(x, async_op=True)
        assert work is not None
        with api.stream(reader):
            work.wait()
            blocked = written.query()
            seen.copy_(x)
        api.synchronize()
        if not (seen == value * size).all():
            return Finding(Verdict.FAILED, "a stream that had called wait() did not see the result")
    when = "only after the input was written" if blocked else "at once, and the stream saw the result"
    return cuda.expect_on_gpu(not blocked, f"wait() returned {when}")


class _WeightedSum(nn.Module):
    """The gradient of each parameter is the input."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(_WIDTH) for _ in range(6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([(weight * x).sum() for weight in self.weights]).sum()


def ddp_gradients() -> Finding:
    """DDP orders its streams through the backend's futures."""
    _start()
    torch.manual_seed(0)
    size, device = dist.get_world_size(), cuda.device()
    model = _WeightedSum().to(device)
    wrapped, wrong = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), []
    for index in range(4):
        terms = torch.randn(size, _WIDTH).to(device)
        model.zero_grad()
        loss = wrapped(terms[dist.get_rank()])
        cuda.occupy_stream(0.1)
        loss.backward()
        mean = terms.mean(0)
        if not all(one.grad is not None and one.grad.allclose(mean, atol=1e-4) for one in model.parameters()):
            wrong.append(index)
    return expect(not wrong, f"wrong gradients in the steps {wrong}" if wrong else "DDP's gradients are the mean")


PARTS = [Part(backend_wait, "wait()"), Part(ddp_gradients, "DDP")]
