"""A copy of a data set for one lane, as a DataLoader's worker process would have."""

import copy
import io
import mmap
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from reknit._data.contents import reduced
from reknit._errors import UsageError

_ATOMS = (str, bytes, int, float, type(None), type, types.BuiltinFunctionType)


def _walk(root: Any) -> Iterator[tuple[Any, bool]]:
    """All that a deep copy would come to, and whether each is shared instead: a lock, say, or a memory map."""
    seen, pending = {}, [root]
    while pending:
        value, is_shared = pending.pop(), False
        if isinstance(value, _ATOMS) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray):
            is_shared = isinstance(value, np.memmap) or not value.flags.writeable
        elif type(value) in (list, tuple, set, frozenset, dict):
            pending += value.values() if isinstance(value, dict) else value
        elif not hasattr(type(value), "__deepcopy__") and not isinstance(value, types.FunctionType):
            try:
                pending += reduced(value)
            except Exception:
                is_shared = True
        yield value, is_shared


def parts_of(root: Any) -> Iterator[Any]:
    return (value for value, _ in _walk(root))


class Positions:
    """One lane's positions in the `mmap` objects that it shares with others. A forked process has its own too."""

    def __init__(self, maps: list[mmap.mmap]) -> None:
        self._others = [(one, one.tell()) for one in maps if not one.closed]

    def swap(self) -> None:
        """Call it before and after the lane's turn. A new one is made in the middle of a turn."""
        others, self._others = self._others, [(one, one.tell()) for one, _ in self._others if not one.closed]
        for one, position in others:
            if not one.closed:
                one.seek(position)


def _is_reader(x: Any) -> bool:
    return not x.closed and x.readable() if isinstance(x, io.IOBase) else isinstance(x, Iterator)


def _copy(parts: list[Any], memo: dict[int, Any]) -> Any:
    """A deep copy of the first part, in which a function that closes over a part, such as `self`, gets its copy."""
    known = set(map(id, parts))
    moved: dict[int, tuple[types.CellType, types.CellType]] = {}

    def own(cell: types.CellType) -> types.CellType:
        with suppress(ValueError):
            if id(cell.cell_contents) in known:
                return moved.setdefault(id(cell), (cell, types.CellType()))[1]
        return cell

    for old in parts:
        if isinstance(old, types.FunctionType) and old.__closure__:
            cells = tuple(map(own, old.__closure__))
            new = memo[id(old)] = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
            new.__kwdefaults__ = old.__kwdefaults__
            vars(new).update(vars(old))
    whole = copy.deepcopy(parts[0], memo)
    for old_cell, new_cell in moved.values():
        new_cell.cell_contents = copy.deepcopy(old_cell.cell_contents, memo)
    return whole


def own_copy(dataset: Any, is_one_of_several: bool) -> tuple[Any, Positions]:
    parts = list(_walk(dataset))
    shared = {id(value): value for value, is_shared in parts if is_shared}
    readers = filter(_is_reader, shared.values())
    if is_one_of_several and (reader := next(readers, None)) is not None:
        raise UsageError(
            f"the data set holds an open {type(reader).__name__}, which its lanes cannot share; open that in __iter__"
        )
    positions = Positions([x for x in shared.values() if isinstance(x, mmap.mmap)])
    return _copy([value for value, _ in parts], shared), positions
