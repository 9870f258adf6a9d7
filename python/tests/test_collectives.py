"""Groups, with every kind of array."""

import collections
import contextlib
import os
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from harness import assert_same, die, outcomes, run

import reknit
from reknit._group.lane import Lane, sum_in_place_tracked


def on(count):
    """Makes a test of a program that takes its rank and the job."""

    def decorate(program):
        return lambda: run(count, lambda rank: program(rank, reknit.join())) and None

    return decorate


def marked(rank, *shape):
    return torch.arange(float(np.prod(shape))).reshape(shape) + 1000 * rank


@on(4)
def test_ragged_gather_in_a_subgroup(rank, job):
    group = job.group("three", members=["w3", "w1", "w2"])
    if rank == 0:
        assert (group.rank, group.is_member, group.members) == (None, False, ["w1", "w2", "w3"])
        calls = [group.all_gather, group.all_reduce, group.reduce_scatter, group.broadcast, group.all_to_all]
        assert [call(object()) for call in calls] + [group.declare("x", None), group.barrier()] == [None] * 7
    job.world.barrier()
    if rank:
        expected = [marked(r, r + 1, r + 2, r + 3) for r in (1, 2, 3)]
        for options in [{}, {"shapes": [x.shape for x in expected]}, {"name": "x"}]:
            gathered = group.all_gather(expected[rank - 1], **options)
            assert_same(list(gathered), expected)
            assert gathered.members == ["w1", "w2", "w3"]


