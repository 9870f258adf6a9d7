"""`step.skip()`: the data moves on, and the state does not."""

import copy

import pytest
import torch
from harness import alone, assert_same, die, outcomes, run
from torch import nn

import reknit

X = torch.linspace(-2, 2, 240, dtype=torch.float64).reshape(60, 4).sin()
#: One in the first micro-batch of step 1, and one in the last of step 3.
X[13, 0] = X[47, 2] = torch.nan


def make():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4), nn.Linear(4, 1)).double()
    return model, torch.optim.Adam(model.parameters(), 0.1, eps=1e-3)


def plainly(size):
    model, optimizer = make()
    for batch in (batch for batch in X.split(12) if batch.isfinite().all()):
        after_first = None
        for x in batch.split(size):
            (model(x).square().mean() * size / 12).backward()
            after_first = after_first or copy.deepcopy(list(model.buffers()))
        torch._foreach_copy_(list(model.buffers()), after_first)
        optimizer.step(), optimizer.zero_grad()
    return dict(model.state_dict())


def train(how, data=X, hook=lambda step: None, checkpoints=None, **options):
    model, optimizer = make()
    log = []
    job = reknit.join({"model": model, "optimizer": reknit.shard(optimizer), "log": log}, checkpoint_dir=checkpoints)
    for step in job.steps(data, 12, 3, epochs=1, shuffle=False, **options):
        is_bad = False
        with step:
            for x in step:
                step.add(samples=len(x))
                loss = model(x).square().mean()
                is_bad |= not x.isfinite().all()
                if is_bad and how != "after the loop":
                    step.skip()
                    if how == "break":
                        break
                    if how == "continue":
                        continue
                loss.backward()
        if is_bad and how == "after the loop":
            step.skip()
        hook(step)
        if committed := step.commit():
            optimizer.step()
        assert committed or all(one.grad is None for one in model.parameters())
        optimizer.zero_grad()
        if committed or step.skipped:
            log.append((step.index, committed, step.skipped))
            assert how == "break" or step.totals == {"samples": 12}
            if checkpoints and step.skipped:
                job.save()
    return dict(model.state_dict()), log


LOG = [(index, index % 2 == 0, index % 2 == 1) for index in range(5)]
pytestmark = pytest.mark.filterwarnings("ignore:the SyncBatchNorm", "ignore:this worker takes", "ignore:totals lack")


@pytest.mark.parametrize("how", ["backward", "continue", "break", "after the loop"])
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_one_member_has_all_skip(workers, how, small_buckets):
    assert_same(run(workers, lambda _: train(how)), [(alone(lambda: plainly(3)), LOG)] * workers, 1e-9)


def test_on_a_gpu(double, small_buckets):
    got = run(3, lambda rank: (double.install(rank), train("continue"))[1])
    assert_same(got, [(alone(lambda: plainly(3)), LOG)] * 3, 1e-9)


def test_in_lockstep():
    assert_same(run(3, lambda _: train("backward", lockstep=True)), [(alone(lambda: plainly(12)), LOG)] * 3, 1e-9)


def test_a_stream_through_a_kill_in_a_skipped_step_a_join_and_a_resume(cluster, tmp_path):
    def program(rank, deaths=None):
        def hook(step):
            return deaths is not None and deaths.get(rank) == step.index and die()

        return train("continue", reknit.Stream(lambda *_: X, 1), hook, deaths and tmp_path, exact=True)

    deaths = {0: 1, 2: 4}
    first, second = cluster.founders(2, lambda rank: program(rank, deaths), least=2)
    first.killed(), cluster.fork(2, lambda rank: program(rank, deaths), 2, 2).killed(), second.stop()
    expected = alone(lambda: program(0))
    assert_same(run(3, lambda rank: program(3 + rank, deaths)), [expected] * 3)
    assert_same(expected, (alone(lambda: plainly(3)), LOG), 1e-9)


@pytest.mark.parametrize("state", [None, {"count": [0]}, {"x": torch.ones(1, requires_grad=True)}])
@pytest.mark.parametrize("split", [True, False])
def test_rounds_with_and_without_micro_batches(split, state, cluster):
    def program(rank):
        job, log, skips = reknit.join(state), [], rank == 2
        with job.rounds(3) as rounds:
            while round := rounds.begin():
                list(round.split(1) if split else ())
                if skips and round.index == 1:
                    round.skip()
                    skips = False
                if round.commit() or round.skipped:
                    log.append(round.skipped)
        return log

    assert outcomes(cluster.founders(3, program)) == [[False, True, False]] * 3
    assert cluster.aborts() == (state is None and not split)


def test_after_a_break_the_rest_of_the_step_is_as_on_the_other_members():
    def program(rank):
        weight = torch.ones(2, requires_grad=True)
        job = reknit.join({"weight": weight})
        for step in job.steps(8, 8, 2, epochs=1):
            for _ in step:
                if rank == 1:
                    step.skip()
                    break
                weight.sum().backward()
            weight.square().sum().backward()
            members = job.world.all_reduce(1)
            assert not step.commit() and step.skipped
        return members, torch.rand(()).item()

    first, second = run(2, program)
    assert first == second and first[0] == 2


def test_totals_that_a_break_has_cut_short_get_a_warning():
    for step in reknit.join().steps(8, 8, 2, epochs=1):
        for batch in step:
            step.add(samples=len(batch))
            step.skip()
            break
        with pytest.warns(UserWarning, match="totals lack the micro-batches"):
            step.commit()
        assert step.totals == {"samples": 2}


def test_it_is_too_late_after_the_commit():
    for step in reknit.join().steps(steps=1):
        step.commit()
        with pytest.raises(reknit.UsageError, match=r"belongs before step.commit\(\)"):
            step.skip()
