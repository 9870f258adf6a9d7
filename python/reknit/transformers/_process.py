"""Showing Transformers and Accelerate one process on this worker's device, and whether that is the main one."""

import os
from functools import cached_property
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from transformers import TrainingArguments

from reknit import _device

#: With any of these, Accelerate starts a process group, which no worker could join later.
_VARIABLES = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def show_one_process() -> None:
    """Under torchrun the variables stay, and joining then says that the script needs `reknit run`."""
    if not os.environ.get("REKNIT_COORDINATOR"):
        return
    for name in _VARIABLES:
        os.environ.pop(name, None)
    # A process that is alone would take GPU 0, and spread its batches over all the others.
    if (given := _device.given()) and isinstance(
        stock := vars(TrainingArguments).get("_setup_devices"), cached_property
    ):
        choose = stock.func

        def on_own_device(args: Any) -> Any:
            name = "cpu" if args.use_cpu else given
            os.environ["ACCELERATE_TORCH_DEVICE"] = name
            with _device.cuda.without_selecting():
                choose(args)
            _device.start(name)
            args._n_gpu = int(name != "cpu")
            return _device.named(name)

        stock.func = on_own_device


def show_role(is_main: bool) -> None:
    """`args.should_save`, `is_world_process_zero()` and `accelerator.is_main_process` all follow from this."""
    for kind in (PartialState, AcceleratorState):
        if kind._shared_state:
            kind._shared_state.update(process_index=int(not is_main), local_process_index=int(not is_main))
