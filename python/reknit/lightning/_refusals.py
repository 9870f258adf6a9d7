"""The settings of Lightning that cannot work."""

import inspect
from typing import Any, NoReturn

import torch

from reknit._errors import UsageError
from reknit.lightning._package import pl

_CALLBACKS = {
    "GradientAccumulationScheduler": "the global batch is fixed when the job begins",
    "StochasticWeightAveraging": "it changes the loop's length and accumulation. Use WeightAveraging",
    "BatchSizeFinder": "find the batch size without Reknit first",
    "LearningRateFinder": "find the rate without Reknit first",
}
_SHARD = "Reknit reduces the gradients itself. For less memory, pass Strategy(shard_optimizer=True)"


def refuse(setting: str, why: str) -> NoReturn:
    raise UsageError(f"{setting} cannot be used with reknit.lightning: {why}")


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer.accelerator, pl.accelerators.CPUAccelerator | pl.accelerators.CUDAAccelerator):
        refuse(type(trainer.accelerator).__name__, "workers compute on CPUs and on NVIDIA's GPUs")
    if (plugin := type(trainer.precision_plugin).__name__).startswith(("DeepSpeed", "FSDP", "XLA")):
        refuse(plugin, _SHARD)


def check_fit(trainer: Any) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        refuse(
            "automatic_optimization=False", "an optimizer may step only after the commit. Write a loop with job.steps"
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        refuse("training_step(dataloader_iter)", "Reknit chooses each worker's batches")
    if trainer.reload_dataloaders_every_n_epochs:
        refuse("reload_dataloaders_every_n_epochs", "a fit has one loader. Give its sampler or its stream set_epoch")
    if trainer.strategy._layer_sync is not None:
        refuse("sync_batchnorm=True", "workers have different numbers of batches. Use job.steps(lockstep=True)")
    for name, why in _CALLBACKS.items():
        if any(isinstance(callback, getattr(pl.callbacks, name)) for callback in trainer.callbacks):
            refuse(name, why)


def check_optimizers(optimizers: list[Any]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            refuse("LBFGS", "a step computes its gradients once")
        if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
            refuse("ZeroRedundancyOptimizer", _SHARD)
