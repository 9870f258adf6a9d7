"""After a death, survivors compute only the micro-batches that went with the dead worker."""

import functools
import os
import signal

import data_job
import numpy as np
import pytest
import replica_job
import sharded_job
import torch
from harness import Cluster, alone, assert_same, die, eventually, outcomes
from kept_job import BATCHES, FATAL, computed_twice, die_when_reduced, number_of, through_a_death, train, train_plainly
from machines import Machines, name, run_replicas

import reknit
from reknit._gradients import buckets

MOMENTS = ["first", "last", "commit", "summary"]


@functools.cache
def one_worker(dtype=torch.float64):
    return alone(lambda: train(exact=True, dtype=dtype)[0])


def assert_all_close(results):
    assert_same([state for state, _ in results], [train_plainly()] * len(results), 1e-12)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("victim", [0, 2])
def test_nothing_is_computed_twice_and_the_result_is_that_of_plain_pytorch(victim, moment, small_buckets, tmp_path):
    results = through_a_death(tmp_path, victim, moment)
    assert_all_close(results)
    assert computed_twice(results) == []


@pytest.mark.parametrize("moment", MOMENTS)
def test_the_same_with_one_bucket(moment, tmp_path):
    results = through_a_death(tmp_path, 1, moment)
    assert_all_close(results)
    assert computed_twice(results) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("victim", "moment"), list(enumerate(MOMENTS)))
def test_exact_mode_keeps_its_bits(victim, moment, dtype, small_buckets, tmp_path):
    results = through_a_death(tmp_path, victim, moment, exact=True, dtype=dtype)
    assert_same([state for state, _ in results], [one_worker(dtype)] * 3)
    assert computed_twice(results) == []


@pytest.mark.parametrize(("moment", "exact"), [("first", False), ("summary", False), ("summary", True)])
def test_on_a_gpu_work_is_kept_too(moment, exact, double, small_buckets, tmp_path):
    results = through_a_death(tmp_path, 0, moment, start=double.install, exact=exact)
    assert_all_close(results)
    assert computed_twice(results) == []


def test_sums_that_were_broken_off_at_other_bytes_on_each_survivor_are_put_together(monkeypatch, tmp_path):
    def break_off(rank, point, step, *_):
        """Leaves the sum as a call would that had come so far, though this one has ended."""

        def tracked(x):
            own, (call, finished) = x.clone(), real(x)

            def partly():
                assert finished() == [(0, x.nbytes)]
                own[8 * rank : 8 * rank + 20] = x[8 * rank : 8 * rank + 20]
                x.copy_(own)
                return [(64 * rank, 64 * rank + 160)]

            monkeypatch.setattr(buckets, "sum_in_place_tracked", real)
            return call, partly

        if (point, step.index) == ("commit", FATAL) and not broken:
            broken.append(True)
            monkeypatch.setattr(buckets, "sum_in_place_tracked", tracked)

    real, broken = buckets.sum_in_place_tracked, []
    results = through_a_death(tmp_path, 3, "summary", also=break_off)
    assert_all_close(results)
    assert computed_twice(results) == []


@pytest.mark.parametrize("keep_work", [True, False])
def test_a_list_that_follows_step_kept_has_each_micro_batch_once(keep_work, tmp_path):
    def log(rank, point, step, _, own):
        if (point, step.index) == ("committed", FATAL):
            (tmp_path / f"own-{rank}").write_text("".join(f"{number_of(samples)} " for samples in own))

    through_a_death(tmp_path, 1, "last", also=log, keep_work=keep_work)
    logged = "".join(file.read_text() for file in tmp_path.glob("own-*"))
    assert sorted(map(int, logged.split())) == list(range(BATCHES))


