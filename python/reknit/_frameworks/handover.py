"""What a framework and its callbacks know beside the model and the optimizer, as an entry of the job's state.

Much of it may differ between members, as a timer does, and the entries of a state must not. So after each step the main
member sends what has changed, and every member keeps that copy for a joiner or a checkpoint. Modules and large tensors
are too costly for that. Each member offers its own, and audits compare them.
"""

import json
import math
from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from reknit._data.streams.encoding import decode, encode
from reknit._errors import UsageError
from reknit._frameworks.marks import are_same, marks_of
from reknit._frameworks.parts import Part
from reknit._frameworks.values import pack, unpack

#: A part's name, and a key of it.
_Key = tuple[str, str]
_LARGE_BYTES = 1 << 18
#: A shorter list is sent whole, since its items may have changed too.
_LONG_LIST = 16


class Handover:
    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        #: Each part, and whether the framework's own checkpoints get it.
        self._parts: dict[str, tuple[Part, bool]] = {}
        #: The main member's values. A list comes in pieces, and a large value has none.
        self._copy: dict[_Key, list[bytes]] = {}
        #: How each value was when this worker last sent it or first saw it, and the items of the lists it has sent.
        self._marks: dict[_Key, list[Any]] = {}
        self._sent: dict[_Key, list[Any]] = {}
        self._is_sender = False
        #: How often it has been loaded.
        self.loads = 0

    def add(self, name: str, part: Part, is_saved: bool = True) -> None:
        self._parts[name] = part, is_saved
        for key, value in part.unchanged().items():
            if (name, key) not in self._copy:
                self._marks[name, key] = marks_of(value)

    def _changed(self, only_saved: bool = False) -> Iterator[tuple[_Key, Any, list[Any]]]:
        """The values that differ from their marks, each with its new ones."""
        for name, (part, is_saved) in self._parts.items():
            for own_key, value in part.read().items() if is_saved or not only_saved else ():
                key = name, own_key
                if self._copy.get(key) != [] and not are_same(marks := marks_of(value), self._marks.get(key, [])):
                    yield key, value, marks

    def _change(self, key: _Key, value: Any) -> tuple[bool, bytes]:
        """Whether it adds to a list, and the new piece. That is empty for a large value."""
        sent, is_list = self._sent.pop(key, []), type(value) is list
        adds = is_list and _LONG_LIST < len(sent) < len(value) and all(map(is_, sent, value))
        if isinstance(value, torch.nn.Module):
            return False, b""
        most = math.inf if is_list and len(sent) != len(value) else _LARGE_BYTES
        piece = pack(value[len(sent) :] if adds else value, key[1], most)
        if is_list:
            self._sent[key] = value.copy()
        return adds, piece

    def changes(self) -> bytes:
        """On the main member: what all members must `take`."""
        if not self._is_sender:
            self._is_sender, self._sent = True, {}
            self._marks = {key: marks for key, marks in self._marks.items() if key not in self._copy}
        changes = []
        for key, value, marks in self._changed():
            self._marks[key] = marks
            try:
                changes.append((key, *self._change(key, value)))
            except UsageError:
                continue
        head = json.dumps([(*key, adds, len(piece)) for key, adds, piece in changes])
        return b"".join([head.encode(), b"\n", *(piece for _, _, piece in changes)])

    def take(self, changes: bytes) -> None:
        head, _, pieces = changes.partition(b"\n")
        at = 0
        for name, key, adds, size in json.loads(head):
            own, at = [pieces[at : at + size]] if size else [], at + size
            if adds:
                self._copy[name, key] += own
            else:
                self._copy[name, key] = own

    def _value(self, pieces: list[bytes]) -> Any:
        values = [unpack(piece, self._gpu) for piece in pieces]
        return values[0] if len(values) == 1 else [item for value in values for item in value]

    def of_main(self, name: str, key: str) -> Any:
        """A value as the main member last had it, or None."""
        return self._value(pieces) if (pieces := self._copy.get((name, key))) else None

    def _own(self, keys: list[_Key]) -> dict[_Key, Any]:
        values = {name: self._parts[name][0].read() for name in {name for name, _ in keys} if name in self._parts}
        return {(name, key): values[name][key] for name, key in keys if key in values.get(name, ())}

    def write(self, values: Mapping[_Key, Any]) -> None:
        for name, (part, _) in self._parts.items():
            if own := {key: value for (owner, key), value in values.items() if owner == name}:
                part.write(own)

    def snapshot(self, only_saved: bool) -> dict[_Key, bytes]:
        """This worker's own values that have ever changed, apart from modules."""
        values = self._own([key for key in self._copy if self._parts.get(key[0], (None, False))[1] or not only_saved])
        values |= {key: value for key, value, _ in self._changed(only_saved)}
        packed = {}
        for key, value in values.items():
            try:
                packed[key] = pack(value, key[1])
            except UsageError:
                continue
        return packed

    def restore(self, snapshot: Mapping[_Key, bytes]) -> None:
        self.write({key: unpack(data, self._gpu) for key, data in snapshot.items()})

    def state_dict(self) -> dict[str, Any]:
        large = self._own([key for key, pieces in self._copy.items() if not pieces]).items()
        return {
            "copy": encode(self._copy, "the copy"),
            "large": {key: one.state_dict() if isinstance(one, torch.nn.Module) else one for key, one in large},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._copy, self._is_sender, self.loads = decode(saved["copy"]), False, self.loads + 1
        values = {key: self._value(pieces) for key, pieces in self._copy.items() if pieces}
        self.write(values | {key: self._placed(key, value) for key, value in saved["large"].items()})

    def _placed(self, key: _Key, value: Any) -> Any:
        """A large value from a checkpoint is on the host. It goes where this worker's own is, or else to its GPU."""
        own = self._own([key]).get(key)
        if self._gpu is None or isinstance(own, torch.nn.Module):
            return value
        device = next((x.device for x in tree_leaves(own) if isinstance(x, torch.Tensor)), self._gpu)
        return tree_map_only(torch.Tensor, lambda x: x.to(device), value)
