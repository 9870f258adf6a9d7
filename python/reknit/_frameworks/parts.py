"""The parts of what a joiner takes over from a framework: the values of an object, each under a key."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from operator import is_not
from typing import Any

import torch

from reknit._errors import UsageError, warn_caller
from reknit._frameworks.marks import is_same
from reknit._frameworks.values import SCALARS


class Part:
    """A part that two functions read and write. All of its values are handed over."""

    def __init__(self, read: Callable[[], Mapping[str, Any]], write: Callable[[dict[str, Any]], object]) -> None:
        self.read, self.write = read, write

    def unchanged(self) -> Mapping[str, Any]:
        """The values that every worker has by itself, and that need no handing over until they change."""
        return {}


def state_dict_of(owner: Any) -> Part:
    def write(values: dict[str, Any]) -> None:
        if values.get("state"):
            owner.load_state_dict(values["state"])

    return Part(lambda: {"state": owner.state_dict()}, write)


def named(owner: Any, names: Collection[str]) -> Part:
    return Part(lambda: {name: getattr(owner, name) for name in names}, lambda values: put_all(vars(owner), values))


def put_all(table: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Containers and modules are written in place, since the program may refer to them."""
    for key, value in values.items():
        own: Any = table.get(key)
        if isinstance(own, torch.nn.Module):
            own.load_state_dict(value)
        elif hasattr(value, "_metadata"):
            raise UsageError(f"the job has a module as {key}, which this worker lacks. Make it before training begins")
        elif isinstance(own, list | deque) and type(own) is type(value) and own is not value:
            own.clear()
            own.extend(value)
        elif isinstance(own, dict) and isinstance(value, dict):
            put_all(own, value)
            for gone in own.keys() - value.keys():
                del own[gone]
        else:
            table[key] = value


def _has_tensors(value: Any) -> bool:
    first = (
        next(iter(value.values() if isinstance(value, dict) else value), None) if type(value) in (dict, list) else value
    )
    return isinstance(first, torch.Tensor | torch.nn.Module)


class Attributes(Part):
    """Those of an object's attributes that change. What cannot be sent, such as an open file, is left out."""

    def __init__(self, owner: Any, ignored: Collection[str] = (), model: torch.nn.Module | None = None) -> None:
        """With the trained `model`, tensors and other modules count from the start: writes to them need not show."""
        self._table, self._ignored = getattr(owner, "__dict__", {}), ignored
        self._trained = None if model is None else {*map(id, model.modules()), *map(id, model.parameters())}
        super().__init__(self._values, lambda values: put_all(self._table, values))

    def _values(self) -> dict[str, Any]:
        trained, ignored = self._trained or (), self._ignored
        return {key: value for key, value in self._table.items() if key not in ignored and id(value) not in trained}

    def unchanged(self) -> Mapping[str, Any]:
        return {key: value for key, value in self._values().items() if self._trained is None or not _has_tensors(value)}


class Settings(Part):
    """The attributes that hooks set on many objects, such as a layer's dropout rate or a data set's epoch.

    Those that change while the model computes or data is loaded are caches, and each worker's own.
    """

    def __init__(
        self, model: torch.nn.Module, others: Mapping[str, Any], loaded_apart: Collection[str], **options: Any
    ) -> None:
        """`loaded_apart` names those of the `others` of which loader processes have copies.

        Of the objects in `options` only numbers count, since saving rewrites some of their other values.
        """
        slots = [
            (f"model.{path}.{key}", vars(module), key)
            for path, module in model.named_modules()
            for key, value in vars(module).items()
            if type(value) in SCALARS and not key.startswith("_") and key != "training"
        ]
        for name, owner in others.items():
            table = getattr(owner, "__dict__", {})
            slots += [(f"{name}.{key}", table, key) for key in table if key != "trainer"]
        for name, owner in options.items():
            table = getattr(owner, "__dict__", {})
            slots += [(f"{name}.{key}", table, key) for key, value in table.items() if isinstance(value, int | float)]
        self._slots = {name: (table, key) for name, table, key in slots}
        self._tables, self._keys = [table for _, table, _ in slots], [key for _, _, key in slots]
        self._seen, self._loaded_apart = self.look(), tuple(f"{name}." for name in loaded_apart)
        self._changed: dict[str, Any] = {}
        #: After training, changes are the script's, which every worker makes.
        self.is_over = False
        super().__init__(self._read, self._write)

    def look(self) -> list[Any]:
        return list(map(dict.get, self._tables, self._keys))

    def _differences(self) -> Iterable[tuple[str, Any, Any]]:
        before, self._seen = self._seen, self.look()
        return compress(zip(self._slots, before, self._seen, strict=True), map(is_not, before, self._seen))

    def _read(self) -> dict[str, Any]:
        for name, before, value in () if self.is_over else self._differences():
            if is_same(before, value):
                continue
            if type(value) in SCALARS:
                self._changed[name] = value
            elif before is not None:
                warn_caller(f"a hook has replaced {name}, and a worker that joins or resumes would have the first one")
            if name.startswith(self._loaded_apart):
                warn_caller(f"a hook has changed {name}, which loader processes do not see; use num_workers=0")
        return self._changed

    def _write(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name in self._slots:
                table, key = self._slots[name]
                table[key] = self._changed[name] = value
        self._seen = self.look()

    @contextmanager
    def computing(self) -> Iterator[None]:
        self._read()
        try:
            yield
        finally:
            self._seen = self.look()

    @contextmanager
    def as_before(self, values: list[Any]) -> Iterator[None]:
        """Has the attributes for a while as `look` has found them."""
        slots = zip(self._tables, self._keys, values, self.look(), strict=True)
        changed = [(table, key, then, now) for table, key, then, now in slots if then is not now]
        for table, key, then, _ in changed:
            table[key] = then
        try:
            yield
        finally:
            for table, key, _, now in changed:
                table[key] = now


class Switches:
    """Which parameters hooks have frozen or unfrozen, and which layers' modes they have set."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._first = self._all(modes_of(model))

    def _all(self, modes: Mapping[str, bool]) -> dict[str, bool]:
        """No layer has the name of a parameter."""
        return {**modes, **{name: one.requires_grad for name, one in self._model.named_parameters()}}

    def changed(self, modes: Mapping[str, bool]) -> dict[str, bool]:
        return {name: is_on for name, is_on in self._all(modes).items() if is_on != self._first.get(name)}

    def set(self, changed: Mapping[str, bool]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(changed.get(name, parameter.requires_grad))
        for name, layer in self._model.named_modules():
            layer.training = changed.get(name, layer.training)


def modes_of(model: torch.nn.Module) -> dict[str, bool]:
    return {name: layer.training for name, layer in model.named_modules()}
