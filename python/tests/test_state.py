"""What a state may hold, and what a joiner gets of it."""

import enum
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, assert_same, die, outcomes, run

import reknit

Point = namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "WARM COLD")


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def everything():
    return [
        Counter({3: 1, "a": 2}),
        {(1, 2): None, 5: (0.1, float("inf"), -(2**80), True, 1j), "": [b"\x00", bytearray(2), "\N{SNOWMAN}"]},
        OrderedDict(b={1, "x"}, a=frozenset([2])),
        defaultdict(list, a=[range(1, 9, 2)]),
        deque([1, 2], maxlen=3),
        [Point(1, np.float32(2)), Phase.COLD, Path("a/b"), np.array(["text"]), np.arange(6).reshape(2, 3).T],
        [torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.ones(2, 0), torch.ones(2, 3).bfloat16().t()],
        [torch.eye(2).to_sparse(), torch.tensor(True), torch.tensor([1j]).conj()],
    ]


def test_founders_take_rank_0s_state_and_plain_values_keep_their_types():
    def program(rank):
        holder, array, tensor = Holder(None if rank else everything()), np.full(3, rank), torch.full((2,), rank)
        generator, progress = torch.Generator().manual_seed(rank), {"best": rank, "seen": [rank], rank: rank}
        seen = progress["seen"]
        state = {"holder": holder, "array": array, "tensor": tensor, "generator": generator, "progress": progress}
        for step in reknit.join(state=state).steps(steps=1):
            step.commit()
        assert_same(holder.value, everything())
        assert holder.value[3].default_factory is list and holder.value[4].maxlen == 3
        assert (array.tolist(), tensor.tolist(), generator.initial_seed()) == ([0] * 3, [0] * 2, 0)
        assert progress == {"best": 0, "seen": [0], 0: 0} and seen is progress["seen"]

    run(2, program)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"holder": Holder({"f": print})}, r"state\['holder'\].state_dict\(\)\['value'\]\['f'\] is a builtin"),
        ({"epoch": 3}, r"state\['epoch'\] is a int.* Put it in a dict"),
        ({"thing": object()}, "give it state_dict and load_state_dict"),
        ({"list": [np.array([None])]}, "cannot be sent"),
        ({"model": torch.nn.LazyLinear(2)}, "lazy layers"),
        ({"model": torch.nn.Linear(2, 2, device="meta")}, "is on meta"),
        ([torch.nn.Linear(2, 2)], "must be a dict"),
    ],
)
def test_state_that_cannot_be_sent_is_refused_at_once(state, message):
    with pytest.raises(reknit.UsageError, match=message):
        reknit.join(state=state)


def test_only_the_pipe_to_a_workers_own_loader_processes_uses_pickle():
    sources = [path.read_text() for path in (ROOT / "python/reknit").rglob("*.py")]
    assert len(sources) > 10
    assert not re.findall(r"import pickle|torch\.load|np\.load|(?<!\.)eval\(|\.eval\((?!\))", "".join(sources))
    users = [path.name for path in (ROOT / "python/reknit").rglob("*.py") if "Pickler" in path.read_text()]
    assert users == ["process.py"]


def test_a_joiner_enters_the_second_of_two_loops_and_a_late_one_saves_nothing(cluster, tmp_path):
    def program(number):
        count = torch.zeros(())
        job, log = reknit.join(state={"count": count}), []
        log.append((job.world.rank, job.world.all_reduce(1), job.once(lambda: "ran")))
        for loop in range(2):
            for step in job.steps(steps=4):
                if (number, loop, step.index) == (1, 1, 2):
                    die()
                if step.commit():
                    count += 1
                    log.append((loop, step.index))
        job.once(lambda: (tmp_path / f"saved by {number}").touch())
        return count.item(), log

    workers = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    founder, joiner = outcomes([workers[0], cluster.fork(2, program)])
    assert founder == (8, [(0, 2, "ran"), *((loop, index) for loop in range(2) for index in range(4))])
    assert joiner == (8, [(None, None, None), (1, 2), (1, 3)])
    assert "already complete" in cluster.fork(3, program).outcome()
    assert [path.name for path in tmp_path.iterdir()] == ["saved by 0"]


def test_once_moves_on_from_a_member_that_dies_or_raises(cluster):
    def program(rank):
        def work():
            if rank == 0:
                die()
            return 1 / (rank - 1)

        return reknit.join().once(work)

    workers = cluster.founders(4, program)
    assert outcomes(workers[2:]) == [1.0, None]
    assert "ZeroDivisionError" in workers[1].outcome(1)


