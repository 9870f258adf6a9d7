"""A state on the fake GPU, on its way to a joiner."""

import multiprocessing

import pytest
import torch
from harness import PATIENCE, assert_same, eventually, outcomes

import reknit
from reknit._state.loans import checksums

MIB = 1 << 20


def weights(mebibytes, seed):
    """Frozen parameters of odd sizes, of which one is not aligned."""
    generator = torch.Generator().manual_seed(seed)
    large = torch.arange(mebibytes * MIB // 4 + 1, dtype=torch.int32).add_(seed)
    tensors = {"large": large, "odd": torch.randn(1002, generator=generator).half()[1:], "none": torch.ones(0)}
    return torch.nn.ParameterDict({name: torch.nn.Parameter(x, requires_grad=False) for name, x in tensors.items()})


def allocated(cuda):
    return sum(storage.nbytes() for storage, _ in cuda.allocations)


def until_joined(job, size):
    for step in job.steps(steps=10**9):
        is_last = job.world.size == size
        if step.commit() and is_last:
            return


@pytest.mark.parametrize(("mebibytes", "staged"), [(70, range(27 * MIB, 44 * MIB)), (400, range(MIB))])
def test_a_joiner_receives_in_place_and_a_sender_copies_only_a_small_share(cluster, double, mebibytes, staged):
    def program(rank):
        cuda, model = double.install(rank), weights(mebibytes, rank)
        job = reknit.join(state={"model": model})
        for step in job.steps(steps=1):
            step.commit()
        before = allocated(cuda)
        until_joined(job, 3)
        assert all(torch.equal(model[name], x) for name, x in weights(mebibytes, 0).items())
        return allocated(cuda) - before

    founders = cluster.founders(2, program)
    eventually(lambda: cluster.job().get("step", 0) > 2)
    *sent, received = outcomes([*founders, cluster.fork(2, program)])
    assert all(one in staged for one in sent) and received < MIB, (sent, received)


def test_a_holder_computes_while_it_sends_a_share_that_is_too_large_to_copy(cluster, double):
    computes = multiprocessing.get_context("fork").Event()

    def program(rank):
        cuda, model = double.install(rank), weights(200, rank)
        kept, new_storage = {"x": torch.arange(7.0)} if rank == 0 else {}, cuda.new_storage

        def hold_up_the_transfer(gpu, nbytes):
            assert nbytes != 28 or computes.wait(PATIENCE)
            return new_storage(gpu, nbytes)

        cuda.new_storage, attempts = hold_up_the_transfer, 0
        job = reknit.join({"model": model, "kept": kept}, warm_up=False)
        for step in job.steps(steps=10**9):
            if job.world.size == 2:
                computes.set()
                attempts += 1
            if step.commit() and attempts:
                return attempts, kept["x"].tolist(), torch.equal(model["large"], weights(200, 0)["large"])

    founder = cluster.fork(0, program)
    eventually(lambda: cluster.job().get("step", 0) > 2)
    assert outcomes([founder, cluster.fork(1, program)]) == [(1, list(range(7)), True)] * 2


@pytest.mark.parametrize(
    "write", [lambda x: x[:, 1].neg_(), lambda x: x[:, 1].mul_(2), lambda x: x.copy_(x.roll(1, 0))]
)
def test_the_checksum_of_a_lent_tensor_shows_writes_that_would_cancel_in_one_sum(write):
    x = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    before, not_aligned = checksums({"x": x}), torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    assert checksums({"x": not_aligned}) == before
    write(x)
    assert checksums({"x": x}) != before


def test_a_step_that_writes_a_lent_tensor_costs_an_attempt_and_no_wrong_bits(cluster, double):
    def program(rank):
        double.install(rank)
        table, log = torch.nn.Parameter(torch.zeros(50 * MIB + 1), requires_grad=False), []
        job, attempts = reknit.join({"table": table, "log": log}, warm_up=False), 0
        for step in job.steps(steps=10**9):
            # The joiner does this too, so it must not get the tensor with it.
            element, attempts = table.data[-2].add_(1), attempts + (job.world.size == 2)
            if not step.commit():
                element.sub_(1)
                continue
            log.append(0)
            if job.world.size == 2:
                return table.sum().item() - len(log), attempts

    founder = cluster.fork(0, program)
    eventually(lambda: cluster.job().get("step", 0) > 2)
    assert outcomes([founder, cluster.fork(1, program)]) == [(0, 2), (0, 1)]


def test_a_joiner_keeps_the_optimizer_state_that_it_receives_without_a_copy(cluster, double):
    def program(rank):
        cuda, model = double.install(rank), torch.nn.Linear(30, 20)
        optimizer = torch.optim.Adam(model.parameters())
        if rank == 0:
            model(torch.ones(30)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        until_joined(reknit.join(state={"model": model, "optimizer": optimizer}), 2)
        moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        if rank == 1:
            received = {storage.data_ptr() for storage, _ in cuda.allocations if storage.nbytes() >= 80}
            assert received == {x.data_ptr() for x in moments}
        return [x.detach().clone() for x in (*model.parameters(), *moments)]

    founder = cluster.fork(0, program)
    eventually(lambda: cluster.job().get("step", 0) > 2)
    assert_same(*outcomes([founder, cluster.fork(1, program)]))


def test_a_joiner_that_runs_out_of_memory_fails_alone(cluster, double):
    def program(rank):
        cuda, kept = double.install(rank), {"x": torch.arange(5.0)} if rank < 2 else {}

        def refuse(gpu, nbytes):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if rank == 2:
            cuda.new_storage = refuse
        job = reknit.join(state={"kept": kept})
        for step in job.steps(steps=10**9):
            with step:
                members = job.world.members
                total = job.world.all_reduce(kept["x"])
            if step.commit() and "w3" in members:
                return members, total.clone()

    founders = cluster.founders(2, program)
    eventually(lambda: cluster.job().get("step", 0) > 2)
    assert "cannot allocate 20 bytes: OutOfMemoryError: CUDA out of memory" in cluster.fork(2, program).outcome(1)
    assert_same(outcomes([*founders, cluster.fork(3, program)]), [(["w0", "w1", "w3"], torch.arange(5.0) * 3)] * 3)
