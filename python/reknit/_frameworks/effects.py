"""What a micro-batch does to the program's own object, such as appending to a list of outputs.

Any worker may get a micro-batch, and may get it twice. So its effects are taken back as it ends, travel with its
result, and are applied by every member in the order of the micro-batches.
"""

import sys
from collections.abc import Collection, Iterator
from functools import cache
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from reknit._errors import warn_caller
from reknit._frameworks.counters import LIBRARIES, counters
from reknit._frameworks.marks import are_same, is_same, marks_of
from reknit._frameworks.values import SCALARS

#: What to do, the keys or attributes that lead to the value, and the operand.
Effect = tuple[str, tuple[Any, ...], Any]
_EXTEND, _SET, _ADD = "extend", "set", "add"
_MISSING = object()
#: Larger dicts are tables to look things up in.
_MOST_KEYS, _MOST_LISTS, _MAX_DEPTH = 256, 32, 2


@cache
def _is_programs(kind: type) -> bool:
    """Whether objects of a class are the program's own helpers, as a meter is."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_installed = kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, *LIBRARIES) or "-packages" in file
    return not is_installed and not issubclass(kind, torch.nn.Module)


def _table_of(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else vars(value)


class _Table(NamedTuple):
    """A dict, or an object's attributes, as a micro-batch has found them."""

    path: tuple[Any, ...]
    table: dict[Any, Any]
    before: dict[Any, Any]
    counters: Collection[str]
    #: The lengths of its lists, and the marks of the values that can change in place.
    lengths: dict[Any, int]
    marks: dict[Any, list[Any]]


class Effects:
    def __init__(self, owner: Any, ignored: Collection[str]) -> None:
        self._owner, self._ignored = owner, ignored
        self._tables: list[_Table] = []
        self._warned: set[tuple[Any, ...]] = set()

    def _watch(self, value: Any, path: tuple[Any, ...]) -> None:
        table = _table_of(value)
        sums = () if isinstance(value, dict | list) else counters(value.__class__, self._owner.__class__)
        seen = _Table(path, table, table.copy(), sums, {}, {})
        self._tables.append(seen)
        for key, item in seen.before.items():
            if type(item) in SCALARS or (not path and key in self._ignored):
                continue
            if isinstance(item, list):
                seen.lengths[key], seen.marks[key] = len(item), marks_of(item)
                # As with a list of outputs for each loader.
                if 0 < len(item) <= _MOST_LISTS and isinstance(item[0], list) and len(path) < _MAX_DEPTH:
                    self._watch(item, (*path, key))
            elif key in sums and isinstance(item, torch.Tensor | np.ndarray):
                table[key] = item.clone() if isinstance(item, torch.Tensor) else item.copy()
            elif isinstance(item, dict) or (_is_programs(item.__class__) and hasattr(item, "__dict__")):
                if len(path) < _MAX_DEPTH and len(_table_of(item)) <= _MOST_KEYS:
                    self._watch(item, (*path, key))
                else:
                    seen.marks[key] = marks_of(item)
            else:
                seen.marks[key] = marks_of(item)

    def begin(self) -> None:
        self._tables = []
        self._watch(self._owner, ())

    def end(self) -> list[Effect]:
        """Takes back what has happened since `begin`, and gives it."""
        tables, self._tables = self._tables, []
        return [effect for seen in reversed(tables) for effect in self._take_back(seen)]

    def _take_back(self, seen: _Table) -> Iterator[Effect]:
        for key, now in list(seen.table.items()):
            was, path = seen.before.get(key, _MISSING), (*seen.path, key)
            length = seen.lengths.get(key, 0)
            if not seen.path and key in self._ignored:
                continue
            if now is was and key in seen.lengths:
                if len(now) > length:
                    yield _EXTEND, path, now[length:]
                    del now[length:]
                if not are_same(seen.marks[key], marks_of(now)):
                    self._warn(path)
            elif is_same(now, was):
                if key in seen.marks and not are_same(seen.marks[key], marks_of(now)):
                    self._warn(path)
            elif type(now) is list and (was is _MISSING or key in seen.lengths):
                goes_on = was is _MISSING or are_same(was, now[:length])
                yield (_EXTEND, path, now[length:]) if goes_on else (_SET, path, now)
                seen.table.pop(key) if was is _MISSING else seen.table.update({key: was})
            elif key in seen.counters and isinstance(was, Number | torch.Tensor | np.ndarray):
                yield _ADD, path, now - was
                seen.table[key] = was
            else:
                self._warn(path)

    def _warn(self, path: tuple[Any, ...]) -> None:
        if path not in self._warned:
            self._warned.add(path)
            warn_caller(
                f"a batch has changed {type(self._owner).__name__}.{'.'.join(map(str, path))}, which only the worker "
                "with that batch sees, so it is not what one process would have. Items that are appended to a list "
                "reach every worker, and so does `self.name += x` if no batch resets it and it is no dict's item"
            )

    def apply(self, effects: list[Effect]) -> None:
        for verb, (*path, key), operand in effects:
            table = vars(self._owner)
            for step in path:
                table = _table_of(table[step])
            if verb == _EXTEND:
                table.setdefault(key, []).extend(operand)
            else:
                table[key] = operand if verb == _SET else table[key] + operand
