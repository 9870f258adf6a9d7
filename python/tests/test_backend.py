"""The `torch.distributed` backend."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import REKNIT, Command, assert_same, die, eventually, outcomes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import reknit
import reknit.torch

TORCHRUN = "-m torch.distributed.run --nproc-per-node=2"
TORCHRUN += " --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def train(net, batches):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    for batch in batches:
        net(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(one.full_tensor() if hasattr(one, "full_tensor") else one).detach() for one in net.parameters()]


def fsdp(net):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fsdp])
def test_ddp_and_fsdp2_equal_one_process(ranks, wrap):
    data = torch.linspace(-2, 2, 4 * 6 * 5).sin().view(4, 6, 5)
    results = outcomes(ranks(3, lambda rank: train(wrap(model()), data[:, rank::3])))
    assert_same(results, [train(model(), data)] * 3, 1e-6)


def test_uneven_gathers_groups_objects_and_functional_collectives(ranks):
    def program(rank):
        from torch.distributed import _functional_collectives as functional

        outputs = [torch.empty(r + 1, 3 - r) for r in range(3)]
        dist.all_gather(outputs, torch.full((rank + 1, 3 - rank), float(rank)))
        assert_same(outputs, [torch.full((r + 1, 3 - r), float(r)) for r in range(3)])
        pair, x = dist.new_group([0, 2]), torch.tensor([rank + 1.0])
        if rank != 1:
            dist.all_reduce(x, dist.ReduceOp.AVG, pair)
        assert x.item() == 2
        objects = [None] * 3
        dist.all_gather_object(objects, {"rank": rank})
        assert objects == [{"rank": r} for r in range(3)]
        out = torch.empty(rank)
        dist.reduce_scatter(out, [torch.ones(r) for r in range(3)])
        assert out.tolist() == [3] * rank
        bits = torch.tensor([1 << rank | 8])
        dist.all_reduce(bits, dist.ReduceOp.BXOR)
        assert bits.item() == 15
        sparse = torch.eye(3)[rank].to_sparse()
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [1, 1, 1]
        assert functional.all_reduce(x, "sum", dist.group.WORLD).item() == 6
        assert functional.all_gather_tensor(x, 0, dist.group.WORLD).tolist() == [2, 2, 2]
        sends = [dist.P2POp(dist.isend, bits + rank, (rank + 1) % 3), dist.P2POp(dist.irecv, bits, (rank + 2) % 3)]
        for work in dist.batch_isend_irecv(sends):
            work.wait()
        assert bits.item() == 15 + (rank + 2) % 3
        dist.destroy_process_group()

    outcomes(ranks(3, program))


def test_a_mismatch_raises_on_every_rank_and_the_group_stays_usable(ranks):
    def program(rank):
        with pytest.raises(reknit.MismatchError, match=r"rank 0 called all_reduce\(f32\[2\], sum\); rank 1"):
            dist.all_reduce(torch.ones(2 + rank))
        with pytest.raises(reknit.MismatchError, match="barrier"):
            dist.broadcast(torch.ones(1), 0) if rank else dist.barrier()
        with pytest.raises(reknit.MismatchError, match="cannot be split evenly"):
            dist.all_to_all_single(torch.ones(2), torch.ones(2 + rank))
        with pytest.raises(RuntimeError, match="cannot run"):
            dist.all_reduce(torch.ones(2 + rank), async_op=True).get_future().wait()
        dist.all_reduce(x := torch.ones(1))
        return x.item()

    assert outcomes(ranks(2, program)) == [2, 2]


@pytest.mark.parametrize("call", ["all_reduce", "ddp", "recv"])
def test_a_dead_peer_raises_on_every_rank_long_before_the_timeout(ranks, call):
    def program(rank):
        net = nn.parallel.DistributedDataParallel(model())
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match="has died"):
            if call == "recv":
                # Only rank 2 talks to the dead one.
                dist.recv(torch.ones(1), (rank + 3) % 4 if rank else 3)
            elif call == "ddp":
                train(net, torch.ones(3, 1, 5))
            else:
                dist.all_reduce(torch.ones(1_000_000))

    workers = ranks(4, program, seconds=100_000)
    outcomes([workers[0], *workers[2:]])


def test_a_rank_that_never_comes_is_a_timeout(ranks, tmp_path):
    def program(rank):
        if rank == 1:
            return (tmp_path / "gate").read_text()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(reknit.Error, match="its timeout of 300ms"):
            dist.barrier()
        (tmp_path / "gate").write_text("")

    os.mkfifo(tmp_path / "gate")
    outcomes(ranks(2, program))


@pytest.mark.parametrize(
    "launcher",
    [
        [*REKNIT, "run", "-n2", "--"],
        [sys.executable, *TORCHRUN.split()],
    ],
)
def test_under_each_launcher(launcher, tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, torch.distributed as dist, reknit.torch\n"
        "for _ in range(20):\n"
        "    dist.init_process_group('reknit')\n"
        "    dist.all_reduce(x := torch.ones(1))\n"
        "    print(f'sum {x.item()} by {dist.get_backend()}\\n', end='')\n"
        "    dist.destroy_process_group()\n"
    )
    assert Command(*launcher, tmp_path / "script.py").wait().count("sum 2.0 by reknit") == 40


def test_the_port_of_torchs_store_is_kept_free_on_every_address():
    program = """
import os, socket
from contextlib import suppress
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

with socket.socket() as other_server:
    with suppress(OSError):
        other_server.bind(("127.2.0.5", int(os.environ["MASTER_PORT"])))
        other_server.listen()
    dist.init_process_group("gloo")
    dist.destroy_process_group()
"""
    Command(*REKNIT, "run", "-n1", "--", sys.executable, "-c", program, GLOO_SOCKET_IFNAME="lo").wait()


def test_a_call_that_copies_its_input_sees_what_the_calls_ahead_of_it_write(ranks, tmp_path):
    def program(rank):
        if rank:
            eventually((tmp_path / "queued").exists)
        x, out = torch.ones(2, 2, 2), torch.zeros(2, 2)
        works = [
            dist.all_reduce(x, async_op=True),
            dist.all_reduce(x, dist._make_nccl_premul_sum(3.0), async_op=True),
            dist.reduce_scatter(out, list(x.transpose(1, 2)), async_op=True),
        ]
        (tmp_path / "queued").touch()
        for work in works:
            work.wait()
        return out

    assert_same(outcomes(ranks(2, program)), [torch.full((2, 2), 24.0)] * 2)


@pytest.mark.filterwarnings("ignore:.*(overwriting|TypedStorage)")
def test_an_asynchronous_distributed_checkpoint(ranks, tmp_path):
    whole = torch.arange(20.0).view(4, 5)

    def program(_):
        mesh = init_device_mesh("cpu", (3,))
        dcp.async_save({"x": distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id=tmp_path / "saved").result()
        loaded = {"x": distribute_tensor(torch.zeros(4, 5), mesh, [Shard(1)])}
        dcp.load(loaded, checkpoint_id=tmp_path / "saved")
        everything = loaded["x"].full_tensor()
        dist.destroy_process_group()
        return everything

    assert_same(outcomes(ranks(3, program)), [whole] * 3)


def test_monitored_barrier_is_refused(ranks):
    def program(_):
        with pytest.raises(ValueError, match="monitored_barrier"):
            dist.monitored_barrier()
        return dist.get_backend()

    assert outcomes(ranks(1, program)) == ["reknit"]
