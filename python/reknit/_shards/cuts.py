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
#: Torch's calls for a piece of fewer elements take longer than its arithmetic.
_LEAST_WORTH_A_CUT = 2**14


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


def working_dtype(parameter: torch.Tensor, master: torch.dtype | None) -> torch.dtype:
    """The dtype in which the optimizer updates `parameter`."""
    is_smaller = master is not None and parameter.is_floating_point() and parameter.itemsize < master.itemsize
    return master if master is not None and is_smaller else parameter.dtype


def _may_split(kind: type, parameter: torch.Tensor, master: torch.dtype | None) -> bool:
    """In half precision on a CPU, `add` with a factor rounds an element by where threads divide the tensor."""
    rounds_alike = working_dtype(parameter, master).itemsize >= 4 or kind is optim.AdamW
    return is_elementwise(kind) and parameter.is_contiguous() and rounds_alike


def per_parameter(optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
    """The list of a group's parameters, and those that run beside it, such as `param_names`."""
    lists = {name: x for name, x in group.items() if isinstance(x, list | tuple) and name not in optimizer.defaults}
    return {name: x for name, x in lists.items() if len(x) == len(group["params"])}


def cut(groups: list[list[torch.Tensor]], kind: type, master: torch.dtype | None) -> list[Cut]:
    """The pieces of an optimizer of this `kind`, in order. Those of one group do not depend on the groups after it."""
    cuts, number, elements = list[Cut](), 0, 0
    for at, group in enumerate(groups):
        elements += sum(parameter.numel() for parameter in group)
        most = max(_native.Shards.piece_elements(elements), _LEAST_WORTH_A_CUT)
        for parameter in group:
            size = parameter.numel()
            if size > most and _may_split(kind, parameter, master):
                cuts += [Cut(at, number, start, min(start + most, size), False) for start in range(0, size, most)]
            else:
                cuts.append(Cut(at, number, 0, size, True))
            number += 1
    return cuts
