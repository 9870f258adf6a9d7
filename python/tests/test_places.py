"""A joiner or a resumed job finds the job's place in a program that branches on results."""

import sys
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from harness import Command, Fork, alone, assert_same, die, outcomes, run

import reknit

DATA = torch.linspace(-1, 1, 32).reshape(8, 4)


class Run:
    """A small model whose validation loss only gets worse."""

    def __init__(self, folder=None, fault=lambda *_: None, rate=0.05, period=None, **options):
        torch.manual_seed(0)
        self.model, self.fault, self.best = torch.nn.Linear(4, 1), fault, {"loss": 1e9, "bad": 0}
        self.optimizer = torch.optim.SGD(self.model.parameters(), rate, momentum=0.5)
        self.schedule = period and torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, period)
        state = {"model": self.model, "optimizer": self.optimizer, "best": self.best, "schedule": self.schedule}
        self.job = reknit.join(state, checkpoint_dir=folder, **options)

    def train(self, label, sign=1, epochs=1, stop=None, **options):
        for step in self.job.steps(DATA, 4, 2, epochs=epochs, exact=True, **options):
            for x in step:
                (self.model(x) - sign * x.sum(1, keepdim=True)).square().mean().backward()
            self.fault(self.job, label, step.index)
            if committed := step.commit():
                self.optimizer.step()
                if self.schedule:
                    self.schedule.step()
            self.optimizer.zero_grad()
            if committed and step.index == stop:
                break

    def validate(self):
        parts = self.job.map(DATA, lambda x: (self.model(x) + x.sum(1, keepdim=True)).square().sum().item(), 4)
        return parts and sum(parts)

    def is_stale(self, loss):
        self.best.update(loss=min(loss, self.best["loss"]), bad=0 if loss < self.best["loss"] else self.best["bad"] + 1)
        return self.best["bad"] >= 2

    def result(self):
        return self.model.state_dict(), self.optimizer.param_groups[0]["lr"], self.best


def stop_early_and_tune(run):
    for epoch in range(10):
        run.train(("pretrain", epoch))
        if (loss := run.validate()) is not None and run.is_stale(loss):
            break
    for epoch in range(4):
        run.train(("tune", epoch), -1)
        run.validate()


def stop_each_stage_early(run):
    for stage in "pretrain", "tune":
        run.best.update(loss=1e9, bad=0)
        for epoch in range(10):
            run.train((stage, epoch), 1 if stage == "pretrain" else 2)
            if (loss := run.validate()) is not None and run.is_stale(loss):
                break


def stop_each_numbered_stage_early(run):
    for stage in range(2):
        run.best.update(loss=1e9, bad=0)
        for epoch in range(10):
            run.train((("pretrain", "tune")[stage], epoch), stage + 1)
            if (loss := run.validate()) is not None and run.is_stale(loss):
                break


def score_when_better(run):
    for epoch in range(4):
        run.train(("tune", epoch), -1)
        if (loss := run.validate()) is not None and not run.is_stale(loss):
            run.validate()


def skip_a_stage(run):
    loss = None
    for stage in "pretrain", "extra", "tune":
        if stage != "extra" or loss is None:
            for epoch in range(3):
                run.train((stage, epoch), len(stage))
            loss = run.validate()


def tune_in_some_rounds(run):
    epoch = 0
    while epoch < 4:
        run.train(("pretrain", epoch))
        if run.validate() is None or epoch:
            run.train(("tune", epoch), -epoch)
        epoch += 1


def stop_by_exception(run):
    with suppress(StopIteration):
        for epoch in range(10):
            run.train(("pretrain", epoch))
            (loss := run.validate()) is not None and run.is_stale(loss) and next(iter([]))
    for epoch in range(3):
        run.train(("tune", epoch), -1)


class Stages:
    """A program that keeps its counters in attributes."""

    def __call__(self, run):
        for self.stage in "pretrain", "tune":
            run.best.update(loss=1e9, bad=0)
            for self.epoch in range(10):
                run.train((self.stage, self.epoch), 1 if self.stage == "pretrain" else 2)
                if (loss := run.validate()) is not None and run.is_stale(loss):
                    break


def result_of(program, *arguments, **options):
    program(run := Run(*arguments, **options))
    return run.result()


def dies_at(*place, worker=None):
    return lambda job, *at: at == place and worker in (None, job.worker) and die()


PROGRAMS = pytest.mark.parametrize(
    "program",
    [
        stop_early_and_tune,
        stop_each_stage_early,
        stop_each_numbered_stage_early,
        score_when_better,
        skip_a_stage,
        tune_in_some_rounds,
        stop_by_exception,
        Stages(),
    ],
)


