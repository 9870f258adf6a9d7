"""Plain tensors that stand in for DTensor parameters, in code that works on one rank's shards. This imports torch."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, is_not, ne
from typing import Any

import torch

from reknit._arrays.dtensors import is_dtensor, local, shard_like

_GRADIENT, _IS_TRAINABLE, _SHARD = map(attrgetter, ("grad", "requires_grad", "_local_tensor"))


def _copy_flags(sources: Iterable[Any], targets: Sequence[Any]) -> None:
    for one in compress(targets, map(ne, map(_IS_TRAINABLE, sources), map(_IS_TRAINABLE, targets))):
        one.requires_grad = not one.requires_grad


class StandIns:
    """Each shares its memory with its parameter's shard, and is the same object for as long as that parameter is.

    This runs several times in each step, so its loops over all parameters are left to `map`.
    """

    def __init__(self) -> None:
        self._followed: Sequence[torch.Tensor] = []
        #: Those with stand-ins in place of the DTensors.
        self._mixed: list[torch.Tensor] = []
        #: The DTensors among them, and their stand-ins.
        self.dtensors: list[Any] = []
        self._own: list[torch.Tensor] = []
        #: The DTensors, by their stand-ins' ids.
        self.originals: dict[int, Any] = {}

    def follow(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The stand-ins of `parameters`. A plain one stands for itself."""
        if len(parameters) != len(self._followed) or any(map(is_not, parameters, self._followed)):
            earlier = dict(zip(map(id, self.dtensors), self._own, strict=True))
            dtensors = list(filter(is_dtensor, parameters))
            with torch.inference_mode(False):
                own = {id(one): earlier[id(one)] if id(one) in earlier else local(one).detach() for one in dtensors}
            self._followed, self.dtensors, self._own = list(parameters), dtensors, list(own.values())
            self._mixed = [own.get(id(one), one) for one in parameters]
            self.originals = dict(zip(map(id, self._own), dtensors, strict=True))
        for one, shard in zip(self._own, map(_SHARD, self.dtensors), strict=True):
            if one.data_ptr() != shard.data_ptr() or one.dtype is not shard.dtype:
                with torch.inference_mode(False):
                    one.data = shard.detach()
        _copy_flags(self.dtensors, self._own)
        return list(self._mixed)

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """Gives the stand-ins their parameters' gradients, and afterwards the parameters theirs."""
        _copy_flags(self.dtensors, self._own)
        given = [None if one is None else local(one) for one in map(_GRADIENT, self.dtensors)]
        for one, gradient in zip(self._own, given, strict=True):
            if gradient is not None:
                one.grad = gradient
        try:
            yield
        finally:
            _copy_flags(self._own, self.dtensors)
            now = list(map(_GRADIENT, self._own))
            for parameter, gradient in compress(zip(self.dtensors, now, strict=True), map(is_not, now, given)):
                parameter.grad = None if gradient is None else shard_like(gradient, parameter)
            for one, gradient in zip(self._own, now, strict=True):
                if gradient is not None:
                    one.grad = None
