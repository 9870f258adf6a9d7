"""Reading a checkpoint whose tensors lie otherwise on the ranks of a replica than this worker's do.

A worker puts each of its shards together from the saved ones that overlap it, and holds one of those at a time.
"""

import importlib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from reknit._arrays.dtensors import is_dtensor, local, shard_like
from reknit._arrays.kinds import is_tensor
from reknit._errors import UsageError, listed, warn_caller
from reknit._state.description import DESCRIPTION, array_numbers, name_of, uncompiled, unpack
from reknit._state.layouts import Layout, Meshes, layout_of, replicated_layout
from reknit._state.plain import read
from reknit._state.sharded import COUNTERS, LAYOUTS, Saved, read_parameter

#: Splits the name of an optimizer's state, or of a carried gradient, into its owner and the number of its parameter.
_OF_PARAMETER = re.compile(r"(.*)\.state\.(\d+)\.|(the gradients)\.0\.(\d+)$")


class Stored(Protocol):
    ranks: int

    def read(self, rank: int, names: list[str]) -> dict[str, Any]: ...


@dataclass
class Target:
    """The state that is to be loaded. By default it takes every tensor whole."""

    rank: int = 0
    size: int = 1
    #: The names of all of its arrays, and the DTensors among them.
    names: Collection[str] = ()
    dtensors: Mapping[str, Any] = field(default_factory=dict)
    #: The parameters of each optimizer by its name, and all of them under "the gradients".
    parameters: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def parameter(self, owner: str, number: int) -> Any:
        own = self.parameters.get(owner, ())
        return own[number] if number < len(own) else None


def _whole(shape: Sequence[int]) -> Layout:
    return {"shape": list(shape), "offsets": [0] * len(shape), "sizes": list(shape)}


class _Block:
    """One rank's shard, while it is put together."""

    def __init__(self, name: str, layout: Layout) -> None:
        self._name, self._layout = name, layout
        self._tensor: Any = None
        #: How many elements each saved shard has given, by its offsets. Replicated ones are equal.
        self._filled: dict[tuple[int, ...], int] = {}

    def _overlap(self, saved: Layout) -> list[range]:
        each = zip(self._layout["offsets"], self._layout["sizes"], saved["offsets"], saved["sizes"], strict=True)
        return [range(max(own, other), min(own + size, other + length)) for own, size, other, length in each]

    def wants(self, saved: Layout) -> bool:
        """It wants the first in any case, for its dtype."""
        if saved["shape"] != self._layout["shape"]:
            raise UsageError(f"{self._name} has the shape {self._layout['shape']} here, and {saved['shape']} as saved")
        return self._tensor is None or (all(self._overlap(saved)) and tuple(saved["offsets"]) not in self._filled)

    def add(self, saved: Layout, array: Any) -> None:
        if not self.wants(saved):
            return
        shard, overlap = importlib.import_module("torch").as_tensor(array), self._overlap(saved)
        if self._tensor is None:
            self._tensor = shard.new_empty(self._layout["sizes"])
        if all(overlap):
            own, theirs = (
                tuple(slice(run.start - at, run.stop - at) for run, at in zip(overlap, one["offsets"], strict=True))
                for one in (self._layout, saved)
            )
            self._tensor[own] = shard[theirs]
            self._filled[tuple(saved["offsets"])] = math.prod(map(len, overlap))

    def result(self) -> Any:
        if self._tensor is None or sum(self._filled.values()) != self._tensor.numel():
            raise UsageError(f"the shards of {self._name} in the checkpoint do not make up one tensor")
        return self._tensor


