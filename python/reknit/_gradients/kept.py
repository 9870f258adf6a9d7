"""The gradients that an attempt finds, which an abort puts back. Importing this imports torch."""

import weakref
from collections.abc import Sequence

import torch

from reknit._arrays.flat import copy_all
from reknit._state.snapshot import form


class KeptGradients:
    """Keeps copies, since backward adds to a gradient in place. They are freed when an attempt begins with none."""

    def __init__(self) -> None:
        #: The copies, by their parameters' ids.
        self._copies: dict[int, torch.Tensor] = {}
        #: The gradients that they were made of.
        self._originals: dict[int, weakref.ref[torch.Tensor]] = {}

    def take(self, parameters: Sequence[torch.Tensor]) -> None:
        found = {id(one): gradient for one in parameters if (gradient := one.grad) is not None}
        self._originals = {key: weakref.ref(gradient) for key, gradient in found.items()}
        found = {key: gradient.detach() for key, gradient in found.items()}
        if not found:
            self._copies = {}
            return
        dense = {key: one for key, one in found.items() if one.layout is torch.strided}
        with torch.inference_mode(False):
            room = {key: self._room_for(key, one) for key, one in dense.items()}
            self._copies = room | {key: one.clone() for key, one in found.items() if key not in dense}
        copy_all(list(room.values()), list(dense.values()))

    def has_found(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        """Whether `gradient` is the tensor that the parameter had as the attempt began."""
        return id(parameter) in self._originals and self._originals[id(parameter)]() is gradient

    def _room_for(self, key: int, gradient: torch.Tensor) -> torch.Tensor:
        earlier = self._copies.get(key)
        if earlier is not None and earlier.layout is torch.strided and form(earlier) == form(gradient):
            return earlier
        return torch.empty_like(gradient)

    def restore(self, parameters: Sequence[torch.Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = self._copies.pop(id(parameter), None)
