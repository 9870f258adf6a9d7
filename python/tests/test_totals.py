"""`step.add`: exact sums over a step's micro-batches."""

import numpy as np
import pytest
import torch
from fake_gpu import watched
from harness import alone, assert_same, die, outcomes, run
from test_gpu_training import counted

import reknit

with_and_without_a_model = pytest.mark.parametrize("has_model", [True, False])


def join(has_model, **state):
    return reknit.join({"model": torch.nn.Linear(2, 2), **state} if has_model else None)


def terms(sample):
    """The floats' sums depend on their order, and the integers fit neither a float nor their own dtype."""
    real = (-1) ** sample * 10.0 ** (sample * 7 % 19) / 3
    return {
        "integer": 10**30 + sample,
        "real": real,
        "complex": complex(real, 1),
        "flag": sample > 2,
        "array": np.full((2, 3), real, np.float32).T,
        "scalar": np.int8(100),
        "counts": torch.tensor([2**55 + sample, 1]),
        "mask": torch.arange(4) < sample,
        "half": torch.full((3,), real, dtype=torch.bfloat16),
        "double": torch.tensor(real, dtype=torch.float64, requires_grad=True),
        "empty": torch.zeros(0, 2),
    } | ({"rare": 1} if sample == 5 else {})


def plain_totals(samples):
    wide = {"scalar": np.int64, "mask": torch.Tensor.long, "half": torch.Tensor.float, "double": torch.Tensor.detach}
    totals = {}
    for sample in samples:
        for name, term in terms(sample).items():
            term = wide.get(name, lambda x: x + 0)(term)
            totals[name] = totals[name] + term if name in totals else term
    return totals


@with_and_without_a_model
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_totals_have_the_bits_of_a_plain_loop_on_any_workers(workers, has_model, start_device):
    def program(rank):
        start_device(rank)
        log = []
        for step in join(has_model).steps(16, 8, 2, epochs=1, shuffle=False):
            for samples in step:
                step.record(mean=1.0)
                for sample in samples if step.index == 0 else []:
                    step.add(**terms(sample))
            assert step.totals == {} and step.commit() and step.metrics == {"mean": 1.0}
            log.append(step.totals)
        return log

    assert_same(run(workers, program), [[plain_totals(range(8)), {}]] * workers)


@with_and_without_a_model
def test_a_term_keeps_its_value_and_counts_without_weight(has_model, start_device):
    def program(rank):
        start_device(rank)
        tensor, array, log = torch.zeros(2), np.zeros(2), []
        for step in join(has_model).steps(4, 4, 1, steps=2, shuffle=False):
            for (sample,) in step:
                step.weight(torch.tensor(sample == 3 and step.index == 0))
                array[:] = sample
                step.add(tensor=tensor.fill_(sample), array=array)
                step.record(sample=sample)
            assert step.commit()
            log.append((step.totals["tensor"].tolist(), step.totals["array"].tolist(), step.metrics))
        return log

    assert run(2, program) == [[([6, 6], [6, 6], {"sample": 3}), ([6, 6], [6, 6], {})]] * 2


@with_and_without_a_model
def test_an_abort_leaves_no_trace_and_a_joiner_gets_the_totals(has_model, cluster):
    def program(number):
        log = {}
        for step in join(has_model).steps(16, 4, 1, epochs=1, shuffle=False):
            for (sample,) in step:
                step.add(samples=sample)
            if (number, step.index) == (1, 2):
                die()
            if step.commit():
                log[step.index] = step.totals["samples"]
            else:
                assert step.totals == {}
        return log

    stays, _ = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    assert outcomes([stays, cluster.fork(2, program)]) == [{0: 6, 1: 22, 2: 38, 3: 54}, {2: 38, 3: 54}]


@with_and_without_a_model
def test_terms_of_different_shapes_are_an_error_on_all_members(has_model):
    def program(_):
        with pytest.raises(reknit.UsageError, match=r"step.add\(x=\) needs one shape.*\[1\].*\[2\] in micro-batch 1"):
            for step in join(has_model).steps(2, 2, 1, steps=1, shuffle=False):
                for (sample,) in step:
                    step.add(x=np.ones(sample + 1))
                step.commit()
        return True

    assert all(run(3, program))


def test_mistakes():
    def program():
        for step in reknit.join().steps(1, 1, steps=1):
            with pytest.raises(reknit.UsageError, match="belongs inside the micro-batch loop"):
                step.add(x=1)
            for _ in step:
                for term in ("1", [1], None, np.array(["a"])):
                    with pytest.raises(reknit.UsageError, match="takes a number, an array of numbers or a tensor"):
                        step.add(x=term)
            return step.commit(), step.totals

    assert alone(program) == (True, {})


def test_a_steady_step_on_a_gpu_still_waits_once(double):
    def program(rank):
        cuda, count, steps = double.install(rank), torch.zeros(4, dtype=torch.int64), []
        job = join(True, count=count)
        for step in job.steps(4, 4, 1, steps=4, shuffle=False):
            with watched(), counted(job, cuda) as added:
                for (sample,) in step:
                    step.add(tokens=torch.arange(4) <= sample)
                assert step.commit()
            count += step.totals["tokens"]
            steps.append((added["rounds_before_launch"], added["launches"], added["device_waits"] + added["downloads"]))
        return steps[2:], count.tolist()

    assert run(2, program) == [([(0, 1, 1)] * 2, [16, 12, 8, 4])] * 2
