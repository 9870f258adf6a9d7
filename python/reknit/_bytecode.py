"""What a function's bytecode says of its calls, and of the loops and branches around them."""

import functools
from collections import defaultdict
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from reknit._instructions import Instruction, Listing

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


def _names(instruction: Instruction) -> list[str]:
    """One instruction may store or load two variables."""
    return list(instruction.argument) if isinstance(instruction.argument, tuple) else [instruction.argument]


def _stored(instruction: Instruction) -> list[str]:
    if not instruction.kind.startswith(_STORES):
        return []
    return _names(instruction)[:1] if "LOAD" in instruction.kind else _names(instruction)


def _is_target(instruction: Instruction) -> bool:
    return instruction.kind.startswith((*_STORES, "UNPACK_", "SWAP"))


class _Code:
    """What one function's bytecode says of its calls. Each is given by its `index`."""

    def __init__(self, code: CodeType) -> None:
        listing = Listing(code)
        self.index, self._instructions = listing.index, listing.instructions
        self._jumps = [one for one in self._instructions if "JUMP" in one.kind]
        #: The dotted names that it loads, each with its line.
        self._loads: list[tuple[int, str]] = []
        #: The variables that each line loads.
        self._named: defaultdict[int, set[str]] = defaultdict(set)
        self._fors: list[_For] = []
        dotted = ""
        for instruction in self._instructions:
            at, kind, argument, line, *_ = instruction
            if kind.startswith(_ATTRIBUTES):
                self._loads[len(self._loads) - bool(dotted) :] = [(line, dotted := f"{dotted}.{argument}")]
            elif kind.startswith(_VARIABLES) or kind == "STORE_FAST_LOAD_FAST":
                self._named[line].update(_names(instruction))
                self._loads.append((line, dotted := _names(instruction)[-1]))
            elif kind != "PUSH_NULL":
                dotted = ""
            if kind == "FOR_ITER":
                body = self._instructions[at + 1 : argument]
                stores = [name for one in body for name in _stored(one)]
                targets = [name for one in takewhile(_is_target, body) for name in _stored(one)]
                self._fors.append(_For(at, argument, next((name for name in targets if stores.count(name) == 1), None)))
        self._whiles = self._find_whiles()
        self.call = functools.cache(self._call)
        self.branches = functools.cache(self._branches)

    def around(self, at: int) -> list[_For]:
        return [one for one in self._fors if one.start < at < one.end]

    def _find_whiles(self) -> list[_While]:
        spans: dict[int, tuple[int, int]] = {}
        heads = {loop.start for loop in self._fors}
        for jump in self._jumps:
            # An `await` jumps back too.
            if jump.argument < jump.at and jump.argument not in heads and not self._is_await(jump):
                line = min(
                    filter(None, (one.line for one in self._instructions[jump.argument : jump.at + 1])), default=0
                )
                spans[line] = min(jump.argument, spans.get(line, (jump.argument,))[0]), jump.at
        found = []
        for line, (start, end) in spans.items():
            stores = {name for one in self._instructions[start : end + 1] for name in _stored(one)}
            found.append(_While(start, end, sorted(stores & self._named[line])))
        return found

    def _is_await(self, jump: Instruction) -> bool:
        target: Instruction = self._instructions[jump.argument]
        return target.kind == "SEND"

    def whiles_around(self, at: int) -> list[_While]:
        return [one for one in self._whiles if one.start <= at < one.end and not self._has_left(one, at)]

    def _has_left(self, repeat: _While, at: int) -> bool:
        """Whether `at` follows a `while` that only a handler breaks off, which puts it among that handler's code."""
        if not self._instructions[at].is_aside or self._instructions[repeat.start].is_aside:
            return False
        rest = takewhile(lambda one: one.is_aside, self._instructions[at:])
        targets = (self._instructions[one.argument] for one in rest if "JUMP" in one.kind)
        return not any(repeat.start <= target.at <= repeat.end and not target.is_aside for target in targets)

    def _targets(self, start: int, end: int) -> list[int]:
        return [one.argument for one in self._jumps if start <= one.at < end]

    def can_break(self, loop: _For) -> bool:
        return any(not loop.start <= target < loop.end for target in self._targets(loop.start, loop.end))

    def can_pass(self, repeat: _While, at: int) -> bool:
        """Whether a round of `repeat` can end without coming to `at`, or without all the rounds around that."""
        inner = [loop for loop in self.around(at) if loop.start > repeat.start]
        starts = [repeat.start, *(loop.start for loop in inner)]
        skips = (at < to <= repeat.end or to <= repeat.start or to in starts for to in self._targets(repeat.start, at))
        return self._instructions[at].is_aside or any(skips) or any(map(self.can_break, inner))

    def _call(self, at: int, callee: str) -> str:
        line = self._instructions[at].line
        names = [name for other, name in self._loads if other == line]
        name = next((name for name in names if name.rpartition(".")[2] == callee), names[0] if names else callee)
        return f"{name}#{len({earlier for earlier, other in self._loads if other == name and earlier < line})}"

    def _branches(self, at: int, since: int) -> tuple[bool, bool]:
        """Whether the code after `since` can lead past `at`, and whether the call's rounds can end early."""
        around = self.around(at)
        passes, leaves = self._instructions[at].is_aside, self._instructions[at].is_guarded
        for loop in around:
            line = self._instructions[loop.start].line
            leaves |= next((name for other, name in self._loads if other == line), "") != "range"
        for one in self._instructions:
            returns = one.kind.startswith("RETURN_") and one.kind != "RETURN_GENERATOR"
            target = one.argument if "JUMP" in one.kind else -1
            continues = any(loop.start == target for loop in around)
            if since < one.at < at:
                passes |= returns or target > at or continues
            # The jump back of a `while` statement.
            leaves |= one.at > at >= target >= 0 and not continues
            leaves |= any(loop.start < one.at < loop.end and (returns or target >= loop.end) for loop in around)
        return passes, leaves


read = functools.lru_cache(256)(_Code)
