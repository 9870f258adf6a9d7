"""A saved state: named arrays, one of which describes the others."""

import json
import os
from typing import Any

import numpy as np

from reknit import _native
from reknit._errors import UsageError
from reknit._state.kinds import items_of
from reknit._state.plain import Inner, read

#: The array that describes all the others, as JSON, and the version of that description.
_DESCRIPTION, _FORMAT = "__reknit__", 1


def pack(description: dict[str, Any], arrays: dict[str, Any]) -> list[tuple[str, Any]]:
    text = json.dumps({"format": _FORMAT, **description})
    return [(_DESCRIPTION, np.frombuffer(text.encode(), np.uint8)), *arrays.items()]


def unpack(received: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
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
    for key, item in items_of(saved) if isinstance(saved, dict | list) else []:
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
    (description, arrays), state = unpack(received), dict[str, Any]()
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
