"""Finding the tensors in the state's dicts and lists. Importing this imports torch."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

#: Where a buffer is kept: a dict or a list, and its key there. A bare tensor has a dict of its own.
Slot = tuple[Any, Any]

#: A longer list is a history or a store of samples. Each step looks only at its new items, and not into its tuples.
_LONG = 1024
_MAX_DEPTH = 8
_MUTABLE = (torch.Tensor, dict, list)
_ALL = (*_MUTABLE, tuple, deque)


class Contained:
    """The tensors that some containers hold at one moment."""

    def __init__(self, containers: list[tuple[str, Any]]) -> None:
        self._containers = containers
        #: For each long list, by id: how many items it had, and the positions of its tensors and containers.
        self._long: dict[int, tuple[int, list[int]]] = {}
        found = list(self._find())
        self._places = _places(found)
        self.names = [f"{name}.{key}" for name, _, key in found]
        self.slots: list[Slot] = [({"": at[key]}, "") if isinstance(at, tuple) else (at, key) for _, at, key in found]

    def is_current(self) -> bool:
        return _places(self._find()) == self._places

    def _find(self) -> Iterator[tuple[str, Any, Any]]:
        """Each tensor's container, after that container's name, and its key there."""
        seen: set[int] = set()

        def search(name: str, container: Any, depth: int) -> Iterator[tuple[str, Any, Any]]:
            seen.add(id(container))
            for key in self._keys(container):
                if isinstance(item := container[key], torch.Tensor):
                    yield name, container, key
                elif depth < _MAX_DEPTH and id(item) not in seen:
                    yield from search(f"{name}.{key}", item, depth + 1)

        for name, container in self._containers:
            yield from search(name, container, 0)

    def _keys(self, container: Any) -> list[Any]:
        """The keys of the tensors and the containers in it."""
        if isinstance(container, dict):
            return [key for key, item in container.items() if isinstance(item, _ALL)]
        if len(container) <= _LONG:
            return [at for at, item in enumerate(container) if isinstance(item, _ALL)]
        if not isinstance(container, list):
            return []
        length, known = self._long.get(id(container), (0, []))
        candidates = range(len(container)) if length > len(container) else [*known, *range(length, len(container))]
        keys = [at for at in candidates if isinstance(container[at], _MUTABLE)]
        self._long[id(container)] = len(container), keys
        return keys


def _places(found: Iterable[tuple[str, Any, Any]]) -> list[tuple[int, Any]]:
    return [(id(container[key] if isinstance(container, tuple) else container), key) for _, container, key in found]
