"""A group during a pass in lockstep: its calls are differentiable, and they leave out the shadows.

A pass with shadows has fewer samples than members, so there every call is simply made of a gather.
"""

import operator
import sys
from collections.abc import Callable
from functools import reduce
from itertools import compress, islice
from typing import Any

import numpy as np

from reknit._arrays.exchange import assign
from reknit._arrays.kinds import is_array, is_tensor, uses_torch
from reknit._errors import UsageError
from reknit._group.group import Gathered, Group, Handle, joinable, needs_gradient, parts_of, refuse
from reknit._lockstep.passes import Pass
from reknit._lockstep.trees import differentiable_leaves, joined, mapped


def _is_tracked(x: Any) -> bool:
    return uses_torch() and sys.modules["torch"].is_grad_enabled() and needs_gradient(x)


def _detached(tree: Any) -> Any:
    return mapped(lambda x: x.detach() if is_tensor(x) else x, tree)


def _reduced(op: str, terms: list[Any]) -> Any:
    if op in ("min", "max"):
        library = sys.modules["torch"] if is_tensor(terms[0]) else np if is_array(terms[0]) else None
        return reduce(getattr(library, f"{op}imum") if library else {"min": min, "max": max}[op], terms)
    if op not in ("sum", "prod", "avg"):
        raise UsageError(f"op must be sum, prod, min, max or avg, not {op!r}")
    total = reduce(operator.mul if op == "prod" else operator.add, terms)
    return total / len(terms) if op == "avg" else total


