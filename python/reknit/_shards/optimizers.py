"""Turning an optimizer into a sharded one. It stays the same object, so all that refers to it goes on working."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch._compile import _disable_dynamo

from reknit._errors import UsageError, checked_count
from reknit._shards.cuts import is_elementwise
from reknit._shards.pieces import Pieces
from reknit._shards.refusals import Step, check_independence, check_optimizer, check_parameters, refuse
from reknit._state import sharded


def shard(optimizer: Any, copies: int, master_dtype: torch.dtype | None) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"reknit.shard takes a torch optimizer, not a {type(optimizer).__name__}")
    if isinstance(optimizer, Sharded):
        raise UsageError(f"this {type(optimizer).__name__} is sharded already")
    if not 1 <= checked_count("copies", copies) < 2**32:
        raise UsageError(f"copies must be at least 1, not {copies!r}")
    if master_dtype not in (None, torch.float32, torch.float64):
        raise UsageError(f"master_dtype must be torch.float32, torch.float64 or None, not {master_dtype!r}")
    kind: Any = type(optimizer)
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    check_optimizer(optimizer, _bare_step(kind))
    check_parameters(optimizer, parameters)
    if not is_elementwise(kind):
        check_independence(optimizer, _bare_step(kind))

    whole = {number: optimizer.state.pop(one) for number, one in enumerate(parameters) if one in optimizer.state}
    # A scheduler's wrapper would call the step of the old class.
    vars(optimizer).pop("step", None)
    own: Any = optimizer
    own.__class__, own._pieces = _sharded_class(kind), Pieces(optimizer, copies, master_dtype, is_elementwise(kind))
    own._unscales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
    own._step_supports_amp_scaling = own._unscales_itself or master_dtype is not None
    own._patch_step_function()
    own._pieces.refresh()
    own._pieces.cut_up(whole, {})
    sharded.note_in_use()


def _bare_step(kind: Any) -> Step:
    """The class's step without torch's hooks, which run once around the whole sharded step."""
    step: Step = kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step
    return step


@functools.cache
def _sharded_class(kind: type) -> type:
    """It has the name of `kind`, so that a job's fingerprint is the same with and without sharding."""
    return type(kind.__name__, (Sharded, kind), {"_unsharded": kind, "__module__": "reknit"})


