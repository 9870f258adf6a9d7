"""A saved state: named arrays, one of which describes the others."""

import functools
import json
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from reknit import _native
from reknit._errors import UsageError
from reknit._state.kinds import items_of
from reknit._state.plain import Inner, read
from reknit._state.sharded import MASTERS, is_marked, join_pieces

#: The array that describes all the others, as JSON, and the version of that description.
_DESCRIPTION, _FORMAT = "__reknit__", 1


@functools.lru_cache(1 << 16)
def name_of(path: str) -> str:
    """A path such as `state['model'].state_dict()['bias']` as the name `model.bias`."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path.replace(".state_dict()", "")).removeprefix("state.")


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
    return description, [received.get(name) for name in description["names"]]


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
                level[key] = saved = _without_inner_objects(read(part, arrays))
                if is_marked(saved) and (masters := join_pieces(name_of(name), saved, received)):
                    saved[MASTERS] = masters
            elif (level[key] if isinstance(level, list) else level.get(key)) is None:
                level[key] = [] if following[1] else {}
            level = level[key]
    return state


def _array_numbers(node: Any) -> Iterator[int]:
    if isinstance(node, list):
        if (len(node) > 2 and node[0] in ("tensor", "array", "scalar")) or node[:1] in (["bytes"], ["bytearray"]):
            yield from node[1:2] if isinstance(node[1], int) else ()
        for item in node:
            yield from _array_numbers(item)


def load_parts(path: str, paths: Collection[str]) -> dict[str, Any]:
    """Those of the state's parts at `paths` that a checkpoint has. It reads nothing else."""

    def choose(text: bytes | None) -> set[str]:
        description = json.loads(text or "{}")
        nodes = [node for at, node in description.get("parts", {}).items() if at in paths]
        return {name for number in _array_numbers(nodes) for name in description["names"][number : number + 1]}

    description, arrays = unpack(_native.load_some(path, choose))
    return {at: read(node, arrays) for at, node in description["parts"].items() if at in paths}
