"""Fitting a worker's tensors to the state that it loads. Importing this imports torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reknit._arrays.dtensors import local
from reknit._state.contained import Slot
from reknit._state.model import Model

#: A buffer's slot, what this worker would save for it, and what the job has saved.
_Arrival = tuple[Slot, Any, Any]


def _address(x: Any) -> int:
    x = local(x)
    return x.data_ptr() if isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel() else 0


def _arrivals(part: Any, saved: Any) -> Iterator[_Arrival]:
    if isinstance(part, torch.nn.Module) and isinstance(saved, Mapping):
        own = part.state_dict()
        for prefix, module in part.named_modules():
            for name, _ in module._buffers.items():
                key = f"{prefix}.{name}".lstrip(".")
                yield (module._buffers, name), own.get(key), saved.get(key)
    elif isinstance(part, dict | list) and isinstance(saved, dict | list):
        theirs = saved if isinstance(saved, dict) else dict(enumerate(saved))
        for at, item in part.items() if isinstance(part, dict) else enumerate(part):
            if isinstance(item, torch.Tensor):
                yield (part, at), item, theirs.get(at)
            else:
                yield from _arrivals(item, theirs.get(at))


def fit_buffers(model: Model, parts: list[tuple[Any, Any]], extras: Any) -> None:
    """Replaces the buffers that the job's steps have given another form, or memory of their own.

    Loading only copies, so it would cast the job's value, or write it over the tensor that the buffer began as.
    Each of `parts` is an entry of the state, and what it is about to load.
    """
    parameters, transient, _ = extras
    arriving = {_address(own): _address(x) for own, (x, _) in zip(model.parameters, parameters, strict=False)}
    buffers = [one for part, saved in parts for one in _arrivals(part, saved)]
    buffers += [(slot, slot[0][slot[1]], x) for slot, x in zip(model.transient, transient, strict=False)]
    for (table, key), own, value in buffers:
        if isinstance(value, torch.Tensor):
            fits = isinstance(own, torch.Tensor) and (own.shape, own.dtype) == (value.shape, value.dtype)
            if not fits or (_address(own) and arriving.setdefault(_address(own), _address(value)) != _address(value)):
                table[key] = value.to(value.device if table[key] is None else table[key].device, copy=True)


def fit_moments(part: object) -> None:
    """Lays the loaded state of an optimizer, or of those that an object keeps, out as its parameters are.

    It arrives contiguous, and a fused kernel pairs elements by their places in memory.
    """
    for one in (part, *getattr(part, "__dict__", {}).values()):
        for parameter, state in one.state.items() if isinstance(one, torch.optim.Optimizer) else ():
            if _address(parameter) and not parameter.is_contiguous() and isinstance(state, dict):
                for key, x in state.items():
                    if _address(x) and x.shape == parameter.shape:
                        state[key] = torch.empty_like(parameter, dtype=x.dtype, device=x.device).copy_(x)
