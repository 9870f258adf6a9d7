"""The training state: what a worker needs in order to take the next step, and its copy to one that joins."""

import functools
import json
import os
import random
import re
import sys
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from reknit import _device, _native
from reknit._arrays import assign, is_array, is_tensor, tensors, uses_torch
from reknit._carried_gradients import CarriedGradients
from reknit._errors import UsageError
from reknit._plain import Inner, Writer, check_size, is_stateful, read
from reknit._settings import Settings

if TYPE_CHECKING:
    from reknit._model import Model

_CONTAINERS = (dict, list, set, deque)
#: The array that describes all the others, as JSON, and the version of that description.
_DESCRIPTION, _FORMAT = "__reknit__", 1

#: Where a part is in the state: for each level, its key and whether that level is a list.
_Keys = tuple[tuple[Any, bool], ...]


def _is_generator(value: object) -> bool:
    is_torchs = (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")
    return is_torchs or isinstance(value, np.random.Generator | np.random.RandomState | random.Random)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, saved: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(_copied(saved))


class _Entry:
    """A plain value in a dict or a list that also holds a model or the like."""

    def __init__(self, container: Any, key: Any) -> None:
        self._container, self._key = container, key

    def state_dict(self) -> Any:
        return self._container[self._key]

    def load_state_dict(self, saved: Any) -> None:
        self._container[self._key] = saved


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _is_live(value: object, depth: int = 0) -> bool:
    """Whether `value` is, or holds, an object that must be loaded in place because the program refers to it."""
    if is_stateful(value) or _is_generator(value) or (is_tensor(value) and getattr(value, "requires_grad", False)):
        return True
    return depth < 8 and any(_is_live(item, depth + 1) for _, item in _items(value))


def _has_own_memory(array: Any) -> bool:
    """Tensors on a GPU, and large arrays on the host, arrive each in a block of its own."""
    is_dense = not is_tensor(array) or str(array.layout) == "torch.strided"
    return is_dense and (_device.is_on_gpu(array) or array.nbytes >= 1 << 20)


def _is_plain_on_gpu(x: Any) -> bool:
    return _device.is_on_gpu(x) and str(x.layout) == "torch.strided" and x.is_contiguous()


def _copied(value: Any) -> Any:
    """`value` with arrays of its own, so that keeping it does not keep the whole state that it came with."""
    if is_array(value) and _has_own_memory(value):
        return value
    if is_array(value):
        return value.clone() if is_tensor(value) else value.copy()
    if type(value) is tuple:
        return tuple(map(_copied, value))
    for key, item in _items(value) if not isinstance(value, tuple) else []:
        value[key] = _copied(item)
    return value


def _with_inner_objects(saved: Any, own: Any, path: str) -> Any:
    """`saved`, after the objects inside it, such as a scheduler's scheduler, have been loaded into `own`'s."""
    if isinstance(saved, Inner):
        if not is_stateful(own):
            raise UsageError(f"{path} holds an object with a state_dict in the job, and {type(own).__name__} here")
        own.load_state_dict(_copied(_with_inner_objects(saved.state, own.state_dict(), path)))
        return own
    inside = dict(_items(own))
    for key, item in _items(saved) if isinstance(saved, dict | list) else []:
        saved[key] = _with_inner_objects(item, inside.get(key), f"{path}[{key!r}]")
    return saved


def _write(writer: Writer, path: str, part: Any) -> Any:
    if is_stateful(part):
        return writer.write(part.state_dict(), f"{path}.state_dict()")
    return writer.write(_generator_state(part) if _is_generator(part) else part, path)


def _is_loadable(value: object) -> bool:
    return _is_live(value) or is_array(value) or isinstance(value, _CONTAINERS)


class State:
    def __init__(self, entries: Mapping[str, Any] | None, on_restore: Callable[[], object] | None = None) -> None:
        if entries is not None and not isinstance(entries, Mapping):
            raise UsageError('state must be a dict, such as {"model": model, "optimizer": optimizer}')
        self._entries = {} if entries is None else entries
        self._model: Model | None = None
        self.gradients = CarriedGradients()
        #: The warnings that have been given about its tensors: each one's text, and the tensor's name.
        self.warned: set[tuple[str, str]] = set()
        for path, value in self._parts():
            if not _is_loadable(value):
                raise UsageError(
                    f"{path} is a {type(value).__name__}, which cannot be sent to a worker that joins and loaded in "
                    "place there. Put it in a dict or a tensor, or give it state_dict and load_state_dict"
                )
        self._settings, self._on_restore = Settings(self._parts()), on_restore
        self.check()

    def _parts(self) -> Iterator[tuple[str, Any]]:
        return ((path, value) for path, value, _ in self._keyed_parts())

    def _keyed_parts(self) -> Iterator[tuple[str, Any, _Keys]]:
        """The entries by path, in an order that all workers share. A list of models counts as its items."""
        pending: list[tuple[str, Any, _Keys]] = [
            (f"state[{key!r}]", value, ((key, False),)) for key, value in self._entries.items() if value is not None
        ]
        for path, value, _ in pending:
            check_size(value, path)
        while pending:
            pending.sort(key=lambda part: part[0], reverse=True)
            path, value, keys = pending.pop()
            if _is_live(value) and not is_stateful(value) and _items(value):
                for key, item in _items(value):
                    part = _Entry(value, key) if not _is_loadable(item) and isinstance(value, dict | list) else item
                    pending.append((f"{path}[{key!r}]", part, (*keys, (key, not isinstance(value, Mapping)))))
            else:
                yield path, value, keys

    def model(self, afresh: bool = True) -> "Model | None":
        """The parameters and buffers, if torch is in use. Unless `afresh`, the entries are taken to be the same."""
        if not uses_torch() or not self._entries:
            return None
        if afresh or self._model is None or not self._model.is_current():
            from reknit._model import Model

            self._model = Model((_name(path), value) for path, value in self._parts())
        return self._model

    def fingerprint(self) -> str:
        """What workers compare in order to know that they train the same model."""
        layout = [f"{path} {type(value).__name__}" for path, value in self._parts()]
        model = self.model()
        parameters = [] if model is None else model.parameters
        layout += [f"{list(parameter.shape)} {parameter.dtype} {parameter.device.type}" for parameter in parameters]
        names = "+".join(sorted(map(str, self._entries))) or "no state"
        count, digest = sum(parameter.numel() for parameter in parameters), zlib.crc32("\n".join(layout).encode())
        return f"{names} with {count} parameters in {len(parameters)} tensors (layout {digest:08x})"

    def check(self) -> None:
        """Fails now if a worker that joins later could not be given the state."""
        self.save()

    def save(self) -> list[tuple[str, Any]]:
        """The state's arrays and their description, each with a name such as `model.0.weight`."""
        writer, described, places = Writer(), {}, {}
        model = self.model()
        for path, value, keys in self._keyed_parts():
            places[path] = [(key if isinstance(key, int) else str(key), in_list) for key, in_list in keys]
            described[path] = _write(writer, path, value)
        extras = writer.write(None if model is None else model.extras(), "the model")
        gradients = writer.write(None if model is None else self.gradients.save(model), "the gradients")
        arrays: dict[str, Any] = {}
        for number, (path, array) in enumerate(writer.arrays):
            name = _name(path)
            arrays[f"{name}#{number}" if name in arrays or name.startswith("__") else name] = array
        description = {"format": _FORMAT, "parts": described, "places": places, "extras": extras, "names": list(arrays)}
        description |= {"settings": self._settings.of_job}
        description |= {} if gradients is None else {"gradients": gradients}
        return [(_DESCRIPTION, np.frombuffer(json.dumps(description).encode(), np.uint8)), *arrays.items()]

    def sample(self) -> list[tuple[str, Any]]:
        """Enough of the saved arrays, on the host, to tell one founder's state from another's."""
        saved = self.save()
        return [
            (name, _device.to_host(x.detach().flatten()[:4096]) if _device.is_on_gpu(x) else x) for name, x in saved
        ]

    def restored(self) -> None:
        """All members have been given a checkpoint's state."""
        self._settings.restore(self._parts, self._on_restore)

    def lend(self) -> list[tuple[str, Any]]:
        """The saved tensors that a joiner can be sent from where they are. Steps write buffers and gradients."""
        if (model := self.model(afresh=False)) is None:
            return []
        plain, buffers = tensors().plain, [table[key] for table, key in model.slots]
        buffers += [parameter.grad for parameter in model.parameters]
        changing = {one.untyped_storage().data_ptr() for one in buffers if is_tensor(one) and plain(one.detach())}
        saved = [(name, x.detach()) for name, x in self.save() if is_tensor(x)]
        large = [(name, x) for name, x in saved if plain(x) and x.nbytes >= 1 << 16]
        return [(name, x) for name, x in large if x.untyped_storage().data_ptr() not in changing]

    def homes(self) -> list[tuple[str, Any]]:
        """The saved tensors on a GPU that a joiner can receive in place: those which loading would replace anyway.

        Memory that two things share here is left out, since in the job they may have parted.
        """
        # Saving has just looked at the model afresh.
        saved = self.save() if uses_torch() else []
        if (model := self.model(afresh=False)) is None:
            return []
        torch, others = sys.modules["torch"], Writer()
        replaced = [*model.parameters, *(table[key] for table, key in model.slots)]
        for path, value in self._parts():
            if isinstance(value, torch.optim.Optimizer):
                replaced += [x for state in value.state.values() for _, x in _items(state)]
            elif not isinstance(value, torch.nn.Module | torch.Tensor):
                _write(others, path, value)
        shared = {x.untyped_storage().data_ptr() for _, x in others.arrays if _is_plain_on_gpu(x)}
        own = (x for x in replaced if _is_plain_on_gpu(x) and x.untyped_storage().data_ptr() not in shared)
        users = Counter(x.data_ptr() for x in own)
        return [(name, x) for name, x in saved if _is_plain_on_gpu(x) and users[x.data_ptr()] == 1]

    def load(self, received: dict[str, Any]) -> None:
        description, arrays = _open(received)
        described, extras = description["parts"], description["extras"]
        if odd := set(described).symmetric_difference(path for path, _ in self._parts()):
            raise UsageError(f"{', '.join(sorted(odd))} must be in both this worker's state and the job's")
        parts = [(path, value, read(described[path], arrays)) for path, value in self._parts()]
        model, extras = self.model(), read(extras, arrays)
        if model is not None and extras is not None:
            from reknit._fitting import fit_buffers

            fit_buffers(model, [(value, saved) for _, value, saved in parts], extras)
        for path, value, saved in parts:
            if is_stateful(value):
                if '["inner", ' in json.dumps(described[path]):
                    saved = _with_inner_objects(saved, value.state_dict(), path)
                # A module copies into its own tensors. Others may keep what they are given.
                value.load_state_dict(saved if hasattr(value, "named_parameters") else _copied(saved))
            elif _is_generator(value):
                _set_generator_state(value, saved)
            else:
                _load_in_place(value, saved, path)
        self._settings.adopt(description.get("settings"), self._parts())
        if (model := self.model()) is not None and extras is not None:
            from reknit._fitting import fit_moments

            model.load_extras(extras)
            self.gradients.load(model, read(description.get("gradients"), arrays))
            for _, value, _ in parts:
                fit_moments(value)


@functools.lru_cache(1 << 16)
def _name(path: str) -> str:
    return re.sub(r"\['?(.*?)'?\]", r".\1", path.replace(".state_dict()", "")).removeprefix("state.")


def _open(received: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The description, and the arrays in its order."""
    if _DESCRIPTION not in received:
        raise UsageError("this state was not saved from Python")
    description = json.loads(received[_DESCRIPTION].tobytes())
    if description["format"] != _FORMAT:
        raise UsageError(f"the state has format {description['format']}, and this Reknit reads {_FORMAT}; upgrade it")
    return description, [received[name] for name in description["names"]]


def _without_inner_objects(saved: Any) -> Any:
    if isinstance(saved, Inner):
        return _without_inner_objects(saved.state)
    for key, item in _items(saved) if isinstance(saved, dict | list) else []:
        saved[key] = _without_inner_objects(item)
    return saved


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a checkpoint without a job: the newest whole one in a directory, or the one that `path` is.

    The result has the state's keys. An object is there as its state dict, so
    `model.load_state_dict(reknit.load(path)["model"])` restores a model. Nothing is unpickled.
    """
    received = _native.load(os.fspath(path))
    if _DESCRIPTION not in received:
        return received
    (description, arrays), state = _open(received), dict[str, Any]()
    for name, part in description["parts"].items():
        keys, level = description["places"][name], state
        for (key, _), following in zip(keys, [*keys[1:], None], strict=True):
            if isinstance(level, list):
                level += [None] * (key + 1 - len(level))
            if following is None:
                level[key] = _without_inner_objects(read(part, arrays))
            elif (level[key] if isinstance(level, list) else level.get(key)) is None:
                level[key] = [] if following[1] else {}
            level = level[key]
    return state


def _fits(own: Any, saved: Any) -> bool:
    return is_array(own) and is_array(saved) and own.shape == saved.shape and own.dtype == saved.dtype


def _load_in_place(own: Any, saved: Any, path: str) -> None:
    if _fits(own, saved):
        assign(own, saved)
    elif is_array(own):
        raise UsageError(f"{path} has the shape {list(own.shape)} here, and {list(saved.shape)} in the job")
    elif isinstance(own, set | deque):
        own.clear()
        (own.update if isinstance(own, set) else own.extend)(map(_copied, saved))
    else:
        # The program may refer to the arrays and containers inside, too.
        before = dict(_items(own))
        own.clear()
        for key, item in _items(saved):
            inner = before.get(key)
            if _fits(inner, item) or (isinstance(inner, _CONTAINERS) and type(inner) is type(item)):
                _load_in_place(inner, item, f"{path}[{key!r}]")
            else:
                inner = _copied(item)
            if isinstance(own, list):
                own.append(inner)
            else:
                own[key] = inner
