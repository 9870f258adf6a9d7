"""Plain tensors that stand in for DTensor parameters, in code that works on one rank's shards. This imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from reknit._arrays.dtensors import is_dtensor, local, shard_like


class StandIns:
    """Each shares its memory with its parameter's shard, and is the same object for as long as that parameter is."""

    def __init__(self) -> None:
        #: By the parameter's id: that parameter, and its stand-in.
        self._pairs: dict[int, tuple[Any, torch.Tensor]] = {}

    def follow(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The stand-ins of `parameters`. A plain one stands for itself."""
        earlier, self._pairs = self._pairs, {}
        for parameter in filter(is_dtensor, parameters):
            shard, (_, own) = local(parameter), earlier.get(id(parameter), (None, None))
            with torch.inference_mode(False):
                if own is None:
                    own = shard.detach()
                elif (own.data_ptr(), own.dtype, own.shape) != (shard.data_ptr(), shard.dtype, shard.shape):
                    own.data = shard.detach()
                own.requires_grad = parameter.requires_grad
            self._pairs[id(parameter)] = parameter, own
        return [self._pairs[id(one)][1] if id(one) in self._pairs else one for one in parameters]

    def originals(self) -> dict[int, Any]:
        """The parameters, by their stand-ins' ids."""
        return {id(own): parameter for parameter, own in self._pairs.values()}

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """Gives the stand-ins their parameters' gradients, and afterwards the parameters theirs."""
        for parameter, own in self._pairs.values():
            if own.requires_grad != parameter.requires_grad:
                own.requires_grad = parameter.requires_grad
            if (gradient := parameter.grad) is not None:
                own.grad = local(gradient)
        try:
            yield
        finally:
            for parameter, own in self._pairs.values():
                if parameter.requires_grad != own.requires_grad:
                    parameter.requires_grad_(own.requires_grad)
                if (gradient := own.grad) is not local(parameter.grad):
                    parameter.grad = None if gradient is None else shard_like(gradient, parameter)
                own.grad = None
