"""Which device a worker uses."""

import importlib.util
import os
import sys
from pathlib import Path

from reknit._errors import UsageError
from reknit._state import State


def choose(state: State) -> str:
    """The one that the worker was given or offered; or else the one that its state is on, or that is in use."""
    given, torch = os.environ.get("REKNIT_DEVICE", "").strip(), sys.modules.get("torch")
    if not given and (offered := os.environ.get("REKNIT_OFFERED_GPU")) and torch and torch.cuda.is_available():
        given = f"cuda:{offered}"
    model = state.model()
    used = sorted({str(parameter.device) for parameter in model.parameters if parameter.is_cuda}) if model else []
    if len(used) > 1 or (used and given and used != [given]):
        raise UsageError(
            f"a worker has one GPU, and this one's state is on {' and '.join(used)}"
            + (f" while it was given {given}" if given else "")
            + "; move the model with model.to(job.device) after reknit.join"
        )
    if given.startswith("cuda") and torch is not None and not torch.cuda.is_available():
        raise UsageError(f"this worker was given {given}, and torch sees no GPU; run `reknit doctor` to find out why")
    if given or used or torch is None:
        return given or next(iter(used), "cpu")
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu"


def name_torchs_nccl() -> None:
    """Has a command that does not import torch use the NCCL that came with it."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        for library in Path(folder).glob("*/lib/libnccl.so.2"):
            os.environ.setdefault("REKNIT_NCCL_LIBRARY", str(library))
