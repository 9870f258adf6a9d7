"""Mistakes get an error that says what to do."""

import pytest
import torch
from harness import die, outcomes, run

import reknit


def test_mistakes_in_the_loop():
    job = reknit.join()

    def raises(message, body):
        with pytest.raises(reknit.UsageError, match=message):
            for step in job.steps(8, global_batch=4, micro_batch=2, steps=2):
                body(step)

    raises(r"left without commit\(\)", list)
    raises("inside the micro-batch loop or a map", lambda step: [job.world.barrier() for _ in step])
    raises(r"left without commit\(\)", lambda step: None)
    raises("1 of this worker's micro-batches left", lambda step: (next(step), step.commit()))
    raises("called twice", lambda step: (list(step), step.commit(), step.commit()))
    raises("do not nest", lambda step: list(job.steps(steps=1)))
    raises("belongs inside the micro-batch loop", lambda step: step.record(loss=1.0))
    raises("must be one number", lambda step: (next(step), step.record(loss=torch.ones(2))))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([torch.utils.data.DataLoader(range(4))], {"global_batch": 2, "epochs": 1}, "not a DataLoader"),
        ([iter(range(4))], {"global_batch": 2, "epochs": 1}, "__len__ and __getitem__"),
        ([[]], {"global_batch": 2, "epochs": 1}, "is empty"),
        ([8], {"epochs": 1}, "needs a global batch"),
        ([8], {"global_batch": 2}, "epochs or a number of steps"),
        ([8], {"global_batch": 2, "epochs": 1.5}, "epochs must be a whole number"),
        ([8], {"global_batch": -2, "epochs": 1}, "global_batch must be a whole number"),
        ([], {"epochs": 1}, "needs a data set"),
        ([8], {"global_batch": 2, "epochs": 1, "exact": True, "reduce_in_float32": False}, "needs sums in float32"),
    ],
)
def test_bad_settings(arguments, options, message):
    with pytest.raises(reknit.UsageError, match=message):
        reknit.join().steps(*arguments, **options)


def test_bad_groups():
    with pytest.raises(reknit.UsageError, match="list of worker names"):
        reknit.join().group("ranks", members=[0, 1])


@pytest.mark.parametrize(
    ("width", "length", "message"),
    [(3, 8, "its model is model with 9 parameters"), (2, 9, "its number of samples is 9 and the job's is 8")],
)
def test_a_worker_with_another_model_or_data_set_is_refused_and_the_others_go_on(cluster, width, length, message):
    def program(rank):
        model = torch.nn.Linear(2, width if rank == 0 else 2)
        job = reknit.join(state={"model": model})
        return [(list(step), step.commit())[1] for step in job.steps(length if rank == 0 else 8, 4, 2, steps=2)]

    workers = cluster.founders(3, program)
    assert message in workers[0].outcome(1)
    assert outcomes(workers[1:]) == [[True, True]] * 2


def test_workers_that_train_different_parameters():
    def program(rank):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        with pytest.raises(reknit.MismatchError, match="must train the same parameters"):
            for step in reknit.join(state={"model": model}).steps(8, 4, 2, steps=1):
                model[rank].requires_grad_(False)
                list(step)
                step.commit()

    run(2, program)


def test_an_optimizer_that_would_let_members_drift_apart():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(reknit.UsageError, match=r"SGD.step\(\) was called before the commit"):
        for step in reknit.join(state={"model": model}).steps(8, 4, 2, steps=1):
            for _ in step:
                optimizer.step()
    with pytest.warns(UserWarning, match="not in the job's state"):
        for step in reknit.join().steps(steps=1):
            step.commit()
            optimizer.step()


def test_backward_passes_after_the_micro_batch_loop():
    def program(_):
        weight = torch.ones((), requires_grad=True)
        with pytest.raises(reknit.UsageError, match="w1 made other gradients than w0"):
            for step in reknit.join(state={"weight": weight}).steps(4, 4, 2, steps=1, shuffle=False):
                for samples in list(step):
                    (weight * sum(samples)).backward()
                step.commit()

    run(2, program)


def test_a_member_that_exits_0_in_the_middle_of_a_loop_does_not_complete_the_job(cluster):
    def program(rank):
        for step in reknit.join().steps(steps=20):
            if step.commit() and step.index == [2, 8][rank]:
                return die() if rank else None

    cluster.founders(2, program)[1].killed()
    cluster.wait_for("failed")


def test_a_worker_that_would_send_its_gradients_otherwise_is_refused(cluster):
    def program(rank):
        job = reknit.join(state={"model": torch.nn.Linear(2, 2).bfloat16()})
        return [(list(step), step.commit())[1] for step in job.steps(8, 4, 2, steps=2, reduce_in_float32=rank > 0)]

    workers = cluster.founders(3, program)
    assert "reduce_in_float32" in workers[0].outcome(1)
    assert outcomes(workers[1:]) == [[True, True]] * 2


def test_a_worker_that_casts_its_parameters_alone():
    def program(rank):
        model = torch.nn.Linear(2, 2).bfloat16()
        with pytest.raises(reknit.MismatchError, match="changed their dtype"):
            for step in reknit.join(state={"model": model}).steps(8, 4, 2, steps=2):
                if rank and step.index:
                    model.half()
                list(step)
                assert step.commit() and step.index == 0

    run(2, program)


@pytest.mark.parametrize("departure", ["another dtype", "an extra call"])
def test_the_commit_raises_the_mismatch_of_a_call_that_nobody_has_waited_for(departure, start_device):
    def program(rank):
        start_device(rank)
        job, x, commits = reknit.join(state={"model": torch.nn.Linear(2, 2)}), torch.ones(70_000), 0
        with pytest.raises(reknit.MismatchError, match="all_gather"):
            for step in job.steps(8, 4, 2, steps=5):
                strays = (rank, step.index) == (1, 3)
                list(step)
                job.world.all_gather(x.int() if strays and departure == "another dtype" else x, name="x", async_op=True)
                if strays and departure == "an extra call":
                    job.world.all_gather(x, name="x", async_op=True)
                commits += step.commit()
        # Nobody leaves, which would abort the step, before all have their error.
        job.world.barrier()
        return commits

    assert run(3, program) == [3] * 3
