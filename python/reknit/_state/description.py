"""A saved state: named arrays, one of which describes the others."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from reknit._errors import UsageError

#: The array that describes all the others, as JSON, and the version of that description.
DESCRIPTION, _FORMAT = "__reknit__", 1


@functools.lru_cache(1 << 16)
def name_of(path: str) -> str:
    """A path such as `state['model'].state_dict()['bias']` as the name `model.bias`."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path.replace(".state_dict()", "")).removeprefix("state.")


def uncompiled(name: str) -> str:
    """`name` without what `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "")


def pack(description: dict[str, Any], arrays: dict[str, Any]) -> list[tuple[str, Any]]:
    text = json.dumps({"format": _FORMAT, **description})
    return [(DESCRIPTION, np.frombuffer(text.encode(), np.uint8)), *arrays.items()]


def unpack(received: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The description, and the arrays in its order."""
    if DESCRIPTION not in received:
        raise UsageError("this state was not saved from Python")
    description = json.loads(received[DESCRIPTION].tobytes())
    if description["format"] != _FORMAT:
        raise UsageError(f"the state has format {description['format']}, and this Reknit reads {_FORMAT}; upgrade it")
    return description, [received.get(name) for name in description["names"]]


def array_numbers(node: Any, only_tensors: bool = False) -> Iterator[int]:
    if isinstance(node, list):
        if (len(node) > 2 and node[0] in ("tensor", "array", "scalar")) or node[:1] in (["bytes"], ["bytearray"]):
            yield from node[1:2] if isinstance(node[1], int) and (node[0] == "tensor" or not only_tensors) else ()
        for item in node:
            yield from array_numbers(item, only_tensors)