class PassGroup:
    """It has the methods of a `Group`, and its properties as methods."""

    def __init__(self, together: Pass, plain: Group) -> None:
        self._pass, self._plain = together, plain
        names = plain.members
        self._members = [name for name in names if name not in together.shadows] or names
        self._has_shadows = len(self._members) < len(names)

    def rank(self) -> int:
        """Shadows come last in every group."""
        rank = self._plain.rank or 0
        return rank if rank < len(self._members) else 0

    def size(self) -> int:
        return len(self._members)

    def members(self) -> list[str]:
        return self._members

    def _run(self, verb: str, x: Any, options: dict[str, Any], work: Callable[[], Any], *arguments: Any) -> Any:
        """Makes the plain call if that will do. Otherwise `work` gives the result."""
        if self._pass.has_siblings and self._plain.name != "world":
            raise UsageError(f"in lockstep with replicas, only job.world can call {verb}() in a micro-batch")
        plain = getattr(self._plain, verb)
        is_plain = not self._has_shadows and not _is_tracked(x)
        if is_plain and not self._pass.has_siblings:
            return plain(*arguments, **options)
        is_async, out = options.pop("async_op", False), options.get("out")
        if is_plain:
            result = self._pass.call(plain, *arguments, **options)
        elif out is not None and _is_tracked(x):
            return refuse(self._plain, verb, "a result that needs a gradient cannot go to out=")
        elif (result := work()) is not None and out is not None:
            pairs = zip(out, result, strict=True) if isinstance(result, Gathered) else [(out, result)]
            for target, value in pairs:
                assign(target, value)
            result = out
        return Handle(None, None, result) if is_async else result

    def _moved(self, verb: str, parts: list[Any]) -> Gathered:
        """What each member has sent this one: its only part in a gather, and one of its parts in an all-to-all."""
        together, group, sent = self._pass, self._plain, _detached(parts)
        received = together.call(getattr(group, verb), sent[0] if verb == "all_gather" else sent)[: self.size()]
        if not _is_tracked(parts):
            return Gathered(received, self._members)
        from reknit._lockstep.gradients import attached

        own, each = differentiable_leaves(parts), list(map(differentiable_leaves, received))
        # Where all have gathered the same structure, leaves such as labels stay without a gradient.
        is_uniform = verb == "all_gather" and all(len(leaves) == len(own) for leaves in each)
        needed = [leaf.requires_grad for leaf in own] if is_uniform else []
        if is_uniform:
            own, *each = (list(compress(leaves, needed)) for leaves in (own, *each))
        counts = [len(leaves) for leaves in each] + [0] * (group.size - self.size())

        def pull_back(gradients: list[Any]) -> list[Any]:
            rest = iter(gradients)
            back = together.call(group.all_to_all, [list(islice(rest, count)) for count in counts])
            if verb == "all_to_all":
                return [gradient for own in back for gradient in own]
            return [_reduced("sum", list(terms)) for terms in zip(*back, strict=True)]

        results = [leaf for leaves in each for leaf in leaves]
        outputs = dict(zip(map(id, results), attached(together, group, own, results, pull_back, needed), strict=True))
        return Gathered(mapped(lambda x: outputs.get(id(x), x), received), self._members)

    def _gathered(self, x: Any) -> Gathered:
        return self._moved("all_gather", [x])

    def _exchanged(self, x: Any) -> Gathered:
        if len(parts := parts_of(x, self.size())) != self.size():
            refuse(self._plain, "all_to_all", f"it has a list of {len(parts)} for {self.size()} members")
        if not self._has_shadows:
            return self._moved("all_to_all", parts)
        return Gathered([theirs[self.rank()] for theirs in self._gathered(parts)], self._members)

    def _summed(self, x: Any, op: str) -> Any:
        if self._has_shadows or op not in ("sum", "avg"):
            return _reduced(op, self._gathered(x))
        from reknit._lockstep.gradients import attached

        def call(term: Any) -> Any:
            return self._pass.call(self._plain.all_reduce, term, op)

        return attached(self._pass, self._plain, [x], [call(x.detach())], lambda gradients: [call(gradients[0])])[0]

    def _rooted(self, verb: str, x: Any, options: dict[str, Any], pick: Callable[[Gathered], Any], *rest: Any) -> Any:
        """A call that has one source or one destination, and so no result through which each member could go back."""

        def work() -> Any:
            if _is_tracked(x):
                text = (
                    "it is not differentiable. Use all_gather, all_reduce, reduce_scatter or all_to_all, or x.detach()"
                )
                return refuse(self._plain, verb, text)
            return pick(self._gathered(x))

        return self._run(verb, x, options, work, x, *rest)

    def barrier(self, **options: Any) -> Any:
        return self._run("barrier", None, options, lambda: self._pass.call(self._plain.barrier))

    def all_gather(self, x: Any, shapes: Any = None, name: Any = None, concat: Any = None, **options: Any) -> Any:
        def work() -> Any:
            return self._gathered(x) if concat is None else joined(self._gathered(joinable(x)), concat)

        return self._run("all_gather", x, options, work, x, shapes, name, concat)

    def all_reduce(self, x: Any, op: str = "sum", **options: Any) -> Any:
        return self._run("all_reduce", x, options, lambda: self._summed(x, op), x, op)

    def reduce_scatter(self, x: Any, op: str = "sum", **options: Any) -> Any:
        return self._run("reduce_scatter", x, options, lambda: _reduced(op, self._exchanged(x)), x, op)

    def all_to_all(self, x: Any, **options: Any) -> Any:
        return self._run("all_to_all", x, options, lambda: self._exchanged(x), x)

    def reduce(self, x: Any, dst: int = 0, op: str = "sum", **options: Any) -> Any:
        return self._rooted("reduce", x, options, lambda xs: _reduced(op, xs) if self.rank() == dst else None, dst, op)

    def gather(self, x: Any, dst: int = 0, **options: Any) -> Any:
        return self._rooted("gather", x, options, lambda xs: xs if self.rank() == dst else None, dst)

    def broadcast(self, x: Any, src: int = 0, **options: Any) -> Any:
        return self._rooted("broadcast", x if self.rank() == src else _detached(x), options, lambda xs: xs[src], src)

    def scatter(self, x: Any, src: int = 0, **options: Any) -> Any:
        own = x if self.rank() == src else None
        return self._rooted("scatter", own, options, lambda xs: parts_of(xs[src], self.size())[self.rank()], src)

    def _check_pair(self, verb: str, x: Any) -> None:
        if self._has_shadows or self._pass.has_siblings or _is_tracked(x):
            raise UsageError(
                f"in lockstep, {verb}() cannot have a tensor that needs a gradient, replicas, or a pass with fewer "
                "samples than members; use all_to_all"
            )

    def send(self, x: Any, dst: int, **options: Any) -> Any:
        self._check_pair("send", x)
        return self._plain.send(x, dst, **options)

    def recv(self, src: int, **options: Any) -> Any:
        self._check_pair("recv", None)
        return self._plain.recv(src, **options)
