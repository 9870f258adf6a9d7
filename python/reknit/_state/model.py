"""The torch half of the state: its parameters and buffers. Importing this imports torch."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any

import torch

from reknit._arrays import scans
from reknit._arrays.dtensors import is_dtensor
from reknit._arrays.torch_tensors import assign
from reknit._errors import UsageError
from reknit._state.contained import Contained, Slot
from reknit._state.fsdp import Fsdp, is_fsdp

#: The buffers of BatchNorm and InstanceNorm, of their scripted forms, and of the layers that imitate them.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Model:
    """What a state has at one moment, in an order that all workers share. Tied tensors count once."""

    def __init__(self, parts: Iterable[tuple[str, Any]]) -> None:
        """`parts` are the state's entries, each after its name."""
        found: list[tuple[str, Any]] = []
        self.slots: list[Slot] = []
        self.slot_names: list[str] = []
        #: The layers of the buffers that are running statistics, by the buffers' numbers.
        self.statistics: dict[int, Any] = {}
        self.sync_norms: list[tuple[str, torch.nn.Module]] = []
        #: The other layers that normalise over a batch.
        self.local_norms: list[tuple[str, torch.nn.Module]] = []
        #: The numbers of the buffers that follow from the parameters alone, as those of a spectral norm do.
        self.derived: set[int] = set()
        self.transient_slots: set[int] = set()
        #: The parameters whose gradients are sparse, by id.
        self.sparse: set[int] = set()
        #: The buffers that no state dict has.
        self.transient: list[Slot] = []
        #: The DTensors that are no parameters, by name. They are not among the `slots`.
        self.sharded_slots: dict[str, Slot] = {}
        self.fsdp = Fsdp()
        #: In a copy whose parameters are stand-ins for DTensors: those, by the stand-ins' ids.
        self.dtensors: dict[int, Any] = {}
        self._scalers: list[Any] = []
        seen: set[int] = set()
        #: The dicts and lists that all this was found in, and what they held.
        self._tables: list[dict[str, Any]] = []
        self._buffer_tables: list[dict[str, Any]] = []
        self._optimizers: list[Any] = []
        self._modules: list[torch.nn.Module] = []
        containers: list[tuple[str, Any]] = []
        unnamed: list[tuple[str, Any]] = []
        for name, value in parts:
            if isinstance(value, torch.nn.Module):
                self._add_modules(name, value, seen, found)
            elif isinstance(value, torch.Tensor):
                is_parameter = value.requires_grad or isinstance(value, torch.nn.Parameter)
                found += [(name, value)] if is_parameter else []
                if not is_parameter:
                    self._add_slot(name, ({"": value}, ""))
            elif isinstance(value, dict | list | deque):
                containers.append((name, value))
            elif isinstance(value, torch.amp.GradScaler):
                self._scalers.append(value)
            elif hasattr(value, "param_groups"):
                self._optimizers.append(value)
                found += [("", parameter) for parameter in _parameters_of(value)]
                unnamed += [(f"parameter {at} of {name}", one) for at, one in enumerate(_parameters_of(value))]
            else:
                # An object of the user's own may keep modules and parameters as its attributes.
                for attribute, inner in sorted(getattr(value, "__dict__", {}).items()):
                    if isinstance(inner, torch.nn.Module):
                        self._add_modules(f"{name}.{attribute}", inner, seen, found)
                    elif isinstance(inner, torch.Tensor) and inner.requires_grad and inner.is_leaf:
                        found.append((f"{name}.{attribute}", inner))
        self._contents = self._look()
        self._contained = Contained(containers)
        for name, slot in zip(self._contained.names, self._contained.slots, strict=True):
            self._add_slot(name, slot)
        #: The numbers of the buffers that are not a norm's.
        self.watched_slots = sorted(set(range(len(self.slots))) - self.derived - self.statistics.keys())
        self.parameters: list[torch.Tensor] = list({id(one): one for _, one in found if one is not None}.values())
        names = {id(one): name for name, one in reversed([*found, *unnamed]) if name}
        self.parameter_names = [names[id(one)] for one in self.parameters]
        if any(map(torch.nn.parameter.is_lazy, self.parameters)):
            raise UsageError("the model has lazy layers that have not run yet; pass it one batch before reknit.join")
        self.has_dtensors = bool(self.sharded_slots) or any(map(is_dtensor, self.parameters))
        if self.has_dtensors:
            named = zip([*self.parameter_names, *self.sharded_slots], self.sharded(), strict=True)
            self.fsdp.check_whole((name, one) for name, one in named if is_dtensor(one))

    def _add_slot(self, name: str, slot: Slot) -> bool:
        """False if it is a DTensor's."""
        if is_dtensor(slot[0][slot[1]]):
            self.sharded_slots[name] = slot
            return False
        self.slots.append(slot)
        self.slot_names.append(name)
        return True

    def _look(self) -> list[Any]:
        groups = (group["params"] for optimizer in self._optimizers for group in optimizer.param_groups)
        return list(chain(*map(dict.values, self._tables), *self._buffer_tables, *groups))

    def is_current(self) -> bool:
        """Whether no module, parameter or buffer has been added or removed. Walking the modules would take longer."""
        contents = self._look()
        if not self._contained.is_current():
            return False
        return len(contents) == len(self._contents) and all(map(is_, contents, self._contents))

    def _add_modules(self, name: str, root: torch.nn.Module, seen: set[int], found: list[tuple[str, Any]]) -> None:
        pending: list[tuple[str, Any]] = [(name, root)]
        while pending:
            path, module = pending.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            self._modules.append(module)
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                raise UsageError(
                    "Reknit reduces the gradients itself; pass the model without DistributedDataParallel. If "
                    "Accelerate has wrapped it, follow the recipe in docs/frameworks.md"
                )
            if is_fsdp(module):
                self.fsdp.add(module)
            pending += reversed([(f"{path}.{key}", child) for key, child in module._modules.items()])
            found += [(f"{path}.{key}", parameter) for key, parameter in module._parameters.items()]
            # A scripted module has wrappers in their place, and cannot change.
            self._tables += [table for table in (module._modules, module._parameters) if isinstance(table, dict)]
            self._buffer_tables += [module._buffers] if isinstance(module._buffers, dict) else []
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
                self.sparse.add(id(module.weight))
            self._add_buffers(path, module)

    def _add_buffers(self, path: str, module: torch.nn.Module) -> None:
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            (self.sync_norms if isinstance(module, torch.nn.SyncBatchNorm) else self.local_norms).append((path, module))
        for key, _ in module._buffers.items():
            number = len(self.slots)
            if not self._add_slot(f"{path}.{key}", (module._buffers, key)):
                continue
            if key in _STATISTICS:
                self.statistics[number] = module
            elif _is_spectral_norms(module, key):
                self.derived.add(number)
            elif key in module._non_persistent_buffers_set:
                self.transient_slots.add(number)
        self.transient += [(module._buffers, key) for key in sorted(module._non_persistent_buffers_set)]

    def sharded(self) -> list[Any]:
        """The tensors that may be DTensors."""
        return [*self.parameters, *(table[key] for table, key in self.sharded_slots.values())]

    def flags(self) -> bytes:
        """Each parameter's `requires_grad`, and then each module's `training`."""
        return scans.flags(self.parameters, "requires_grad") + scans.flags(self._modules, "training")

    def set_flags(self, flags: bytes) -> None:
        for parameter, flag in zip(self.parameters, flags, strict=False):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(bool(flag))
        for module, flag in zip(self._modules, flags[len(self.parameters) :], strict=False):
            if module.training != flag:
                module.training = bool(flag)

    def start_scalers(self) -> None:
        """Initialises each GradScaler, so that a worker which has not scaled a loss yet can still step."""
        for scaler in self._scalers:
            if scaler.is_enabled() and scaler._scale is None:
                scaler.scale(torch.zeros((), device=self.parameters[0].device if self.parameters else "cpu"))

    def extras(self) -> Any:
        """What a joiner needs that no state dict has, including parameters that only an optimizer refers to."""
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

    def load_gradients(self, gradients: Mapping[int, torch.Tensor]) -> None:
        for at, value in gradients.items():
            own = self.parameters[at]
            is_dense = value.layout is torch.strided
            own.grad = torch.empty_like(own, dtype=value.dtype).copy_(value) if is_dense else value.to(own.device)


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_spectral_norms(module: torch.nn.Module, key: str) -> bool:
    """Whether the buffer belongs to a spectral norm, either as a parametrization or as torch's older hook."""
    is_hooks = key.endswith(("_u", "_v")) and f"{key[:-2]}_orig" in module._parameters
    return is_hooks or type(module).__name__ == "_SpectralNorm"


def put(slot: Slot, value: torch.Tensor | None) -> None:
    """Gives a buffer a copy of `value`; in place if that fits."""
    table, name = slot
    own = table[name]
    fits = own is not None and value is not None and (own.shape, own.dtype) == (value.shape, value.dtype)
    if fits and (own.layout is not torch.strided or own.is_contiguous() or 0 not in own.stride()):
        assign(own, value)
    else:
        table[name] = None if value is None else value.to(value.device if own is None else own.device, copy=True)
