"""Telling a DTensor from other tensors, and getting at this rank's shard of it. This never imports torch."""

import sys
from typing import Any


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, getattr(module, "DTensor", ()))


def _arrived(x: Any) -> Any:
    return x.wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


def local(x: Any) -> Any:
    """This rank's shard of a DTensor, and anything else as it is."""
    return _arrived(x._local_tensor) if is_dtensor(x) else x


def whole(x: Any) -> Any:
    """The value of a DTensor, which all ranks of its mesh must ask for; and anything else as it is."""
    return _arrived(x.detach().full_tensor()) if is_dtensor(x) else x


def shard_like(shard: Any, model: Any) -> Any:
    """`shard` as this rank's part of a tensor that is laid out as `model` is. It is unchanged if that is plain."""
    if not is_dtensor(model):
        return shard
    kind = sys.modules["torch.distributed.tensor"].DTensor
    if shard.dtype == model.dtype:
        return kind(shard, model._spec, requires_grad=False)
    return kind.from_local(shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
