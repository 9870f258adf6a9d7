"""What a function's bytecode says of its calls, and of the loops and branches around them."""

import functools
from collections import defaultdict
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from reknit._round.instructions import Instruction, Listing

_VARIABLES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")


class _For(NamedTuple):
    start: int
    end: int
    #: The dotted names that it assigns in each iteration, and where its body begins.
    targets: tuple[str, ...]
    body: int


class Repeat(NamedTuple):
    """A `while`, or a `for` without a variable that can be read."""

    start: int
    end: int
    statement: str
    #: The variables of its condition that its body assigns.
    variables: tuple[str, ...]


def _names(instruction: Instruction) -> list[str]:
    """One instruction may store or load two variables."""
    return list(instruction.argument) if isinstance(instruction.argument, tuple) else [instruction.argument]


def _stored(instruction: Instruction) -> list[str]:
    if not instruction.kind.startswith(_STORES):
        return []
    return _names(instruction)[:1] if "LOAD" in instruction.kind else _names(instruction)


def _returns(instruction: Instruction) -> bool:
    return instruction.kind.startswith("RETURN_") and instruction.kind != "RETURN_GENERATOR"


def _is_target(instruction: Instruction) -> bool:
    return instruction.kind.startswith((*_STORES, "UNPACK_", "SWAP"))


