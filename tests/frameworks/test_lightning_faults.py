"""`reknit.lightning` in exact mode, through kills, joins and total losses."""

import math
import os
import signal
import warnings
from functools import partial

import lightning as L
import pytest
import torch
from churn import doomed, lose_all, on_workers, through_churn
from harness import Cluster, alone, assert_same, eventually, outcomes
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning_job import Classifier, Data, Points, make, run

from reknit.lightning import Strategy

KINDS = {
    "plain": lambda: {"data": {"shuffle": True}},
    "stream": lambda: {"data": {"train": Points()}, "max_steps": 20, "max_epochs": 9},
    "sharded": lambda: {"data": {"shuffle": True}, "callbacks": [EMAWeightAveraging(decay=0.5)]},
    "accumulation": lambda: {"data": {"shuffle": True, "batch_size": 2}, "accumulate_grad_batches": 2},
}


def program(folder, kind="plain", strategy=(), plateau=False, **options):
    strategy = dict(strategy) | {"exact": True, "shard_optimizer": kind == "sharded"}
    return run(folder, strategy, {"dropout": 0.2, "plateau": plateau}, **{"max_epochs": 4} | KINDS[kind]() | options)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def without_logs(result):
    """A new job has a new folder for those, and repeats the steps since the checkpoint."""
    return {key: value for key, value in result.items() if key not in ("logged", "best")}


@pytest.mark.parametrize("kind", KINDS)
def test_kills_and_joins_in_training_validation_and_saving_leave_no_trace(kind, tmp_path):
    expected = alone(partial(program, tmp_path / "alone", kind, {"global_batch": 12}))
    for got in through_churn(
        partial(program, tmp_path / "churn", kind), [("training", 2), ("saving", 5), ("evaluation", 15)]
    ):
        assert_same(got, expected)
    assert files(tmp_path / "churn") == files(tmp_path / "alone")
    texts = [next((tmp_path / name).rglob("hparams.yaml")).read_text() for name in ("churn", "alone")]
    assert texts[0] == texts[1] and "dropout" in texts[0]


@pytest.mark.parametrize(
    ("kind", "end", "saving", "options"),
    [
        ("plain", ("training", 16), {}, {"plateau": True}),
        ("plain", ("training", 9), {"every_n_train_steps": 7}, {"plateau": True}),
        ("plain", ("training", 9), {"save_on_train_epoch_end": False}, {"plateau": True}),
        ("stream", ("training", 11), {"every_n_train_steps": 3}, {}),
        ("sharded", ("training", 11), {"every_n_train_steps": 3}, {}),
        ("accumulation", ("training", 11), {"every_n_train_steps": 3}, {}),
    ],
)
def test_after_a_total_loss_other_workers_resume_from_lightnings_checkpoint(kind, end, saving, options, tmp_path):
    def run_in(name, **more):
        own = saving | {"dirpath": tmp_path / name / "saved", "save_last": True}
        return program(tmp_path / name, kind, saving=own, **options | more)

    expected = alone(partial(run_in, "alone", strategy={"global_batch": 8}))
    lose_all(partial(run_in, "lost"), *end)
    got = on_workers(3, partial(run_in, "lost", resume=tmp_path / "lost/saved/last.ckpt"))[2]
    assert_same(without_logs(got), without_logs(expected))


def test_a_total_loss_in_a_save_leaves_only_whole_checkpoints(tmp_path):
    def run_in(name, **more):
        return program(tmp_path / name, saving={"dirpath": tmp_path / name / "saved"}, **more)

    expected = alone(partial(run_in, "alone", strategy={"global_batch": 8}))
    lose_all(partial(run_in, "lost"), "saving", 14)
    (whole,) = (tmp_path / "lost/saved").glob("*.ckpt")
    assert_same(without_logs(alone(partial(run_in, "lost", resume=whole))), without_logs(expected))
    assert not list((tmp_path / "lost/saved").glob(".partial*"))


