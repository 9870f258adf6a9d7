"""Sending the buffers that steps change in flat calls. Importing this imports torch."""

from collections.abc import Mapping

import torch

from reknit._device import is_on_gpu
from reknit._group.lane import Call, sum_in_place
from reknit._state.snapshot import LARGE_BYTES, Pack, Values, are_same, form, is_regular


class BufferPlan:
    """The buffers that this step is expected to change, by their numbers. It is the same on all members.

    It is made from the values that the last step adopted, which all members have. So the calls match whatever has
    happened to a member's own buffers since. A change that it does not cover travels in the step's summary.
    """

    def __init__(self, like: Mapping[int, torch.Tensor], resized: frozenset[int] = frozenset(), rows: int = 1) -> None:
        """Each call has `rows` rows. Row r carries the buffers of the member whose first micro-batch is number r."""
        #: The buffers that have changed their form before, and are left out.
        self._resized = resized
        by_place = [[number for number in sorted(like) if is_on_gpu(like[number]) == gpu] for gpu in (True, False)]
        self._packs = [(numbers, Pack.rows([like[n] for n in numbers], rows)) for numbers in by_place if numbers]
        self._rows = [
            {n: part for numbers, (_, packs) in self._packs for n, part in zip(numbers, packs[row].parts, strict=True)}
            for row in range(rows)
        ]
        self._parts = self._rows[0]
        self._forms = {number: form(part) for number, part in self._parts.items()}
        self._sort({})

    def _sort(self, copies: Values) -> None:
        """Finds the copies that fit. A steady step has the same tensors again, and skips this."""
        fitting = {n: x for n, x in copies.items() if x is not None and form(x) == self._forms.get(n) and is_regular(x)}
        self._copies, self._carried = copies, set(fitting)
        self._sources = [[fitting.get(n, self._parts[n]) for n in numbers] for numbers, _ in self._packs]

    def __len__(self) -> int:
        return len(self._parts)

    def calls(self, copies: Values, row: int) -> list[Call]:
        """Gives all members this one's `copies` if there is such a row, as a sum of integers with others' zeros."""
        copies = copies if row < len(self._rows) else {}
        if not are_same(copies, self._copies):
            self._sort(copies)
        for (_, (words, packs)), sources in zip(self._packs, self._sources, strict=True):
            if len(packs) > 1 or not self._carried:
                words.zero_()
            if self._carried:
                packs[row].fill(sources)
        return [sum_in_place(words) for _, (words, _) in self._packs]

    def split(self, changed: Values) -> tuple[bytes, dict[int, torch.Tensor | None]]:
        """A byte for each planned buffer that is 1 if the calls have carried a change of it, and the other changes."""
        carried = {number for number in self._carried.intersection(changed) if changed[number] is self._copies[number]}
        rest = {number: value for number, value in changed.items() if number not in carried}
        return bytes(map(carried.__contains__, self._parts)), rest

    def received(self, flags: bytes, row: int) -> dict[int, torch.Tensor | None]:
        parts = self._rows[row].items() if any(flags) else ()
        return {number: part for (number, part), flag in zip(parts, flags, strict=False) if flag}

    def following(self, adopted: Values, rows: int) -> "BufferPlan":
        """The plan for the next step. A small buffer stays in it for as long as steps change any buffer."""
        like = {n: part for n, part in self._parts.items() if n in adopted or (adopted and part.nbytes < LARGE_BYTES)}
        resized = set(self._resized)
        for number, value in adopted.items():
            if number in like and value is like[number]:
                continue
            # It has come from a later micro-batch, in the second row or the gather.
            if number in like and value is not None and is_regular(value) and form(value) == self._forms[number]:
                continue
            if like.pop(number, None) is not None:
                resized.add(number)
            elif value is not None and number not in resized and is_regular(value):
                like[number] = value
        is_same = like.keys() == self._parts.keys() and (not like or rows == len(self._rows))
        return self if is_same else BufferPlan(like, frozenset(resized), rows)