class Resharding:
    def __init__(self, stored: Stored, target: Target) -> None:
        self._stored, self._target, self._meshes = stored, target, Meshes(target.dtensors.values())
        self._own = {uncompiled(name): target.dtensors.get(name) for name in target.names}
        self._descriptions = [unpack(stored.read(rank, [DESCRIPTION]))[0] for rank in range(stored.ranks)]
        self._is_same_size = stored.ranks == target.size
        #: The rank whose state stands for all that is no DTensor.
        self._base = target.rank if self._is_same_size else 0
        self.description = self._descriptions[self._base]
        self._layouts: list[dict[str, Layout]] = [one.get("layouts", {}) for one in self._descriptions]
        #: A program without DTensors has not shown which of its tensors would be such.
        is_undecided = bool(target.dtensors) and not any(self._layouts)
        numbers = array_numbers(list(self.description["parts"].values()), only_tensors=True) if is_undecided else ()
        self._undecided = {self.description["names"][at] for at in numbers}
        #: For each sharded optimizer and each rank: the layouts of its parameters.
        self._of_pieces: dict[str, list[dict[int, Layout]]] = {}

    def is_needed(self) -> bool:
        """False if this worker's rank has saved just what it has to load."""
        saved, own = self._layouts[self._base], self._target.dtensors
        shared = set(self.description["names"]).intersection(self._target.names)
        if any(saved.get(name) != (layout_of(own[name]) if name in own else None) for name in shared):
            return True
        return not self._is_same_size or not all(map(self._meshes.has, saved.values()))

    def arrays(self, names: Collection[str] | None = None) -> list[Any]:
        """This worker's part of each array in the description's order, or None where it is not among `names`."""
        wanted = [name for name in self.description["names"] if names is None or name in names]
        saved = self._layouts[self._base]
        plain = [name for name in wanted if name not in saved and not self._may_be_shard(name)]
        arrays = self._stored.read(self._base, plain)
        self._compare(arrays, names is None)
        arrays |= {name: self._cut(name) for name in wanted if name not in arrays}
        return [arrays.get(name) for name in self.description["names"]]

    def _owner(self, name: str) -> Any:
        """The parameter whose state or gradient this is, if that is known."""
        found = _OF_PARAMETER.match(name)
        return found and self._target.parameter(found[1] or found[3], int(found[2] or found[4]))

    def _may_be_shard(self, name: str) -> bool:
        if uncompiled(name) in self._own:
            return self._own[uncompiled(name)] is not None
        if _OF_PARAMETER.match(name):
            return bool(self._target.dtensors) and name.rpartition(".")[2] not in COUNTERS
        return name in self._undecided

    def _layout_for(self, name: str, shape: list[int], was_shard: bool) -> Layout | None:
        """How this worker has an array of this `shape`. None is whole, as a plain tensor."""
        own, owner = self._own.get(uncompiled(name)), self._owner(name)
        if uncompiled(name) in self._own or not self._target.dtensors:
            return None if own is None else layout_of(own)
        if owner is not None and not is_dtensor(owner):
            return None
        if owner is not None and list(owner.shape) == shape:
            return layout_of(owner)
        if owner is not None:
            return replicated_layout(owner, shape) if shape or was_shard else None
        # The program makes it only as it trains, and most likely in the image of a parameter.
        alike = [layout_of(one) for one in self._target.dtensors.values() if list(one.shape) == shape]
        if alike and all(one == alike[0] for one in alike):
            return alike[0]
        if was_shard or alike:
            raise UsageError(
                f"the checkpoint has {name} in another layout, and this worker's state does not show how to shard it. "
                "Make that tensor before reknit.join"
            )
        return None

    def _cut(self, name: str) -> Any:
        saved = [(rank, layouts[name]) for rank, layouts in enumerate(self._layouts) if name in layouts]
        whole = None if saved else self._stored.read(self._base, [name])[name]
        shape = saved[0][1]["shape"] if saved else list(whole.shape)  # type: ignore[union-attr]
        layout = self._layout_for(name, shape, bool(saved))
        if layout is None and not saved:
            return whole
        block = _Block(name, layout or _whole(shape))
        if not saved:
            block.add(_whole(shape), whole)
        for rank, own in saved:
            if block.wants(own):
                block.add(own, self._stored.read(rank, [name])[name])
        return block.result() if layout is None else self._meshes.shard(name, block.result(), layout)

    def _compare(self, arrays: dict[str, Any], with_values: bool) -> None:
        """Says so if rank 0's plain tensors and values stand for others that differ."""
        differing: set[str] = set()
        for rank in () if self._is_same_size else range(1, self._stored.ranks):
            theirs = self._stored.read(rank, list(arrays))
            differing |= {name for name, x in arrays.items() if name not in theirs or _bytes(x) != _bytes(theirs[name])}
            parts = self.description["parts"].items() if with_values else ()
            others = self._descriptions[rank]["parts"]
            differing |= {
                name_of(at) for at, part in parts if _without_layouts(part) != _without_layouts(others.get(at))
            }
        extras, names = self.description["extras"], self.description["names"]
        if odd := differing.intersection(names[at] for at in array_numbers(extras and extras[1][0])):
            raise UsageError(
                f"{listed(sorted(odd))} is no DTensor, and differs between the ranks that wrote the checkpoint. So "
                f"that opens only with --replica-size {self._stored.ranks}"
            )
        if differing:
            warn_caller(
                f"{listed(sorted(differing))} differs between the ranks that wrote the checkpoint; this is rank 0's"
            )

    def piece(self, name: str, parameter: int) -> Saved | None:
        """This worker's part of one parameter's state in the sharded optimizer `name`."""
        model, saved = self._target.parameter(name, parameter), self._saved_layouts(name)
        ranks: Iterable[int] = range(self._stored.ranks) if parameter in saved[self._base] else [self._base]
        first, blocks = None, dict[str, _Block]()
        for rank in ranks:
            layout = saved[rank].get(parameter)
            if layout is not None and blocks and not any(block.wants(layout) for block in blocks.values()):
                continue
            if (own := read_parameter(name, parameter, lambda names: self._stored.read(rank, names))) is None:  # noqa: B023
                continue
            first = first or own
            if layout is None and not is_dtensor(model):
                return own
            sizes = list(model.shape) if layout is None else layout["sizes"]
            for key, x in (own.state | {"": own.master}).items():
                if key not in COUNTERS and is_tensor(x) and list(x.shape) == sizes:
                    place = layout or _whole(sizes)
                    target = layout_of(model) if is_dtensor(model) else _whole(place["shape"])
                    blocks.setdefault(key, _Block(f"{name}.{parameter}.{key}", target)).add(place, x)
        if first is None:
            return None
        device = local(model).device if is_dtensor(model) else "cpu"
        cut = {key: shard_like(block.result().to(device), model) for key, block in blocks.items()}
        return Saved({key: cut.get(key, x) for key, x in first.state.items()}, cut.get(""), first.dtype)

    def _saved_layouts(self, name: str) -> list[dict[int, Layout]]:
        if name not in self._of_pieces:
            parts = (part for one in self._descriptions for at, part in one["parts"].items() if name_of(at) == name)
            self._of_pieces[name] = [read(dict(_pairs(part)).get(LAYOUTS), []) or {} for part in parts]
        return self._of_pieces[name]


def _pairs(node: Any) -> list[Any]:
    """The keys and values of a saved dict."""
    return node[1] if isinstance(node, list) and node[0] == "dict" else []


def _without_layouts(node: Any) -> str:
    return repr([pair for pair in _pairs(node) if pair[0] != LAYOUTS] or node)


def _bytes(x: Any) -> Any:
    return x.reshape(-1).view(importlib.import_module("torch").uint8).numpy().tobytes() if is_tensor(x) else x.tobytes()
