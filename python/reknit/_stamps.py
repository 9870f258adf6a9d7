"""Telling whether a gradient has been written. Importing this imports torch."""

import torch

from reknit._buckets import wide

Stamp = tuple[int, int] | None


class _Watched(torch.Tensor):
    """A gradient whose version also counts the writes through `data`, which torch does not."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def watch(parameter: torch.Tensor) -> None:
    """Makes writes through `parameter.grad.data` change the stamp too."""
    if type(parameter.grad) is torch.Tensor:
        parameter.grad.__class__ = _Watched


def checksum(parameter: torch.Tensor) -> torch.Tensor:
    """Shows the writes that leave no stamp, such as NumPy's and a `GradScaler`'s."""
    assert parameter.grad is not None
    gradient = parameter.grad.detach()
    return gradient.sum(dtype=wide(gradient.dtype)).real


def stamp(parameter: torch.Tensor) -> Stamp:
    """Changes whenever the parameter's gradient is replaced or written."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)