@pytest.mark.parametrize(("kind", "end"), [("stream", ("evaluation", 14)), ("sharded", ("training", 16))])
def test_with_a_checkpoint_directory_a_job_resumes_by_itself(kind, end, tmp_path):
    expected = alone(partial(program, tmp_path / "alone", kind, {"global_batch": 8}))
    again = partial(program, tmp_path / "lost", kind, {"checkpoint_dir": tmp_path / "saved"})
    lose_all(again, *end)
    got = on_workers(3, again)[2]
    assert_same(without_logs(got), without_logs(expected))
    # It goes on in the first job's folder.
    assert got["best"] == expected["best"] and [row for row in expected["logged"] if row not in got["logged"]] == []


def test_a_job_that_has_finished_goes_on_for_more_epochs_or_steps(tmp_path):
    def weights(name, strategy, **limits):
        module = Classifier(0.0)
        module.configure_optimizers = lambda: torch.optim.Adam(module.parameters(), 0.05)
        trainer = L.Trainer(strategy=Strategy(**strategy), default_root_dir=tmp_path / name, **limits)
        trainer.fit(module, Data(shuffle=True))
        return dict(module.state_dict())

    for key, limits in {"max_epochs": (1, 3), "max_steps": (5, 13, 20)}.items():
        for limit in limits:
            got = alone(partial(weights, key, {"checkpoint_dir": tmp_path / key / "saved"}, **{key: limit}))
        assert_same(got, alone(partial(weights, "whole", {}, **{key: limits[-1]})))


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGTERM])
def test_a_worker_that_freezes_joins_again_and_one_that_is_terminated_drains(fault, tmp_path):
    class Signalling(L.Callback):
        def on_validation_start(self, trainer, module):
            if trainer.global_step == 7 and os.environ.get("REKNIT_NAME") == "w0":
                os.kill(os.getpid(), fault)

    expected = alone(partial(program, tmp_path / "alone", strategy={"global_batch": 8}))
    with Cluster("--timeout=2s") as cluster:
        run = doomed(partial(program, tmp_path / "two", callbacks=[Signalling()]))
        workers = cluster.founders(2, run, least=2 if fault == signal.SIGSTOP else 1)
        if fault == signal.SIGSTOP:
            eventually(lambda: cluster.job().get("state") == "paused")
            os.kill(workers[0].pid, signal.SIGCONT)
        first, second = outcomes(workers)
        assert fault == signal.SIGSTOP or cluster.aborts() == 0
    assert_same(second, expected)
    assert_same(first, expected if fault == signal.SIGSTOP else "drained")


@pytest.mark.parametrize("at_epochs_end", [True, False])
def test_a_resumed_fit_has_frozen_what_a_hook_had(at_epochs_end, tmp_path):
    class Freezing(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.net[3].requires_grad_(False), module.net[2].eval()

    saving = {"save_top_k": -1, "filename": "{epoch}", "save_on_train_epoch_end": at_epochs_end}
    run = partial(program, saving=saving, callbacks=[Freezing()], max_epochs=3)
    expected = alone(partial(run, tmp_path))["weights"]
    assert_same(alone(partial(run, tmp_path, resume=next(tmp_path.rglob("epoch=1.ckpt"))))["weights"], expected)


def test_a_worker_that_comes_after_a_fit_and_its_validation_is_told_so(tmp_path):
    def program():
        trainer, module = make(tmp_path, {"checkpoint_dir": tmp_path / "saved"}, max_epochs=1), Classifier()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(module, Data())
        loss = trainer.validate(module, Data(), verbose=False)[0]["val_loss"]
        make(tmp_path, {}, max_epochs=1).fit(module, Data())
        return loss, any("had finished this training" in str(one.message) for one in caught)

    (first, is_told), (again, is_told_again) = alone(program), alone(program)
    assert math.isfinite(first) and not is_told and math.isnan(again) and is_told_again
