"""Loose gradients: those that no bucket carries. Importing this imports torch.

They are those from outside the micro-batch loop, sparse ones, and those of parameters that a micro-batch thaws.
"""

import math
from collections.abc import Iterable
from itertools import compress
from operator import itemgetter
from typing import Any, Protocol

import torch

from reknit._arrays import scans
from reknit._arrays.flat import norms
from reknit._arrays.readback import Readback, Reading
from reknit._gradients.buckets import Factor
from reknit._gradients.kept import KeptGradients
from reknit._gradients.layouts import gradient_dtype, wide
from reknit._gradients.stamps import stamp
from reknit._gradients.trainable import NO_PARAMETERS, Parameters
from reknit._state.model import Model


class Carrier(Protocol):
    """Is told which gradients a commit has made, and to which of them an earlier step had added."""

    def committed(self, parameters: list[torch.Tensor], accumulating: Iterable[torch.Tensor]) -> None: ...

    def includes(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter's gradient is a part of the state."""


class LooseTerms:
    """The weighted loose gradients of this worker's micro-batches in one step."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        #: By kind, the parameter's position and the micro-batch's number.
        self._terms: dict[str, dict[int, dict[int, torch.Tensor]]] = {"sparse": {}, "thawed": {}}
        #: Those that wait for a weight which is still on the GPU.
        self._unweighted: list[tuple[str, int, torch.Tensor, int, Factor]] = []

    def add(self, gradients: list[tuple[str, int, torch.Tensor]], number: int, factor: Factor) -> None:
        self._unweighted += [(*one, number, factor) for one in gradients]
        if not any(isinstance(factor.weight, Reading) for *_, factor in self._unweighted):
            self.weighted()

    def weighted(self) -> dict[str, dict[int, dict[int, torch.Tensor]]]:
        for kind, at, gradient, number, factor in self._unweighted:
            terms = self._terms[kind].setdefault(at, {})
            if float(factor):
                terms[number] = gradient.to(wide(gradient.dtype)) * float(factor)
                if kind == "thawed" and not self._exact:
                    self._terms[kind][at] = {number: _add_up(list(terms.values()))}
        self._unweighted = []
        return self._terms


class LooseGradients:
    """The loose gradients of one attempt. Parameters are known by their positions in `trainable` or `frozen`."""

    def __init__(self, model: Model, kept: KeptGradients, carried: Carrier) -> None:
        self._kept, self._carried = kept, carried
        self._parameters = NO_PARAMETERS
        frozen = (one for one in model.parameters if not one.requires_grad) if kept else ()
        #: The gradients that frozen parameters have left over. Holding them keeps their stamps unique.
        self._old = {id(one): (one.grad, stamp(one)) for one in frozen if one.grad is not None}
        #: Gradients from outside the micro-batches: the trainable parameters', and the frozen ones'.
        self._outside: dict[int, torch.Tensor] = {}
        self._frozen_outside: dict[int, torch.Tensor] = {}
        self._late_norms: list[Reading] = []
        self._outside_norms: list[tuple[list[int], Reading]] = []
        self._reports_outside = False
        #: The trainable parameters whose gradients from outside an earlier step has left.
        self._from_earlier: set[int] = set()

    def follow(self, parameters: Parameters) -> None:
        """The micro-batches begin, with these parameters."""
        self._parameters = parameters

    def take_outside(self) -> list[torch.Tensor]:
        """Takes the gradients that the parameters have now, which no micro-batch has made."""
        taken = []
        trainable, frozen = self._parameters.trainable, self._parameters.frozen
        for parameters, kept in (trainable, self._outside), (frozen, self._frozen_outside):
            for number, parameter in compress(enumerate(parameters), scans.has_gradients(parameters)):
                if (gradient := parameter.grad) is not None:
                    earlier, parameter.grad = kept.get(number), None
                    kept[number] = gradient if earlier is None else earlier + gradient
                    taken.append(gradient)
                    if kept is self._outside and self._kept.has_found(parameter, gradient):
                        self._from_earlier.add(number)
        return taken

    def take_inside(self) -> list[tuple[str, int, torch.Tensor]]:
        """Takes a micro-batch's, each with its kind and position."""
        trainable, frozen, taken = self._parameters.trainable, self._parameters.frozen, []
        for at in self._parameters.sparse:
            if (gradient := trainable[at].grad) is not None:
                trainable[at].grad = None
                taken.append(("sparse", at, gradient.detach()))
        for at, parameter in compress(enumerate(frozen), scans.has_gradients(frozen)):
            gradient = parameter.grad
            if gradient is not None and self._old.get(id(parameter), (None, None))[1] != stamp(parameter):
                parameter.grad = None
                taken.append(("thawed", at, gradient.detach()))
        return taken

    def measure(self, readback: Readback, reports_outside: bool) -> None:
        """Takes the gradients that came after the micro-batches. Those from outside are sent by one member only."""
        late = [one.coalesce().values() if one.is_sparse else one for one in self.take_outside()]
        self._late_norms = [readback.add(each) for _, each in norms(late, 2)]
        self._reports_outside = reports_outside
        if reports_outside:
            dense = [at for at, one in self._outside.items() if not one.is_sparse and at not in self._parameters.sparse]
            for group, each in norms([self._outside[at] for at in dense], 1):
                self._outside_norms.append(([dense[at] for at in group], readback.add(each)))

    def late_norm(self) -> float:
        return math.hypot(*(norm for each in self._late_norms for norm in each.values()))

    def report(self, terms: LooseTerms) -> tuple[set[int], dict[str, Any]]:
        """The parameters whose gradients from outside were only zeroed and need not travel, and all that must."""
        measured = (zip(positions, each.values(), strict=True) for positions, each in self._outside_norms)
        zeroed = {at for pairs in measured for at, norm in pairs if norm == 0}
        outside = {at: one for at, one in self._outside.items() if at not in zeroed} if self._reports_outside else {}
        accumulating = sorted(self._from_earlier.intersection(outside))
        return zeroed, {"outside": outside, "accumulating": accumulating, **terms.weighted()}

    def apply(self, extras: list[Any], scale: float, is_weightless: bool) -> None:
        """Adds what all members have reported to the gradients from the buckets.

        In a step that `is_weightless`, a parameter gets zeros if any micro-batch had a gradient for it.
        """
        trainable, frozen = self._parameters.trainable, self._parameters.frozen
        for at in self._parameters.sparse:
            if terms := _in_order(extras, "sparse", at):
                trainable[at].grad = (_add_up(terms) * scale).to(gradient_dtype(trainable[at]))
            elif is_weightless and any(at in one.get("sparse", {}) for one in extras):
                trainable[at].grad = _no_rows(trainable[at])
        for at, gradient in self._frozen_outside.items():
            frozen[at].grad = gradient
        thawed = []
        for at in {at for one in extras for at in one.get("thawed", {})}:
            terms = _in_order(extras, "thawed", at)
            if not terms and not is_weightless:
                continue
            thawed.append(frozen[at])
            terms = terms or [torch.zeros_like(frozen[at])]
            total, earlier = (_add_up(terms) * scale).to(gradient_dtype(frozen[at])), frozen[at].grad
            frozen[at].grad = total if earlier is None else _add_up([earlier, total])
        for one in extras:
            for at, gradient in one.get("outside", {}).items():
                inside = trainable[at].grad
                trainable[at].grad = gradient.clone() if inside is None else _add_up([gradient, inside])
        accumulating = (trainable[at] for one in extras for at in one.get("accumulating", []))
        self._carried.committed([*trainable, *thawed], accumulating)


def _in_order(extras: list[Any], kind: str, at: int) -> list[torch.Tensor]:
    """By their micro-batches, and then by rank: in a round that is not split, each member has number 0."""
    terms = [numbered for one in extras for numbered in one.get(kind, {}).get(at, {}).items()]
    return [term for _, term in sorted(terms, key=itemgetter(0))]


def _no_rows(parameter: torch.Tensor) -> torch.Tensor:
    """A sparse gradient of zeros."""
    indices = torch.empty((1, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[1:]), dtype=gradient_dtype(parameter))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def _add_up(terms: list[torch.Tensor]) -> torch.Tensor:
    """The sum from left to right. It is sparse if all terms are."""
    if not all(term.is_sparse for term in terms):
        return sum((term.to_dense() for term in terms[1:]), terms[0].to_dense())
    indices, values = torch.cat([term._indices() for term in terms], 1), torch.cat([term._values() for term in terms])
    return torch.sparse_coo_tensor(indices, values, terms[0].shape, check_invariants=False).coalesce()
