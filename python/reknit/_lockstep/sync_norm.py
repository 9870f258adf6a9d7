"""SyncBatchNorm over all members' samples in a pass. Importing this imports torch."""

from collections.abc import Callable
from typing import Any

import torch

from reknit._errors import StepAborted, UsageError
from reknit._group.group import Group


def _statistics(x: torch.Tensor, world: Group) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance, and how many values they are of."""
    others = [0, *range(2, x.ndim)]
    variance, mean = torch.var_mean(x, others, correction=0) if x.numel() else (x.sum(others),) * 2
    own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
    try:
        means, variances, counts = torch.stack(list(world.all_gather(own))).unbind(1)
    except StepAborted:
        # The attempt is lost, and its commit says so. The program need not have written `with step:` for this.
        means, variances, counts = own[None].unbind(1)
    total = counts.detach().sum(0)
    shares = counts.detach() / total
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


def _normalised(norm: Any, x: torch.Tensor, world: Group) -> torch.Tensor:
    if norm.process_group is not None:
        raise UsageError("in lockstep a SyncBatchNorm spans all members; leave out its process_group")
    norm._check_input_dim(x)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, variance, count = _statistics(wide, world)
    if world.size == 1 and x.numel() == x.shape[1]:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked.add_(1)
            momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            for running, new in (norm.running_mean, mean), (norm.running_var, variance * count / (count - 1)):
                running.lerp_(new.to(running.dtype), momentum)
    shape = [1, -1] + [1] * (x.ndim - 2)
    scale = (variance + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    y = (wide - mean.view(shape)) * scale.view(shape)
    result: torch.Tensor = (y if norm.bias is None else y + norm.bias.view(shape)).to(x.dtype)
    return result


def take_over(world: Group, is_in_pass: Callable[[], bool]) -> Callable[[], None]:
    """Replaces the forward pass of every SyncBatchNorm that trains in a pass. It gives a function that undoes this."""
    kind: Any = torch.nn.SyncBatchNorm
    original = kind.forward

    def forward(norm: Any, input: torch.Tensor) -> Any:
        return _normalised(norm, input, world) if norm.training and is_in_pass() else original(norm, input)

    kind.forward = torch.compiler.disable(forward, reason="in Reknit's lockstep, SyncBatchNorm calls a collective")
    return lambda: setattr(kind, "forward", original)
