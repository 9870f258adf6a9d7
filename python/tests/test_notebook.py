"""A cell with a loop is run again after an exception, whose traceback stays alive as it does in a notebook."""

import pytest
import torch
from harness import alone, assert_same

import reknit

SETUP = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
job = reknit.join({"model": model, "optimizer": optimizer})
x = torch.arange(8.0)[:, None]
"""
CELL = """
def train():
    {joins}
    steps = {steps}
    for step in steps:
        for samples in step:
            model(x[samples])[0].sum().backward()
            fail()
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()
train()
"""
LOOP = "job.steps(8, 4, 2, epochs=1, shuffle=False)"


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("joins", ["", 'job = reknit.join({"model": model, "optimizer": optimizer})'])
@pytest.mark.parametrize("steps", [LOOP, f"iter({LOOP})", f"(step for step in {LOOP})"])
def test_a_cell_runs_again_after_an_exception(steps, joins, error):
    def fail():
        raise error

    def notebook(failures):
        names, tracebacks, cell = {"torch": torch, "reknit": reknit}, [], CELL.format(steps=steps, joins=joins)
        exec(SETUP, names)
        for _ in range(failures):
            with pytest.raises(error) as raised:
                exec(cell, names | {"fail": fail})
            tracebacks.append(raised)
        exec(cell, names | {"fail": lambda: None})
        return dict(names["model"].state_dict())

    assert_same(alone(lambda: notebook(2)), alone(lambda: notebook(0)))


def test_a_loop_runs_again_after_an_exception_that_its_own_function_has_caught():
    job, verdicts = reknit.join(), []
    for divisor in (0, 1):
        try:
            for step in job.steps(4, 2, 1, epochs=1):
                verdicts += [1 / divisor for _ in step]
                verdicts.append(step.commit())
        except ZeroDivisionError:
            pass
    assert verdicts == [1.0, 1.0, True] * 2


@pytest.mark.parametrize("leave", ["break", "return"])
def test_leaving_a_step_without_a_commit_is_still_an_error(leave):
    def train():
        for step in job.steps(4, 2, 1, epochs=1):
            list(step)
            if leave == "return":
                return
            break

    job = reknit.join()
    train()
    with pytest.raises(reknit.UsageError, match=r"left without commit\(\)"):
        train()


def test_a_loop_that_another_has_ended_does_not_pass_for_complete():
    def take(steps):
        return next(steps, None)

    job = reknit.join()
    outer = iter(job.steps(steps=3))
    assert take(outer).commit()
    with pytest.raises(reknit.UsageError, match="do not nest"):
        assert all([step.commit() for step in job.steps(steps=1)])
        take(outer)


def test_a_cell_that_joins_again_resumes_from_its_checkpoint(tmp_path):
    def cell(fails_in):
        seen = []
        job = reknit.join({"seen": seen}, checkpoint_dir=tmp_path)
        steps = iter(job.steps(steps=4))
        for step in steps:
            assert step.index != fails_in
            if step.commit():
                seen.append((step.index, fails_in))
                job.save()
        return seen

    def notebook():
        with pytest.raises(AssertionError) as raised:
            cell(2)
        return cell(None), bool(raised.traceback)

    assert alone(notebook) == ([(0, 2), (1, 2), (2, None), (3, None)], True)
