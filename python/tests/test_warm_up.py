"""A joiner gets a rough copy of the state and warms up while the job goes on, and is admitted only then."""

import copy
import socket
import urllib.request

import data_job
import numpy as np
import pytest
import replica_job
import torch
from harness import alone, assert_same, die, eventually, outcomes
from machines import Machines, name
from torch import nn

import reknit

WIDTH = 600


class Own:
    """It keeps what it is loaded with."""

    def __init__(self):
        self.table, self.array = torch.rand(1 << 19), np.random.rand(1 << 18)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def train(seed, last=None, size=2, body=lambda *_: None, shard=False, **join):
    """Trains until there have been `size` members, or those, for three steps, or up to the step `last`."""
    torch.manual_seed(seed), np.random.seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))
    model[2].requires_grad_(False)
    optimizer, own, log = torch.optim.Adam(model[:2].parameters()), Own(), {"steps": 0, "together": 0}
    optimizer = reknit.shard(optimizer) if shard else optimizer
    job = reknit.join({"model": model, "optimizer": optimizer, "own": own, "log": log}, **join)
    for step in job.steps(10**6, 8, 2, steps=10**6, exact=True):
        for samples in step:
            body(job, step, model)
            model(torch.sin(torch.tensor(samples)[:, None] * torch.arange(WIDTH))).square().mean().backward()
        if step.commit():
            optimizer.step()
            own.table[step.index * 4099 % len(own.table)] += 1
            own.array[step.index % 7] += 1
            log.update(steps=step.index + 1, together=log["together"] + (size in (job.world.size, job.world.members)))
            if log["together"] == 3 or log["steps"] == last:
                break
        optimizer.zero_grad()
    return log["steps"], dict(model.state_dict()), own.table, own.array


def assert_as_alone(results):
    assert_same(results, [alone(lambda: train(0, last=results[0][0]))] * len(results))


def running(cluster, program, count=1, **variables):
    forks = [cluster.fork(number, program, count, **variables) for number in range(count)]
    eventually(lambda: cluster.metric("reknit_commits_total") > 1)
    return forks


def wait_for_steps(cluster, count=5):
    before = cluster.metric("reknit_commits_total")
    eventually(lambda: cluster.metric("reknit_commits_total") > before + count)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("holders", [1, 2])
def test_the_job_goes_on_during_a_slow_first_micro_batch(holders, shard, cluster, start_device):
    def program(rank):
        def body(job, step, model):
            if rank == holders and not seen:
                seen.append((job.world.rank, job.world.size, job.world.is_member))
                wait_for_steps(cluster)

        seen = []
        start_device(rank)
        return train(rank, size=holders + 1, body=body, shard=shard), seen

    results = outcomes([*running(cluster, program, holders), cluster.fork(holders, program)])
    assert_as_alone([state for state, *_ in results])
    assert results[-1][1] == [(holders, holders + 1, False)]
    assert cluster.aborts() == 0