@PROGRAMS
def test_a_joiner_comes_to_the_jobs_loop(program, cluster):
    founders = cluster.founders(2, lambda _: result_of(program, None, dies_at(("tune", 1), 1, worker="w1")), least=2)
    founders[1].killed()
    joiner = cluster.fork(2, lambda _: result_of(program))
    assert_same(outcomes([founders[0], joiner]), [alone(lambda: result_of(program))] * 2)


@PROGRAMS
@pytest.mark.parametrize("workers", [1, 2])
def test_a_resumed_job_comes_to_its_checkpoints_loop(program, workers, tmp_path):
    def resume(_=0):
        return result_of(program, tmp_path)

    Fork(lambda: result_of(program, tmp_path, dies_at(("tune", 2), 1))).killed()
    resumed = [alone(resume)] if workers == 1 else run(workers, resume)
    assert_same(resumed, [alone(lambda: result_of(program))] * workers)


def needs_a_result(run):
    run.train("first")
    if run.validate() is not None:
        run.train("second")


def never_ends(run):
    while True:
        for step in run.job.steps(steps=1):
            run.best["bad"] += step.commit()
        if run.best["bad"] == 2:
            break
    run.train("second")


@pytest.mark.parametrize(("program", "cause"), [(needs_a_result, "has ended before"), (never_ends, "keeps passing")])
def test_a_joiner_that_cannot_come_to_the_jobs_loop_is_refused_with_both_places(program, cause, cluster):
    founders = cluster.founders(2, lambda _: result_of(program, None, dies_at("second", 1, worker="w1")), least=2)
    founders[1].killed()
    error = cluster.fork(2, lambda _: result_of(program)).outcome(1)
    assert cause in error and "The job is at `" in error and "run.train#" in error and "has come to `" in error
    assert cluster.job()["state"] == "paused"


SCRIPT = """
import sys, reknit
count = {"steps": 0}
job = reknit.join({"count": count}, checkpoint_dir=sys.argv[1])
def train(steps, **options):
    for step in job.steps(steps=steps, **options):
        count["steps"] += step.commit()
# A line for an edit.
for epoch in range(2):
    train(3)
train(4)
print("steps:", count["steps"])
"""


def launch(text, folder, name="train.py"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return Command(sys.executable, folder / name, folder / "saved")


def test_a_place_survives_added_lines_other_arguments_and_a_moved_file(tmp_path):
    assert "steps: 10" in launch(SCRIPT, tmp_path).wait()
    edited = SCRIPT.replace("# A line for an edit.", "for i in map(str, sys.argv):\n    print(i)")
    assert "steps: 12" in launch(edited.replace("train(4)", "train(\n6\n)"), tmp_path, "moved/main.py").wait()


def test_a_lone_worker_that_misses_its_loop_fails_and_a_name_brings_it_there(tmp_path):
    launch(SCRIPT, tmp_path).wait()
    renamed = SCRIPT.replace("train(4)", "tune = train\ntune(5)")
    assert "The job is at `train#1 > job.steps#0`" in launch(renamed, tmp_path).wait(1)
    assert "steps: 11" in launch(renamed.replace("(5)", "(5, name='train#1 > job.steps#0')"), tmp_path).wait()


def test_a_first_loop_that_has_moved_resumes_with_a_warning(tmp_path):
    head = SCRIPT.partition("# A line")[0]
    launch(head + "train(3)", tmp_path).wait()
    output = launch(head + "tune = train\ntune(5)\nprint(count)", tmp_path).wait()
    assert "{'steps': 5}" in output and output.count("is taken for that one") == 1


@pytest.mark.parametrize("edit", [("train(3)", "train(5)"), ("range(2)", "range(4)")])
def test_steps_that_were_added_before_the_checkpoints_loop_are_refused(edit, tmp_path):
    launch(SCRIPT, tmp_path).wait()
    output = launch(SCRIPT.replace(*edit), tmp_path).wait(1)
    assert "the new steps are not trained" in output and "reknit.load" in output and "steps: " not in output


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("for steps in [3], [4]:\n    train(*steps)", "for steps in [5], [4]:\n    train(*steps)", "are not trained"),
        ("train(3)\ntrain(3)", "if not sys.argv:\n    train(1)\ntrain(3)\ntrain(3)", "has come by `train#0"),
        ("train(3, name='first')", "train(3, name='second')", "The job is at `first`"),
    ],
)
def test_an_edit_that_would_resume_wrongly_is_refused(before, after, message, tmp_path):
    head = SCRIPT.partition("# A line")[0]
    launch(head + before, tmp_path).wait()
    assert message in launch(head + after, tmp_path).wait(1)


