"""`reknit.lightning` beside stock Lightning, on the same batches."""

import copy
import os
import sys
import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torchmetrics
from churn import on_workers
from closeness import assert_close
from harness import Command, alone, assert_same
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning_job import Classifier, Data, Points, make, points, run
from torch.utils.data import DataLoader, DistributedSampler

import reknit
from reknit.lightning import Strategy

CASES = {
    "plain": lambda: {},
    "accumulation": lambda: {"accumulate_grad_batches": 3, "val_check_interval": 5, "gradient_clip_algorithm": "value"},
    "plateau": lambda: {"model": {"plateau": True}, "patience": 3, "max_epochs": 9, "limit_train_batches": 4},
    "steps": lambda: {"max_steps": 17, "data": {"num_workers": 1, "drop_last": True}, "limit_val_batches": 2},
    "stream": lambda: {"data": {"train": Points()}, "accumulate_grad_batches": 2, "max_steps": 16},
    "part of a stream": lambda: {"data": {"train": Points()}, "limit_train_batches": 5},
    "full batches of a stream": lambda: {
        "data": {"train": Points(), "drop_last": True},
        "accumulate_grad_batches": 5,
        "max_steps": 7,
    },
    "bf16": lambda: {"precision": "bf16-mixed", "accumulate_grad_batches": 2},
    "a scaler": lambda: {"plugins": [MixedPrecision("16-mixed", "cpu")]},
    "averaged weights": lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)]},
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_stock_lightnings_weights_logs_hooks_and_evaluations(case, tmp_path):
    options = CASES[case]
    expected = alone(lambda: run(tmp_path / "stock", **options()))
    samples = 4 * options().get("accumulate_grad_batches", 1)
    tolerance = 5e-2 if case == "bf16" else 2e-4
    got = [alone(lambda: run(tmp_path / "one", {}, **options()))]
    got += on_workers(2, lambda: run(tmp_path / "two", {"global_batch": samples}, **options()))
    for one in got:
        assert_close(one, expected, tolerance)
    assert case != "plateau" or expected["counts"][2] == 4


def test_by_default_two_workers_have_twice_the_batch_and_log_as_one(tmp_path):
    train = points(48, 0)
    expected = alone(lambda: run(tmp_path / "stock", data={"train": train, "batch_size": 8}))
    for got in on_workers(2, lambda: run(tmp_path / "own", {}, data={"train": train})):
        for result in got, expected:
            # The module's own list has a loss for each micro-batch.
            for values in [result["metrics"], *result["logged"]]:
                values.pop("median", None)
        assert_close(got, expected)


@pytest.mark.parametrize("shard_optimizer", [False, True])
def test_each_resumes_from_the_others_checkpoint(shard_optimizer, tmp_path):
    saving = {"saving": {"save_top_k": -1, "filename": "{epoch}"}}
    own = partial(run, strategy={"global_batch": 4, "shard_optimizer": shard_optimizer}, **saving)
    expected = alone(lambda: run(tmp_path / "stock", **saving))["weights"]
    on_workers(3, lambda: own(tmp_path / "own"))
    stocks, owns = (next((tmp_path / name).rglob("epoch=0.ckpt")) for name in ("stock", "own"))
    assert_close(alone(lambda: run(tmp_path / "a", resume=owns, **saving))["weights"], expected)
    assert_close(on_workers(2, lambda: own(tmp_path / "b", resume=stocks))[1]["weights"], expected)
    last = next((tmp_path / "own").rglob("epoch=2.ckpt"))
    assert_close(alone(lambda: dict(Classifier.load_from_checkpoint(last).state_dict())), expected)


def test_a_second_fit_goes_on_from_the_first(tmp_path):
    def program(folder, strategy):
        trainer, module = make(folder, strategy, max_epochs=1), Classifier(plateau=True)
        trainer.fit(module, Data())
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, Data())
        return dict(module.state_dict()), trainer.global_step, trainer.callbacks[0].events

    expected = alone(lambda: program(tmp_path / "stock", None))
    assert_close(on_workers(2, lambda: program(tmp_path / "own", {"global_batch": 4}))[1], expected)


def test_data_is_prepared_and_predictions_are_written_once(tmp_path):
    def note(text):
        with (tmp_path / "notes").open("a") as file:
            print(text, file=file)

    class Prepared(Data):
        def prepare_data(self):
            note("prepared")

        def setup(self, stage):
            assert (tmp_path / "notes").exists() and (self.trainer.global_rank, self.trainer.world_size) == (0, 1)

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, *_):
            note((indices, len(prediction["logits"]), len(batch[0])))

    on_workers(3, lambda: make(tmp_path, {}, callbacks=[Writer()]).predict(Classifier(), Prepared()))
    expected = ["prepared", "([0, 1], 2, 2)", "([2, 3], 2, 2)", "([4, 5], 2, 2)", "([6], 1, 1)"]
    assert (tmp_path / "notes").read_text().splitlines() == expected


def test_a_hook_that_changes_an_evaluations_batch_has_its_effect(tmp_path):
    class Doubling(Classifier):
        def on_validation_batch_start(self, batch, batch_idx):
            batch[0].mul_(2)

    def program(strategy):
        return make(tmp_path, strategy).validate(Doubling(), Data(), verbose=False)

    assert_same(on_workers(2, partial(program, {})), [alone(partial(program, None))] * 2)


