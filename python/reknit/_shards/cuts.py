"""Cutting an optimizer's parameters into pieces. The bounds depend on the parameters alone, and checkpoints on them."""

from typing import Any, NamedTuple

import torch
from torch import optim

from reknit import _native

#: These update each element by itself. A subclass may not.
_ELEMENTWISE = {
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
}


class Cut(NamedTuple):
    """The elements of one parameter that make a piece."""

    group: int
    #: The parameter's position in the whole optimizer, as in its state dict.
    parameter: int
    start: int
    stop: int
    is_whole: bool

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its part of a tensor that has the parameter's shape."""
        return tensor if self.is_whole else tensor.reshape(-1)[self.start : self.stop]


def is_elementwise(kind: type) -> bool:
    return kind in _ELEMENTWISE


def cut(groups: list[dict[str, Any]], splits: bool) -> list[Cut]:
    """The pieces in order. Those of one group do not depend on the groups after it."""
    cuts, number, elements = list[Cut](), 0, 0
    for at, group in enumerate(groups):
        elements += sum(parameter.numel() for parameter in group["params"])
        most = _native.Shards.piece_elements(elements)
        for parameter in group["params"]:
            size = parameter.numel()
            if splits and size > most and parameter.is_contiguous():
                cuts += [Cut(at, number, start, min(start + most, size), False) for start in range(0, size, most)]
            else:
                cuts.append(Cut(at, number, 0, size, True))
            number += 1
    return cuts