def test_each_pass_over_a_loop_has_a_new_order_and_all_may_break_after_a_commit():
    def program(_):
        job = reknit.join()
        loop, orders = job.steps(40, global_batch=20, micro_batch=10, epochs=5), []
        for _ in range(2):
            for step in loop:
                orders.append(list(step))
                step.commit()
                break
        return len(loop), orders[0] != orders[1]

    assert run(2, program) == [(10, True)] * 2


def test_generators_modes_and_objects_inside_others_are_loaded_in_place():
    def program(rank):
        generators = [np.random.default_rng(rank), np.random.RandomState(rank), random.Random(rank)]
        inner, model = Holder(rank), torch.nn.BatchNorm1d(2).train(rank > 0)
        outer, mixed = Holder([inner]), {"model": model, "best": float(rank)}
        state = {"generators": generators, "outer": outer, "mixed": mixed, "scaler": None}
        for step in reknit.join(state=state).steps(steps=1):
            step.commit()
        assert outer.value[0] is inner
        return [generator.uniform(0, 1) for generator in generators], inner.value, model.training, mixed["best"]

    first, second = run(2, program)
    assert first == second and first[1:] == (0, False, 0.0)


def test_tensors_inside_dicts_and_lists_are_buffers():
    def program(_):
        stats = {"name": "stats", "centres": [torch.zeros(())], "last": torch.zeros(())}
        for step in reknit.join(state={"stats": stats}).steps(4, 4, 1, steps=2, shuffle=False):
            for (sample,) in step:
                stats["centres"][0] += 1 + sample
                stats["last"] = torch.tensor(5.0 + sample)
            step.commit()
        return stats["centres"][0].item(), stats["last"].item()

    assert run(2, program) == [(2, 5)] * 2


@pytest.mark.parametrize("writes", [False, True])
def test_a_step_that_writes_the_state_for_a_while_does_not_spoil_what_a_joiner_gets(cluster, writes):
    def program(rank):
        torch.manual_seed(rank)
        model, aborts = torch.nn.Linear(4096, 2048), 0
        first = model.weight.detach().clone()
        job = reknit.join(state={"model": model})
        for step in job.steps(steps=3):
            if writes and rank == 0:
                model.weight.data.zero_()
            # The other comes here only once it has the state.
            with step:
                job.world.barrier()
            if rank == 0:
                model.weight.data.copy_(first)
            aborts += not step.commit()
        return aborts, first, model.weight.detach()

    (aborts, first, own), (_, _, received) = outcomes(cluster.founders(2, program))
    assert_same([own, received], [first, first])
    assert aborts <= writes


@pytest.mark.parametrize("keeper", [Holder, dict])
def test_a_joiner_gets_an_average_that_began_as_the_weights_themselves(keeper, start_device, cluster):
    def program(rank):
        start_device(rank)
        model = torch.nn.ParameterList([torch.ones(8)])
        average = keeper(value=model[0].detach())
        kept, seen = average if keeper is dict else vars(average), {}
        for step in reknit.join(state={"average": average, "model": model}).steps(steps=4):
            if (rank, step.index) == (1, 2):
                die()
            # Not only the last values, since an audit would heal a wrong one.
            seen.setdefault(step.index, (kept["value"][0].item(), model[0][0].item()))
            if step.commit():
                kept["value"] = (kept["value"] + model[0].detach()) / 2
                model[0].data += 2
        return seen[2], seen[3]

    stays, _ = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    assert outcomes([stays, cluster.fork(2, program)]) == [((2, 5), (3.5, 7))] * 2


def test_a_fused_optimizer_of_a_channels_last_model_takes_the_same_steps_on_a_joiner(start_device, cluster):
    def parts():
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True), torch.randn(1, 3, 5, 5)

    def program(rank):
        start_device(rank)
        model, optimizer, x = parts()
        for step in reknit.join(state={"model": model, "optimizer": optimizer}).steps(2, 2, 1, steps=5):
            if (rank, step.index) == (1, 2):
                die()
            for _ in step:
                model(x).square().mean().backward()
            if step.commit():
                optimizer.step()
            optimizer.zero_grad()
        return model.weight.detach().contiguous()

    model, optimizer, x = parts()
    for _ in range(5):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    stays, _ = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    assert_same(outcomes([stays, cluster.fork(2, program)]), [model.weight.detach()] * 2, 1e-6)
