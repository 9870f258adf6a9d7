"""Lightning's names, from whichever of its two packages the program uses, and the private ones that Reknit needs."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reknit._frameworks.replacing import replaced
from reknit._frameworks.versions import check_methods, refuse_version

_TESTED = "2.6"
_NAME = (
    "pytorch_lightning"
    if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    else "lightning.pytorch"
)

try:
    pl: Any = importlib.import_module(_NAME)
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run pip install 'reknit[lightning]'", name=missing.name) from None


def find(path: str, **methods: str) -> Any:
    """What is at `path` in the package. A class must have these `methods`, with these parameters."""
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(f"{_NAME}.{module}"), name)
    except (ImportError, AttributeError):
        refuse_version(pl, _TESTED, path)
    check_methods(pl, _TESTED, found, methods)
    return found


call_callbacks = find("trainer.call._call_callback_hooks")
call_module = find("trainer.call._call_lightning_module_hook")
call_strategy = find("trainer.call._call_strategy_hook")


def call_all(trainer: Any, hook: str, *arguments: Any) -> Any:
    """The callbacks' hook, and then the module's."""
    call_callbacks(trainer, hook, *arguments)
    return call_module(trainer, hook, *arguments)


def is_lightnings(function_or_class: Any) -> bool:
    return str(getattr(function_or_class, "__module__", "")).startswith(_NAME)


def uses_hook(trainer: Any, hook: str) -> bool:
    """Whether the module or a callback may look at the batch or the outputs in that hook."""
    readers = (pl.callbacks.BasePredictionWriter, pl.callbacks.ThroughputMonitor)
    owners = (trainer.lightning_module, *trainer.callbacks)
    if hook.endswith("_end") and any(isinstance(owner, readers) for owner in owners):
        return True
    return not all(is_lightnings(getattr(owner, hook)) for owner in owners)


@contextmanager
def muted(trainer: Any, *hooks: str) -> Iterator[None]:
    """No callback is called meanwhile, nor these hooks of the module."""
    with replaced(trainer, callbacks=[]), replaced(trainer.lightning_module, **dict.fromkeys(hooks)):
        yield


def on_device(trainer: Any, batch: Any, loader: int) -> Any:
    """The batch as the module's step gets it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
    return call_strategy(trainer, "batch_to_device", batch, dataloader_idx=loader)
