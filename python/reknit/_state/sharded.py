"""How the pieces of a sharded optimizer are saved, and put together again for a program that is not sharded.

A piece has the arrays `NAME.pieces.PARAMETER.N`, and a line of JSON in `NAME.pieces.PARAMETER` that describes them.
Reading a checkpoint joins the arrays of one name end to end, so a parameter that was split has several equal lines.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reknit import _device
from reknit._arrays.exchange import tensors
from reknit._errors import warn_caller
from reknit._state.plain import Writer, read

#: In an optimizer's saved state dict: the key that says that its state is in pieces, and that of its master weights.
MARK, MASTERS = "sharded", "master_weights"

_is_in_use = False


def note_in_use() -> None:
    global _is_in_use
    _is_in_use = True


def is_in_use() -> bool:
    """Whether the program has sharded anything. If not, no step has to look for that."""
    return _is_in_use


class ShardedState:
    """A part of the state of which only some is replicated. The native module moves and saves its pieces."""

    def _enter_state(self, name: str) -> Any:
        """Gives the native handle. `name` is the part's in the state."""
        raise NotImplementedError

    def _save_replicated(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_saved(self, saved: dict[str, Any]) -> None:
        """Loads what `_save_replicated` has given, or the state dict of an unsharded program."""
        raise NotImplementedError


class Saved(NamedTuple):
    """The state of one piece, or of one parameter."""

    state: dict[str, Any]
    master: Any
    #: The dtype that the optimizer has worked in.
    dtype: Any


def _prefix(name: str, parameter: int) -> str:
    return f"{name}.pieces.{parameter}"


def pack_piece(name: str, parameter: int, shape: Sequence[int], saved: Saved) -> list[tuple[str, Any]]:
    writer, prefix = Writer(), _prefix(name, parameter)
    value = writer.write(tuple(saved), f"the state of parameter {parameter} of {name}")
    on_gpu = [_device.is_on_gpu(array) for _, array in writer.arrays]
    line = json.dumps({"value": value, "shape": list(shape), "on_gpu": on_gpu}) + "\n"
    arrays = [(f"{prefix}.{number}", array) for number, (_, array) in enumerate(writer.arrays)]
    return [(prefix, np.frombuffer(line.encode(), np.uint8)), *arrays]


def _unpack(prefix: str, received: dict[str, Any]) -> tuple[dict[str, Any], int, list[Any]]:
    """A piece's description, the number of pieces that have been joined, and the arrays."""
    lines = received[prefix].tobytes().splitlines()
    description = json.loads(lines[0])
    return description, len(lines), [received[f"{prefix}.{number}"] for number in range(len(description["on_gpu"]))]


def unpack_piece(name: str, parameter: int, received: dict[str, Any], device: Any) -> Saved:
    """The arrays that were on a GPU go to `device`."""
    description, _, arrays = _unpack(_prefix(name, parameter), received)
    placed = zip(arrays, description["on_gpu"], strict=True)
    return Saved(*read(description["value"], [tensors().moved(x, device) if on_gpu else x for x, on_gpu in placed]))


def warn_of_dropped_masters(name: str) -> None:
    warn_caller(f"the saved state of {name} has master weights, which are dropped since it has no master_dtype now")


def is_marked(saved: object) -> bool:
    return isinstance(saved, dict) and MARK in saved and "param_groups" in saved


def join_pieces(name: str, saved: dict[str, Any], received: dict[str, Any]) -> dict[int, Any]:
    """Makes `saved` the state dict of an unsharded optimizer, and returns the master weights of each parameter."""
    del saved[MARK]
    masters: dict[int, Any] = {}
    for parameter in (number for group in saved["param_groups"] for number in group["params"]):
        if (prefix := _prefix(name, parameter)) in received:
            description, pieces, arrays = _unpack(prefix, received)
            shape = description["shape"]
            if pieces > 1:
                # Each piece has had its own copy of a number such as the step.
                arrays = [x.reshape(shape) if len(x) == math.prod(shape) else x[:1].reshape(()) for x in arrays]
            state, master, _ = read(description["value"], arrays)
            saved["state"] |= {parameter: state} if state else {}
            masters |= {} if master is None else {parameter: master}
    return masters