def test_a_second_death_in_the_same_step_costs_only_that_workers_part(small_buckets, tmp_path):
    def program(rank):
        def at(point, step, _, number):
            if (rank, point, step.index) == (1, "commit", FATAL):
                die()
            # That micro-batch was the first victim's.
            if (point, step.index, number) == ("after", FATAL, 7) and rank != 1 and not (tmp_path / "once").exists():
                (tmp_path / "once").write_text(str(rank))
                die()

        return train(at, exact=True)

    with Cluster() as cluster:
        forks = cluster.founders(4, program)
        forks[1].killed()
        second = int(eventually(lambda: (tmp_path / "once").exists() and (tmp_path / "once").read_text()))
        results = outcomes([fork for rank, fork in enumerate(forks) if rank not in (1, second)])
    assert_same([state for state, _ in results], [one_worker()] * 2)
    assert computed_twice(results) == []


def test_the_death_of_the_member_that_gives_the_reduced_sums_loses_none_of_them(cluster):
    def program(rank):
        # They are in two buckets, and the call for the second is never started.
        weights = [torch.zeros(4, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.bfloat16)]
        job, attempts = reknit.join(dict(zip("ab", weights, strict=True))), 0
        for step in job.steps(16, 8, 1, epochs=1, reduce_in_float32=False):
            attempts += step.index
            for _ in step:
                sum(weight.sum() for weight in weights).backward()
            if (rank, attempts) == (3, 1):
                step._attempt._participant._summarise = lambda _, step=step: die_when_reduced(step)
            if (rank, attempts) == (0, 2):
                step._attempt._participant._send_planned = die
            if step.commit() and step.index:
                return [weight.grad[0].item() for weight in weights]
            for weight in weights:
                weight.grad = None

    assert outcomes(cluster.founders(4, program)[1:3]) == [[1, 1]] * 2


def test_reduced_sums_are_not_kept_if_an_objection_to_them_may_have_been_lost_with_a_member(cluster, tmp_path):
    def program(rank):
        weight, attempts = torch.zeros(4, requires_grad=True), 0
        (tmp_path / f"w{rank}").write_text(str(os.getpid()))
        for step in reknit.join({"weight": weight}).steps(12, 6, 1, epochs=1):
            attempts += step.index
            for _ in step:
                (weight.sum() * (100 if (rank, attempts) == (1, 1) else 1)).backward()
            if attempts == 1:
                # All reduce and none votes yes. Only then does one find its sums wrong.
                reduction = step._attempt._participant
                step._attempt._vote = lambda own=reduction: own._retry("a slip", "none") if rank == 1 else None
            if step.commit() and step.index:
                return weight.grad[0].item()
            if (rank, attempts) == (0, 1):
                # The last one has asked for the next attempt, and never says in it what it keeps.
                eventually(lambda: "waits in" in (cluster.job()["members"][2].get("doing") or ""))
                os.kill(int((tmp_path / "w2").read_text()), signal.SIGSTOP)
            weight.grad = None

    assert outcomes(cluster.founders(3, program)[:2]) == [pytest.approx(1)] * 2


def test_reduced_sums_are_not_kept_where_the_dead_worker_may_have_had_weights_of_its_own(cluster):
    def program(rank):
        weight = torch.zeros(4, requires_grad=True)
        with reknit.join({"weight": weight}).rounds(2) as rounds:
            while round := rounds.begin():
                for _ in round.split(3):
                    round.weight(100 if rank == 2 else 10)
                    weight.sum().backward()
                if (rank, round.index) == (2, 1):
                    round._attempt._participant._summarise = lambda _, round=round: die_when_reduced(round)
                if round.commit() and round.index:
                    return weight.grad[0].item()
                weight.grad = None

    assert outcomes(cluster.founders(3, program)[:2]) == [pytest.approx(1)] * 2


def test_a_nan_that_the_dead_worker_had_sent_is_not_kept(small_buckets, tmp_path):
    def spoil(rank, point, step, model, _):
        if (rank, point, step.index) == (1, "before", FATAL):
            model.body[4].bias.register_hook(lambda gradient: gradient * torch.nan)

    assert_all_close(through_a_death(tmp_path, 1, "summary", also=spoil))


