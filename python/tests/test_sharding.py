"""Sharded optimizers through deaths, joins and drains. The result must have the bits of the unsharded run."""

import os
import signal
import threading

import pytest
import torch
from harness import Cluster, alone, assert_same, die, eventually, outcomes, run
from sharded_job import GLOBAL_BATCH, MICRO_BATCH, STEPS, Net, adamw, faults, muon, sgd, train, unsharded
from torch import nn

import reknit

ALL_STEPS = list(range(STEPS))


def assert_no_rollback(workers, expected):
    for weights, committed in outcomes(workers):
        assert_same(weights, expected)
        assert committed == ALL_STEPS[-len(committed) :]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [adamw, sgd, muon])
def test_kills_joins_a_drain_and_a_resume_leave_no_trace(make, dtype, cluster, tmp_path):
    fault = faults(
        ("w0", 1, "before the commit"),
        ("w1", 3, "after the commit"),
        ("w2", 5, "after the update", lambda job: job.drain()),
        *((name, 9, "after the update") for name in ("w3", "w4", "w5")),
    )

    def start(number, count):
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "fault": saving}
        return cluster.fork(number, lambda _: train(make, dtype, **options), count, least=3)

    def saving(job, index, moment):
        if (index, moment) == (8, "after the update") and job.worker < "w6":
            job.save()
        fault(job, index, moment)

    # The job pauses with two workers, so each of the joiners is needed.
    workers = [start(number, 4) for number in range(4)]
    workers[1].killed()
    workers.append(start(4, 4))
    workers[2].outcome()
    workers.append(start(5, 4))
    for worker in [workers[0], *workers[3:]]:
        worker.killed()
    for weights, committed in outcomes([start(number, 5) for number in range(6, 11)]):
        assert_same(weights, unsharded(make, dtype))
        assert committed == ALL_STEPS[-len(committed) :] and len(committed) <= 3


@pytest.mark.parametrize("moment", ["before the commit", "after the commit", "after the update"])
@pytest.mark.parametrize(("victim", "index"), [(0, 1), (2, 3), (1, STEPS - 1)])
def test_a_death_at_any_moment_costs_no_step(victim, index, moment, cluster, start_device):
    def program(number):
        start_device(number)
        return train(fault=faults((f"w{victim}", index, moment)))

    workers = cluster.founders(3, program)
    workers.pop(victim).killed()
    assert_no_rollback(workers, unsharded())


@pytest.mark.parametrize("delay", [0.0005, 0.004, 0.012])
def test_a_death_within_the_gather_costs_no_step(delay, cluster):
    def program(number, copies=2):
        torch.manual_seed(0)
        weights = nn.Parameter(torch.randn(6_000_000))
        optimizer = torch.optim.SGD([weights], lr=0.1, momentum=0.9)
        if copies:
            reknit.shard(optimizer, copies)
        job, committed = reknit.join({"weights": weights, "optimizer": optimizer}), 0
        for step in job.steps(4, 4, 1, steps=4, exact=True):
            for (sample,) in step:
                (weights.square().sum() * (sample + 1) / 8).backward()
            if step.commit():
                if (number, step.index) == (1, 2):
                    gather = optimizer._gather
                    optimizer._gather = lambda: (threading.Timer(delay, die).start(), gather(), signal.pause())  # noqa: B023
                optimizer.step()
                committed += 1
            optimizer.zero_grad()
        return weights.detach(), committed

    workers = cluster.founders(4, program)
    workers.pop(1).killed()
    assert_same(outcomes(workers), [alone(lambda: program(0, None))] * 3)


@pytest.mark.parametrize("moment", ["before the commit", "after the commit"])
@pytest.mark.parametrize("hosts", ["aaabbb", "aabbcc", "abaaaa"])
def test_a_whole_host_may_die(hosts, moment, cluster):
    victims = [number for number, host in enumerate(hosts) if host == "a"]
    fault = faults(*((f"w{number}", 4, moment) for number in victims))
    workers = [cluster.fork(at, lambda _: train(fault=fault), 6, LABEL=f"host={host}") for at, host in enumerate(hosts)]
    for number in reversed(victims):
        workers.pop(number).killed()
    assert_no_rollback(workers, unsharded())


