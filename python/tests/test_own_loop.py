"""`job.rounds`: a loop with its own data and control flow gives what plain PyTorch gives."""

import sys
import warnings
from contextlib import ExitStack

import pytest
import torch
from harness import Command, Fork, alone, assert_same, die, outcomes, run
from torch import nn

import reknit

ROUNDS = 6
either_mode = pytest.mark.parametrize("exact", [False, True])


def count_of(index):
    return [5, 1, 8][index % 3]


def batch(index, number):
    x = torch.randn(1 + (index + number) % 4, 3, generator=torch.Generator().manual_seed(100 * index + number))
    return x, x.sum(1, keepdim=True).sin()


class Learner:
    def __init__(self, fault=lambda *_: None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.fault, self.log, self.begun = fault, [], []

    def join(self, **options):
        self.job = reknit.join({"model": self.model, "optimizer": self.optimizer, "log": self.log}, **options)
        return self

    def loss(self, x, y):
        return (self.model(x) - y).square().mean()

    def update(self, loss, samples):
        self.optimizer.step()
        self.log.append((torch.tensor(loss), samples))

    def train_plainly(self, rounds=ROUNDS):
        for index in range(rounds):
            x, y = map(torch.cat, zip(*(batch(index, number) for number in range(count_of(index))), strict=True))
            (loss := self.loss(x, y)).backward()
            self.update(loss.item(), len(x))
            self.optimizer.zero_grad()
        return self

    def train(self, exact, label=None, stop=None):
        with self.job.rounds(ROUNDS, exact=exact) as rounds:
            while round := rounds.begin():
                self.begun.append((label, round.index))
                for number in round.split(count_of(round.index)):
                    x, y = batch(round.index, number)
                    round.weight(len(x))
                    (loss := self.loss(x, y)).backward()
                    round.record(loss=loss)
                    round.add(samples=len(x))
                self.fault(self.job.worker, label, round.index)
                if committed := round.commit():
                    self.update(round.metrics["loss"], round.totals["samples"])
                self.optimizer.zero_grad()
                if committed and round.index == stop:
                    break
        return self

    def result(self):
        return self.model.state_dict(), self.log


def dies_at(*place):
    return lambda *at: at[-len(place) :] == place and die()


def check(results, exact, undisturbed, plain):
    """All members agree, with plain PyTorch up to rounding, and in exact mode with one worker bit for bit."""
    assert_same(results, [results[0]] * len(results))
    assert_same(results[0], alone(plain), 1e-5)
    if exact:
        assert_same(results[0], alone(undisturbed))


def check_one_loop(results, exact):
    check(results, exact, lambda: Learner().join().train(exact).result(), lambda: Learner().train_plainly().result())


@either_mode
def test_any_number_of_workers_equals_plain_pytorch(exact, small_buckets, start_device):
    def program(rank):
        start_device(rank)
        return Learner().join().train(exact).result()

    check_one_loop(run(3, program), exact)


@either_mode
def test_a_round_comes_again_after_a_kill_and_a_joiner_begins_at_the_jobs_index(exact, cluster):
    def program(_):
        learner = Learner(dies_at("w1", None, 3)).join().train(exact)
        return learner.result(), [index for _, index in learner.begun]

    founders = cluster.founders(2, program, least=2)
    founders[1].killed()
    results, indexes = zip(*outcomes([founders[0], cluster.fork(2, program)]), strict=True)
    assert indexes == ([0, 1, 2, 3, 3, 4, 5], [3, 4, 5])
    check_one_loop(list(results), exact)


@either_mode
def test_a_job_resumes_from_a_save_with_other_workers(exact, tmp_path):
    def first():
        learner = Learner().join(checkpoint_dir=tmp_path)
        learner.update = lambda *given: (Learner.update(learner, *given), len(learner.log) == 4 and save(learner))
        learner.train(exact)

    def save(learner):
        learner.optimizer.zero_grad()
        learner.job.save()
        die()

    def second(_):
        learner = Learner().join(checkpoint_dir=tmp_path).train(exact)
        assert learner.begun == [(None, 4), (None, 5)]
        return learner.result()

    Fork(first).killed()
    check_one_loop(run(2, second), exact)


def stages(learner):
    """A loop that is broken off, a map, a loop of steps, and two more loops from one place."""
    job = learner.job
    learner.train(True, "first", stop=2)
    job.map(4, lambda samples: learner.loss(*batch(9, samples[0])).item())
    for step in job.steps(steps=2):
        step.commit()
    for label in "second", "third":
        learner.train(True, label)
        job.map(2, len)
    return learner.result()


def check_stages(results):
    def plain():
        return Learner().train_plainly(3).train_plainly().train_plainly().result()

    check(results, True, lambda: stages(Learner().join()), plain)


def test_a_joiner_passes_other_loops_and_maps(cluster):
    def program(_):
        return stages(Learner(dies_at("w1", "third", 2)).join())

    founders = cluster.founders(2, program, least=2)
    founders[1].killed()
    check_stages(outcomes([founders[0], cluster.fork(2, program)]))


def test_a_resumed_job_passes_other_loops_and_maps(tmp_path):
    def program(fault=lambda *_: None):
        learner = Learner(fault).join(checkpoint_dir=tmp_path, checkpoint_every=2)
        return stages(learner), learner.begun[0][0]

    Fork(lambda: program(dies_at("third", 5))).killed()
    results, labels = zip(*run(2, lambda _: program()), strict=True)
    assert "first" not in labels
    check_stages(list(results))


def test_a_loop_made_of_callbacks_with_a_map_between_its_rounds():
    def program(_):
        learner, stack = Learner().join(), ExitStack()
        rounds, sums = stack.enter_context(learner.job.rounds(ROUNDS, name="fit")), []
        for index in range(ROUNDS):
            round = rounds.begin()
            numbers = round.split(count_of(index))
            for expected in round.share:
                assert next(numbers) == expected
                x, y = batch(index, expected)
                (loss := learner.loss(x, y)).backward()
                round.weight(len(x))
                round.record(loss=loss)
                round.add(samples=len(x))
            assert round.commit()
            learner.update(round.metrics["loss"], round.totals["samples"])
            learner.optimizer.zero_grad()
            sums.append(sum(learner.job.map(4, sum)))
        assert sums == [6] * ROUNDS and rounds.begin() is None and rounds.begin() is None
        stack.close()
        return learner.result()

    check_one_loop(run(2, program), exact=False)


def test_weights_are_equal_by_default_and_a_round_that_is_not_split_averages_the_members():
    def program(rank):
        x, gradients = torch.zeros((), requires_grad=True), []
        with reknit.join({"x": x}).rounds(3) as rounds:
            while round := rounds.begin():
                for number in [rank] if round.index == 1 else round.split(5):
                    (x * number).backward()
                assert round.commit()
                gradients.append(x.grad.item())
                x.grad = None
        return gradients

    assert run(2, program) == [pytest.approx([2, 0.5, 2])] * 2


def test_rounds_need_no_model():
    def program(_):
        with reknit.join().rounds(1) as rounds:
            for number in (round := rounds.begin()).split(4):
                round.weight(number)
                round.record(number=number)
                round.add(count=1)
            return round.commit(), round.metrics, round.totals

    assert run(3, program) == [(True, {"number": pytest.approx(14 / 6)}, {"count": 4})] * 3


def test_with_round_swallows_the_abort_of_a_collective(cluster):
    def program(rank):
        job, log = reknit.join(), []
        with job.rounds(2) as rounds:
            while round := rounds.begin():
                with round:
                    if (rank, round.index) == (1, 1):
                        die()
                    log.append((job.world.all_reduce(1), round.commit()))
        return log

    assert outcomes(cluster.founders(2, program)[:1]) == [[(2, True), (1, True)]]


@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("counts", [(4, 6), (2, 3), (4, None)])
@either_mode
def test_members_that_split_differently_get_a_mismatch(counts, exact, has_model):
    def program(rank):
        x = torch.zeros((), requires_grad=True)
        with reknit.join({"x": x} if has_model else None).rounds(1, exact=exact) as rounds:
            round = rounds.begin()
            for _ in [0] if counts[rank] is None else round.split(counts[rank]):
                x.backward()
            with pytest.raises(reknit.MismatchError):
                round.commit()
            round, x.grad = rounds.begin(), None
            for _ in round.split(2):
                x.backward()
            return round.index, round.commit()

    assert run(2, program) == [(0, True)] * 2


def test_a_warning_names_the_programs_line():
    def program():
        counter = torch.zeros(())
        with warnings.catch_warnings(record=True) as said, reknit.join({"counter": counter}).rounds(1) as rounds:
            warnings.simplefilter("always")
            for _ in (round := rounds.begin()).split(2):
                counter += 1
            round.commit()
        return [warning.filename for warning in said]

    assert alone(program) == [__file__]


@pytest.mark.parametrize(
    ("message", "body"),
    [
        (r"a round was left without commit\(\)", lambda _, rounds: (rounds.begin(), rounds.begin())),
        (r"a round was left without commit\(\)", lambda _, rounds: list(rounds.begin().split(2))),
        ("known only after", lambda _, rounds: rounds.begin().share),
        (r"after close\(\)", lambda _, rounds: (rounds.begin().commit(), rounds.close(), rounds.begin())),
        ("at least 1 micro-batch", lambda _, rounds: rounds.begin().split(0)),
        ("micro-batches must be a whole number", lambda _, rounds: rounds.begin().split(2.5)),
        ("once in each round", lambda _, rounds: ((round := rounds.begin()).split(2), round.split(2))),
        ("once in each round", lambda _, rounds: ((round := rounds.begin()).commit(), round.split(2))),
        ("2 of this worker's micro-batches left", lambda _, rounds: ((one := rounds.begin()).split(2), one.commit())),
        ("called twice in one round", lambda _, rounds: ((round := rounds.begin()).commit(), round.commit())),
        (r"round.weight\(\) belongs inside .* round.split", lambda _, rounds: rounds.begin().weight(1)),
        ("must be finite", lambda _, rounds: (next((round := rounds.begin()).split(1)), round.weight(-1))),
        ("do not nest", lambda job, rounds: (rounds.begin().commit(), list(job.steps(steps=1)))),
        ("do not nest", lambda job, rounds: [rounds.begin() for _ in job.steps(steps=1)]),
        ("belongs inside `with", lambda job, _: job.rounds(1).begin()),
        ("have been used", lambda _, rounds: rounds.__enter__()),
        ("rounds must be a whole number", lambda job, _: job.rounds(-1)),
        ("needs sums in float32", lambda job, _: job.rounds(1, exact=True, reduce_in_float32=False)),
    ],
)
def test_misuse_is_named_and_a_lone_job_goes_on(message, body):
    def program():
        job = reknit.join()
        with pytest.raises(reknit.UsageError, match=message), job.rounds(2) as rounds:
            body(job, rounds)
        with pytest.raises(reknit.UsageError, match="after the end of `with"):
            rounds.begin()
        return [step.commit() for step in job.steps(steps=1)]

    assert alone(program) == [True]


def test_a_loop_that_has_failed_is_not_taken_for_one_that_is_over():
    def program():
        with reknit.join().rounds(2) as rounds:
            rounds.begin()
            for message in "left without commit", "an earlier begin":
                with pytest.raises(reknit.UsageError, match=message):
                    rounds.begin()

    alone(program)


def test_an_optimizer_must_wait_for_the_commit_only_while_the_loop_lasts():
    def program():
        learner = Learner().join()
        with pytest.raises(reknit.UsageError, match="before the commit"), learner.job.rounds(1) as rounds:
            rounds.begin()
            learner.optimizer.step()
        learner.optimizer.step()

    alone(program)


@pytest.mark.parametrize("closes", [False, True])
def test_a_loop_that_counts_its_calls_is_told_of_the_round_that_an_abort_has_cost(closes, cluster):
    def program(rank):
        job, committed = reknit.join(), []
        try:
            with job.rounds(3) as rounds:
                for _ in range(3):
                    with rounds.begin() as round:
                        if (rank, round.index) == (1, 1):
                            die()
                        job.world.barrier()
                        committed += [round.index] if round.commit() else []
                if closes:
                    rounds.close()
        except reknit.UsageError as error:
            return committed, "the last round has not been run" in str(error)
        return committed, False

    assert outcomes(cluster.founders(2, program)[:1]) == [([0, 1], not closes)]


def test_a_loop_that_is_left_after_its_last_commit_writes_its_checkpoint(tmp_path):
    def program(_):
        count = torch.zeros(())
        with reknit.join({"count": count}, checkpoint_dir=tmp_path).rounds(3) as rounds:
            for _ in range(3):
                count += rounds.begin().commit()

    run(2, program)
    assert alone(lambda: reknit.load(tmp_path)["count"].item()) == 3


def test_a_number_must_be_taken_before_its_backward_pass():
    def program():
        x = torch.zeros((), requires_grad=True)
        with reknit.join({"x": x}).rounds(2) as rounds:
            round = rounds.begin()
            x.backward()
            numbers = round.split(2)
            x.grad.zero_()
            for _ in numbers:
                x.backward()
            assert round.commit() and x.grad == 1
            numbers = (round := rounds.begin()).split(2)
            x.backward()
            with pytest.raises(reknit.UsageError, match="and its first number"):
                next(numbers)

    alone(program)


def test_a_lone_job_goes_on_after_an_exception_has_left_a_stack_open():
    def program():
        learner = Learner().join()
        stack = ExitStack()
        stack.enter_context(learner.job.rounds(2)).begin().split(2)
        del stack
        return learner.train(exact=False).result()

    assert_same(alone(program), alone(lambda: Learner().train_plainly().result()), 1e-5)


def test_an_exception_in_a_step_that_is_still_open_at_the_exit_gives_status_1():
    script = """
import torch, reknit
model = torch.nn.BatchNorm1d(3)
steps = iter(reknit.join({"model": model}).steps(4, 4, 1, steps=3))
for step in steps:
    for _ in step:
        model(torch.randn(4, 3)).mean().backward()
        raise ValueError
"""
    Command(sys.executable, "-c", script).wait(1)
