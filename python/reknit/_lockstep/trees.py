"""Dicts, lists and tuples of tensors."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reknit._arrays.kinds import is_tensor
from reknit._errors import MismatchError


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(mapped(function, item) for item in tree)
    return function(tree)


def _can_have_gradient(x: Any) -> bool:
    return is_tensor(x) and (x.is_floating_point() or x.is_complex())


def differentiable_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    mapped(leaves.append, tree)
    return list(filter(_can_have_gradient, leaves))


def _outline(tree: Any) -> object:
    return set(tree) if isinstance(tree, Mapping) else len(tree) if isinstance(tree, list | tuple) else None


def joined(trees: Sequence[Any], dimension: int) -> Any:
    """One structure, each tensor joined across the `trees` along a dimension."""
    first = trees[0]
    if any(_outline(tree) != _outline(first) for tree in trees):
        raise MismatchError("with concat=, all members must gather the same keys and lengths in lockstep")
    if isinstance(first, Mapping):
        return {key: joined([tree[key] for tree in trees], dimension) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(joined(items, dimension) for items in zip(*trees, strict=True))
    arrays = [x.reshape(1) if x.ndim == 0 else x for x in trees]
    return sys.modules["torch"].cat(arrays, dimension) if is_tensor(first) else np.concatenate(arrays, dimension)