def test_the_joiner_warms_up_on_the_jobs_weights_and_is_then_sent_only_what_has_changed(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def program(rank):
        def body(job, step, model):
            if not places:
                places.extend([model[0].weight.data_ptr(), copy.deepcopy(model[2].weight), job.world.is_member])
            elif job.world.is_member and len(places) == 3:
                places.append(model[0].weight.data_ptr())

        places = []
        state = train(rank, body=body)
        text = rank and urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics")
        return state, places, text and text.read().decode()

    holder, joiner = outcomes([*running(cluster, program), cluster.fork(1, program, METRICS=address)])
    assert_as_alone([holder[0], joiner[0]])
    first_place, frozen, was_member, last_place = joiner[1]
    assert (first_place, was_member) == (last_place, False)
    assert torch.equal(frozen, holder[0][1]["2.weight"])
    [line] = [line for line in joiner[2].splitlines() if "bytes" in line and 'direction="received"' in line]
    # The trained weights and their moments, a part or two of each of the two others, and the small tensors.
    assert 3 * WIDTH**2 * 4 < float(line.split()[-1]) < 3 * WIDTH**2 * 4 + (3 << 20) + 100_000


def test_a_spare_warms_up_once_and_takes_a_dead_workers_place(cluster, tmp_path):
    def until_replaced(rank):
        members = []

        def body(job, step, _):
            if rank == 2 and not job.world.is_member:
                members.append(job.world.members)
                (tmp_path / "warm").touch()
            if rank == 1 and (tmp_path / "die").exists():
                die()

        return train(rank, size=["w0", "w2"], body=body), members

    survivor, _ = running(cluster, until_replaced, 2, MAX_WORKERS=2)
    spare = cluster.fork(2, until_replaced)
    eventually((tmp_path / "warm").exists)
    wait_for_steps(cluster, 20)
    (tmp_path / "die").touch()
    results = outcomes([survivor, spare])
    assert_as_alone([state for state, _ in results])
    assert results[1][1] in [[["w0", "w1", "w2"]] * count for count in (1, 2, 3)]


def test_a_joiner_that_dies_in_its_warm_up_costs_nothing(cluster):
    def program(rank):
        return train(rank, body=lambda *_: die() if rank == 1 else None)

    [holder] = running(cluster, program)
    cluster.fork(1, program).killed()
    assert_as_alone(outcomes([holder, cluster.fork(2, program)]))
    assert cluster.aborts() == 0


def test_a_joiner_whose_source_dies_joins_unprepared(cluster):
    def program(rank):
        if rank == 1:
            reknit._state.state.State.encoded_cue = lambda _: die()
        return train(rank, size=["w0", "w2"])

    survivor, _ = running(cluster, program, 2)
    assert_as_alone(outcomes([survivor, cluster.fork(2, program)]))


@pytest.mark.parametrize("why", ["collectives", "collectives after a step without", "warm_up=False"])
def test_there_is_no_warm_up(why, cluster):
    def program(rank):
        weight, log, outside = torch.ones(2, requires_grad=True), [], []
        job = reknit.join({"weight": weight, "log": log}, warm_up=why != "warm_up=False")
        for step in job.steps(10**6, 2, 1, steps=10**6):
            outside.append(not job.world.is_member)
            for _ in step:
                weight.sum().backward()
            assert step.commit()
            calls = why == "collectives" or (why != "warm_up=False" and log)
            log.append(job.world.all_reduce(1) + 0 if calls else job.world.size)
            weight.grad = None
            if log[-1] == 2:
                return any(outside)

    assert outcomes([*running(cluster, program), cluster.fork(1, program)]) == [False, False]


def test_a_program_that_fails_in_its_warm_up_is_told_the_cure(cluster, capfd):
    def program(_):
        weight = torch.ones(2, requires_grad=True)
        for step in reknit.join({"weight": weight}).steps(10**6, 2, 1, steps=10**9):
            for _ in step:
                weight.sum().backward()
            assert step.commit()

    running(cluster, program)
    assert "AssertionError" in cluster.fork(1, program).outcome(1)
    assert "pass warm_up=False to reknit.join" in capfd.readouterr().err


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_step_that_writes_a_lent_tensor_costs_an_attempt_and_no_wrong_bits(is_counted, cluster):
    def program(rank):
        table, log = nn.Parameter(torch.zeros(1 << 23), requires_grad=False), []
        job = reknit.join({"table": table, "log": log})
        for step in job.steps(steps=10**6):
            # The joiner does this too, so it must not get the tensor with it.
            element = (table if is_counted else table.data)[12345].add_(1)
            if not step.commit():
                element.sub_(1)
                continue
            log.append(job.world.size)
            if log[-2:] == [2, 2]:
                return table[12345].item() - len(log), table.sum().item() - len(log)

    assert outcomes([*running(cluster, program), cluster.fork(1, program)]) == [(0, 0)] * 2


def sampler():
    return torch.utils.data.RandomSampler(range(data_job.SAMPLES))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (reknit.Stream(data_job.open_lane), {}),
        (reknit.Stream(data_job.Seeking), {"num_workers": 1}),
        (data_job.NeverAsking(), {}),
        (data_job.Indexed(), {"sampler": sampler(), "num_workers": 1}),
        (data_job.Indexed(), {"global_batch": lambda step: 6 + step % 5}),
    ],
    ids=["stream", "seeking", "one lane", "sampler", "ramp"],
)
def test_every_kind_of_data(data, options, cluster):
    def run(last=None):
        model, log, warm = nn.Linear(4, 1), {"steps": 0, "together": 0}, []
        nn.init.ones_(model.weight), nn.init.ones_(model.bias)
        optimizer, job = torch.optim.SGD(model.parameters(), 0.01), reknit.join({"model": model, "log": log})
        for step in job.steps(data, **{"global_batch": 12} | options, micro_batch=3, steps=10**6, exact=True):
            for batch in step:
                model(batch["x"].float()).square().mean().backward()
                warm.append(not job.world.is_member)
            if step.commit():
                optimizer.step()
                log.update(steps=step.index + 1, together=log["together"] + (job.world.size == 2))
                if log["together"] == 12 or log["steps"] == last:
                    return log["steps"], dict(model.state_dict()), any(warm)
            optimizer.zero_grad()

    holder, joiner = outcomes([*running(cluster, lambda _: run()), cluster.fork(1, lambda _: run())])
    assert_same([holder[:2], joiner[:2]], [alone(lambda: run(holder[0]))[:2]] * 2)
    # At an epoch's end a lane may turn out to have nothing left for the first micro-batch.
    assert joiner[2] or not isinstance(data, data_job.Indexed)


