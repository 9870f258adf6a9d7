"""Whose memory Reknit uses, how much of it, and on which GPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from reknit.gpu_check import cuda
from reknit.gpu_check.launch import Trial
from reknit.gpu_check.parts import Part
from reknit.gpu_check.table import Finding, Verdict, expect
from reknit.gpu_check.worker import die, job, state

_MIB = 1 << 20
_MOST_STAGING = 256 * _MIB


def results_are_counted() -> Finding:
    world, x = job().world, torch.ones(_MIB, device=job().device)
    before = cuda.allocated()
    results = [world.all_reduce(x), *world.all_gather(x)]
    for step in job().steps(steps=1):
        results += [world.all_reduce(x), *world.all_gather(x)]
        assert step.commit(), "the step was aborted"
    size, grown = sum(result.nbytes for result in results), cuda.allocated() - before
    return cuda.expect_on_gpu(grown >= size, f"{size // _MIB} MiB of results; memory_allocated grew {grown // _MIB}")


def gather_with_a_full_cache() -> Finding:
    """The result is twice as large as what the driver has left."""
    world, spare = job().world, (256 if cuda.on_gpu() else 1) * _MIB
    x = torch.full((2 * spare // world.size,), world.rank or 0, dtype=torch.uint8, device=job().device)

    def gathers_right() -> bool:
        return all(bool((part == rank).all()) for rank, part in enumerate(world.all_gather(x)))

    # NCCL's buffers and the kernels take the driver's memory at their first use.
    right = gathers_right()
    cuda.module().synchronize()
    cuda.empty_cache()
    world.barrier()
    cached = max(cuda.free_bytes() - spare, 0) // cuda.sharers()
    world.barrier()
    torch.empty(cached, dtype=torch.uint8, device=job().device)
    world.barrier()
    left = cuda.free_bytes()
    # The gather may empty a cache, which a worker on the same GPU must not see before it has looked.
    world.barrier()
    right &= gathers_right()
    cuda.empty_cache()
    if not right:
        return Finding(Verdict.FAILED, "the result was wrong")
    detail = f"a result of {2 * spare // _MIB} MiB, with {left // _MIB} MiB free outside the cache"
    return cuda.expect_on_gpu(left < 2 * spare, detail)


def record_stream_is_obeyed() -> Finding:
    """A result is dropped while another stream has yet to read it, and its memory is then asked for again."""
    world, api = job().world, cuda.module()
    ones, zeros, seen = (torch.full((_MIB // 4,), value, device=job().device) for value in (1.0, 0.0, 0.0))
    # The first round loads the kernels, which may block the host. The driver has a few queues for all streams, so a
    # reader may hold up the all-reduce by chance, and then another is tried.
    for delay in (0, 2, 2, 2):
        reader, read = api.Stream(), api.Event()
        result = world.all_reduce(ones)
        reader.wait_stream(api.current_stream())
        with api.stream(reader):
            cuda.occupy_stream(delay)
            seen.copy_(result)
            read.record()
        cuda.record_stream(result, reader)
        del result
        later = [world.all_reduce(zeros), *(torch.zeros_like(zeros) for _ in range(8))]
        too_late = read.query()
        api.synchronize()
        del later
        if world.all_reduce(not (seen == world.size).all(), "max"):
            return Finding(Verdict.FAILED, "a result was overwritten before the other stream had read it")
        if delay and not world.all_reduce(too_late, "max"):
            return Finding(Verdict.OK, "a dropped result lasted until the other stream had read it")
    return cuda.expect_on_gpu(False, "nothing was shown: the next all-reduce waited for an unrelated stream")


ALLOCATOR = [
    Part(results_are_counted, "results"),
    Part(record_stream_is_obeyed, "record_stream"),
    Part(gather_with_a_full_cache, "full cache"),
]


def _large_state() -> Iterator[Tensor]:
    """1 GiB on a GPU. One tensor is larger than the staging may be, and no size is a multiple of 16 bytes."""
    device, unit = job().device, _MIB if cuda.on_gpu() else _MIB // 64
    generator = torch.Generator(device).manual_seed(0)
    for size in (512, *[64] * 8):
        yield torch.rand(size * unit // 4 + 1, generator=generator, device=device)


def _is_victim() -> bool:
    """Whether this is the first life of the worker that dies. Ask before the loop, when a joiner has no rank."""
    return job().worker == "w0" and job().world.rank is not None


def hand_over_a_large_state() -> dict[str, Any]:
    joined, is_victim = job().world.rank is None, _is_victim()
    model = state["model"] = nn.ParameterList(part.zero_() if joined else part for part in _large_state())
    model.requires_grad_(False)
    cuda.reset_peak()
    before = cuda.allocated()
    for step in job().steps(steps=4):
        if step.index == 1 and is_victim:
            die()
        if step.commit() and step.index == 0:
            # The founders' own copy of the state is over.
            cuda.reset_peak()
    extra = cuda.peak() - before
    right = all(own.equal(part) for own, part in zip(model, _large_state(), strict=True))
    return {"joined": joined, "extra": extra, "right": right}


def joiner(trial: Trial) -> Iterator[Finding]:
    results = trial.launch(hand_over_a_large_state, restart=True).results()
    taken, given = (max(one["extra"] for one in results if one["joined"] == side) for side in (True, False))
    if not all(result["right"] for result in results):
        yield Finding(Verdict.FAILED, "the state arrived wrong")
    elif trial.machine.device == "cpu":
        yield Finding(Verdict.NOT_APPLICABLE, "the state arrived, and only a GPU's memory is measured")
    else:
        peaks = f"{taken / _MIB:.0f} MiB more on the joiner, and {given / _MIB:.0f} on a sender"
        # torch rounds each block up, and a step needs a few small ones of its own.
        yield expect(max(taken, given) <= _MOST_STAGING + 4 * _MIB, f"1 GiB of state took {peaks}; at most 256")


def list_contexts() -> dict[str, Any]:
    """Through a kill and a join. A context lasts, so one that was made at any time is still there at the end."""
    world, is_victim = job().world, _is_victim()
    x = state["x"] = torch.ones(_MIB, device=job().device)
    for step in job().steps(steps=6):
        with step:
            if step.index == 2 and is_victim:
                die()
            world.all_reduce(x)
            job().group("some", members=["w0", "w1"]).all_gather(x)
        step.commit()
    return {"worker": job().worker, "own": job().device.index, "contexts": cuda.contexts()}


def other_gpus(trial: Trial) -> Iterator[Finding]:
    if trial.machine.device == "cuda:0":
        yield Finding(Verdict.NOT_APPLICABLE, "there is only one GPU")
        return
    results = trial.launch(list_contexts, restart=True).results()
    odd = [f"{one['worker']} has contexts on {one['contexts']}" for one in results if one["contexts"] != [one["own"]]]
    if trial.machine.device == "cpu":
        yield Finding(Verdict.NOT_APPLICABLE, "it ran, and only a GPU can show this")
    else:
        yield expect(not odd, "; ".join(odd) or "after a kill and a join, each worker has a context only on its GPU")
