"""Times beside torch's own backend: NCCL on GPUs, and Gloo on the CPU."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

from reknit.gpu_check import cuda
from reknit.gpu_check.parts import Part
from reknit.gpu_check.table import Finding, Verdict
from reknit.gpu_check.training import network
from reknit.gpu_check.worker import job, report, state

#: Takes so many steps, and yields after each.
_Steps = Callable[[int], Iterator[None]]
#: Steps at the start of each turn that are not timed, since a loop sets itself up in them.
_WARM_UP = 3
_MOST_RATIO = 1.03


@functools.cache
def start_peer() -> str:
    job()
    dist.init_process_group("nccl" if cuda.on_gpu() else "gloo")
    return f"torch's {dist.get_backend()}"


def _mean_time(steps: _Steps, count: int) -> float:
    """The last step, which ends the loop, is not timed either."""
    marks = []
    for done, _ in enumerate(steps(_WARM_UP + count + 1), 1):
        if done in (_WARM_UP, _WARM_UP + count):
            cuda.module().synchronize()
            marks.append(time.perf_counter())
    # Two communicators whose kernels run at once could deadlock.
    cuda.module().synchronize()
    job().world.barrier()
    seconds = (marks[1] - marks[0]) / count
    report(seconds=seconds)
    return seconds


def _compare(own: _Steps, peer: _Steps, count: int, describe: Callable[[float], str]) -> Finding:
    """The systems take turns. A turn's time is the slowest worker's, and the ratio is the median over the turns."""
    turns = [[_mean_time(own, count), _mean_time(peer, count)] for _ in range(5 if cuda.is_exclusive() else 3)]
    turns = [[job().world.all_reduce(seconds, "max") for seconds in turn] for turn in turns]
    ours, theirs = (describe(statistics.median(times)) for times in zip(*turns, strict=True))
    ratios = sorted(mine / other for mine, other in turns)
    ratio = statistics.median(ratios)
    detail = f"{ours}; {start_peer()} {theirs}; time over the peer's {ratio:.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    shared = "; the workers share a GPU" if cuda.on_gpu() and not cuda.is_exclusive() else ""
    return Finding(Verdict.OK if ratio <= _MOST_RATIO else Verdict.MISSED, f"{detail}, target {_MOST_RATIO}{shared}")


def all_reduce() -> Finding:
    """The rate is the tensor's size over a call's time, which for Reknit includes a share of the step's commit."""
    start_peer()
    elements, calls = (1 << 26, 20) if cuda.is_exclusive() else (1 << 20, 2)
    x = torch.zeros(elements, device=job().device)

    def own(count: int) -> Iterator[None]:
        for step in job().steps(steps=count):
            for _ in range(calls):
                job().world.all_reduce(x, out=x)
            assert step.commit(), "the step was aborted"
            yield

    def peer(count: int) -> Iterator[None]:
        for _ in range(count):
            for _ in range(calls):
                dist.all_reduce(x)
            yield

    return _compare(own, peer, 3, lambda seconds: f"{calls * x.nbytes / seconds / 1e9:.2f} GB/s")


def training_step() -> Finding:
    """Both systems must end with the same weights."""
    start_peer()
    size, (width, samples, steps) = job().world.size, (2048, 8192, 10) if cuda.is_exclusive() else (128, 16, 5)
    model = state["model"] = network(width)
    first = nn.utils.parameters_to_vector(model.parameters()).detach()
    twin = nn.parallel.DistributedDataParallel(copy.deepcopy(model), gradient_as_bucket_view=True)
    # DDP gives each rank one of these. Reknit moves a slow worker's to another.
    batches = [torch.randn(samples, width, device=job().device) + number for number in range(size)]
    batch = batches[dist.get_rank()]
    optimizer, twins_optimizer = (torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, twin))

    def own(count: int) -> Iterator[None]:
        for step in job().steps(size, global_batch=size, micro_batch=1, steps=count):
            for (number,) in step:
                (model(batches[number]) - 1).square().mean().backward()
            assert step.commit(), "the step was aborted"
            optimizer.step()
            optimizer.zero_grad()
            yield

    def ddp(count: int) -> Iterator[None]:
        for _ in range(count):
            (twin(batch) - 1).square().mean().backward()
            twins_optimizer.step()
            twins_optimizer.zero_grad()
            yield

    finding = _compare(own, ddp, steps, lambda seconds: f"{1e3 * seconds:.2f} ms")
    ours, theirs = (nn.utils.parameters_to_vector(one.parameters()).detach() for one in (model, twin))
    if not (error := float((ours - theirs).norm() / (theirs - first).norm())) <= 1e-2:
        return Finding(
            Verdict.FAILED, f"the weights differ from DDP's by {error:.1e} of their change; {finding.detail}"
        )
    return finding


PARTS = [Part(all_reduce, "all-reduce"), Part(training_step, "training step")]