class Code:
    """What one function's bytecode says of its calls. Each is given by its `index`."""

    def __init__(self, code: CodeType) -> None:
        listing = Listing(code)
        self.index, self._instructions = listing.index, listing.instructions
        self._jumps = [one for one in self._instructions if "JUMP" in one.kind]
        #: The dotted names that it loads, each with its line.
        self._loads: list[tuple[int, str]] = []
        #: The variables that each line loads.
        self._named: defaultdict[int, set[str]] = defaultdict(set)
        #: The dotted names that each instruction assigns.
        self._assigned = [_stored(one) for one in self._instructions]
        dotted = ""
        for instruction in self._instructions:
            at, kind, argument, line, *_ = instruction
            if kind.startswith(_ATTRIBUTES):
                self._loads[len(self._loads) - bool(dotted) :] = [(line, dotted := f"{dotted}.{argument}")]
            elif kind.startswith(_VARIABLES) or kind == "STORE_FAST_LOAD_FAST":
                self._named[line].update(_names(instruction))
                self._loads.append((line, dotted := _names(instruction)[-1]))
            elif kind != "PUSH_NULL":
                self._assigned[at] += [f"{dotted}.{argument}"] * (kind == "STORE_ATTR" and dotted[:1].isidentifier())
                dotted = ""
        self._fors = [self._read_for(one) for one in self._instructions if one.kind == "FOR_ITER"]
        self._shadowed = self._find_shadowed()
        self._whiles = self._find_whiles()
        self.call = functools.cache(self._call)
        self.branches = functools.cache(self._branches)
        self.variables = functools.cache(self._variables)
        self.around = functools.cache(self._around)
        self.repeats_around = functools.cache(self._repeats_around)
        self.can_pass = functools.cache(self._can_pass)
        self.can_break = functools.cache(self._can_break)

    def _read_for(self, head: Instruction) -> _For:
        rest = self._instructions[head.at + 1 : head.argument]
        prefix = list(takewhile(lambda one: _is_target(one) or one.line <= head.line, rest))
        targets = tuple(name for one in prefix for name in self._assigned[one.at])
        return _For(head.at, head.argument, targets, head.at + 1 + len(prefix))

    def _find_shadowed(self) -> set[tuple[int, str]]:
        """Lines, each with a name that is a comprehension's own there. From 3.12 on, its code is the function's."""
        found = set()
        for hiding in (one for one in self._instructions if one.kind == "LOAD_FAST_AND_CLEAR"):
            end = next((loop.end for loop in self._fors if loop.start > hiding.at), hiding.at + 1)
            found |= {(one.line, hiding.argument) for one in self._instructions[hiding.at : end]}
        return found

    def _variables(self, at: int) -> list[str | None]:
        """For each `for` around `at`, the first of its variables that still tells the iteration there."""
        spans: list[_For | Repeat] = [*self.around(at), *self._whiles_around(at)]
        found = []
        for loop in self.around(at):
            # An inner loop comes back to the call after all of its own body.
            before = self._instructions[loop.body : max([at, *(one.end for one in spans if one.start > loop.start)])]
            lost = {name for one in before for name in self._assigned[one.at] if self._replaces(one.line, name)}
            found.append(next((name for name in loop.targets if name not in lost), None))
        return found

    def _replaces(self, line: int, name: str) -> bool:
        """Whether a line that assigns `name` gives it a value that has nothing to do with the one before."""
        return name not in self._named[line] and (line, name) not in self._shadowed

    def _around(self, at: int) -> list[_For]:
        return [one for one in self._fors if one.start < at < one.end]

    def _find_whiles(self) -> list[Repeat]:
        #: By its line, each copy of a statement. A `finally` has several.
        copies: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        heads = {loop.start for loop in self._fors}
        for jump in self._jumps:
            if jump.argument < jump.at and jump.argument not in heads and not self._is_await(jump):
                start, body = jump.argument, self._instructions[jump.argument : jump.at + 1]
                spans = copies[min(filter(None, (one.line for one in body)), default=0)]
                if spans and start <= spans[-1][1]:
                    start = min(start, spans.pop()[0])
                spans.append((start, jump.at))
        found = []
        for line, spans in copies.items():
            for start, end in spans:
                stores = {name for names in self._assigned[start : end + 1] for name in names}
                found.append(Repeat(start, end, "while", tuple(sorted(stores & self._named[line]))))
        return found

    def _is_await(self, jump: Instruction) -> bool:
        target: Instruction = self._instructions[jump.argument]
        return target.kind == "SEND"

    def _whiles_around(self, at: int) -> list[Repeat]:
        return [one for one in self._whiles if one.start <= at < one.end and not self._has_left(one, at)]

    def _repeats_around(self, at: int) -> list[Repeat]:
        """The statements whose iterations only visits count, outermost first."""
        unread = [loop for loop, name in zip(self.around(at), self.variables(at), strict=True) if name is None]
        repeats = [*self._whiles_around(at), *(Repeat(loop.start, loop.end, "for", ()) for loop in unread)]
        return sorted(repeats, key=lambda one: (one.start, -one.end))

    def _has_left(self, repeat: Repeat, at: int) -> bool:
        """Whether `at` follows a `while` that only a handler breaks off, which puts it among that handler's code."""
        if not self._instructions[at].is_aside or self._instructions[repeat.start].is_aside:
            return False
        rest = takewhile(lambda one: one.is_aside, self._instructions[at:])
        targets = (self._instructions[one.argument] for one in rest if "JUMP" in one.kind)
        return not any(repeat.start <= target.at <= repeat.end and not target.is_aside for target in targets)

    def _targets(self, start: int, end: int) -> list[int]:
        return [one.argument for one in self._jumps if start <= one.at < end]

    def _can_break(self, loop: _For) -> bool:
        leaves = any(not loop.start <= target < loop.end for target in self._targets(loop.start, loop.end))
        return leaves or any(map(_returns, self._instructions[loop.start : loop.end]))

    def _can_pass(self, repeat: Repeat, at: int) -> bool:
        """Whether an iteration of `repeat` can end without coming to `at`, or with an inner loop cut short."""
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
        """Whether the code after `since` can lead past `at`, and whether the call's iterations can end early."""
        around = self.around(at)
        passes, leaves = self._instructions[at].is_aside, self._instructions[at].is_guarded
        for loop in around:
            line = self._instructions[loop.start].line
            leaves |= next((name for other, name in self._loads if other == line), "") != "range"
            leaves |= self.can_break(loop)
        for one in self._instructions:
            target = one.argument if "JUMP" in one.kind else -1
            continues = any(loop.start == target for loop in around)
            if since < one.at < at:
                passes |= _returns(one) or target > at or continues
            # The jump back of a `while` statement.
            leaves |= one.at > at >= target >= 0 and not continues
        return passes, leaves


read = functools.lru_cache(256)(Code)