def test_the_sums_of_an_attempt_that_fails_its_audit_are_not_kept(cluster, tmp_path):
    def program(rank, folder="together"):
        model = torch.nn.Linear(2, 1).double()
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        # An audit precedes the checkpoint.
        job = reknit.join({"model": model}, checkpoint_dir=tmp_path / folder, checkpoint_every=2)
        for step in job.steps(6, 6, 1, steps=3, shuffle=False):
            for [sample] in step:
                model(torch.tensor([sample, 1.0]).double() / 5).square().sum().backward()
            if step.commit():
                optimizer.step()
                model.bias.data += (rank, step.index) == (2, 1)
            optimizer.zero_grad()
        return dict(model.state_dict())

    assert_same(outcomes(cluster.founders(3, program)), [alone(lambda: program(0, "alone"))] * 3, 1e-12)
    assert cluster.aborts() > 0


def sum_by_hand(rank, folder, when, **options):
    """It reduces what it has gathered from the micro-batches of each attempt."""
    weight, totals, computed = torch.ones(2, requires_grad=True), [], []
    job = reknit.join({"weight": weight})
    for step in job.steps(40, 8, 1, steps=4, shuffle=False, **options):
        own = 0
        for [sample] in step:
            (weight * sample).sum().backward()
            own += sample
            computed.append((step.index, sample))
        if step.index == FATAL:
            (folder / str(rank)).touch()
            if rank == 1:
                eventually((folder / "0").exists), die()
        total = None
        if when(step) == "inside":
            with step:
                total = job.world.all_reduce(own)
        if step.commit():
            totals.append(job.world.all_reduce(own) if when(step) == "after" else total)
        weight.grad = None
    return totals, computed


@pytest.mark.parametrize("place", ["inside", "after"])
def test_a_program_that_reduces_results_of_its_own_gets_every_micro_batch_again(place, cluster, tmp_path):
    survivor, _ = cluster.founders(2, lambda rank: sum_by_hand(rank, tmp_path, lambda _: place))
    assert survivor.outcome()[0] == [28, 92, 156, 220]


def test_a_first_collective_in_the_attempt_with_kept_work_costs_that_attempt(cluster, tmp_path):
    def when(step):
        return "inside" if step.index == FATAL and step._attempt._native.is_retry else None

    survivor, _ = cluster.founders(2, lambda rank: sum_by_hand(rank, tmp_path, when))
    assert survivor.outcome()[0] == [None, None, 156, None]


@pytest.mark.parametrize("index", [FATAL, FATAL + 1])
def test_a_first_collective_after_that_attempt_gets_a_warning(index, cluster, tmp_path, capfd):
    def when(step):
        return "after" if step.index == index else None

    cluster.founders(2, lambda rank: sum_by_hand(rank, tmp_path, when))[0].outcome()
    assert "step 2 of loop 0 has kept micro-batches from an aborted attempt" in capfd.readouterr().err


@pytest.mark.parametrize(("keep_work", "place"), [(True, "after"), (False, None)])
def test_the_program_can_decide(keep_work, place, cluster, tmp_path):
    survivor, _ = cluster.founders(2, lambda rank: sum_by_hand(rank, tmp_path, lambda _: place, keep_work=keep_work))
    assert len(computed_twice([survivor.outcome()])) == (0 if keep_work else 4)


def test_a_round_that_is_split_otherwise_after_the_abort_begins_afresh(cluster, tmp_path):
    def program(rank):
        weight, seen = torch.zeros(1, requires_grad=True), []
        with reknit.join({"weight": weight}).rounds(1) as rounds:
            while round := rounds.begin():
                for number in round.split(4 if seen else 6):
                    (weight * number).sum().backward()
                seen.append(list(round.share))
                (tmp_path / str(rank)).touch()
                if rank == 1:
                    eventually((tmp_path / "0").exists), die()
                round.commit()
        return seen, weight.grad.item()

    assert cluster.founders(2, program)[0].outcome() == ([[0, 1, 2], [0, 1, 2, 3]], 1.5)


