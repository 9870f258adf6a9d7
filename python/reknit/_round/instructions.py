"""A function's instructions in the order of its source, whichever Python has compiled it."""

import dis
import sys
from bisect import bisect_right
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple


class Instruction(NamedTuple):
    #: Its index in the order of the source.
    at: int
    kind: str
    #: For a jump or a `FOR_ITER`, the index of its target.
    argument: Any
    line: int
    #: Whether an exception here goes to a handler.
    is_guarded: bool
    #: Whether only an exception leads here. Python tells that from 3.12 on; before, a jump leads past such code.
    is_aside: bool


def _handlers(code: CodeType) -> list[tuple[range, int]]:
    """Offsets, each with that of the handler of their exceptions."""
    if sys.version_info < (3, 11):
        setups = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")
        found = [one for one in dis.get_instructions(code) if one.opname in setups]
        return [(range(one.offset, one.argval), one.argval) for one in found]
    return [(range(one.start, one.end), one.target) for one in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]


def _last_guarded(instructions: list[dis.Instruction], handlers: list[tuple[range, int]]) -> dict[int, int]:
    """The offset of the last of `instructions` that each handler guards, itself or through the handlers inside it."""
    handler_of = {offset: target for span, target in handlers for offset in span}
    last: dict[int, int] = {}
    for one in instructions:
        # Python may leave the jump back of a guarded loop unguarded.
        handler = handler_of.get(one.argval if one.opname == "JUMP_BACKWARD" else one.offset)
        while handler is not None and last.get(handler) != one.offset:
            last[handler], handler = one.offset, handler_of.get(handler)
    return last


class Listing:
    """From 3.12 on, Python moves handlers to a function's end. Here each is back behind the code that it guards."""

    def __init__(self, code: CodeType) -> None:
        every, handlers = list(dis.get_instructions(code)), _handlers(code)
        compiled = [one for one in every if one.opname != "EXTENDED_ARG"]
        aside = min([len(code.co_code), *(target for _, target in handlers if sys.version_info >= (3, 12))])
        last_guarded = _last_guarded([one for one in compiled if one.offset < aside], handlers)
        home, order = 0, []
        for one in compiled:
            home = last_guarded.get(one.offset, home)
            order.append((home if one.offset >= aside else one.offset, one.offset))
        at = {offset: index for index, (_, offset) in enumerate(sorted(order))}
        #: The offset at which each instruction begins, with its prefixes.
        self._starts = [0, *(one.offset for before, one in pairwise(every) if before.opname != "EXTENDED_ARG")]
        self._indexes = [at[one.offset] for one in compiled]
        lines = {offset: line or 0 for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        self.instructions = sorted(
            Instruction(
                at[one.offset],
                one.opname,
                self.index(one.argval) if "JUMP" in one.opname or one.opname == "FOR_ITER" else one.argval,
                lines.get(one.offset, 0),
                any(one.offset in span for span, _ in handlers),
                one.offset >= aside,
            )
            for one in compiled
        )

    def index(self, offset: int) -> int:
        """The index of the instruction at a frame's `f_lasti`."""
        return self._indexes[bisect_right(self._starts, offset) - 1]