def test_a_compiled_model_is_compiled_before_the_joiner_is_admitted(cluster):
    def program(_):
        def backend(graph, _):
            compiled_as_member.append(job.world.is_member)
            return graph.forward

        model, log, compiled_as_member = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), [], []
        compiled, job = torch.compile(model, backend=backend), reknit.join({"model": model, "log": log})
        with job.rounds(10**6) as rounds:
            while round := rounds.begin():
                for _ in round.split(4):
                    compiled(torch.ones(2, 3)).sum().backward()
                if round.commit():
                    # The joiner's own model is not frozen, and would need another graph.
                    model[0].requires_grad_(False)
                    log.append(job.world.size)
                    if log[-3:] == [2, 2, 2]:
                        break
                model.zero_grad()
        return compiled_as_member

    assert outcomes([*running(cluster, program), cluster.fork(1, program)]) == [[True, True], [False]]


@pytest.mark.parametrize("layout", [(2, None), (None, 2)], ids=["fsdp", "tp"])
def test_a_replica_warms_up_as_one(layout, cluster):
    class EnoughError(Exception):
        pass

    def program():
        def at(point, step):
            job = replica_job.made["job"]
            if point == "pass" and not job.world.is_member:
                warm.append(step.index)
                wait_for_steps(cluster, 2)
            together.extend([step.index] if point == "end" and job.world.size == 4 else [])
            if len(together) == 3:
                weights.update(replica_job.whole(replica_job.made["model"].state_dict()))
                raise EnoughError

        warm, together, weights = [], [], {}
        with pytest.raises(EnoughError):
            replica_job.train(layout, 10**6, at=at, exact=True)
        return together[-1] + 1, weights, warm, name()

    with Machines(cluster, program) as machines:
        first = machines.start("a", 2, 2)
        eventually(lambda: cluster.metric("reknit_commits_total") > 1)
        machines.start("b", 2, 2).wait(), first.wait()
        results = machines.outcomes()
    assert results["b-0"][2] == results["b-1"][2] != []
    assert_same([one[:2] for one in results.values()], [results["a-0"][:2]] * 4)
    replica_job.assert_close(results["a-0"][1], replica_job.train_plainly(results["a-0"][0])[0], 1e-6)
    assert cluster.aborts() == 0
