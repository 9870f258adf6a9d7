"""Telling cheaply whether a value has changed."""

from collections import deque
from operator import is_
from typing import Any

import numpy as np
import torch

#: A container with more items is not looked into, and of one with more than `_MOST_ITEMS` only the last counts.
_MOST_SEARCHED, _MOST_ITEMS = 32, 1024
_MAX_DEPTH = 6
_EQUATABLE = frozenset((bool, int, float, str, bytes))


def marks_of(value: Any) -> list[Any]:
    """They keep what they refer to alive, so that no other object can take its place."""
    marks: list[Any] = []

    def mark(item: Any, depth: int) -> None:
        if type(item) in _EQUATABLE:
            marks.append(item)
        elif isinstance(item, torch.Tensor):
            marks.extend((item, 0 if item.is_inference() else item._version))
        elif isinstance(item, np.ndarray):
            marks.append(item.tobytes() if item.size <= _MOST_ITEMS else item)
        elif isinstance(item, dict | list | tuple | deque) and depth < _MAX_DEPTH:
            marks.append(len(item))
            items = item.values() if isinstance(item, dict) else item
            if len(item) <= _MOST_SEARCHED:
                marks.extend(item if isinstance(item, dict) else ())
                for inner in items:
                    mark(inner, depth + 1)
            else:
                marks.extend(items if len(item) <= _MOST_ITEMS else ())
                mark(next(reversed(items)), depth + 1)
        else:
            marks.append(len(item) if isinstance(item, set) else item)

    mark(value, 0)
    return marks


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _EQUATABLE and a == b)


def are_same(marks: list[Any], others: list[Any]) -> bool:
    return len(marks) == len(others) and (all(map(is_, marks, others)) or all(map(is_same, marks, others)))
