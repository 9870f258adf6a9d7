"""Refusing nested containers that repeat their parts so often that writing them out would exhaust the memory."""

from collections import deque
from collections.abc import Mapping
from typing import Any

#: How many items a structure may gain when each container is written out at every place that refers to it.
MAX_REPEATED = 1 << 20
_MAX_DEPTH = 100
CONTAINERS = (Mapping, list, tuple, set, frozenset, deque)


def _inner_containers(container: Any) -> list[Any]:
    """Looks at the items' types first, since a list of numbers may be long."""
    items = container.values() if isinstance(container, Mapping) else container
    kinds = {kind for kind in set(map(type, items)) if issubclass(kind, CONTAINERS)}
    return [item for item in items if type(item) in kinds] if kinds else []


def check_sharing(value: Any, most: int = MAX_REPEATED) -> None:
    """Raises `ValueError` for too many repeated items, or for a cycle. It visits each container once."""
    #: By id: the container, which keeps that id in use, and its number of items when it is written out.
    seen: dict[int, tuple[Any, int]] = {}

    def size(container: Any, depth: int) -> int:
        if id(container) not in seen:
            seen[id(container)] = container, -1
            inner = _inner_containers(container) if depth < _MAX_DEPTH else []
            seen[id(container)] = container, len(container) + sum(size(one, depth + 1) for one in inner)
        elif seen[id(container)][1] < 0:
            raise ValueError("it contains itself, and so is nested deeper than any limit")
        return seen[id(container)][1]

    if isinstance(value, CONTAINERS):
        total = size(value, 0)
        if total - sum(len(container) for container, _ in seen.values()) > most:
            raise ValueError(
                f"it holds the same lists or dicts in so many places that it has {total:,} items when written out; "
                "keep each of them once, or use an array"
            )