def test_rounds_that_cannot_be_told_apart_get_a_warning(tmp_path):
    program = SCRIPT.partition("# A line")[0] + "for stage in [1], [2]:\n    if stage:\n        train(1)"
    assert launch(program, tmp_path).wait().count("can pass without this call") == 1


def test_added_epochs_are_trained_if_only_a_map_and_a_save_follow_them(tmp_path):
    def program(epochs):
        return lambda run: (run.train("only", epochs=epochs), run.validate(), run.job.save())

    alone(lambda: result_of(program(2), tmp_path))
    assert_same(alone(lambda: result_of(program(4), tmp_path)), alone(lambda: result_of(program(4), tmp_path / "new")))


@pytest.mark.parametrize("before", ["a loop", "a break", "a map", "a loop and a map"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_change_that_is_saved_between_loops_is_made_once(before, workers, tmp_path):
    def program(folder, crash=lambda: None):
        run = Run(folder)
        if before != "a map":
            run.train("first", epochs=2, stop=1 if before == "a break" else None)
        if "map" in before and (loss := run.validate()) is not None:
            run.is_stale(loss)
        run.optimizer.param_groups[0]["lr"] *= 0.1
        run.job.save()
        crash()
        run.train("second")
        return run.result()

    Fork(lambda: program(tmp_path, die)).killed()
    assert reknit.load(tmp_path)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.005)
    resumed = [alone(lambda: program(tmp_path))] if workers == 1 else run(workers, lambda _: program(tmp_path))
    assert_same(resumed, [alone(lambda: program(tmp_path / "undisturbed"))] * workers)


@pytest.mark.parametrize("change", [0, 1])
def test_a_save_that_a_resumed_job_does_not_come_to_is_an_error_if_it_has_a_change(change, tmp_path):
    program = SCRIPT.partition("# A line")[0] + (
        "stopped = False\nfor step in job.steps(steps=9):\n    stopped = step.commit()\n    break\n"
        f"count['steps'] += {change}\nif stopped:\n    job.save()"
    )
    launch(program, tmp_path).wait()
    assert ("without passing that call again" in launch(program, tmp_path).wait(change)) == change


def test_a_change_after_a_save_in_a_step_is_saved_too(tmp_path):
    def program(dies):
        count = np.zeros(1)
        job = reknit.join({"count": count}, checkpoint_dir=tmp_path)
        for step in job.steps(steps=3):
            step.commit()
            if step.index == 0:
                job.save()
            count += 1
            if dies and step.index == 1:
                job._membership.leave()
                die()
        return count.item()

    Fork(lambda: program(True)).killed()
    assert alone(lambda: program(False)) == 3


def test_a_resume_with_other_settings_names_both_and_on_restore_changes_them(tmp_path):
    def resume(applies):
        def on_restore():
            run.schedule.T_max, run.schedule.base_lrs = 50, [0.01]
            run.optimizer.param_groups[0].update(lr=0.01, initial_lr=0.01)

        run = Run(tmp_path, rate=0.01, period=50, **({"on_restore": on_restore} if applies else {}))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            run.train("only", epochs=2 + applies)
        return [str(one.message) for one in said if "resumes" in str(one.message)], run.schedule.T_max

    alone(lambda: Run(tmp_path, period=4).train("only"))
    (warning,), period = alone(lambda: resume(False))
    assert (
        "['lr'] is 0.05 in the checkpoint and 0.01 in" in warning and "T_max is 4 in the checkpoint and 50" in warning
    )
    assert period == 4 and "on_restore" in warning
    assert run(2, lambda _: resume(True)) == [([], 50)] * 2


def test_ends_epoch_marks_each_epochs_last_step():
    def program():
        return [
            step.index
            for step in reknit.join().steps(10, 4, steps=8)
            if (list(step), step.commit(), step.ends_epoch)[2]
        ]

    assert alone(program) == [2, 5]


def by_rank(rank, *arguments):
    run = Run(*arguments)
    for epoch in range(3):
        if rank == 0:
            run.train(epoch)
        else:
            run.train(epoch)
    return run.result()


@pytest.mark.parametrize("victim", [0, 1])
def test_members_may_call_a_loop_from_different_places(victim, cluster, tmp_path):
    founders = cluster.founders(2, lambda rank: by_rank(rank, tmp_path, dies_at(1, 1, worker=f"w{victim}")), least=2)
    founders[victim].killed()
    expected = [alone(lambda: by_rank(0))] * 2
    assert_same(outcomes([founders[1 - victim], cluster.fork(2, lambda _: by_rank(victim))]), expected)
    assert_same(run(2, lambda rank: by_rank(rank, tmp_path)), expected)


def test_a_micro_batch_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(reknit.UsageError, match="micro-batch of 34359738368 samples does not fit"):
        reknit.join().steps(2**40, 2**35, 2**35, steps=1)
