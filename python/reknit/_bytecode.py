"""What a function's bytecode says of its calls, and of the loops and branches around them."""

import dis
import functools
import sys
from collections import defaultdict
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

_VARIABLES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")


class _For(NamedTuple):
    start: int
    end: int
    #: The first of its variables that its body does not assign too.
    variable: str | None


class _While(NamedTuple):
    start: int
    end: int
    #: The variables of its condition that its body assigns.
    variables: list[str]


def _names(instruction: dis.Instruction) -> list[str]:
    """One instruction may store or load two variables."""
    return list(instruction.argval) if isinstance(instruction.argval, tuple) else [instruction.argval]


def _stored(instruction: dis.Instruction) -> list[str]:
    if not instruction.opname.startswith(_STORES):
        return []
    return _names(instruction)[:1] if "LOAD" in instruction.opname else _names(instruction)


def _is_target(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith((*_STORES, "UNPACK_", "EXTENDED_ARG", "SWAP"))


class _Code:
    """What one function's bytecode says of its calls."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = instructions = list(dis.get_instructions(code))
        self._handlers = getattr(dis.Bytecode(code), "exception_entries", None)
        self._lines = {at: line or 0 for start, end, line in code.co_lines() for at in range(start, end, 2)}
        #: The dotted names that it loads, each with its line.
        self._loads: list[tuple[int, str]] = []
        #: The variables that each line loads.
        self._named: defaultdict[int, set[str]] = defaultdict(set)
        self.fors: list[_For] = []
        dotted = ""
        for number, instruction in enumerate(instructions):
            kind, line = instruction.opname, self._lines.get(instruction.offset, 0)
            if kind.startswith(_ATTRIBUTES):
                self._loads[len(self._loads) - bool(dotted) :] = [(line, dotted := f"{dotted}.{instruction.argval}")]
            elif kind.startswith(_VARIABLES) or kind == "STORE_FAST_LOAD_FAST":
                self._named[line].update(_names(instruction))
                self._loads.append((line, dotted := _names(instruction)[-1]))
            elif kind not in ("EXTENDED_ARG", "PUSH_NULL"):
                dotted = ""
            if kind == "FOR_ITER":
                body = list(takewhile(lambda one, end=instruction.argval: one.offset < end, instructions[number + 1 :]))  # type: ignore[misc]
                stores = [name for one in body for name in _stored(one)]
                targets = [name for one in takewhile(_is_target, body) for name in _stored(one)]
                variable = next((name for name in targets if stores.count(name) == 1), None)
                self.fors.append(_For(instruction.offset, instruction.argval, variable))
        self._whiles = self._find_whiles()
        self.call = functools.cache(self._call)
        self.branches = functools.cache(self._branches)

    def around(self, offset: int) -> list[_For]:
        return [one for one in self.fors if one.start < offset < one.end]

    def _find_whiles(self) -> list[_While]:
        spans: dict[int, tuple[int, int]] = {}
        for one in self._instructions:
            # From here on are the handlers of exceptions, which jump back too.
            if one.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
                break
            is_back = "JUMP" in one.opname and "INTERRUPT" not in one.opname and one.argval < one.offset
            if is_back and not any(0 <= loop.start - one.argval <= 4 for loop in self.fors):
                line = min(
                    filter(None, (self._lines.get(at) for at in range(one.argval, one.offset + 1, 2))), default=0
                )
                spans[line] = min(one.argval, spans.get(line, (one.argval,))[0]), one.offset
        found = []
        for line, (start, end) in spans.items():
            stores = {name for one in self._instructions if start <= one.offset <= end for name in _stored(one)}
            found.append(_While(start, end, sorted(stores & self._named[line])))
        return found

    def whiles_around(self, offset: int) -> list[_While]:
        return [one for one in self._whiles if one.start <= offset < one.end]

    def _jumps(self, start: int, end: int) -> list[int]:
        return [one.argval for one in self._instructions if start <= one.offset < end and "JUMP" in one.opname]

    def can_break(self, loop: _For) -> bool:
        return any(not loop.start - 4 <= target < loop.end for target in self._jumps(loop.start, loop.end))

    def can_pass(self, repeat: _While, offset: int) -> bool:
        """Whether a round of `repeat` can end without coming to `offset`, or without all the rounds around that."""
        inner = [loop for loop in self.around(offset) if loop.start > repeat.start]
        starts = [repeat.start, *(loop.start for loop in inner)]
        skips = (
            offset < to <= repeat.end or to <= repeat.start or to in starts for to in self._jumps(repeat.start, offset)
        )
        return any(skips) or any(map(self.can_break, inner))

    def _call(self, offset: int, callee: str) -> str:
        line = self._lines.get(offset, 0)
        names = [name for at, name in self._loads if at == line]
        name = next((name for name in names if name.rpartition(".")[2] == callee), names[0] if names else callee)
        return f"{name}#{len({at for at, other in self._loads if other == name and at < line})}"

    def _branches(self, offset: int, since: int) -> tuple[bool, bool]:
        """Whether the code after `since` can lead past `offset`, and whether the call's rounds can end early."""
        around = self.around(offset)
        passes, leaves = False, self._handlers is None or any(one.start <= offset < one.end for one in self._handlers)
        for loop in around:
            line = self._lines.get(loop.start, 0)
            leaves |= next((name for at, name in self._loads if at == line), "") != "range"
        for one in self._instructions:
            returns = one.opname.startswith("RETURN_") and one.opname != "RETURN_GENERATOR"
            target = one.argval if "JUMP" in one.opname else -1
            continues = any(0 <= loop.start - target <= 4 for loop in around)
            if since < one.offset < offset:
                passes |= returns or target > offset or continues
            # The jump back of a `while` statement.
            leaves |= one.offset > offset >= target >= 0 and not continues
            leaves |= any(loop.start < one.offset < loop.end and (returns or target >= loop.end) for loop in around)
        return passes, leaves


read = functools.lru_cache(256)(_Code)
