"""Checking the closure that an optimizer calls after a commit. Importing this imports torch."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reknit._arrays.dtensors import local
from reknit._arrays.flat import norms
from reknit._errors import UsageError
from reknit._group.group import Group

_CURE = (
    "Nothing reduces the gradients of a backward() after the commit. Have the closure compute the whole batch, as "
    "with job.map, and give every member the same loss and gradients"
)


def _gradient_norm(optimizer: Any) -> float:
    gradients = [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
    dense = [one.coalesce().values() if one.is_sparse else local(one) for one in gradients]
    return math.hypot(*(norm for _, each in norms(dense, 2) for norm in each.tolist()))


def _agree(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4) or not (math.isfinite(a) or math.isfinite(b))


def checked(closure: Callable[[], Any], optimizer: Any, group: Group) -> Callable[[], Any]:
    """`closure`, after which the members compare their gradients. All of them raise if those differ."""

    def call() -> Any:
        loss = closure()
        # A line search also depends on the loss. Other optimizers only return it.
        searches = isinstance(optimizer, torch.optim.LBFGS)
        own = [_gradient_norm(optimizer), float(torch.as_tensor(loss).detach()) if searches else 0.0]
        each = group.all_gather(np.array(own))
        named = [] if each is None else list(zip(each.members, each, strict=True))
        if odd := [name for name, numbers in named if not all(map(_agree, numbers, named[0][1]))]:
            raise UsageError(
                f"the closure of {type(optimizer).__name__}.step() gave {', '.join(odd)} other gradients or another "
                f"loss than {named[0][0]}, so the members would drift apart. {_CURE}"
            )
        return loss

    return call


def checked_alone(closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
    """`closure` for a lone member, which can only compare its first call with the gradients of the commit."""
    committed = [_gradient_norm(optimizer)]

    def call() -> Any:
        loss = closure()
        if committed and (norm := committed.pop()) and not _agree(norm, _gradient_norm(optimizer)):
            warnings.warn(
                f"the closure of {type(optimizer).__name__}.step() gave other gradients than the step's whole batch "
                f"has, as if it had used one micro-batch. {_CURE}",
                stacklevel=2,
            )
        return loss

    return call
