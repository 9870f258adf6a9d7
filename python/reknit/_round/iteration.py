"""Telling a loop that an exception has ended, as in a notebook's cell, from one that is running or was broken off."""

import dis
import sys
import threading
import weakref
from collections.abc import Generator
from types import CodeType, FrameType
from typing import Any

from reknit._round.places import iterating_frame

#: The instructions with which `break` and `return` drop the iterator of a `for` statement.
_EXITS = ("POP_TOP", "POP_ITER", "RETURN_")


class Iteration:
    """One iteration over a `Loop`. A traceback or a variable may keep it open long after its `for` has ended."""

    _steps: "weakref.ref[Generator[Any, None, None]]"

    def __init__(self) -> None:
        #: The frame that took the latest step: its id, since a reference would keep its variables alive, and its code.
        self._caller: tuple[int, CodeType] | None = None
        self._thread = threading.current_thread()
        #: Whether `close_abandoned` has ended it.
        self.was_closed = False

    def watch(self, steps: Generator[Any, None, None]) -> None:
        """`steps` is the generator that `close_abandoned` may close."""
        self._steps = weakref.ref(steps)

    def note_caller(self) -> None:
        """The generator calls this before it yields a step."""
        frame = iterating_frame(sys._getframe(1))
        if self._caller is None:
            _open.add(self)
        self._caller = id(frame), frame.f_code
        self._thread = threading.current_thread()

    def ends_by_break(self) -> bool:
        """Whether `break` or `return` is closing the loop. Python tells a generator nothing of why it is closed."""
        frame = iterating_frame(sys._getframe(1))
        if self.was_closed or (id(frame), frame.f_code) != self._caller:
            return False
        return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_EXITS)

    def _is_abandoned(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and (id(frame), frame.f_code) != self._caller:
            frame = frame.f_back
        return frame is None and self._thread is threading.current_thread()


_open: "weakref.WeakSet[Iteration]" = weakref.WeakSet()


def close_abandoned() -> None:
    """Ends the loops whose callers have returned or raised."""
    for loop in list(_open):
        steps: Any = loop._steps()
        if steps is not None and steps.gi_frame is not None and not steps.gi_running and loop._is_abandoned():
            loop.was_closed = True
            steps.close()
