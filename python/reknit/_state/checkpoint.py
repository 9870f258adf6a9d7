"""Reading a checkpoint without a job."""

import json
import os
from collections.abc import Collection
from typing import Any

from reknit import _native
from reknit._state.description import DESCRIPTION, array_numbers, name_of, unpack
from reknit._state.kinds import items_of
from reknit._state.plain import Inner, read
from reknit._state.resharding import Resharding, Target
from reknit._state.sharded import MASTERS, Pieces, is_marked, join_pieces, pieces_in


class _Loaded:
    """A checkpoint of replicas that has been read. It gives each array away, so that only one copy stays."""

    def __init__(self, received: dict[str, Any]) -> None:
        self._received = received
        self.ranks = sum(name.endswith(f"/{DESCRIPTION}") for name in received)

    def read(self, rank: int, names: list[str]) -> dict[str, Any]:
        return {name: x for name in names if (x := self._received.pop(f"rank{rank}/{name}", None)) is not None}


def _without_inner_objects(saved: Any) -> Any:
    if isinstance(saved, Inner):
        return _without_inner_objects(saved.state)
    for key, item in items_of(saved) if isinstance(saved, dict | list) else []:
        saved[key] = _without_inner_objects(item)
    return saved


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a checkpoint without a job: the newest whole one in a directory, or the one that `path` is.

    The result has the state's keys. An object is there as its state dict, so
    `model.load_state_dict(reknit.load(path)["model"])` restores a model. Nothing is unpickled. What was a DTensor
    is there whole, as a plain tensor.
    """
    received = _native.load(os.fspath(path))
    pieces: Pieces
    if f"rank0/{DESCRIPTION}" in received:
        whole = Resharding(_Loaded(received), Target())
        description, arrays, pieces = whole.description, whole.arrays(), whole.piece
    elif DESCRIPTION in received:
        (description, arrays), pieces = unpack(received), pieces_in(received)
    else:
        return received
    state = dict[str, Any]()
    for name, part in description["parts"].items():
        keys, level = description["places"][name], state
        for (key, _), following in zip(keys, [*keys[1:], None], strict=True):
            if isinstance(level, list):
                level += [None] * (key + 1 - len(level))
            if following is None:
                level[key] = saved = _without_inner_objects(read(part, arrays))
                if is_marked(saved) and (masters := join_pieces(name_of(name), saved, pieces)):
                    saved[MASTERS] = masters
            elif (level[key] if isinstance(level, list) else level.get(key)) is None:
                level[key] = [] if following[1] else {}
            level = level[key]
    return state


def load_parts(path: str, paths: Collection[str], target: Target) -> dict[str, Any]:
    """Those of the state's parts at `paths` that a checkpoint has, laid out for `target`. It keeps nothing else."""

    def choose(text: bytes | None) -> set[str]:
        description = json.loads(text or "{}")
        nodes = [node for at, node in description.get("parts", {}).items() if at in paths]
        return {name for number in array_numbers(nodes) for name in description["names"][number : number + 1]}

    received = {} if target.dtensors else _native.load_some(path, choose)
    if DESCRIPTION in received:
        description, arrays = unpack(received)
    else:
        resharding = Resharding(_native.Stored(path), target)
        description = resharding.description
        arrays = resharding.arrays(choose(json.dumps(description).encode()))
    return {at: read(node, arrays) for at, node in description["parts"].items() if at in paths}
