"""The kinds of things that a state may hold, and how each is saved and loaded. A new kind is a row of `_KINDS`."""

import random
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from reknit import _device
from reknit._arrays.exchange import assign
from reknit._arrays.kinds import is_array, is_generator, is_tensor
from reknit._errors import UsageError
from reknit._state.plain import Inner, is_stateful
from reknit._state.sharded import ShardedState

_CONTAINERS = (dict, list, set, deque)


class Kind(NamedTuple):
    matches: Callable[[Any], bool]
    #: Gives a part's state as plain values and arrays.
    save: Callable[[Any], Any]
    #: Takes the part, what the job has saved for it, its path, and whether that has objects' states inside.
    load: Callable[[Any, Any, str, bool], None]
    #: Whether the program refers to the object itself. A container that holds one is taken apart, and not replaced.
    is_live: bool = True
    #: What follows a part's path in the paths of its saved values.
    suffix: str = ""


def items_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _has_own_memory(array: Any) -> bool:
    """Tensors on a GPU, and large arrays on the host, arrive each in a block of its own."""
    is_dense = not is_tensor(array) or str(array.layout) == "torch.strided"
    return is_dense and (_device.is_on_gpu(array) or array.nbytes >= 1 << 20)


def _copied(value: Any) -> Any:
    """`value` with arrays of its own, so that keeping it does not keep the whole state that it came with."""
    if is_array(value) and _has_own_memory(value):
        return value
    if is_array(value):
        return value.clone() if is_tensor(value) else value.copy()
    if type(value) is tuple:
        return tuple(map(_copied, value))
    for key, item in items_of(value) if not isinstance(value, tuple) else []:
        value[key] = _copied(item)
    return value


def _with_inner_objects(saved: Any, own: Any, path: str) -> Any:
    """`saved`, after the objects inside it, such as a scheduler's scheduler, have been loaded into `own`'s."""
    if isinstance(saved, Inner):
        if not is_stateful(own):
            raise UsageError(f"{path} holds an object with a state_dict in the job, and {type(own).__name__} here")
        own.load_state_dict(_copied(_with_inner_objects(saved.state, own.state_dict(), path)))
        return own
    inside = dict(items_of(own))
    for key, item in items_of(saved) if isinstance(saved, dict | list) else []:
        saved[key] = _with_inner_objects(item, inside.get(key), f"{path}[{key!r}]")
    return saved


def _load_stateful(own: Any, saved: Any, path: str, has_inner: bool) -> None:
    if has_inner:
        saved = _with_inner_objects(saved, own.state_dict(), path)
    # A module copies into its own tensors. Others may keep what they are given.
    own.load_state_dict(saved if hasattr(own, "named_parameters") else _copied(saved))


def _load_sharded(own: ShardedState, saved: Any, *_: object) -> None:
    own._load_saved(_copied(saved))


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _load_generator(generator: Any, saved: Any, *_: object) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(_copied(saved))


def _fits(own: Any, saved: Any) -> bool:
    return is_array(own) and is_array(saved) and own.shape == saved.shape and own.dtype == saved.dtype


def _load_in_place(own: Any, saved: Any, path: str, *_: object) -> None:
    if _fits(own, saved):
        assign(own, saved)
    elif is_array(own):
        raise UsageError(f"{path} has the shape {list(own.shape)} here, and {list(saved.shape)} in the job")
    elif isinstance(own, set | deque):
        own.clear()
        (own.update if isinstance(own, set) else own.extend)(map(_copied, saved))
    else:
        # The program may refer to the arrays and containers inside, too.
        before = dict(items_of(own))
        own.clear()
        for key, item in items_of(saved):
            inner = before.get(key)
            if _fits(inner, item) or (isinstance(inner, _CONTAINERS) and type(inner) is type(item)):
                _load_in_place(inner, item, f"{path}[{key!r}]")
            else:
                inner = _copied(item)
            if isinstance(own, list):
                own.append(inner)
            else:
                own[key] = inner


def _itself(value: Any) -> Any:
    return value


#: A part is of the first kind that matches.
_KINDS = (
    Kind(lambda x: isinstance(x, ShardedState), lambda x: x._save_replicated(), _load_sharded, suffix=".state_dict()"),
    Kind(is_stateful, lambda part: part.state_dict(), _load_stateful, suffix=".state_dict()"),
    Kind(is_generator, _generator_state, _load_generator),
    Kind(lambda x: is_tensor(x) and x.requires_grad, _itself, _load_in_place),
    Kind(lambda x: is_array(x) or isinstance(x, _CONTAINERS), _itself, _load_in_place, is_live=False),
)
_LIVE = [kind.matches for kind in _KINDS if kind.is_live]
_SCALARS = {bool, int, float, str}
#: What no kind matches is saved as it is, if it is a plain value.
_OTHER = Kind(lambda _: True, _itself, _load_in_place, is_live=False)


def kind_of(part: object) -> Kind:
    return next((kind for kind in _KINDS if kind.matches(part)), _OTHER)


def is_live(value: object, depth: int = 0) -> bool:
    """Whether `value` is, or holds, an object that must be loaded in place because the program refers to it."""
    if type(value) in _SCALARS:
        return False
    if any(matches(value) for matches in _LIVE):
        return True
    return depth < 8 and any(is_live(item, depth + 1) for _, item in items_of(value))


def is_loadable(value: object) -> bool:
    return kind_of(value) is not _OTHER or is_live(value)
