"""`init_from`: a new job begins with the weights of another one's checkpoint, and with nothing else of it."""

from collections.abc import Iterable
from typing import Any

from reknit._arrays.kinds import is_array, is_tensor
from reknit._errors import UsageError, listed, warn_caller
from reknit._state.checkpoint import load_parts
from reknit._state.kinds import kind_of


def _has_weights(part: Any) -> bool:
    return hasattr(part, "named_parameters") or (is_tensor(part) and part.requires_grad)


def load_weights(path: str, parts: Iterable[tuple[str, Any]]) -> None:
    """Loads the modules and trainable tensors among `parts`; or if there are none, the arrays."""
    everything = dict(parts)
    own = {at: part for at, part in everything.items() if _has_weights(part)}
    own = own or {at: part for at, part in everything.items() if is_array(part)}
    if not own:
        raise UsageError('init_from needs weights in the state, such as {"model": model}')
    saved = load_parts(path, own)
    missing = listed(sorted(own.keys() - saved))
    if not saved:
        raise UsageError(f"init_from: the checkpoint in {path} has no {missing}; give the model the same key as there")
    for at, value in saved.items():
        try:
            kind_of(own[at]).load(own[at], value, at, False)
        except (RuntimeError, TypeError, AttributeError) as problem:
            raise UsageError(f"init_from: {at} does not fit that of the checkpoint in {path}: {problem}") from None
    if missing:
        warn_caller(f"init_from: the checkpoint in {path} has no {missing}, which keeps the weights that it has")
