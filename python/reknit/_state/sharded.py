"""How the pieces of a sharded optimizer are saved, and put together again for a program that is not sharded.

A piece has the arrays `NAME.pieces.PARAMETER.N`, and a line of JSON in `NAME.pieces.PARAMETER` that describes them.
Reading a checkpoint joins the arrays of one name end to end, so a parameter that was split has several equal lines.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reknit import _device
from reknit._arrays.dtensors import is_dtensor, local, shard_like
from reknit._arrays.exchange import tensors
from reknit._arrays.kinds import is_tensor
from reknit._errors import warn_caller
from reknit._state.plain import Writer, read

#: In an optimizer's saved state dict: the key that says that its state is in pieces, and that of its master weights.
MARK, MASTERS = "sharded", "master_weights"
#: The key that has the layouts of its parameters that are DTensors, by their numbers. Pieces are cut from shards.
LAYOUTS = "layouts"
#: The state that torch keeps in float32 whatever the parameter's dtype, and on the host unless a kernel reads it.
COUNTERS = ("step", "mu_product")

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


#: Gives the state of one parameter, by the optimizer's name and the parameter's number.
Pieces = Callable[[str, int], Saved | None]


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


def like(state: dict[str, Any], parameter: Any) -> dict[str, Any]:
    """The `state` of a parameter's shard as that of the parameter, which may be a DTensor."""
    if not is_dtensor(parameter):
        return state
    shard = local(parameter)
    alike = {key: x for key, x in state.items() if key not in COUNTERS and is_tensor(x) and x.shape == shard.shape}
    return state | {key: shard_like(x.to(shard.device), parameter) for key, x in alike.items()}


def warn_of_dropped_masters(name: str) -> None:
    warn_caller(f"the saved state of {name} has master weights, which are dropped since it has no master_dtype now")


def is_marked(saved: object) -> bool:
    return isinstance(saved, dict) and MARK in saved and "param_groups" in saved


def read_parameter(name: str, parameter: int, fetch: Callable[[list[str]], dict[str, Any]]) -> Saved | None:
    """The state of one parameter, out of all of its pieces. `fetch` gives those arrays of some names that exist."""
    prefix = _prefix(name, parameter)
    if not (received := fetch([prefix])):
        return None
    count = len(json.loads(received[prefix].tobytes().splitlines()[0])["on_gpu"])
    description, pieces, arrays = _unpack(prefix, received | fetch([f"{prefix}.{number}" for number in range(count)]))
    shape = description["shape"]
    if pieces > 1:
        # Each piece has had its own copy of a number such as the step.
        arrays = [x.reshape(shape) if len(x) == math.prod(shape) else x[:1].reshape(()) for x in arrays]
    return Saved(*read(description["value"], arrays))


def pieces_in(received: dict[str, Any]) -> Pieces:
    def fetch(names: list[str]) -> dict[str, Any]:
        return {name: received[name] for name in names if name in received}

    return lambda name, parameter: read_parameter(name, parameter, fetch)


def join_pieces(name: str, saved: dict[str, Any], pieces: Pieces) -> dict[int, Any]:
    """Makes `saved` the state dict of an unsharded optimizer, and returns the master weights of each parameter."""
    del saved[MARK]
    saved.pop(LAYOUTS, None)
    masters: dict[int, Any] = {}
    for parameter in (number for group in saved["param_groups"] for number in group["params"]):
        if (own := pieces(name, parameter)) is not None:
            state, master, _ = own
            saved["state"] |= {parameter: state} if state else {}
            masters |= {} if master is None else {parameter: master}
    return masters
