"""Telling whether a gradient has been written. Importing this imports torch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from reknit._arrays.dtensors import local
from reknit._gradients.layouts import wide

Stamp = tuple[int, int, bool] | None

#: Within this, torch treats a watched gradient as the plain tensor that it is.
unwatched = torch._C.DisableTorchFunctionSubclass
#: The functions that write a tensor without counting it, as `GradScaler.unscale_` does, or let other code do so.
_UNCOUNTED = {"_amp_foreach_non_finite_check_and_unscale_", "__dlpack__", "data_ptr"}


class CountsAllWrites:
    """Makes a tensor's version count the writes through `data` and the `_UNCOUNTED`, which torch does not."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with unwatched():
            name = getattr(function, "__name__", "")
            # Torch counts those of `_foreach_mul_` and its like only in a plain tensor.
            if name in _UNCOUNTED or (name.startswith("_foreach_") and name.endswith("_")):
                torch.autograd.graph.increment_version(arguments[0])
            return function(*arguments, **(keywords or {}))

    @property
    def data(self: Any) -> Any:
        return self.detach()

    @data.setter
    def data(self: Any, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class _Watched(CountsAllWrites, torch.Tensor):
    uses = 0

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        cls.uses += 1
        return super().__torch_function__(function, types, arguments, keywords)


def uses_of_watched() -> int:
    """How often the program has done anything with a watched gradient."""
    return _Watched.uses


def watch(parameter: torch.Tensor) -> None:
    """Makes writes through `parameter.grad.data` change the stamp too."""
    if type(parameter.grad) is torch.Tensor:
        parameter.grad.__class__ = _Watched


def checksum(parameter: torch.Tensor) -> torch.Tensor:
    """Shows the writes that leave no stamp, such as those of an extension's kernel."""
    assert parameter.grad is not None
    with unwatched():
        gradient = parameter.grad.detach()
    return gradient.sum(dtype=wide(gradient.dtype)).real


def stamp(parameter: torch.Tensor) -> Stamp:
    """Changes whenever the parameter's gradient is replaced or written, or when NumPy is given its memory."""
    if (gradient := parameter.grad) is None:
        return None
    with unwatched():
        # `numpy()` on any view of a storage fixes that storage's size.
        is_private = gradient.layout is torch.strided and local(gradient).untyped_storage().resizable()
        return id(gradient), gradient._version, is_private


def watch_for_new(parameters: Iterable[torch.Tensor]) -> Callable[[], bool]:
    """Gives a function that says whether any gradient has been written since, other than with zeros."""
    before = [(parameter, stamp(parameter)) for parameter in parameters]
    return lambda: any(
        one.grad is not None and stamp(one) != then and bool(local(one.grad).to_dense().any()) for one, then in before
    )