def test_what_differs_from_one_process_gets_a_warning(tmp_path):
    class Gathering(Classifier):
        def training_step(self, batch, batch_idx):
            self.latest = self.all_gather(batch[0])
            self.by_class[0] += 1
            loss = super().training_step(batch, batch_idx)
            self.accuracy.compute()
            return loss

        def on_fit_start(self):
            self.by_class = [0, 0]

        def on_train_epoch_end(self):
            self.trainer.datamodule.train.tensors = copy.deepcopy(self.trainer.datamodule.train.tensors)

    def program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make(tmp_path, {}, max_epochs=2).fit(Gathering(), Data())
        return " ".join(str(one.message) for one in caught)

    texts = ["all_gather in a step", "a batch has changed Gathering.latest", "a hook has replaced dataset.tensors"]
    texts += ["a batch has changed Gathering.by_class", "accuracy.compute() in a step"]
    said = alone(program)
    assert [text for text in texts if text not in said] == []


def test_what_cannot_work_is_refused_by_name(tmp_path):
    def refused(text, module=None, loader=None, strategy=(), **options):
        with pytest.raises(reknit.UsageError, match=text):
            loader = DataLoader(points(16, 0), 4) if loader is None else loader
            trainer = L.Trainer(strategy=Strategy(*strategy), default_root_dir=tmp_path, max_steps=2, **options)
            trainer.fit(module or Classifier(), loader)

    def changed(**attributes):
        return type("Changed", (Classifier,), attributes)()

    def program():
        refused("automatic_optimization=False", changed(automatic_optimization=False))
        refused("LBFGS", changed(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters())))
        refused("returning -1", changed(on_train_batch_start=lambda *_: -1))
        refused("changing the batch", changed(on_train_batch_start=lambda self, batch, _: batch[0].mul_(2).ndim))
        (tracking := Classifier()).tracker = torchmetrics.MetricTracker(torchmetrics.SumMetric(), True)
        refused("MetricTracker", tracking)
        refused("sync_batchnorm", sync_batchnorm=True)
        refused("reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs=1)
        refused("GradientAccumulationScheduler", callbacks=[callbacks.GradientAccumulationScheduler({0: 2})])
        refused("several training loaders", loader={name: DataLoader(points(8, 0)) for name in "ab"})
        refused("DistributedSampler", loader=DataLoader(data := points(8, 0), sampler=DistributedSampler(data, 2, 0)))
        refused("multiple of the batch size 4", strategy=[6])

    alone(program)


def test_the_other_package_works_and_a_changed_private_method_is_named(tmp_path):
    (tmp_path / "train.py").write_text(
        """if True:
        import importlib, sys
        import pytorch_lightning as pl, torch
        from pytorch_lightning.demos.boring_classes import BoringModel
        from pytorch_lightning.loops.fit_loop import _FitLoop
        import reknit.lightning

        trainer = pl.Trainer(strategy=reknit.lightning.Strategy(), max_steps=3, logger=False)
        trainer.fit(BoringModel())
        print("steps:", trainer.global_step)
        del _FitLoop.on_advance_end
        importlib.reload(sys.modules["reknit.lightning._fit"])
        """
    )
    output = Command(sys.executable, "train.py", cwd=tmp_path).wait(1)
    assert "steps: 3" in output and "relies on _FitLoop.on_advance_end()" in output and "tested with 2.6" in output
    assert os.listdir(tmp_path / "checkpoints") == ["epoch=0-step=3.ckpt"]


class Keeping(Classifier):
    """It has metrics and outputs in less usual places."""

    def __init__(self):
        super().__init__()
        self.plain, self.window = {"sum": torchmetrics.SumMetric()}, torchmetrics.SumMetric()
        self.by_loader = [[], []]

    def on_test_start(self):
        self.late = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.window.update(len(batch[0]))
        if batch_idx == 1:
            self.window.reset()
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.plain["sum"].update(len(batch[0]))
        self.late.update(len(batch[0]))
        self.by_loader[dataloader_idx].append(batch_idx)


def test_metrics_and_lists_have_every_batch_wherever_the_module_keeps_them(tmp_path):
    class Splitting(Data):
        def setup(self, stage):
            self.train = points(16, 0)

    def program():
        trainer, module, data = make(tmp_path, {}, max_epochs=1, accumulate_grad_batches=2), Keeping(), Splitting()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "a (hook|batch) has")
            trainer.fit(module, data)
            trainer.test(module, data, verbose=False)
        return [one.compute().item() for one in (module.plain["sum"], module.late, module.window)], module.by_loader

    assert on_workers(2, program) == [([59, 59, 0], [[0, 1, 2], [0, 1, 2, 3]])] * 2


def test_an_error_in_an_evaluations_step_reaches_the_script(tmp_path):
    class Failing(Classifier):
        def predict_step(self, batch):
            raise ValueError("mine")

    def program():
        with pytest.raises(ValueError, match="mine"):
            make(tmp_path, {}).predict(Failing(), Data())

    alone(program)
