"""Sending the buffers that steps change in flat calls. Importing this imports torch."""

from collections.abc import Mapping

import torch

from reknit._device import is_on_gpu
from reknit._native import Call, Operation
from reknit._snapshot import LARGE_BYTES, Pack, Values, are_same, form, is_regular

_SUM = Operation("all_reduce")


class BufferPlan:
    """The buffers that this step is expected to change, by their numbers. It is the same on all members.

    It is made from the values that the last step adopted, which all members have. So the calls match whatever has
    happened to a member's own buffers since. A change that it does not cover travels in the step's summary.
    """

    def __init__(self, like: Mapping[int, torch.Tensor], resized: frozenset[int] = frozenset()) -> None:
        #: The buffers that have changed their form before, and are left out.
        self._resized = resized
        by_place = [[number for number in sorted(like) if is_on_gpu(like[number]) == gpu] for gpu in (True, False)]
        self._packs = [(numbers, Pack([like[number] for number in numbers])) for numbers in by_place if numbers]
        self._parts = {n: part for numbers, pack in self._packs for n, part in zip(numbers, pack.parts, strict=True)}
        self._forms = {number: form(part) for number, part in self._parts.items()}
        self._sort({})

    def _sort(self, copies: Values) -> None:
        """Finds the copies that fit. A steady step has the same tensors again, and skips this."""
        fitting = {n: x for n, x in copies.items() if x is not None and form(x) == self._forms.get(n) and is_regular(x)}
        self._copies, self._carried = copies, set(fitting)
        self._sources = [[fitting.get(n, self._parts[n]) for n in numbers] for numbers, _ in self._packs]

    def __len__(self) -> int:
        return len(self._parts)

    def calls(self, copies: Values) -> list[Call]:
        """Gives all members the `copies` of the one member that has any, as a sum of integers with others' zeros."""
        if not are_same(copies, self._copies):
            self._sort(copies)
        for (_, pack), sources in zip(self._packs, self._sources, strict=True):
            if self._carried:
                pack.fill(sources)
            else:
                pack.words.zero_()
        return [Call(_SUM, [], [pack.words]) for _, pack in self._packs]

    def split(self, changed: Values) -> tuple[bytes, dict[int, torch.Tensor | None]]:
        """A byte for each planned buffer that is 1 if the calls have carried a change of it, and the other changes."""
        carried = self._carried.intersection(changed)
        rest = {number: value for number, value in changed.items() if number not in carried}
        return bytes(map(carried.__contains__, self._parts)), rest

    def received(self, flags: bytes) -> dict[int, torch.Tensor | None]:
        return {number: part for (number, part), flag in zip(self._parts.items(), flags, strict=True) if flag}

    def following(self, adopted: Values) -> "BufferPlan":
        """The plan for the next step. A small buffer stays in it for as long as steps change any buffer."""
        like = {n: part for n, part in self._parts.items() if n in adopted or (adopted and part.nbytes < LARGE_BYTES)}
        resized = set(self._resized)
        for number, value in adopted.items():
            if number in like and value is like[number]:
                continue
            if like.pop(number, None) is not None:
                resized.add(number)
            elif value is not None and number not in resized and is_regular(value):
                like[number] = value
        return self if like.keys() == self._parts.keys() else BufferPlan(like, frozenset(resized))
