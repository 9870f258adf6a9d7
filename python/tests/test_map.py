"""`job.map`: each batch's result once, in order, on every member."""

import random
import time

import numpy as np
import pytest
import torch
from harness import alone, assert_same, die, eventually, outcomes, run

import reknit


def ragged(samples):
    return {"samples": samples, "noise": torch.rand(samples[0] % 3, 2), "more": (np.random.rand(2), "text", None)}


@pytest.mark.parametrize("length", [0, 2, 100])
def test_any_number_of_workers_gets_the_same_list_and_keeps_its_random_streams(length):
    def program(_=0):
        random.seed(1)
        return reknit.join().map(length, ragged, batch=3), random.random()

    expected = alone(program)
    assert [sample for result in expected[0] for sample in result["samples"]] == list(range(length))
    for count in (1, 2, 3, 7):
        assert_same(run(count, program), [expected] * count)


def test_a_data_set_is_collated_and_a_reused_buffer_is_copied():
    buffer = torch.zeros(2)
    results = reknit.join().map([(torch.tensor(1.0), n) for n in range(4)], lambda batch: buffer.copy_(batch[1]), 2)
    assert_same(results, [torch.tensor([0.0, 1]), torch.tensor([2.0, 3])])


def test_a_faster_worker_takes_more_and_progress_is_shown(capfd):
    def program(rank):
        # The pauses are the work. The slow worker's is longer than any round of the fast one.
        return reknit.join().map(200, lambda _: (time.sleep([0.001, 1.1][rank]), rank)[1])

    takers, _ = run(2, program)
    assert takers.count(0) > takers.count(1) > 0
    assert "map: 200 of 200 batches (100%)" in capfd.readouterr().err


def test_a_dead_workers_batches_are_redone_and_a_joiner_helps_with_the_jobs_state(cluster, tmp_path):
    def program(number):
        factor = torch.zeros(())
        job = reknit.join(state={"factor": factor})
        earlier = job.map(2, len)
        for step in job.steps(steps=1):
            factor += 3 * step.commit()

        def work(samples):
            if number == 0 and samples[0] > 4:
                die()
            return samples[0] * factor, number

        return earlier, job.map(300, work)

    workers = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    (first, results), (skipped, same) = outcomes([workers[1], cluster.fork(2, program)])
    assert (first, skipped) == ([1, 1], None)
    assert_same(same, results)
    assert [value.item() for value, _ in results] == list(range(0, 900, 3))
    assert {taker for _, taker in results} == {1, 2}


def test_between_steps_through_a_death_and_a_join(cluster):
    def program(number):
        job, sums = reknit.join(), {}
        for step in job.steps(steps=6):
            if step.commit():
                fatal = (number, step.index) == (0, 1)
                results = job.map(30, lambda samples, fatal=fatal: die() if fatal else sum(samples), batch=4)
                sums[step.index] = sum(results), len(results)
        return sums

    workers = cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    founder, joiner = outcomes([workers[1], cluster.fork(2, program)])
    assert founder == dict.fromkeys(range(6), (435, 8)) and joiner == dict.fromkeys(range(3, 6), (435, 8))


def test_one_workers_exception_is_its_own(cluster):
    workers = cluster.founders(3, lambda rank: reknit.join().map(20, lambda samples: samples[0] * rank // rank))
    assert outcomes(workers[1:]) == [list(range(20))] * 2
    assert "ZeroDivisionError" in workers[0].outcome(1)


def test_a_batch_that_fails_everywhere_is_named_on_every_member(cluster):
    workers = cluster.founders(4, lambda _: reknit.join().map(20, lambda samples: 1 / (samples[0] - 6), batch=3))
    errors = [worker.outcome(1) for worker in workers]
    assert all("ZeroDivisionError" in error for error in errors)
    assert sum("batch 2 (samples 6 to 8) failed on" in error for error in errors) == 2


def test_a_batch_that_kills_does_not_eat_the_job(cluster):
    workers = cluster.founders(5, lambda _: reknit.join().map(20, lambda samples: samples[0] != 7 or die()))
    eventually(lambda: all([worker.poll() for worker in workers]))
    assert sorted(worker.status for worker in workers) == [-9, -9, -9, 1, 1]
    assert all("(samples 7 to 7) was with 3 workers" in worker.outcome(1) for worker in workers if worker.status == 1)


def test_misuse():
    def lone():
        job = reknit.join()
        for message, arguments in {
            "or a map's function": (4, lambda _: job.world.barrier()),
            "do not nest": (4, lambda _: job.map(1, len)),
            "at least 1": (4, len, 0),
            "then a function": (len, 4),
            "not a DataLoader": (torch.utils.data.DataLoader(range(4)), len),
        }.items():
            with pytest.raises(reknit.UsageError, match=message):
                job.map(*arguments)
        with pytest.raises(TypeError, match="cannot be sent"):
            job.map(1, lambda _: object())
        assert job.map(3, len, 2) == [2, 1]

    alone(lone)

    def program(rank):
        job = reknit.join()
        for step in job.steps(steps=1):
            step.commit()
            with pytest.raises(reknit.MismatchError, match=r"w0 maps over 4 samples.* w1 over 5"):
                job.map(4 + rank, len)

    run(2, program)


def test_a_model_in_train_mode_keeps_its_buffers():
    model = torch.nn.BatchNorm1d(2)
    with pytest.warns(UserWarning, match="model.running_mean"):
        reknit.join(state={"model": model}).map(4, lambda _: model(torch.rand(3, 2)))
    assert model.running_mean.tolist() == [0, 0]