def test_three_copies_survive_any_two_deaths(cluster):
    fault = faults(("w1", 2, "after the commit"), ("w3", 2, "after the commit"))
    workers = cluster.founders(5, lambda _: train(copies=3, fault=fault))
    assert_no_rollback(workers[::2], unsharded())


def test_copies_are_made_again_so_that_workers_can_die_one_by_one(cluster):
    fault = faults(*((f"w{number}", 2 * number + 1, "after the commit") for number in range(4)))
    assert_no_rollback(cluster.founders(5, lambda _: train(fault=fault))[4:], unsharded())


@pytest.mark.parametrize("moment", ["before the commit", "after the commit", "after the update"])
@pytest.mark.parametrize(("copies", "victims", "index"), [(1, [0], 6), (2, [1, 2, 3], 6), (1, [2], STEPS - 1)])
def test_losing_all_keepers_of_a_piece_restores_the_checkpoint(copies, victims, index, moment, cluster, tmp_path):
    def wait_and_die(_):
        eventually((tmp_path / "loop-0000-step-000000004").exists)
        die()

    def program(_):
        fault = faults(*((f"w{number}", index, moment, wait_and_die) for number in victims))
        return train(copies=copies, fault=fault, checkpoint_dir=tmp_path, checkpoint_every=4)

    workers = cluster.founders(4, program)
    for number in reversed(victims):
        workers.pop(number).killed()
    for weights, committed in outcomes(workers):
        assert_same(weights, unsharded())
        assert committed.count(index - 1) == 2
    assert any(
        "no other keeper" in event["text"] and "checkpoint" in event["text"] for event in cluster.job()["events"]
    )


@pytest.mark.parametrize("moment", ["before the commit", "after the commit"])
@pytest.mark.parametrize("index", [3, STEPS - 1])
def test_without_a_checkpoint_that_is_a_failure_which_says_so(index, moment, cluster):
    workers = cluster.founders(3, lambda _: train(copies=1, fault=faults(("w1", index, moment))))
    for worker in workers[::2]:
        assert "pieces" in worker.outcome(1).splitlines()[-1]


def test_a_drain_with_one_copy_hands_its_pieces_over(cluster, start_device):
    def program(number):
        start_device(number)
        draining = ((f"w{number}", 2 + number, "after the update", lambda job: job.drain()) for number in (0, 1))
        return train(copies=1, fault=faults(*draining))

    workers = cluster.founders(4, program)
    assert_no_rollback(workers[2:], unsharded())
    outcomes(workers[:2])
    assert cluster.aborts() == 0


def test_status_says_when_the_job_is_short_of_copies(cluster):
    def start(number):
        fault = faults(("w1", 2, "before the commit"), ("w2", 6, "after the update", is_whole_again))
        return cluster.fork(number, lambda _: train(fault=fault), 2, least=2)

    def is_whole_again(_):
        assert cluster.job()["shards"] == shards | {"short": 0, "fewest_copies": 2}

    survivor, _ = start(0), start(1)
    cluster.wait_for("paused")
    shards = cluster.job()["shards"]
    assert shards == {"pieces": shards["pieces"], "short": shards["pieces"], "copies": 2, "fewest_copies": 1}
    assert_no_rollback([survivor, start(2)], unsharded())


def test_a_frozen_worker_has_no_rank_after_its_update_and_comes_back_with_new_pieces():
    def has_no_rank(job):
        assert job.world.rank is None

    def program(_):
        stop = ("w1", 3, "after the commit", lambda _: os.kill(os.getpid(), signal.SIGSTOP))
        return train(fault=faults(stop, ("w1", 3, "after the update", has_no_rank)))

    with Cluster("--timeout=2s") as cluster:
        workers = cluster.founders(4, program, least=4)
        cluster.wait_for("paused")
        os.kill(workers[1].pid, signal.SIGCONT)
        for weights, committed in outcomes(workers):
            assert_same(weights, unsharded())
            assert committed == ALL_STEPS