class Sharded(sharded.ShardedState):
    """What a sharded optimizer has beside its own class, which is `_unsharded`."""

    param_groups: list[dict[str, Any]]
    state: dict[Any, Any]
    _unsharded: Any
    _pieces: Pieces
    _unscales_itself: bool
    #: GradScaler sets these for the time of a step.
    grad_scale: torch.Tensor | None
    found_inf: torch.Tensor | None

    @_disable_dynamo
    def step(self, closure: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Updates this worker's pieces, and gathers the other members'."""
        self._opt_called, loss = True, None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._pieces.refresh()
        scale = None
        if not self._unscales_itself and getattr(self, "found_inf", None) is not None:
            if self.found_inf:
                return loss
            scale, self.grad_scale, self.found_inf = self.grad_scale, None, None
        with torch.no_grad(), self._only_own_pieces(None if scale is None else scale.double().reciprocal().float()):
            _bare_step(self._unsharded)(self, *[None, *arguments] if arguments else [], **keywords)
        self._gather()
        return loss

    # A scheduler looks for this before it wraps the step, and then for `_opt_called`.
    vars(step)["_wrapped_by_lr_sched"] = True

    def _is_stepped(self, number: int) -> bool:
        """Torch's own optimizers leave a parameter alone if it has no gradient. Others may not."""
        is_torchs = self._unsharded.__module__.startswith("torch.optim")
        return self._pieces.parameters[number].grad is not None or (not is_torchs and number in self._pieces.trained)

    @contextmanager
    def _only_own_pieces(self, unscale: torch.Tensor | None) -> Iterator[None]:
        """Puts this worker's pieces, with their gradients, in place of each group's parameters."""
        pieces, whole = self._pieces, [group["params"] for group in self.param_groups]
        for one in pieces.cuts:
            if one.start and (gradient := pieces.parameters[one.parameter].grad) is not None and gradient.is_sparse:
                refuse(self, f"its parameter {one.parameter} has a sparse gradient; give that an optimizer of its own")
        own: list[list[torch.Tensor]] = [[] for _ in whole]
        keys = {
            piece: pieces.key(piece) for piece in pieces.native.kept() if self._is_stepped(pieces.cuts[piece].parameter)
        }
        for piece, key in keys.items():
            one = pieces.cuts[piece]
            parameter = pieces.parameters[one.parameter]
            if parameter.grad is not None and key is not parameter:
                key.grad = one.of(parameter.grad).to(key.dtype)
            if key.grad is not None and unscale is not None:
                key.grad.mul_(unscale.to(key.device))
            own[one.group].append(key)
        try:
            for group, some in zip(self.param_groups, own, strict=True):
                group["params"] = some
            yield
        finally:
            for group, parameters in zip(self.param_groups, whole, strict=True):
                group["params"] = parameters
        for piece, key in keys.items():
            if pieces.has_master(piece):
                pieces.weights(piece).copy_(key)
            if key is not pieces.parameters[pieces.cuts[piece].parameter]:
                key.grad = None

    def _gather(self) -> None:
        pieces = self._pieces
        everything = enumerate(pieces.parameters) if pieces.native.is_spread() else ()
        changed = [one.detach() if self._is_stepped(number) else None for number, one in everything]
        targets = [None if one is None else one.contiguous() for one in changed]
        pieces.native.gather(targets)
        for one, target in zip(changed, targets, strict=True):
            if one is not None and target is not None and target is not one:
                one.copy_(target)
        torch.autograd.graph.increment_version([one for one in changed if one is not None])

    @contextmanager
    def _with_state(self, state: dict[Any, Any]) -> Iterator[None]:
        own, self.state = self.state, defaultdict(dict, state)
        try:
            yield
        finally:
            self.state = own

    def state_dict(self) -> dict[str, Any]:
        """That of the unsharded optimizer. Only a worker that keeps every piece has one."""
        self._pieces.refresh()
        states, masters = self._pieces.joined()
        with self._with_state({self._pieces.parameters[number]: state for number, state in states.items()}):
            whole: dict[str, Any] = self._unsharded.state_dict(self)
        return whole | {sharded.MASTERS: masters} if masters else whole

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Takes this worker's pieces out of the state dict of a sharded or an unsharded optimizer."""
        self._load_groups(saved)
        ids = [one for group in saved["param_groups"] for one in group["params"]]
        states, masters = (
            {at: by_id[one] for at, one in enumerate(ids) if one in by_id}
            for by_id in (saved["state"], saved.get(sharded.MASTERS, {}))
        )
        self._pieces.cut_up(states, masters)

    def _load_groups(self, saved: dict[str, Any]) -> None:
        with self._with_state({}):
            self._unsharded.load_state_dict(self, saved | {"state": {}})
        self._pieces.refresh(may_shrink=True)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise UsageError(f"a sharded {type(self).__name__} cannot be copied or pickled; use job.save() and reknit.load")

    # What the job's state calls.

    def _enter_state(self, name: str) -> Any:
        self._pieces.name = name
        self._pieces.refresh()
        return self._pieces.native

    def _save_replicated(self) -> dict[str, Any]:
        self._pieces.refresh()
        with self._with_state({}):
            groups: dict[str, Any] = self._unsharded.state_dict(self)
        return groups | {sharded.MARK: sorted(self._pieces.trained)}

    def _load_saved(self, saved: dict[str, Any]) -> None:
        if (trained := saved.pop(sharded.MARK, None)) is None:
            self.load_state_dict(saved)
        else:
            self._load_groups(saved)
        self._pieces.trained = set(saved["state"] if trained is None else trained)
