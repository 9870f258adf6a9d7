"""The gradients that belong to the state: those that a program accumulates over several steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from reknit._arrays.dtensors import local
from reknit._errors import listed, warn_caller

if TYPE_CHECKING:
    from torch import Tensor

    from reknit._state.model import Model

_VERSION = attrgetter("_version")


class CarriedGradients:
    """Chooses the gradients that go into checkpoints and to joiners. Parameters are known by their ids.

    A gradient that an optimizer has used is left out, so a program that calls `zero_grad()` first saves none. Between
    steps all members choose the same, as audits and transfers require.
    """

    def __init__(self) -> None:
        #: The parameters whose gradients a commit has made and no optimizer has used, with their versions at that time.
        self._pending: dict[int, int] = {}
        #: The parameters for which a step has added to the gradient of an earlier one.
        self._accumulating: set[int] = set()
        self._commits = 0
        self._optimizer_has_stepped = False
        #: One parameter and its gradient's stamp at the last commit, and whether a loop's body has ever kept that.
        self._sample: tuple[Tensor, object] | None = None
        self._has_kept = False
        #: During `job.save()` in a loop's body: the parameters whose gradients it saves.
        self._predicted: set[int] | None = None
        #: After that save: each pending gradient's parameter, name and stamp, and whether it was saved.
        self._to_verify: list[tuple[Tensor, str, object, bool]] = []

    def committed(self, parameters: "list[Tensor]", accumulating: "Iterable[Tensor]") -> None:
        self._pending.update(zip(map(id, parameters), map(_VERSION, parameters), strict=True))
        self._accumulating.update(map(id, accumulating))
        self._commits += 1
        self._sample = next(((one, _stamp(one)) for one in parameters if one.grad is not None), None)
        self._optimizer_has_stepped, self._to_verify = False, []

    def includes(self, parameter: "Tensor") -> bool:
        return id(parameter) in self._pending or id(parameter) in self._accumulating

    def used(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            for key in self._pending.keys() & map(id, group["params"]):
                del self._pending[key]
                self._optimizer_has_stepped = True

    def save(self, model: "Model") -> "tuple[dict[int, Tensor], list[int]] | None":
        """The gradients, and the accumulating parameters, by their positions in the model."""
        chosen = self._pending.keys() | self._accumulating if self._predicted is None else self._predicted
        each = list(enumerate(model.parameters))
        gradients = {at: _saved(one.grad) for at, one in each if id(one) in chosen and one.grad is not None}
        accumulating = [at for at, one in each if id(one) in self._accumulating]
        return (gradients, accumulating) if gradients or accumulating else None

    def load(self, model: "Model", saved: "tuple[dict[int, Tensor], list[int]] | None") -> None:
        gradients, accumulating = saved or ({}, [])
        model.load_gradients(gradients)
        self._pending = {id(model.parameters[at]): model.parameters[at]._version for at in gradients}
        self._accumulating = {id(model.parameters[at]) for at in accumulating}
        self._commits = 0

    @contextmanager
    def predicting(self, model: "Model | None") -> Iterator[None]:
        """Predicts which gradients the next step begins with, for a save that may come before `zero_grad()`."""
        if model is None:
            yield
            return
        named = zip(model.parameters, model.parameter_names, strict=True)
        pending = [(one, name) for one, name in named if id(one) in self._pending and one.grad is not None]
        unused = [one for one, _ in pending if one._version == self._pending[id(one)]]
        if not all(map(_has_finite_gradient, unused)):
            # A scaler has skipped the optimizer.
            unused = []
        keeps_all = (self._commits == 1 or self._has_kept) and not self._optimizer_has_stepped
        self._predicted = {id(one) for one in unused if keeps_all or id(one) in self._accumulating}
        checked = ((one, name) for one, name in pending if one._version == self._pending[id(one)])
        self._to_verify = [(one, name, _stamp(one), id(one) in self._predicted) for one, name in checked]
        try:
            yield
        finally:
            self._predicted = None

    def verify_prediction(self) -> None:
        """At the end of a loop's body: warns if a save in it has other gradients than the next step begins with."""
        if self._sample is not None and not self._optimizer_has_stepped:
            self._has_kept |= _stamp(self._sample[0]) == self._sample[1]
        checks, self._to_verify = self._to_verify, []
        if cleared := [name for one, name, stamp, saved in checks if saved and _stamp(one) != stamp]:
            warn_caller(
                f"job.save() has saved the gradients of {listed(cleared)}, which were changed afterwards, so a job "
                "that resumes there would add to them; call job.save() after zero_grad()"
            )
        elif kept := [name for one, name, stamp, saved in checks if not saved and _stamp(one) == stamp]:
            warn_caller(
                f"job.save() has left out the gradients of {listed(kept)}, which no optimizer has used yet; if the "
                "next step adds to them, save after the optimizer's step instead"
            )


def _saved(gradient: "Tensor") -> "Tensor":
    """Copies a sparse gradient, whose parts would otherwise be sent while the next step writes them."""
    return gradient.detach().clone() if gradient.is_sparse else gradient.detach()


def _stamp(parameter: "Tensor") -> object:
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)


def _has_finite_gradient(parameter: "Tensor") -> bool:
    assert parameter.grad is not None
    values = parameter.grad.coalesce().values() if parameter.grad.is_sparse else local(parameter.grad)
    return bool(values.isfinite().all())
