"""Maps, `once` and groups in a job with replicas."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
from harness import PATIENCE, Cluster, assert_same, die
from machines import Machines, first_time, name, run_replicas
from replica_job import (
    GLOBAL_BATCH,
    LAYOUTS,
    MICRO_BATCH,
    assert_close,
    loss_of,
    made,
    make_data,
    make_model,
    make_optimizer,
    own_rank,
    parallelize,
    size_of,
    train,
    train_plainly,
    whole,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import reknit

FSDP = LAYOUTS["fsdp"]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_map_gives_each_result_once_through_a_kill(layout, tmp_path):
    tokens, size = make_data(21).tensors[0], size_of(layout)

    def program():
        model = parallelize(make_model(), layout)
        job = reknit.join({"model": model})

        @torch.no_grad()
        def score(batch):
            if name() == f"a-{size + 1}" and first_time(tmp_path, "death"):
                die()
            return model(batch)

        return job.map(tokens, score, 3)

    with torch.no_grad():
        expected = list(map(make_model(), tokens.split(3)))
    assert_close(run_replicas(program, 2 * size, size, f"--min-workers {2 * size} --restarts 1"), [expected] * 2 * size)
    assert (tmp_path / "happened-death").exists()


def test_a_map_between_steps_leaves_training_alone():
    def program():
        scores = []

        def at(point, step):
            if point == "end":
                with torch.no_grad():
                    scores.append(made["job"].map(make_data(9).tensors[0], made["model"], 2))

        return train(FSDP, 3, at=at), torch.cat(scores[-1])

    model = make_model()
    expected = train_plainly(3, model), model(make_data(9).tensors[0]).detach()
    assert_close(run_replicas(program, 4, 2), [expected] * 4)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_map_whose_function_fails_on_one_rank_does_not_hang(when):
    def program():
        model = parallelize(make_model(), FSDP)

        @torch.no_grad()
        def score(batch):
            assert (when, own_rank()) != ("before", 1), "a bad batch"
            result = model(batch)
            assert (when, own_rank()) != ("after", 1), "a bad batch"
            return result

        return reknit.join({"model": model}).map(make_data(8).tensors[0], score, 2)

    assert "AssertionError: a bad batch" in run_replicas(program, 2, 2, status=1)


def test_once_saves_a_full_model_although_its_first_replica_dies(tmp_path):
    def program():
        train(FSDP, 3)
        job, model = made["job"], made["model"]

        def save():
            if job.worker == "a-1":
                die()
            full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
            if job.replica.rank == 0:
                torch.save(full, tmp_path / "model.pt")
            return job.worker

        with pytest.raises(reknit.UsageError, match="replica=True") if job.replica.rank == 0 else nullcontext():
            job.once(lambda: model.embed.weight.full_tensor())
        return job.once(lambda: job.worker), job.once(save, replica=True), job.replica

    with Cluster() as cluster, Machines(cluster, program) as machines:
        assert machines.start("a", 6, 2, "--start-workers 6").process.wait(PATIENCE) == 128 + signal.SIGKILL
        assert machines.outcomes() == {
            f"a-{number}": (None, f"a-{number}" if number < 4 else None, (f"a-r{number // 2}", number % 2, 2))
            for number in range(2, 6)
        }
    assert_close(torch.load(tmp_path / "model.pt"), train_plainly(3)[0])


def test_groups_select_by_replica_and_by_rank():
    def program():
        job = reknit.join()
        own = job.group("own", where={"replica": job.replica.name})
        counterparts = job.group("counterparts", where={"replica_rank": job.replica.rank})
        variables = [os.environ[key] for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
        return own.members, counterparts.all_reduce(job.world.rank), job.once(lambda: "ran"), variables

    expected = [
        (
            [f"a-{at // 2 * 2}", f"a-{at // 2 * 2 + 1}"],
            2 + at % 2 * 2,
            None if at else "ran",
            [str(at % 2), "2", str(at)],
        )
        for at in range(4)
    ]
    assert_same(run_replicas(program, 4, 2), expected)


def test_steps_without_a_model_count_each_micro_batch_once():
    def program():
        for step in reknit.join().steps(10, 10, 3, steps=1):
            for samples in step:
                step.add(samples=len(samples))
                step.record(mean=sum(samples) / len(samples))
            assert step.commit()
        return step.totals, round(step.metrics["mean"], 9)

    assert run_replicas(program, 4, 2) == [({"samples": 10}, 4.5)] * 4


def test_a_worker_without_a_replica_is_one_by_itself():
    assert run_replicas(lambda: reknit.join().replica, 2, None) == [("a-0", 0, 1), ("a-1", 0, 1)]


def test_several_loops_with_saves_and_maps_keep_their_bits_through_a_kill_and_a_total_loss(tmp_path):
    def program(deaths):
        model, scores = parallelize(make_model(), FSDP), []
        optimizer, data = make_optimizer(model), make_data()
        state = {"model": model, "optimizer": optimizer, "scores": scores}
        job = reknit.join(state, checkpoint_dir=tmp_path / f"saved-{len(deaths)}")
        job.once(lambda: None)
        for epoch in range(4):
            for step in job.steps(data, GLOBAL_BATCH, MICRO_BATCH, epochs=1, exact=True):
                for tokens, targets in step:
                    loss_of(model, tokens, targets).backward()
                if step.commit():
                    optimizer.step()
                    if (epoch, step.index, name()) in deaths and first_time(tmp_path, (epoch, name())):
                        die()
                    if step.index == 2:
                        with torch.no_grad():
                            scores.append(job.map(data, lambda batch: loss_of(model, *batch).item(), 9))
                optimizer.zero_grad()
            job.save()
        return whole(model.state_dict()), scores

    deaths = [(1, 1, "a-2"), (2, 3, "a-1"), (2, 3, "a-3")]
    results = run_replicas(lambda: program(deaths), 4, 2, "--min-workers 4 --restarts 2")
    assert len(list(tmp_path.glob("happened-*"))) == len(deaths)
    assert_same(results, run_replicas(lambda: program([]), 2, 2) * 2)


def test_a_map_keeps_the_gradients_that_the_optimizer_has_not_used_yet():
    def at(point, step):
        if point == "update":
            made["job"].map(make_data(4).tensors[0], torch.no_grad()(made["model"]), 2)

    assert_close(run_replicas(lambda: train(FSDP, 3, at=at), 2, 2), [train_plainly(3)] * 2)