def train_with_a_bad_keeper(moment, **options):
    """w1's moments go wrong once, in step 7. A checkpoint is due at step 8, and with it an audit."""
    held, has_happened = [], []

    def corrupt(_):
        eventually((options["checkpoint_dir"] / "loop-0000-step-000000004").exists)
        for state in [] if has_happened else held[0].state.values():
            state["exp_avg"].add_(1)
        has_happened.append(True)

    fault = faults(("w1", 7, moment, corrupt))
    return train(lambda all: held.extend(adamw(all)) or held, fault=fault, checkpoint_every=4, **options)


@pytest.mark.parametrize(("copies", "count"), [(2, 4), (3, 3)])
def test_an_audit_heals_a_keeper_whose_pieces_differ(copies, count, cluster, tmp_path):
    def program(_):
        return train_with_a_bad_keeper("after the update", copies=copies, checkpoint_dir=tmp_path)

    assert_no_rollback(cluster.founders(count, program), unsharded())
    assert any("w1 has diverged" in event["text"] for event in cluster.job()["events"])


def test_an_update_from_bad_pieces_that_has_spread_is_undone(cluster, tmp_path):
    workers = cluster.founders(4, lambda _: train_with_a_bad_keeper("after the commit", checkpoint_dir=tmp_path))
    for weights, committed in outcomes(workers):
        assert_same(weights, unsharded())
        assert committed.count(7) == 2


def test_a_micro_batch_that_kills_the_keepers_of_a_piece_is_named(cluster, monkeypatch):
    forward = Net.forward
    monkeypatch.setattr(Net, "forward", lambda *all: die() if 3 * GLOBAL_BATCH in all[1] else forward(*all))
    # The first victim is alone on its host, so it shares pieces with whoever is the second.
    workers = [cluster.fork(at, lambda _: train(), 4, LABEL=f"host={host}") for at, host in enumerate("abbb")]
    eventually(lambda: all([worker.poll() for worker in workers]))
    assert sorted(worker.status for worker in workers) == [-signal.SIGKILL] * 2 + [1] * 2
    assert any("with micro-batch 0 of step 3" in event["text"] for event in cluster.job()["events"])


def train_with_plain_masters(make, dtype):
    """Reknit only sums the gradients here. The optimizers step float32 copies of the parameters."""
    model = Net(dtype)
    masters = [nn.Parameter(one.detach().float(), one.requires_grad) for one in model.parameters()]
    optimizers = make(masters)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.9) for one in optimizers]
    job = reknit.join({"model": model})
    for step in job.steps(STEPS * GLOBAL_BATCH, GLOBAL_BATCH, MICRO_BATCH, steps=STEPS, exact=True, shuffle=False):
        for samples in step:
            model(samples, step.index).backward()
        assert step.commit()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = None if parameter.grad is None else parameter.grad.float()
        for one in [*optimizers, *schedulers]:
            one.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
        model.zero_grad()
    return dict(model.state_dict())


@pytest.mark.parametrize("make", [adamw, sgd, muon])
def test_master_weights_give_the_bits_of_a_plain_reference(make, cluster, tmp_path, start_device):
    def start(number, count):
        def save_and_die(job):
            job.save()
            die()

        def program(_):
            start_device(number)
            ending = ((f"w{one}", 7, "after the update", save_and_die) for one in (1, 2, 3))
            fault = faults(("w0", 2, "after the commit"), *ending)
            return train(make, torch.bfloat16, fault=fault, master_dtype=torch.float32, checkpoint_dir=tmp_path)

        return cluster.fork(number, program, count, least=3)

    workers = [start(number, 3) for number in range(3)]
    workers[0].killed()
    for worker in [start(3, 3), *workers]:
        worker.killed()
    expected = alone(lambda: train_with_plain_masters(make, torch.bfloat16))
    assert_no_rollback([start(number, 4) for number in range(4, 8)], expected)
    assert not torch.equal(expected["head.weight"], unsharded(make, torch.bfloat16)["head.weight"])


def test_each_worker_holds_only_its_share():
    def program(_):
        held = []
        train(lambda parameters: held.extend(adamw(parameters)) or held)
        return sum(state["exp_avg"].numel() for state in held[0].state.values())

    model = Net()
    trained = sum(one.numel() for name, one in model.named_parameters() if not name.startswith(("frozen", "unused")))
    shares = run(4, program)
    assert sum(shares) == 2 * trained and max(shares) < 0.7 * trained
