"""The `torch.distributed` backend on the fake GPU, whose streams keep a record of how they were ordered."""

import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from fake_gpu import on_host
from harness import assert_same, outcomes
from test_backend import fsdp, model, train
from torch import nn

import reknit


@pytest.fixture
def on_gpus(ranks, double):
    """What `program(rank, cuda)` returns on each rank."""

    def run(count, program):
        def main(rank):
            outcome = program(rank, double.install(rank))
            dist.destroy_process_group()
            return outcome

        return outcomes(ranks(count, main))

    return run


def test_wait_orders_the_current_stream_and_does_not_block_the_host(on_gpus):
    def program(rank, cuda):
        caller, waiter = cuda.new_stream(rank), cuda.new_stream(rank)
        cuda.is_busy, x = True, torch.full((5,), rank + 1.0)
        with cuda.using(caller):
            work = dist.all_reduce(x, async_op=True)
        with cuda.using(waiter):
            assert work.wait()
        (end,) = waiter.awaited
        assert [event.stream for event in end.after] == [caller]
        assert end.stream not in (caller, waiter) and caller.awaited == []
        assert cuda.synchronized == [] and cuda.downloads == 0 and not work.is_completed()
        with pytest.raises(reknit.Error, match="has not finished within"):
            work.wait(timedelta(milliseconds=5))
        cuda.is_busy = False
        assert work.is_completed() and work.wait(timedelta(seconds=200))
        return x.tolist()

    assert on_gpus(2, program) == [[3] * 5] * 2


def test_a_blocking_call_runs_on_the_callers_stream_and_only_a_barrier_waits_for_the_device(on_gpus):
    def program(rank, cuda):
        stream = cuda.current_stream(rank)
        dist.all_reduce(x := torch.ones(3))
        dist.all_reduce(y := on_host(torch.ones(3)), async_op=True).wait()
        assert (stream.awaited, cuda.synchronized) == ([], [])
        dist.barrier()
        assert cuda.synchronized == [stream]
        return x.tolist(), y.tolist()

    assert on_gpus(2, program) == [([2] * 3, [2] * 3)] * 2


def test_a_future_knows_its_gpu_and_orders_the_stream_of_its_callback(on_gpus):
    def program(rank, cuda):
        future = dist.all_reduce(torch.ones(3), async_op=True).get_future()
        (x,) = future.wait()
        (callback_stream,) = cuda.callback_streams
        (end,) = callback_stream.awaited
        assert [event.stream for event in end.after] == [cuda.current_stream(rank)]
        return x.tolist()

    assert on_gpus(2, program) == [[2] * 3] * 2


@pytest.mark.parametrize("release", ["a wait on the caller's stream", "the end of the work"])
def test_a_stand_in_is_kept_until_the_callers_stream_may_reuse_its_memory(release, on_gpus, monkeypatch):
    def program(rank, cuda):
        stand_ins, writable = weakref.WeakSet(), reknit._arrays.torch_tensors.writable
        monkeypatch.setattr(
            "reknit._arrays.torch_tensors.writable", lambda out: stand_ins.add(copy := writable(out)) or copy
        )
        cuda.is_busy, lazy = True, torch.full((3,), 1j).conj()
        work = dist.group.WORLD.allreduce([lazy])
        with cuda.using(cuda.new_stream(rank)):
            work.wait()
        monkeypatch.undo()
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        assert len(stand_ins) == 1
        if release == "the end of the work":
            cuda.is_busy = False
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        else:
            work.wait()
        assert len(stand_ins) == 0
        return lazy.tolist()

    assert on_gpus(2, program) == [[-2j] * 3] * 2


def test_a_barrier_leaves_alone_a_gpu_that_is_current_only_because_none_was_set(on_gpus):
    def program(rank, cuda):
        cuda.current_gpu = lambda: 0
        dist.barrier()
        waits = len(cuda.synchronized)
        dist.group.WORLD.barrier(named(rank)).wait()
        return waits, len(cuda.synchronized)

    def named(gpu):
        options = dist.BarrierOptions()
        options.device_ids = [gpu]
        return options

    assert on_gpus(2, program) == [(1, 2), (0, 1)]


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fsdp])
def test_ddp_and_fsdp2_equal_one_process(on_gpus, wrap):
    data = torch.linspace(-2, 2, 4 * 6 * 5).sin().view(4, 6, 5)
    results = on_gpus(3, lambda rank, _: train(wrap(model()), data[:, rank::3]))
    assert_same(results, [train(model(), data)] * 3, 1e-6)


def test_rooted_bitwise_sparse_and_pairwise_calls(on_gpus):
    def program(rank, cuda):
        own, parts = torch.tensor([rank + 1]), [torch.zeros(1, dtype=torch.int64) for _ in range(3)]
        dist.gather(own, parts if rank == 0 else None, 0, async_op=True).wait()
        assert len(cuda.current_stream(rank).awaited) == 1
        assert rank or torch.cat(parts).tolist() == [1, 2, 3]
        dist.all_reduce(bits := torch.tensor([1 << rank | 8]), dist.ReduceOp.BXOR, async_op=True).wait()
        dist.all_reduce(sparse := torch.eye(3)[rank].to_sparse())
        got = torch.zeros_like(own)
        for work in [dist.isend(own, (rank + 1) % 3), dist.irecv(got, (rank + 2) % 3 if rank else None)]:
            work.wait()
        return bits.item(), sparse.to_dense().tolist(), got.item()

    assert on_gpus(3, program) == [(15, [1, 1, 1], sender) for sender in (3, 1, 2)]
