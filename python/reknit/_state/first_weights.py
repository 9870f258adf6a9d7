"""`init_from`: a new job begins with the weights of another one's checkpoint, and with nothing else of it."""

from collections.abc import Iterable
from typing import Any

from reknit import _native
from reknit._arrays.kinds import is_array, is_tensor
from reknit._errors import Error, UsageError, listed, warn_caller
from reknit._state.checkpoint import load_parts
from reknit._state.description import uncompiled
from reknit._state.kinds import kind_of
from reknit._state.resharding import Target


def _has_weights(part: Any) -> bool:
    return hasattr(part, "named_parameters") or (is_tensor(part) and part.requires_grad)


def _renamed(saved: Any, own: Any) -> Any:
    """A module's state dict under the names of `own`, if only one of the two has been through `torch.compile`."""
    if hasattr(own, "named_parameters") and isinstance(saved, dict):
        names = {uncompiled(name): name for name in own.state_dict()}
        for name in list(saved):
            saved[names.get(uncompiled(str(name)), name)] = saved.pop(name)
    return saved


def load_weights(path: str, parts: Iterable[tuple[str, Any]], own_checkpoints: str | None, target: Target) -> None:
    """Loads the modules and trainable tensors among `parts`; or if there are none, the arrays."""
    if not path:
        raise UsageError("init_from is empty; give it a checkpoint or their directory, or None")
    everything = dict(parts)
    own = {at: part for at, part in everything.items() if _has_weights(part)}
    own = own or {at: part for at, part in everything.items() if is_array(part)}
    if not own:
        raise UsageError('init_from needs weights in the state, such as {"model": model}')
    try:
        saved = load_parts(path, own, target)
    except Error as problem:
        if own_checkpoints and _native.can_resume(own_checkpoints):
            return warn_caller(f"init_from: {problem}. The job resumes from its own checkpoint")
        raise UsageError(f"init_from: {problem}") from None
    missing = listed(sorted(own.keys() - saved))
    if not saved:
        raise UsageError(f"init_from: the checkpoint in {path} has no {missing}; give the model the same key as there")
    for at, value in saved.items():
        try:
            kind_of(own[at]).load(own[at], _renamed(value, own[at]), at, False)
        except (RuntimeError, TypeError, AttributeError) as problem:
            raise UsageError(f"init_from: {at} does not fit that of the checkpoint in {path}: {problem}") from None
    if missing:
        warn_caller(f"init_from: the checkpoint in {path} has no {missing}, which keeps the weights that it has")
