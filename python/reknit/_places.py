"""Where in the program a loop, a map or a save is called from.

A site is the call path, such as `for epoch=3: train#1 > job.steps#0`. Each call is named by what it calls, and by how
many such calls come before it in its function, so lines may be added and files moved. All of it is read from the code
objects, since the files may be edited while the job runs.
"""

import dis
import functools
import inspect
import numbers
import sys
import warnings
import zlib
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from reknit._errors import UsageError

_LONGEST = 250
_VARIABLES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_UNSURE = (
    "a round of `for {0}` can pass without a loop or a map, so a joiner or a resumed job may mistake it; "
    "write `for number, {0} in enumerate(...)`, or give each round's loops a name="
)
_warned: dict[Any, Any] = {}


class Site(NamedTuple):
    name: str
    #: The name without the rounds of the `for` statements.
    path: str
    #: Names those rounds. It begins with the name of each round that is around them.
    round: str = ""
    #: Whether a branch can lead past the call.
    is_in_branch: bool = True
    #: Whether none can, and none leaves those `for` statements early either.
    is_exhaustive: bool = False
    is_named: bool = False

    def named(self, name: object) -> "Site":
        if not isinstance(name, str) or not name:
            raise UsageError(f"name must be a string that is not empty, not {name!r}")
        return self._replace(name=_short(name), path=_short(name), is_named=True)


class _For(NamedTuple):
    start: int
    end: int
    #: The first of its variables that its body does not assign too.
    variable: str | None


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
        self.fors: list[_For] = []
        dotted = ""
        for number, instruction in enumerate(instructions):
            kind, line = instruction.opname, self._lines.get(instruction.offset, 0)
            if kind.startswith(_ATTRIBUTES):
                self._loads[len(self._loads) - bool(dotted) :] = [(line, dotted := f"{dotted}.{instruction.argval}")]
            elif kind.startswith(_VARIABLES) or kind == "STORE_FAST_LOAD_FAST":
                self._loads.append((line, dotted := _names(instruction)[-1]))
            elif kind not in ("EXTENDED_ARG", "PUSH_NULL"):
                dotted = ""
            if kind == "FOR_ITER":
                body = list(takewhile(lambda one, end=instruction.argval: one.offset < end, instructions[number + 1 :]))  # type: ignore[misc]
                stores = [name for one in body for name in _stored(one)]
                targets = [name for one in takewhile(_is_target, body) for name in _stored(one)]
                variable = next((name for name in targets if stores.count(name) == 1), None)
                self.fors.append(_For(instruction.offset, instruction.argval, variable))
        self.call = functools.cache(self._call)
        self.branches = functools.cache(self._branches)

    def around(self, offset: int) -> list[_For]:
        return [one for one in self.fors if one.start < offset < one.end]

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


_read = functools.lru_cache(256)(_Code)


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{zlib.crc32(text.encode()):08x} ... {text[-_LONGEST:]}"


class Places:
    """One job's sites. A path begins at the function that has joined, as workers start differently."""

    def __init__(self) -> None:
        self._roots = {(id(frame), frame.f_code): frame.f_lasti for frame in _outward(sys._getframe())}
        #: For each variable that is counted: the rounds around it, its last value, and how often that has changed.
        self._values: dict[tuple[str, int, str], tuple[str, Any, int]] = {}

    def site(self, frame: FrameType, callee: str, warns: bool = False) -> Site:
        """The site of `frame`'s call of `callee`."""
        calls: list[tuple[FrameType, str]] = []
        for caller in _outward(frame):
            calls.append((caller, callee))
            callee = caller.f_code.co_name
            if callee == "<module>" or (id(caller), caller.f_code) in self._roots:
                break
        name = path = rounds = ""
        passes = leaves = False
        #: The variables that have just been counted, while no branch inside their rounds has been found.
        counted: list[str] = []
        for caller, callee in reversed(calls):
            code, offset = _read(caller.f_code), caller.f_lasti
            since = self._roots.get((id(caller), caller.f_code), -1)
            is_in_branch, ends_early = code.branches(offset, since)
            unsure = counted if is_in_branch else []
            for loop in code.around(offset):
                if loop.variable is not None:
                    value, is_counted = self._value(caller, (path, loop.start, loop.variable), name)
                    counted = counted + [loop.variable] * is_counted
                    unsure = unsure + [loop.variable] * (is_counted and code.branches(offset, loop.start)[0])
                    name += f"for {loop.variable}{value}: "
                    rounds += f"{zlib.crc32(f'{name}{loop.start}'.encode()):08x};"
            if unsure and warns:
                warnings.warn_explicit(
                    _UNSURE.format(unsure[0]), UserWarning, caller.f_code.co_filename, caller.f_lineno, registry=_warned
                )
            call = code.call(offset, callee)
            name, path = f"{name}{call} > ", f"{path}{call} > "
            passes, leaves = passes or is_in_branch, leaves or ends_early
        return Site(_short(name[:-3]), _short(path[:-3]), rounds, passes, not passes and not leaves)

    def _value(self, frame: FrameType, key: tuple[str, int, str], around: str) -> tuple[str, bool]:
        """What tells a variable's rounds apart, and whether that is a count which has just gone up.

        Only whole numbers and names are the same on every worker. Other values are counted as calls see them change.
        """
        value = frame.f_locals.get(key[2])
        if isinstance(value, numbers.Integral):
            return f"={int(value)}", False
        if isinstance(value, str):
            return f"={value.rstrip('/').rpartition('/')[2]!r}", False
        then, last, count = self._values.get(key, (None, None, 0))
        is_same = then == around and (value is last or (type(value) is type(last) is float and value == last))
        count = 0 if then != around else count + (not is_same)
        self._values[key] = around, value, count
        return f"#{count}", not is_same

    def iterated(self, made: Site, frame: FrameType) -> Site:
        """The site of a loop that `frame` iterates over. Wrappers such as progress bars do not count."""
        for caller in _outward(frame):
            code = caller.f_code
            if not code.co_flags & inspect.CO_GENERATOR and code.co_name not in ("__iter__", "__next__"):
                break
        here = self.site(caller, "steps")
        if here.name == made.name:
            return here
        return Site(
            f"{here.name} over {made.name}",
            f"{here.path} over {made.path}",
            max(here.round, made.round, key=len),
            here.is_in_branch or made.is_in_branch,
            here.is_exhaustive and made.is_exhaustive,
        )
