"""The gradients that an attempt finds, which an abort puts back. Importing this imports torch."""

import weakref
from collections.abc import Callable
from itertools import compress

import torch

from reknit._arrays import scans
from reknit._arrays.flat import copy_all
from reknit._errors import Error
from reknit._gradients import layouts
from reknit._state.snapshot import form


class KeptGradients:
    """Keeps copies, since backward adds to a gradient in place. They are freed when an attempt begins with none.

    A large model whose steps begin with `zero_grad()` gets none of the gradients that an optimizer has used. A joiner
    does not get those either.
    """

    def __init__(self) -> None:
        #: The copies, by their parameters' ids.
        self._copies: dict[int, torch.Tensor] = {}
        #: The gradients that the attempt has found.
        self._originals: dict[int, weakref.ref[torch.Tensor]] = {}
        #: The parameters of those that an optimizer has used, and those gradients' versions.
        self._used: list[tuple[torch.Tensor, int]] = []
        #: Whether the step before has dropped all of those before its micro-batches.
        self._drops_used = False
        self._is_incomplete = False

    def __bool__(self) -> bool:
        """Whether the attempt has found any."""
        return bool(self._originals)

    def take(self, parameters: list[torch.Tensor], is_in_state: Callable[[torch.Tensor], bool]) -> None:
        having = list(compress(parameters, scans.has_gradients(parameters)))
        found = {id(one): gradient for one in having if (gradient := one.grad) is not None}
        self._originals = {key: weakref.ref(gradient) for key, gradient in found.items()}
        used = [one for one in having if not is_in_state(one)]
        is_large = sum(one.numel() * one.itemsize for one in used) > layouts.BUCKET_BYTES
        self._used, self._is_incomplete = [(one, found[id(one)]._version) for one in used if is_large], False
        for one, _ in self._used if self._drops_used else ():
            del found[id(one)]
        self._copies = self._copy(found) if found else {}

    def _copy(self, found: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        found = {key: gradient.detach() for key, gradient in found.items()}
        dense = {key: one for key, one in found.items() if one.layout is torch.strided}
        with torch.inference_mode(False):
            room = {key: self._room_for(key, one) for key, one in dense.items()}
            copies = room | {key: one.clone() for key, one in found.items() if key not in dense}
        copy_all(list(room.values()), list(dense.values()))
        return copies

    def review(self) -> None:
        """The micro-batches begin, or the attempt ends without any. Gradients that are still there need copies."""
        used, self._used = self._used, []
        if not used:
            return
        each = ((one, one.grad, version) for one, version in used)
        left = {id(one): (x, then) for one, x, then in each if x is not None and self.has_found(one, x)}
        if self._drops_used and left:
            self._is_incomplete = any(x._version != then and bool(x.any()) for x, then in left.values())
            self._copies |= self._copy({key: x for key, (x, _) in left.items()})
        self._drops_used = not left
        for one, _ in used if self._drops_used else ():
            self._copies.pop(id(one), None)

    def has_found(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        """Whether `gradient` is the tensor that the parameter had as the attempt began."""
        return id(parameter) in self._originals and self._originals[id(parameter)]() is gradient

    def _room_for(self, key: int, gradient: torch.Tensor) -> torch.Tensor:
        earlier = self._copies.get(key)
        if earlier is not None and earlier.layout is torch.strided and form(earlier) == form(gradient):
            return earlier
        return torch.empty_like(gradient)

    def restore(self, parameters: list[torch.Tensor]) -> None:
        self.review()
        if self._is_incomplete:
            raise Error(
                "this step was aborted after it had added to gradients that the steps before dropped, and those cannot "
                "be put back. Call zero_grad() in every step, or in none"
            )
        scans.set_gradients(parameters, [self._copies.pop(id(parameter), None) for parameter in parameters])
