"""A small classifier for Lightning, with logs of every kind, torchmetrics, lists of outputs and a callback."""

import csv
import time
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from churn import Fate, reach
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import reknit.lightning


def points(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


class Points(IterableDataset):
    def __iter__(self):
        return (points(50, 0)[at] for at in range(50))


class Data(L.LightningDataModule):
    def __init__(self, train=None, **options):
        super().__init__()
        self.train, self.options = points(50, 0) if train is None else train, {"batch_size": 4} | options

    def train_dataloader(self):
        return DataLoader(self.train, **self.options)

    def val_dataloader(self):
        return DataLoader(points(14, 1), 4)

    def test_dataloader(self):
        return [DataLoader(points(9, 2), 4), DataLoader(Points(), 16)]

    def predict_dataloader(self):
        return DataLoader(points(7, 3), batch_size=2)


class Classifier(L.LightningModule):
    def __init__(self, dropout=0.0, plateau=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 3)
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        kinds = torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC
        self.scores = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=3, average="macro") for kind in kinds]
        )
        self.pearson = torchmetrics.PearsonCorrCoef()
        self.losses, self.labels, self.seen = [], [], 0

    def training_step(self, batch, batch_idx):
        reach("training")
        (x, y), logits = batch, self.net(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, y) * self.factor
        self.accuracy(logits, y)
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log_dict({"accuracy": self.accuracy, "index": float(batch_idx)}, on_step=False, on_epoch=True)
        self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True, sync_dist=True)
        self.losses.append(loss)
        self.seen += len(x)
        return {"loss": loss, "logits": logits.detach()}

    def on_train_batch_start(self, batch, batch_idx):
        self.factor = 1 + 0.1 * (batch_idx % 3)

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.losses).detach().median())
        self.losses.clear()
        self.net[2].p *= 0.5

    def validation_step(self, batch, batch_idx):
        reach("evaluation")
        logits = self.net(batch[0]).float()
        self.scores.update(logits, batch[1])
        self.pearson(logits[:, 0], batch[0][:, 0])
        self.labels.append(batch[1])
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("pearson", self.pearson)

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute() | {"samples": float(len(self.all_gather(torch.cat(self.labels))))})
        self.scores.reset()
        self.labels = []

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test_loss", torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def predict_step(self, batch):
        return {"logits": self.net(batch[0]).float()}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-4)
        if self.hparams.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches + 1)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Bomb:
    """Whoever writes a checkpoint with it comes to a point."""

    def __reduce__(self):
        reach("saving")
        return set, ()


class Counting(L.Callback):
    def __init__(self):
        self.events = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.events.append(("batch", batch_idx, trainer.global_step, outputs["loss"].item(), outputs["logits"].ndim))
        self.clock, Fate.now = time.perf_counter(), trainer.global_step

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.events.append(("step", optimizer.param_groups[0]["lr"], module.net[0].weight.grad.norm().item()))

    def on_before_backward(self, trainer, module, loss):
        self.events.append(("backward", loss.item()))

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.events.append(("zero", module.net[0].weight.norm().item()))

    def on_train_epoch_start(self, trainer, module):
        self.events.append(("epoch", trainer.current_epoch))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if not trainer.sanity_checking:
            self.events.append(("validation", batch_idx, batch[1].tolist()))

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["bomb"] = Bomb()


def make(folder, strategy=None, saving=(), patience=9, callbacks=(), **options):
    saver = ModelCheckpoint(**dict(saving) or {"monitor": "val_loss", "save_top_k": 2, "save_last": True})
    defaults = {"max_epochs": 3, "gradient_clip_val": 0.3, "log_every_n_steps": 2, "enable_model_summary": False}
    return L.Trainer(
        accelerator="cpu",
        strategy="auto" if strategy is None else reknit.lightning.Strategy(**strategy),
        default_root_dir=folder,
        logger=CSVLogger(folder),
        callbacks=[Counting(), EarlyStopping("val_loss", mode="max", patience=patience), saver, *callbacks],
        **defaults | options,
    )


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def run(folder, strategy=None, model=(), data=(), resume=None, **options):
    """With the stock strategy, unless given the arguments of Reknit's."""
    trainer, module, data = make(folder, strategy, **options), Classifier(**dict(model)), Data(**dict(data))
    trainer.fit(module, data, ckpt_path=resume)
    result = {
        "weights": {name: x.clone() for name, x in module.state_dict().items()},
        "events": trainer.callbacks[0].events,
        "counts": (module.seen, trainer.global_step, trainer.current_epoch),
        "metrics": dict(sorted(trainer.callback_metrics.items())),
        "best": Path(trainer.checkpoint_callback.best_model_path).name,
    }
    result["test"] = trainer.test(datamodule=data, ckpt_path="best", verbose=False)
    result["validate"] = trainer.validate(module, data, verbose=False)
    result["predictions"] = trainer.predict(module, data)
    trainer.strategy.barrier()
    return result | {"logged": logged(trainer)}
