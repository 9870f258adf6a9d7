"""Where in the program a loop, a map or a save is called from.

A site is the call path, such as `for epoch=3: train#1 > job.steps#0`. Each call is named by what it calls, and by how
many such calls come before it in its function, so lines may be added and files moved. All of it is read from the code
objects, since the files may be edited while the job runs.
"""

import functools
import inspect
import numbers
import os
import sys
import warnings
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from reknit._errors import UsageError
from reknit._round.bytecode import Code, Repeat, read

_LONGEST = 250
_UNSURE = (
    "a round of `{}` can pass without this call or end early, so a joiner or a resumed job may mistake it; "
    "{}give each round's loops a name="
)
_warned: dict[Any, Any] = {}


class Site(NamedTuple):
    name: str
    #: The name without the iterations of the `for` statements.
    path: str
    #: Names those iterations. It begins with the name of each iteration that is around them.
    round: str = ""
    #: Whether a branch can lead past the call.
    is_in_branch: bool = True
    #: Whether no branch can lead past the call or leave those `for` statements early.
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


def iterating_frame(frame: FrameType) -> FrameType:
    """The frame whose `for` has led to `frame`. Generators and wrappers such as progress bars do not count."""
    while (outer := frame.f_back) is not None:
        code = frame.f_code
        if not code.co_flags & inspect.CO_GENERATOR and code.co_name not in ("__iter__", "__next__"):
            break
        frame = outer
    return frame


def _warn(frame: FrameType, statement: str, cure: str) -> None:
    text = _UNSURE.format(statement, cure)
    warnings.warn_explicit(text, UserWarning, frame.f_code.co_filename, frame.f_lineno, registry=_warned)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{zlib.crc32(text.encode()):08x} ... {text[-_LONGEST:]}"


def _value_of(frame: FrameType, dotted: str) -> Any:
    first, *attributes = dotted.split(".")
    value = frame.f_locals.get(first, frame.f_globals.get(first))
    return functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, value)


class _Call(NamedTuple):
    """One call of a path."""

    frame: FrameType
    code: Code
    at: int
    name: str
    is_in_branch: bool
    ends_early: bool


def _counters(calls: list[_Call], warns: bool) -> str:
    """What tells apart the iterations that no `for` variable does.

    Visits count them, as long as each has the same number of visits. If not, the whole numbers in each condition must.
    """
    repeats: list[tuple[FrameType, Repeat]] = []
    #: How many of them, from the outermost, may have uneven iterations.
    uneven = 0
    for frame, code, at, _, is_in_branch, _ in calls:
        if is_in_branch or any(map(code.can_break, code.around(at))):
            uneven = len(repeats)
        for repeat in code.repeats_around(at):
            uneven = len(repeats) if repeat.statement == "while" else uneven
            repeats.append((frame, repeat))
            uneven = len(repeats) if code.can_pass(repeat, at) else uneven
    text = ""
    for number, (frame, repeat) in enumerate(repeats if uneven else []):
        values = {variable: _value_of(frame, variable) for variable in repeat.variables}
        counters = [f"{key}={int(value)}" for key, value in values.items() if isinstance(value, numbers.Integral)]
        text = f"while {', '.join(counters)}: {text}" if counters else text
        if not counters and warns and number < uneven:
            _warn(frame, repeat.statement, "")
    return text


class Places:
    """One job's sites. A call path begins at the function that called `join`, since workers start differently."""

    def __init__(self) -> None:
        self._roots = {(id(frame), frame.f_code): frame.f_lasti for frame in _outward(sys._getframe())}
        #: For each variable that is counted: the iterations around it, its last value, and how often that has changed.
        self._values: dict[tuple[str, int, str], tuple[str, Any, int]] = {}
        #: For each variable, the iterations around it and a last component: the paths that have ended in that.
        self._paths: dict[tuple[str, str, str], dict[str, int]] = {}

    def _calls(self, frame: FrameType, callee: str) -> list[_Call]:
        """The calls that have led to `frame`'s call of `callee`, outermost first."""
        calls = []
        for caller in _outward(frame):
            code, joined = read(caller.f_code), self._roots.get((id(caller), caller.f_code))
            at, since = code.index(caller.f_lasti), -1 if joined is None else code.index(joined)
            calls.append(_Call(caller, code, at, code.call(at, callee), *code.branches(at, since)))
            callee = caller.f_code.co_name
            if callee == "<module>" or joined is not None:
                break
        return calls[::-1]

    def site(self, frame: FrameType, callee: str, warns: bool = False) -> Site:
        """The site of `frame`'s call of `callee`."""
        calls, name, path, rounds = self._calls(frame, callee), "", "", ""
        #: The variables whose iterations are only counted, so that a branch inside them makes the count unsure.
        counted: list[str] = []
        for caller, code, at, call, is_in_branch, _ in calls:
            for outer in counted if is_in_branch and warns else []:
                _warn(caller, f"for {outer}", "use enumerate, or ")
            for loop, variable in zip(code.around(at), code.variables(at), strict=True):
                if variable is not None:
                    value, is_counted = self._value(caller, (path, loop.start, variable), name)
                    counted += [variable] * is_counted
                    if is_counted and warns and code.branches(at, loop.start)[0]:
                        _warn(caller, f"for {variable}", "use enumerate, or ")
                    name += f"for {variable}{value}: "
                    rounds += f"{zlib.crc32(f'{name}{loop.start}'.encode()):08x};"
            name, path = f"{name}{call} > ", f"{path}{call} > "
        name, passes = _counters(calls, warns) + name, any(call.is_in_branch for call in calls)
        is_exhaustive = not passes and not any(call.ends_early for call in calls)
        return Site(_short(name[:-3]), _short(path[:-3]), rounds, passes, is_exhaustive)

    def _value(self, frame: FrameType, key: tuple[str, int, str], around: str) -> tuple[str, bool]:
        """What tells a variable's iterations apart, and whether that is a count which has just gone up.

        Only whole numbers and names are the same on every worker. Other values are counted as calls see them change.
        """
        value = _value_of(frame, key[2])
        if isinstance(value, numbers.Integral):
            return f"={int(value)}", False
        if isinstance(value, str | os.PathLike):
            whole = os.fsdecode(value)
            last = whole.rstrip("/").rpartition("/")[2]
            seen = self._paths.setdefault((f"{key[0]}{key[1]}", around, last), {})
            is_new, number = whole not in seen, seen.setdefault(whole, len(seen))
            return (f"={last!r}#{number}", is_new) if number else (f"={last!r}", False)
        then, before, count = self._values.get(key, (None, None, 0))
        is_same = then == around and (value is before or (type(value) is type(before) is float and value == before))
        count = 0 if then != around else count + (not is_same)
        self._values[key] = around, value, count
        return f"#{count}", not is_same

    def iterated(self, made: Site, frame: FrameType) -> Site:
        """The site of a loop that was `made` at one place, and that `frame` iterates over."""
        here = self.site(iterating_frame(frame), "steps")
        if here.name == made.name:
            return here
        return Site(
            f"{here.name} over {made.name}",
            f"{here.path} over {made.path}",
            max(here.round, made.round, key=len),
            here.is_in_branch or made.is_in_branch,
            here.is_exhaustive and made.is_exhaustive,
        )
