"""The way back through a collective. Importing this imports torch.

A step's loss is the weighted mean of the members' losses, and each member's gradients are multiplied by its own weight
afterwards. So what one member's loss contributes to another's tensor is multiplied by the ratio of their weights.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from reknit._errors import MismatchError, StepAborted, UsageError
from reknit._group.group import Group
from reknit._lockstep.passes import Pass

#: Takes the gradients of a call's results, and gives those of its inputs. It is a collective.
PullBack = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], pull_back: PullBack, *inputs: torch.Tensor) -> Any:
        context.pull_back = pull_back
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *context.pull_back(list(gradients))


def _factor(together: Pass, group: Group, number: int) -> float:
    """This member's weight over the greatest. `number` tells the call from others."""
    weight = together.use_weight()
    notes = together.call(group.all_gather, np.array([number, weight]))
    if odd := [name for name, note in zip(notes.members, notes, strict=True) if note[0] != number]:
        raise MismatchError(
            f"backward() has come to another collective on {', '.join(odd)} than on this worker. In lockstep, all "
            "members must pass tensors that need gradients alike, and use the results alike"
        )
    weights = {name: float(note[1]) for name, note in zip(notes.members, notes, strict=True)}
    if not any(weights.values()):
        return 0.0
    if idle := [name for name, own in weights.items() if not own and name not in together.shadows]:
        raise UsageError(
            f"the micro-batch of {', '.join(idle)} has weight 0, and other members' losses depend on it. Give it a "
            "tiny weight such as 1e-9 and a loss of `loss * 0`, or call step.skip()"
        )
    return weight / max(weights.values())


def _weighted(
    together: Pass, group: Group, number: int, pull_back: PullBack, forms: list[Any], gradients: list[torch.Tensor]
) -> list[torch.Tensor]:
    try:
        factor = _factor(together, group, number)
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in gradients]
        sums = pull_back([x * factor if factor else torch.zeros_like(x) for x in wide])
    except StepAborted:
        # The attempt is lost, and its commit says so.
        factor = 0.0
    if not factor:
        return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in forms]
    return [(total / factor).to(device, dtype) for total, (_, dtype, device) in zip(sums, forms, strict=True)]


def attached(
    together: Pass,
    group: Group,
    inputs: list[torch.Tensor],
    results: list[torch.Tensor],
    pull_back: PullBack,
    detail: object = None,
) -> Sequence[torch.Tensor]:
    """The `results` of a call on `group`, as functions of its `inputs`. All members must have the same `detail`."""
    forms = [(x.shape, x.dtype, x.device) for x in inputs]
    number = zlib.crc32(repr((together.number_call(group.name), detail)).encode())
    weighted = partial(_weighted, together, group, number, pull_back, forms)
    outputs: Sequence[torch.Tensor] = _Collective.apply(results, weighted, *inputs)
    return outputs
