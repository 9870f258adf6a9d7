"""The settings and the versions of Transformers that cannot work."""

import os
from typing import Any

import transformers

from reknit._errors import UsageError
from reknit._frameworks.versions import check_methods

_TESTED = "5.27"
#: The private methods that are called or replaced.
_METHODS = {
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_finalize_training": "trial num_train_samples start_time",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_track_num_input_tokens": "inputs",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model grad_norm",
    "_get_learning_rate": "",
    "_save_checkpoint": "model trial",
    "_save_scaler": "output_dir",
    "_save_rng_state": "output_dir",
    "_push_from_checkpoint": "checkpoint_folder",
}
_SHARD = "Reknit reduces the gradients itself. For less memory, pass shard_optimizer=True"


def check_version() -> None:
    check_methods(transformers, _TESTED, transformers.Trainer, _METHODS)


def refuse(setting: str, why: str) -> None:
    raise UsageError(f"{setting} cannot be used with reknit.transformers: {why}")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def check_arguments(args: Any) -> None:
    optimizer = getattr(args.optim, "value", args.optim)
    refused = {
        "deepspeed": (args.deepspeed or _is_on("ACCELERATE_USE_DEEPSPEED"), _SHARD),
        "fsdp": (args.fsdp or _is_on("ACCELERATE_USE_FSDP"), _SHARD),
        "parallelism_config": (args.parallelism_config, "each worker holds the whole model"),
        "auto_find_batch_size": (args.auto_find_batch_size, "all workers need the same batch size"),
        "save_on_each_node": (args.save_on_each_node, "any worker may save, so give them a shared output_dir"),
        "enable_jit_checkpoint": (args.enable_jit_checkpoint, "SIGTERM drains a worker; pass checkpoint_dir="),
        f"optim={optimizer!r}": ("lomo" in optimizer or "layerwise" in optimizer, "it steps during backward()"),
    }
    for setting, (is_set, why) in refused.items():
        if is_set:
            refuse(setting, why)
    if args.device.type not in ("cpu", "cuda"):
        refuse(f"the device {args.device.type}", "workers compute on CPUs and on NVIDIA's GPUs")
    if args.world_size > 1 and os.environ.get("REKNIT_COORDINATOR"):
        raise UsageError(
            "TrainingArguments has started a process group, which no worker could join later. Import "
            "reknit.transformers before it is made"
        )


def check_trainer(trainer: Any, own: type, trial: Any) -> None:
    """`own` is Reknit's class."""
    for name in ("_inner_training_loop", "_run_epoch"):
        if getattr(type(trainer), name, None) is not getattr(own, name, None):
            refuse(f"{type(trainer).__name__}.{name}", "Reknit runs the loop. Override training_step or compute_loss")
    if trial is not None:
        refuse("hyperparameter_search", "start a job for each trial")
    if trainer.is_model_parallel or getattr(trainer, "is_distributed_loading_by_transformers", False):
        refuse("a model that spans several devices", "each worker holds the whole model, on trainer.args.device")
