"""Catching optimizers that would let members drift apart. Importing this imports torch."""

import warnings
from collections.abc import Callable
from typing import Any

from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reknit._errors import UsageError
from reknit._gradients import closures
from reknit._group.group import Group
from reknit._round.attempt import Attempt
from reknit._state.sharded import ShardedState
from reknit._state.state import State

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Guard:
    """Watches every optimizer for as long as one loop runs."""

    def __init__(self, state: State, group: Group, latest: Callable[[], Attempt | None], checks_closures: bool) -> None:
        self._checks_closures = checks_closures
        self._state, self._group, self._latest = state, group, latest
        #: For each optimizer that has stepped after a commit, by id: whether it has parameters of the state.
        self._seen: dict[int, bool] = {}
        self._checked_alone: set[int] = set()
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    # A compiled `step` would trace this, and be compiled again whenever its records change.
    @_disable_dynamo
    def _before_step(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Arguments | None:
        attempt = self._latest()
        is_open = attempt is not None and attempt.is_open
        if is_open or id(optimizer) not in self._seen:
            self._check(optimizer, is_open)
        if is_open or attempt is None or not self._seen[id(optimizer)]:
            return None
        self._state.gradients.used(optimizer)
        if not self._checks_closures:
            return None
        if callable(closure := keywords.get("closure")):
            return arguments, keywords | {"closure": self._checked(closure, optimizer, attempt)}
        if len(arguments) > 1 and callable(arguments[1]):
            return (arguments[0], self._checked(arguments[1], optimizer, attempt), *arguments[2:]), keywords
        return None

    def _checked(self, closure: Callable[[], Any], optimizer: Any, attempt: Attempt) -> Callable[[], Any]:
        if self._group.size > 1:
            return closures.checked(closure, optimizer, self._group)
        if attempt.batches_taken < 2 or id(optimizer) in self._checked_alone:
            return closure
        self._checked_alone.add(id(optimizer))
        return closures.checked_alone(closure, optimizer)

    def _check(self, optimizer: Any, is_open: bool) -> None:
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
            self._seen[id(optimizer)] = any(in_state)
            if isinstance(optimizer, ShardedState) and any(in_state) and not self._state.has_entry(optimizer):
                warnings.warn(
                    f"the sharded {name} is not an entry of the job's state, so every worker keeps all of it; pass it "
                    'as reknit.join(state={"model": model, "optimizer": optimizer})',
                    stacklevel=5,
                )
            if not all(in_state):
                warnings.warn(
                    f"{name} steps parameters that are not in the job's state, so each worker trains its own; "
                    'pass them as reknit.join(state={"model": model, "optimizer": optimizer})',
                    stacklevel=5,
                )

    def close(self) -> None:
        self._hook.remove()