def test_metrics_without_a_model_are_kept_and_a_share_may_have_gaps(cluster, tmp_path):
    def program(rank):
        shares = []
        with reknit.join({"x": np.zeros(1)}).rounds(2) as rounds:
            assert rounds.begin().commit()
            while round := rounds.begin():
                for number in round.split(6):
                    round.weight(number), round.record(mean=number), round.add(total=number)
                shares.append(round.share)
                (tmp_path / str(rank)).touch()
                if rank != 1:
                    eventually((tmp_path / "1").exists), die()
                eventually(lambda: cluster.metric("reknit_members") == 1)
                if round.commit():
                    return shares, round.metrics, round.totals

    shares, metrics, totals = cluster.founders(3, program)[1].outcome()
    assert (shares[0], shares[-1], shares[-1].start, shares[-1].stop) == (range(2, 4), (0, 1, 4, 5), 0, 6)
    assert (metrics, totals) == ({"mean": 55 / 15}, {"total": 15})


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize("data", [reknit.Stream(data_job.open_lane), data_job.Indexed()], ids=["stream", "indexed"])
def test_streams_and_loader_processes(data, loaders, monkeypatch, tmp_path):
    def program(rank):
        def hook(job, step):
            if step.index == FATAL:
                (tmp_path / f"worked-{rank}").touch()
                if rank == 1:
                    eventually(lambda: len(list(tmp_path.glob("worked-*"))) == 3), die()

        def add(step, counts):
            computed.extend((step.index, number) for number in counts.nonzero().flatten().tolist())
            real(step, counts=counts)

        computed, real = [], reknit.Step.add
        monkeypatch.setattr(reknit.Step, "add", add)
        return data_job.train(data, hook, micro_batch=1, epochs=1, num_workers=loaders), computed

    with Cluster() as cluster:
        forks = cluster.founders(3, program)
        results = outcomes(forks[::2])
    assert_same([state for state, _ in results], [alone(lambda: data_job.train(data, micro_batch=1, epochs=1))] * 2)
    assert computed_twice(results) == []


def test_a_sharded_optimizer(cluster):
    def program(_):
        def forward(model, samples, index):
            computed.append((index, samples[0]))
            return real(model, samples, index)

        computed, real, sharded_job.Net.forward = [], sharded_job.Net.forward, forward
        return sharded_job.train(fault=sharded_job.faults(("w1", 5, "before the commit")))[0], computed

    results = outcomes(cluster.founders(3, program)[::2])
    assert_same([state for state, _ in results], [sharded_job.unsharded()] * 2)
    assert computed_twice(results) == []


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("layout", [(2, None), (None, 2)], ids=["fsdp", "tp"])
def test_replicas(layout, exact, cluster, tmp_path):
    def program():
        def at(point, step):
            if (point, step.index) == ("pass", FATAL):
                passes.append(step._attempt._number)
                (tmp_path / f"worked-{name()}").touch()
            if (point, step.index) == ("commit", FATAL) and name() == "a-1":
                eventually((tmp_path / "worked-b-0").exists), die()

        passes = []
        return replica_job.train(layout, 4, exact=exact, at=at), passes

    with Machines(cluster, program) as machines:
        options = "--start-workers 4 --restarts 0"
        machines.start("a", 2, 2, options), machines.start("b", 2, 2, options).wait()
        (state, passes), _ = (machines.outcomes()[f"b-{rank}"] for rank in range(2))
    assert len(passes) == len(set(passes)) == (3 if layout[0] else 5)
    if exact:
        assert_same(state, run_replicas(lambda: replica_job.train(layout, 4, exact=True), 2, 2)[0])
    replica_job.assert_close(state, replica_job.train_plainly(4))


def test_the_samples_of_kept_micro_batches_count_once(cluster, tmp_path):
    def program(rank):
        def at(point, step, *_):
            if (point, step.index, rank) == ("commit", FATAL, 1):
                die()

        return train(at)

    cluster.founders(2, program)[0].outcome()
    assert cluster.metric("reknit_samples_total") == 5 * BATCHES * 3
