"""A copy of a data set for one lane, as a DataLoader's worker process would have."""

import copy
import io
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from reknit._errors import UsageError

_ATOMS = (str, bytes, int, float, type(None), type, types.FunctionType, types.BuiltinFunctionType)


def _shared_parts(root: Any) -> dict[int, Any]:
    """What cannot be copied, such as a lock, and arrays that need not be. They are given by their ids."""
    shared, seen, pending = {}, {}, [root]
    while pending:
        value = pending.pop()
        if isinstance(value, _ATOMS) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, np.memmap) or (isinstance(value, np.ndarray) and not value.flags.writeable):
            shared[id(value)] = value
        elif type(value) in (list, tuple, set, frozenset, dict):
            pending += value.values() if isinstance(value, dict) else value
        elif not hasattr(type(value), "__deepcopy__"):
            try:
                _, *parts = value.__reduce_ex__(4)
                pending += [*parts[:2], *(list(items or ()) for items in parts[2:4])]
            except Exception:
                shared[id(value)] = value
    return shared


def own_copy(dataset: Any, is_one_of_several: bool) -> Any:
    shared = _shared_parts(dataset)
    readers = (
        x for x in shared.values() if isinstance(x, Iterator) and not (isinstance(x, io.IOBase) and x.writable())
    )
    if is_one_of_several and (reader := next(readers, None)) is not None:
        raise UsageError(
            f"the data set holds an open {type(reader).__name__}, which its lanes cannot share; open that in __iter__"
        )
    return copy.deepcopy(dataset, shared)
