"""Every collective on random shapes and dtypes. All members draw all inputs, so each has its own reference."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import reknit
from reknit.gpu_check.parts import Part
from reknit.gpu_check.table import Finding, Verdict, worst
from reknit.gpu_check.worker import job

_DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "int16", "int64"]
_FOLDS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda terms: terms.sum(0),
    "prod": lambda terms: terms.prod(0),
    "min": lambda terms: terms.amin(0),
    "max": lambda terms: terms.amax(0),
    "avg": lambda terms: terms.mean(0),
}

#: Each result, and what it must be.
_Pairs = list[tuple[Any, Any]]


class _Calls:
    """One method for each collective, on inputs that the seed decides."""

    def __init__(self, group: reknit.Group, dtype: str, op: str, seed: int) -> None:
        self.group, self.rank, self.size, self.op = group, group.rank or 0, group.size, op
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.root = self.draw.randrange(self.size)

    def _values(self, *shape: int) -> Tensor:
        return torch.randint(-2, 2, shape, generator=self.generator).to(self.dtype)

    def _terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """Every member's term, this member's on its device, and their reduction."""
        terms = self._values(self.size, 2 * self.size, self.draw.choice([0, 1, 7, 7, 40_000, 40_000]))
        if self.dtype.is_floating_point and terms.numel():
            terms[self.root, 0, 0] = torch.nan
        whole = _FOLDS[self.op](terms.double())
        whole = whole if self.dtype.is_floating_point else whole.long()
        return terms, terms[self.rank].to(job().device, copy=True), whole.to(self.dtype)

    def _grid(self) -> tuple[list[list[Tensor]], list[Tensor]]:
        """A ragged part from each member to each member, and this member's parts on its device."""
        ranks = range(self.size)
        grid = [[self._values(3, self.draw.choice([0, 1, 5, 3000])) for _ in ranks] for _ in ranks]
        return grid, [part.to(job().device) for part in grid[self.rank]]

    def all_reduce(self) -> _Pairs:
        terms, x, whole = self._terms()
        return [
            (self.group.all_reduce(x, self.op), whole),
            (self.group.all_reduce(x.t(), self.op, async_op=True).wait(), whole.t()),
            (self.group.all_reduce(x > 0, "max"), (terms > 0).any(0)),
            (self.group.all_reduce(x, self.op, out=x), whole),
        ]

    def reduce(self) -> _Pairs:
        _, x, whole = self._terms()
        result = self.group.reduce(x, self.root, self.op)
        return [(result, whole)] if self.rank == self.root else []

    def reduce_scatter(self) -> _Pairs:
        _, x, whole = self._terms()
        return [(self.group.reduce_scatter(x, self.op), whole[2 * self.rank : 2 * self.rank + 2])]

    def broadcast(self) -> _Pairs:
        terms, x, _ = self._terms()
        return [(self.group.broadcast(x if self.rank == self.root else None, self.root), terms[self.root])]

    def all_gather(self) -> _Pairs:
        grid, parts = self._grid()
        column = [row[0] for row in grid]
        return [
            (list(self.group.all_gather(parts[0])), column),
            (self.group.all_gather({"x": parts[0], "rank": self.rank}, concat=-1)["x"], torch.cat(column, -1)),
        ]

    def gather(self) -> _Pairs:
        grid, parts = self._grid()
        result = self.group.gather(parts[0], self.root)
        return [(list(result), [row[0] for row in grid])] if self.rank == self.root else []

    def all_to_all(self) -> _Pairs:
        grid, parts = self._grid()
        return [(list(self.group.all_to_all(parts)), [row[self.rank] for row in grid])]

    def scatter(self) -> _Pairs:
        grid, parts = self._grid()
        return [(self.group.scatter(parts, self.root), grid[self.root][self.rank])]

    def send(self) -> _Pairs:
        if self.size == 1:
            return []
        grid, parts = self._grid()
        sending = self.group.send(parts[0], (self.rank + 1) % self.size, async_op=True)
        received = self.group.recv((self.rank - 1) % self.size)
        sending.wait()
        return [(received, grid[self.rank - 1][0])]


def _compare(got: Any, expected: Any) -> Finding:
    try:
        devices = {part.device for part in (got if isinstance(got, list) else [got])}
        assert devices == {job().device}, f"the result is on {devices}"
        torch.testing.assert_close(got, expected, check_device=False, equal_nan=True)
    except AssertionError as error:
        return Finding(Verdict.FAILED, str(error))
    return Finding(Verdict.OK)


def property_case(call: str, dtype: str, op: str, seed: int) -> Finding:
    """Inside a step and outside. Results are compared after the last call, so a wrong one leaves nobody waiting."""
    world, pairs = job().world, []
    for step in job().steps(steps=1):
        pairs += getattr(_Calls(world, dtype, op, seed), call)()
        assert step.commit(), "the step was aborted"
    if (group := job().group("some", members=world.members[1:]) if seed % 2 else world).is_member:
        pairs += getattr(_Calls(group, dtype, op, 1000 + seed), call)()
    return worst([Finding(Verdict.OK), *(_compare(got, expected) for got, expected in pairs)])


_COLLECTIVES = [name for name in vars(_Calls) if not name.startswith("_")]
_REDUCTIONS = [(dtype, op) for op in _FOLDS for dtype in _DTYPES]
_MOVES = [(dtype, "sum") for dtype in _DTYPES] * 2

#: The collectives take turns, so that all have been tried if time runs out.
PARTS = sorted(
    (
        Part(property_case, call, {"call": call, "dtype": dtype, "op": op, "seed": seed})
        for call in _COLLECTIVES
        for seed, (dtype, op) in enumerate(_REDUCTIONS if "reduce" in call else _MOVES)
    ),
    key=lambda part: part.arguments["seed"],
)
