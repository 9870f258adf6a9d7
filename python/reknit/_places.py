"""Where in the program a loop, a map or a save is called from.

A site is the call path, such as `for epoch=3: train#1 > job.steps#0`. Each call is named by what it calls, and by how
many such calls come before it in its function, so lines may be added and files moved. All of it is read from the code
objects, since the files may be edited while the job runs.
"""

import inspect
import numbers
import sys
import warnings
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from reknit._bytecode import read
from reknit._errors import UsageError

_LONGEST = 250
_UNSURE = (
    "a round of `{}` can pass without this call, so a joiner or a resumed job may mistake it; "
    "{}give each round's loops a name="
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


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _warn(frame: FrameType, statement: str, cure: str) -> None:
    text = _UNSURE.format(statement, cure)
    warnings.warn_explicit(text, UserWarning, frame.f_code.co_filename, frame.f_lineno, registry=_warned)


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
        #: The statements whose rounds are only counted, so that a branch inside them makes the count unsure.
        counted: list[str] = []
        #: The `while` statements around the call, and whether anything inside them can pass it by.
        whiles: list[tuple[FrameType, list[str]]] = []
        is_optional = False
        for caller, callee in reversed(calls):
            code, joined = read(caller.f_code), self._roots.get((id(caller), caller.f_code))
            at = code.index(caller.f_lasti)
            is_in_branch, ends_early = code.branches(at, -1 if joined is None else code.index(joined))
            for variable in counted if is_in_branch and warns else []:
                _warn(caller, f"for {variable}", "use enumerate, or ")
            is_optional |= bool(whiles) and (is_in_branch or any(code.can_break(one) for one in code.around(at)))
            for repeat in code.whiles_around(at):
                whiles.append((caller, repeat.variables))
                is_optional |= code.can_pass(repeat, at)
            for loop in code.around(at):
                if loop.variable is not None:
                    value, is_counted = self._value(caller, (path, loop.start, loop.variable), name)
                    counted += [loop.variable] * is_counted
                    if is_counted and warns and code.branches(at, loop.start)[0]:
                        _warn(caller, f"for {loop.variable}", "use enumerate, or ")
                    name += f"for {loop.variable}{value}: "
                    rounds += f"{zlib.crc32(f'{name}{loop.start}'.encode()):08x};"
            call = code.call(at, callee)
            name, path = f"{name}{call} > ", f"{path}{call} > "
            passes, leaves = passes or is_in_branch, leaves or ends_early
        # Visits count the rounds of a `while`, unless it has rounds without one. Then its condition's counters must.
        for caller, variables in whiles if is_optional else []:
            values = {variable: caller.f_locals.get(variable) for variable in variables}
            counters = [f"{key}={int(value)}" for key, value in values.items() if isinstance(value, numbers.Integral)]
            name = f"while {', '.join(counters)}: {name}" if counters else name
            if not counters and warns:
                _warn(caller, "while", "")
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
