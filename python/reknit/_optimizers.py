"""Catching optimizers that would let members drift apart. Importing this imports torch."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from reknit._errors import UsageError
from reknit._state import State


class Guard:
    """Watches every optimizer for as long as one loop runs."""

    def __init__(self, state: State, is_step_open: Callable[[], bool]) -> None:
        self._state, self._is_step_open = state, is_step_open
        self._seen: set[int] = set()
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        is_open = self._is_step_open()
        if not is_open and id(optimizer) in self._seen:
            return
        model = self._state.model(afresh=False)
        shared = set(map(id, model.parameters if model else []))
        in_state = [id(one) in shared for group in optimizer.param_groups for one in group["params"]]
        name = type(optimizer).__name__
        if is_open and any(in_state):
            raise UsageError(
                f"{name}.step() was called before the commit, on this worker's gradients alone; "
                "write `if step.commit(): optimizer.step()` after the micro-batch loop"
            )
        if not is_open:
            self._seen.add(id(optimizer))
            if not all(in_state):
                warnings.warn(
                    f"{name} steps parameters that are not in the job's state, so each worker trains its own; "
                    'pass them as reknit.join(state={"model": model, "optimizer": optimizer})',
                    stacklevel=3,
                )

    def close(self) -> None:
        self._hook.remove()
