"""The torch half of the state: its parameters and buffers. Importing this imports torch."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch

from reknit._errors import UsageError
from reknit._tensors import assign

#: Where a buffer is kept: a dict or a list, and its key there. A bare tensor has a dict of its own.
Slot = tuple[Any, Any]


class Model:
    """What a state has at one moment, in an order that all workers share. Tied tensors count once."""

    def __init__(self, parts: Iterable[tuple[str, Any]]) -> None:
        found: list[Any] = []
        self.slots: list[Slot] = []
        #: The parameters whose gradients are sparse, by id.
        self.sparse: set[int] = set()
        #: The buffers that no state dict has.
        self.transient: list[Slot] = []
        self._scalers: list[Any] = []
        seen: set[int] = set()
        #: The dicts and lists that all this was found in, and what they held.
        self._tables: list[dict[str, Any]] = []
        self._buffer_tables: list[dict[str, Any]] = []
        self._optimizers: list[Any] = []
        self._modules: list[torch.nn.Module] = []
        self._containers: list[Any] = []
        for _, value in parts:
            if isinstance(value, torch.nn.Module):
                self._add_modules(value, seen, found)
            elif isinstance(value, torch.Tensor):
                is_parameter = value.requires_grad or isinstance(value, torch.nn.Parameter)
                found += [value] if is_parameter else []
                self.slots += [] if is_parameter else [({"": value}, "")]
            elif isinstance(value, dict | list):
                self._containers.append(value)
            elif isinstance(value, torch.amp.GradScaler):
                self._scalers.append(value)
            elif hasattr(value, "param_groups"):
                self._optimizers.append(value)
                found += [parameter for group in value.param_groups for parameter in group["params"]]
            else:
                # An object of the user's own may keep modules and parameters as its attributes.
                for _, inner in sorted(getattr(value, "__dict__", {}).items()):
                    if isinstance(inner, torch.nn.Module):
                        self._add_modules(inner, seen, found)
                    elif isinstance(inner, torch.Tensor) and inner.requires_grad and inner.is_leaf:
                        found.append(inner)
        self._contents = self._look()
        self._contained = _tensors_in(self._containers)
        self.slots += self._contained
        self.parameters: list[torch.Tensor] = list({id(one): one for one in found if one is not None}.values())
        if any(map(torch.nn.parameter.is_lazy, self.parameters)):
            raise UsageError("the model has lazy layers that have not run yet; pass it one batch before reknit.join")

    def _look(self) -> list[Any]:
        groups = (group["params"] for optimizer in self._optimizers for group in optimizer.param_groups)
        return list(chain(*map(dict.values, self._tables), *self._buffer_tables, *groups))

    def is_current(self) -> bool:
        """Whether no module, parameter or buffer has been added or removed. Walking the modules would take longer."""
        contents = self._look()
        if [(id(table), key) for table, key in _tensors_in(self._containers)] != [
            (id(table), key) for table, key in self._contained
        ]:
            return False
        return len(contents) == len(self._contents) and all(map(is_, contents, self._contents))

    def _add_modules(self, root: torch.nn.Module, seen: set[int], found: list[Any]) -> None:
        pending: list[Any] = [root]
        while pending:
            module = pending.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            self._modules.append(module)
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                raise UsageError("Reknit reduces the gradients itself; pass the model without DistributedDataParallel")
            pending += reversed([child for _, child in module._modules.items()])
            found += [parameter for _, parameter in module._parameters.items()]
            # A scripted module has wrappers in their place, and cannot change.
            self._tables += [table for table in (module._modules, module._parameters) if isinstance(table, dict)]
            self._buffer_tables += [module._buffers] if isinstance(module._buffers, dict) else []
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
                self.sparse.add(id(module.weight))
            self.slots += [(module._buffers, name) for name, _ in module._buffers.items()]
            self.transient += [(module._buffers, name) for name in sorted(module._non_persistent_buffers_set)]

    def start_scalers(self) -> None:
        """A scaler makes its scale at its first loss, and a worker that has had none must still be able to step."""
        for scaler in self._scalers:
            if scaler.is_enabled() and scaler._scale is None:
                scaler.scale(torch.zeros((), device=self.parameters[0].device if self.parameters else "cpu"))

    def extras(self) -> Any:
        """What a joiner needs that no state dict has. An optimizer's has no parameters, so those go too."""
        parameters = [(parameter, parameter.requires_grad) for parameter in self.parameters]
        modes = [module.training for module in self._modules]
        return parameters, [table[name] for table, name in self.transient], modes

    def load_extras(self, extras: Any) -> None:
        parameters, buffers, modes = extras
        if len(parameters) != len(self.parameters):
            raise UsageError(f"this worker has {len(self.parameters)} parameters, and the job {len(parameters)}")
        for parameter, (value, trainable) in zip(self.parameters, parameters, strict=True):
            assign(parameter, value)
            parameter.requires_grad_(trainable).grad = None
        for slot, value in zip(self.transient, buffers, strict=True):
            put(slot, value)
        for module, training in zip(self._modules, modes, strict=False):
            module.training = training


def _tensors_in(containers: Iterable[Any], depth: int = 0) -> list[Slot]:
    slots: list[Slot] = []
    for container in containers:
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(item, torch.Tensor):
                slots.append((container, key))
            elif isinstance(item, dict | list) and depth < 8:
                slots += _tensors_in([item], depth + 1)
            elif isinstance(container, list):
                # A list of numbers, such as a history of losses, may be long.
                break
    return slots


def put(slot: Slot, value: torch.Tensor | None) -> None:
    """Gives a buffer a copy of `value`; in place if that fits."""
    table, name = slot
    own = table[name]
    fits = own is not None and value is not None and (own.shape, own.dtype) == (value.shape, value.dtype)
    if fits and (own.layout is not torch.strided or own.is_contiguous() or 0 not in own.stride()):
        assign(own, value)
    else:
        table[name] = None if value is None else value.to(value.device if own is None else own.device, copy=True)
