"""Turning an optimizer into a sharded one. It stays the same object, so all that refers to it goes on working."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch._compile import _disable_dynamo

from reknit._arrays.dtensors import is_dtensor, shard_like
from reknit._errors import UsageError, warn_caller
from reknit._profiling import span
from reknit._shards.cuts import is_elementwise, per_parameter, working_dtype
from reknit._shards.own_state import OwnState
from reknit._shards.pieces import Pieces
from reknit._shards.refusals import (
    Step,
    check_independence,
    check_optimizer,
    check_parameters,
    check_references,
    refuse,
)
from reknit._state import sharded
from reknit._state.layouts import layout_of


def shard(optimizer: Any, copies: int, master_dtype: torch.dtype | None) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"reknit.shard takes a torch optimizer, not a {type(optimizer).__name__}")
    if isinstance(optimizer, Sharded):
        raise UsageError(f"this {type(optimizer).__name__} is sharded already")
    if type(copies) is not int or not 1 <= copies < 2**32:
        raise UsageError(f"copies must be a whole number of at least 1, not {copies!r}")
    if master_dtype not in (None, torch.float32, torch.float64):
        raise UsageError(f"master_dtype must be torch.float32, torch.float64 or None, not {master_dtype!r}")
    kind: Any = type(optimizer)
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    check_optimizer(optimizer, _bare_step(kind))
    check_parameters(optimizer, kind, parameters)
    if not is_elementwise(kind):
        check_references(optimizer, [one for one in parameters if working_dtype(one, master_dtype) != one.dtype])
        check_independence(optimizer, _bare_step(kind))

    whole = {number: optimizer.state.pop(one) for number, one in enumerate(parameters) if one in optimizer.state}
    # A scheduler's wrapper would call the step of the old class.
    vars(optimizer).pop("step", None)
    own: Any = optimizer
    own._pieces = Pieces(optimizer, copies, master_dtype)
    own._unscales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
    own.__class__, own.state = _sharded_class(kind), OwnState(dict, own.state)
    own.state.lacks = own._pieces.lacks_state_of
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

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler cannot unscale float16 gradients, so it leaves that to an optimizer that says this."""
        return self._unscales_itself or self._pieces.any_master(torch.float16)

    @_disable_dynamo
    def step(self, closure: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Updates this worker's pieces, and gathers the other members'."""
        self._opt_called, loss = True, None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._pieces.refresh()
        with self._pieces.stand_ins.mirroring():
            self._update(arguments, keywords)
        return loss

    def _update(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        scale = None
        if not self._unscales_itself and getattr(self, "found_inf", None) is not None:
            if self.found_inf:
                return
            scale, self.grad_scale, self.found_inf = self.grad_scale, None, None
        unscale = None if scale is None else scale.double().reciprocal().float()
        if unscale is not None:
            for gradient in (one.grad for one in self._pieces.parameters if one.dtype != torch.float16):
                if gradient is not None:
                    gradient.mul_(unscale.to(gradient.device))
        with torch.no_grad(), self._only_own_pieces(unscale), self._without_hooks():
            _bare_step(self._unsharded)(self, *[None, *arguments] if arguments else [], **keywords)
        self._gather()

    # A scheduler looks for this before it wraps the step, and then for `_opt_called`.
    vars(step)["_wrapped_by_lr_sched"] = True

    def _is_stepped(self, number: int) -> bool:
        """Torch's own optimizers leave a parameter alone if it has no gradient. Others may not."""
        is_torchs = self._unsharded.__module__.startswith("torch.optim")
        return self._pieces.parameters[number].grad is not None or (not is_torchs and number in self._pieces.trained)

    @contextmanager
    def _only_own_pieces(self, unscale: torch.Tensor | None) -> Iterator[None]:
        """Puts this worker's pieces, with their gradients, in place of each group's parameters.

        Float16 gradients are unscaled here, once they have the dtype of their master weights.
        """
        pieces, whole = self._pieces, [per_parameter(self, group) for group in self.param_groups]
        for one in pieces.cuts:
            if one.start and (gradient := pieces.parameters[one.parameter].grad) is not None and gradient.is_sparse:
                refuse(
                    self,
                    f"its parameter {one.parameter} has a sparse gradient; use an unsharded optimizer for it",
                )
        own: list[dict[str, list[Any]]] = [{name: [] for name in lists} for lists in whole]
        firsts = [0, *accumulate(len(lists["params"]) for lists in whole)]
        keys = {
            piece: pieces.key(piece) for piece in pieces.native.kept() if self._is_stepped(pieces.cuts[piece].parameter)
        }
        for piece, key in keys.items():
            one = pieces.cuts[piece]
            parameter = pieces.parameters[one.parameter]
            if parameter.grad is not None and key is not parameter:
                key.grad = one.of(parameter.grad).to(key.dtype)
            if key.grad is not None and unscale is not None and parameter.dtype == torch.float16:
                key.grad.mul_(unscale.to(key.device))
            for name, items in own[one.group].items():
                items.append(key if name == "params" else whole[one.group][name][one.parameter - firsts[one.group]])
        try:
            for group, some in zip(self.param_groups, own, strict=True):
                group.update(some)
            yield
        finally:
            for group, lists in zip(self.param_groups, whole, strict=True):
                group.update(lists)
        for piece, key in keys.items():
            if key is not (parameter := pieces.parameters[pieces.cuts[piece].parameter]):
                key.grad = None
                if key.dtype != parameter.dtype:
                    pieces.weights(piece).copy_(key)

    @contextmanager
    def _without_hooks(self) -> Iterator[None]:
        """Torch runs the hooks again if a step calls its base class's. They would see only this worker's pieces."""

        def warn(*_: object) -> None:
            name = type(self).__name__
            warn_caller(f"{name}.step calls its base class's, so torch runs its hooks twice. Sharded, they run once")

        own = vars(self)
        hooks = {name: own[name] for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")}
        own.update({name: {0: warn} if each else {} for name, each in hooks.items()})
        try:
            yield
        finally:
            own.update(hooks)

    def _gather(self) -> None:
        pieces = self._pieces
        everything = enumerate(pieces.parameters) if pieces.native.is_spread() else ()
        changed = [one.detach() if self._is_stepped(number) else None for number, one in everything]
        targets = [None if one is None else one.contiguous() for one in changed]
        with span("gather_weights"):
            pieces.native.gather(targets)
        for one, target in zip(changed, targets, strict=True):
            if one is not None and target is not None and target is not one:
                one.copy_(target)
        written = (one for one, own in zip(pieces.originals, changed, strict=False) if own is not None)
        torch.autograd.graph.increment_version(list(written))

    def _common_state(self) -> dict[Any, Any]:
        """What is in `state` under other keys than parameters, such as a count of steps. It is replicated."""
        return {key: value for key, value in self.state.items() if not isinstance(key, torch.Tensor)}

    @contextmanager
    def _with_state(self, state: dict[Any, Any]) -> Iterator[None]:
        own, self.state = self.state, defaultdict(dict, self._common_state() | state)
        try:
            yield
        finally:
            self.state = own

    def state_dict(self) -> dict[str, Any]:
        """That of the unsharded optimizer. Only a worker that keeps every piece has one."""
        return self._state_dict_of(self._pieces.kept())

    def _state_dict_of(self, pieces: dict[int, sharded.Saved | None]) -> dict[str, Any]:
        states, masters = self._pieces.joined(pieces)
        originals = self._pieces.originals
        masters = {number: shard_like(master, originals[number]) for number, master in masters.items()}
        with self._with_state({originals[at]: sharded.like(state, originals[at]) for at, state in states.items()}):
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
        ids = {one for group in saved["param_groups"] for one in group["params"]}
        with self._with_state({}):
            common = {key: value for key, value in saved["state"].items() if key not in ids}
            self._unsharded.load_state_dict(self, saved | {"state": common})
            common = self._common_state()
        for key in self._common_state():
            del self.state[key]
        self.state.update(common)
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
        layouts = {at: layout_of(one) for at, one in enumerate(self._pieces.originals) if is_dtensor(one)}
        return groups | {sharded.MARK: sorted(self._pieces.trained)} | ({sharded.LAYOUTS: layouts} if layouts else {})

    def _load_saved(self, saved: dict[str, Any]) -> None:
        saved.pop(sharded.LAYOUTS, None)
        if (trained := saved.pop(sharded.MARK, None)) is None:
            self.load_state_dict(saved)
        else:
            self._load_groups(saved)
        self._pieces.trained = (
            {key for key in saved["state"] if isinstance(key, int)} if trained is None else set(trained)
        )
