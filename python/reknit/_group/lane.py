"""The package's own collectives in a round. They may start inside a micro-batch, and skip a `Group`'s checks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from reknit import _native
from reknit._errors import StepAborted
from reknit._group.group import Group

#: A collective with its arguments, and one that has been started.
Call: TypeAlias = _native.Call
Started: TypeAlias = _native.Handle

_SUM, _GATHER = _native.Operation("all_reduce"), _native.Operation("all_gather")


def sum_in_place(x: Any) -> Call:
    return Call(_SUM, [], [x])


def sum_in_place_tracked(x: Any) -> tuple[Call, Callable[[], list[tuple[int, int]]]]:
    """`sum_in_place`, and a function that gives the byte ranges that hold the sum once the call has ended in any way.

    All other bytes still hold this member's term. On a GPU neither is known, and there are no ranges.
    """
    call = sum_in_place(x)
    call.track()
    return call, call.finished_bytes


def sum_in_order(runs: Sequence[range], terms: Sequence[Any], out: Any) -> Call:
    """A sum whose bits do not depend on the members. `terms` are the sums of the blocks of each of `runs` in turn."""
    return Call(_native.Operation("sum_in_order", runs=[(run.start, run.stop) for run in runs]), terms, [out])


class Lane:
    """All members, with an order of calls that is separate from that of the program's groups."""

    def __init__(self, native: _native.Group) -> None:
        self._native = native
        #: The same lane, for calls outside a round.
        self.group = Group(native)

    def start(self, call: Call) -> Started:
        return self._native.start(call)

    def perform(self, call: Call) -> None:
        self._native.perform(call)

    def all_gather(self, x: Any) -> list[Any]:
        reply = self._native.perform(Call(_GATHER, [x]))
        if reply is None:
            raise StepAborted("this worker was dropped from the job")
        return reply[0]

    def share(self, note: bytes) -> list[tuple[str, bytes]]:
        """Every member's name and note."""
        return self._native.share(note)

    def blames_newcomers(self, kinds: list[int], mismatch: str) -> bool:
        """Whether only members that have just joined differ in `kinds`, which has one for each. It raises on those."""
        return self._native.blames_newcomers(kinds, mismatch)