@on(2)
def test_every_dtype_travels_and_comes_back_as_the_callers_kind(rank, job):
    names = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint64 bool complex64 complex128"
    for dtype in [*names.split(), "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]:
        for shape in [(), (0, 2), (2, 3), (50_000,)]:
            x = (marked(0, *shape) % 7).to(getattr(torch, dtype))
            got = job.world.all_gather(x)[1 - rank]
            assert (got.dtype, got.shape) == (x.dtype, x.shape)
            assert got.reshape(-1).view(torch.uint8).equal(x.reshape(-1).view(torch.uint8))
            if dtype in names.split():
                mixed = x if rank else x.numpy()
                assert_same(job.world.all_gather(mixed)[1 - rank], mixed)
                assert_same(job.world.all_reduce(x.numpy()), np.asarray(x.numpy() + x.numpy()))
    for odd in [np.array(["a", "bcd"]), np.array(["2020-01-02"], "M8[D]"), np.zeros(2, [("a", "i2"), ("b", "f4", 2)])]:
        assert_same(job.world.all_gather(odd)[1 - rank], odd)
    assert_same(job.world.all_reduce(np.array([1, 2], ">i4")), np.array([2, 4], "i4"))
    assert_same([job.world.all_reduce(x) for x in (2, 0.5, np.float32(1))], [4, 1.0, np.float32(2)])


@on(2)
def test_views_that_are_lazy_or_strided_and_tensors_that_need_gradients(rank, job):
    x, z = marked(1, 4, 6), torch.complex(marked(0, 3), marked(1, 3))
    views = [x.t(), x[1:, ::2], x[0].expand(3, 6), z.conj(), z.conj().imag, torch._efficientzerotensor(3)]
    views += [
        torch.nn.Parameter(x),
        torch.nn.Parameter(x) * 2,
        marked(0, 2, 3, 4, 5).to(memory_format=torch.channels_last),
    ]
    for view in views:
        values = torch.zeros(view.shape, dtype=view.dtype) if view._is_zerotensor() else torch.tensor(view.tolist())
        assert_same(job.world.all_gather(view)[1 - rank], values)
        assert_same(job.world.all_reduce(view), 2 * values)
    array = np.arange(24.0).reshape(4, 6)
    unaligned = np.frombuffer(bytes(1) + array.tobytes(), offset=1)
    for view in [array[::-1, ::-2], array.T, np.broadcast_to(array[0], (2, 6)), unaligned]:
        assert_same(job.world.all_reduce(view), 2 * np.array(view, order="C"))


@on(2)
def test_sparse_and_mkldnn_tensors(rank, job):
    warnings.simplefilter("ignore")
    dense = [torch.tensor([[0.0, 1], [0, 2]]), torch.tensor([[3.0, 0], [0, 4]])]
    forms = [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc, torch.Tensor.to_mkldnn]
    for form in [*forms, lambda x: x.to_sparse_bsr((1, 2)), lambda x: x.to_sparse(1)]:
        x = form(dense[rank])
        results = [job.world.all_gather({"x": x})[1]["x"], job.world.broadcast(x, 1), job.world.all_reduce(x)]
        results += [job.world.all_reduce(x, "max"), job.world.all_reduce(x, out=form(dense[0]))]
        assert {result.layout for result in results} == {x.layout}
        expected = [dense[1], dense[1], dense[0] + dense[1], dense[0].maximum(dense[1]), dense[0] + dense[1]]
        assert_same([result.to_dense() for result in results], expected)
        assert_same(job.world.all_reduce(x if rank else dense[0]).to_dense(), dense[0] + dense[1])
        assert_same(job.world.all_gather(x, concat=0), torch.cat(dense))


@on(3)
def test_structures_keep_their_keys_and_kinds_or_are_joined(rank, job):
    def own(r):
        extras = (np.arange(r), "text", None, 2**70, 0.5, True, b"\xff", np.int16(r))
        return {"boxes": [marked(r, n, 4) for n in range(r)], 7: extras, f"only {r}": {}}

    assert_same(list(job.world.all_gather(own(rank))), [own(r) for r in range(3)])
    assert_same(job.world.broadcast(own(1) if rank == 1 else None, src=1), own(1))
    held = collections.defaultdict(list, {label: marked(rank, 3, rank + 1) for label in range(rank)})
    expected = {0: torch.cat([marked(1, 3, 2), marked(2, 3, 3)], -1), 1: marked(2, 3, 3)}
    assert_same(job.world.all_gather(held, concat=-1), expected)
    assert_same(job.world.all_gather({"count": rank}, concat=0), {"count": np.arange(3)})


@on(2)
def test_outputs_may_be_strided_or_alias_the_inputs(rank, job):
    def check():
        chunks = [torch.tensor([0, 1]) + 4 * rank, torch.tensor([2, 3]) + 4 * rank]
        assert job.world.reduce_scatter(chunks, out=chunks[0]) is chunks[0]
        assert chunks[0].tolist() == [[4, 6], [8, 10]][rank]
        assert job.world.reduce_scatter(np.arange(4) + rank).tolist() == [[1, 3], [5, 7]][rank]
        for x in [marked(1, 300, 200), marked(1, 200, 300).t(), torch.nn.Parameter(marked(1, 2)), np.ones((3, 2)).T]:
            twice, before = 2 * x[:].copy() if isinstance(x, np.ndarray) else 2 * x.detach(), x * 1
            job.world.all_reduce(x)
            assert (x == before).all()
            assert job.world.all_reduce(x, out=x) is x and (x == twice).all()
        table = torch.zeros(2, 40_000)
        table[rank] = rank + 1
        job.world.all_gather(table[rank], out=table)
        assert table.sum(1).tolist() == [40_000, 80_000]
        columns = torch.zeros(3, 2)
        job.world.all_gather(marked(rank, 3), out=list(columns.t()))
        assert_same(columns, torch.stack([marked(0, 3), marked(1, 3)], 1))

    check()
    for step in job.steps(steps=1):
        check()
        assert step.commit()


@on(3)
def test_the_other_collectives_and_handles(rank, job):
    world, x = job.world, marked(rank, rank + 1)
    handles = [world.all_reduce(np.ones(100_000) * scale, async_op=True) for scale in (1, 2)]
    sending = world.send({"from": x}, (rank + 1) % 3, async_op=True)
    assert_same(world.recv((rank + 2) % 3), {"from": marked((rank + 2) % 3, (rank + 2) % 3 + 1)})
    assert [handle.wait()[0] for handle in reversed(handles)] == [6, 3] and sending.wait() is None
    assert handles[0].is_completed() and handles[0].wait() is handles[0].wait()
    assert world.reduce(rank, dst=1, op="max") == (2 if rank == 1 else None)
    gathered = world.gather(x, dst=2)
    assert (gathered and [len(part) for part in gathered]) == ([1, 2, 3] if rank == 2 else None)
    assert_same(world.scatter([marked(r, r) for r in range(3)] if rank == 0 else None), marked(rank, rank))
    assert_same(list(world.all_to_all([marked(rank, to) for to in range(3)])), [marked(r, rank) for r in range(3)])


@on(2)
def test_mistakes_raise_on_every_member_and_leave_the_group_usable(rank, job):
    world, x, cyclic = job.world, torch.ones(2), []
    cyclic.append(cyclic)
    mistakes = {
        "w0 called all_gather.. with bf16; w1 .* f32": lambda: world.all_gather(x if rank else x.bfloat16()),
        r"w0 called barrier\(\); w1 called broadcast": lambda: world.broadcast(x) if rank else world.barrier(),
        "w1 called all_gather with unusable .*a set cannot be sent": lambda: world.all_gather({1} if rank else x),
        "op must be sum": lambda: world.all_reduce(x, "mean"),
        "nested deeper": lambda: world.all_gather(cyclic),
        "read-only": lambda: world.all_reduce(np.ones(2), out=np.broadcast_to(np.ones(2), 2)),
        "is on meta": lambda: world.all_reduce(x.to("meta"), async_op=True),
        "there is no rank 2": lambda: world.broadcast(x, src=2),
        "Python objects": lambda: world.all_gather(np.array([object()])),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(reknit.MismatchError, match=message):
            mistake()
        assert world.all_reduce(1) == 2


@on(2)
def test_declared_shapes_need_no_exchange(rank, job):
    x = marked(rank, rank + 1, 3)
    job.world.declare("boxes", x)
    for step in job.steps(steps=2):
        assert [len(part) for part in job.world.all_gather(x, name="boxes")] == [1, 2]
        step.commit()
    assert job.shape_exchanges == 0


def test_groups_by_label(cluster):
    def program(rank):
        gathered = reknit.join().group("zone", where={"zone": 1}).all_gather(rank)
        return gathered and (gathered, gathered.members)

    workers = [cluster.fork(rank, program, 3, LABEL=f"zone={min(rank, 1)}") for rank in range(3)]
    assert outcomes(workers) == [None, ([1, 2], ["w1", "w2"]), ([1, 2], ["w1", "w2"])]


def test_a_death_is_retried_outside_a_step_and_aborts_inside(cluster):
    def program(rank):
        job, log = reknit.join(), []
        job.world.barrier()
        if rank == 0:
            die()
        with pytest.raises(reknit.MemberLost, match="w0"):
            job.world.broadcast(np.ones(1), src=0)
        assert job.world.all_gather(rank).members == job.world.members == ["w1", "w2", "w3"]
        for step in job.steps(steps=2):
            total = None
            if (rank, step.index) == (2, 1):
                die()
            with step:
                total = job.world.all_reduce(rank)
            log.append((step.index, total, step.commit()))
        return [entry for entry in log if entry[0] == 1]

    workers = cluster.founders(4, program)
    assert outcomes(workers[1::2]) == [[(1, None, False), (1, 4, True)]] * 2


@on(2)
def test_a_wait_releases_the_gil(rank, job):
    if rank == 0:
        # This thread can make its call only while the main one is waiting in the barrier.
        other = job.group("other")
        threading.Thread(target=lambda: (time.sleep(0.05), other.barrier())).start()
    else:
        job.group("other").barrier()
    job.world.barrier()
    assert job.world.all_reduce(1) == 2


def test_a_tracked_sum_says_which_bytes_hold_the_result_when_a_member_dies(cluster):
    def program(rank):
        job = reknit.join()
        lane = Lane(job.world._native)
        for step in job.steps(steps=1):
            if job.world.size == 3:
                for length in (3, 100_000):
                    x = np.full(length, 1 << rank, np.float32)
                    call, finished = sum_in_place_tracked(x)
                    assert finished() == []
                    lane.perform(call)
                    assert finished() == [(0, x.nbytes)] and (x == 7).all()
                x, expected = (np.full(20_000_000, 1 << rank, np.float32) for _ in range(2))
                call, finished = sum_in_place_tracked(x)
                started = lane.start(call)
                while rank == 2:
                    if x[0] == 7:
                        die()
                with contextlib.suppress(reknit.StepAborted):
                    started.wait()
                for start, end in finished():
                    expected[start // 4 : end // 4] = 7
            step.commit()
        return np.array_equal(x, expected), rank == 1 or bool(x[0] == 7)

    assert outcomes(cluster.founders(3, program)[:2]) == [(True, True)] * 2


@pytest.mark.parametrize("victim", [0, 3, 5])
def test_survivors_of_a_kill_in_a_sum_across_hosts_have_terms_or_results_and_go_on(cluster, victim):
    def program(rank):
        # Without shared memory, workers are on one host if they have one address.
        os.environ.update(REKNIT_TRANSPORT="tcp", REKNIT_ADVERTISE=f"127.0.0.{1 + rank % 3}")
        job, log = reknit.join(), []
        for step in job.steps(steps=1):
            x, expected = (np.full(12_000_000, 1 << rank, np.float32) for _ in range(2))
            total = sum(1 << int(name[1:]) for name in job.world.members)
            call, finished = sum_in_place_tracked(x)
            started = Lane(job.world._native).start(call)
            while rank == victim:
                if x[1_000_000] == total:
                    die()
            with contextlib.suppress(reknit.StepAborted):
                started.wait()
            for start, end in finished():
                expected[start // 4 : end // 4] = total
            log.append((np.array_equal(x, expected), step.commit()))
        return log, np.unique(x).tolist()

    survivors = [worker for rank, worker in enumerate(cluster.founders(6, program)) if rank != victim]
    assert outcomes(survivors) == [([(True, False), (True, True)], [63 - (1 << victim)])] * 5
