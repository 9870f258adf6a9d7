"""The one collective by which the members of a framework's job agree on anything outside a step."""

import sys
import traceback
from enum import IntEnum
from itertools import islice

from reknit._errors import StepAborted
from reknit._frameworks.counters import LIBRARIES
from reknit._round.membership import Membership
from reknit._round.position import position


class Dropped(BaseException):
    """This worker was dropped between two steps. It gives up what it was doing, and joins again at the next one."""


class Purpose(IntEnum):
    #: All members come here.
    AGREE = 0
    #: A program may do these on some members only, as with `if is_main: trainer.save_model()`.
    SAVE = 1
    ASK = 2
    WAIT = 3
    EVALUATE = 4


def _share(membership: Membership, own: bytes) -> list[bytes] | None:
    try:
        return [data for _, data in membership.lane.share(own)]
    except StepAborted:
        if position.in_loop:
            raise Dropped from None
        return None


def meet(membership: Membership, purpose: Purpose, note: bytes = b"") -> list[bytes | None] | None:
    """Each member's note in the order of the ranks, with None for one that has come for another purpose.

    A meeting to agree is repeated until all are there for that. A non-member gets None, or `Dropped` inside a loop.
    """
    while (notes := _share(membership, bytes([purpose]) + note)) is not None:
        own = [data[1:] if data[0] == purpose else None for data in notes]
        if purpose != Purpose.AGREE or None not in own:
            return own
    return None


def _lines_of_program() -> list[int]:
    """The three innermost calls that the program itself has made."""
    frames = traceback.walk_stack(sys._getframe())
    own = (line for frame, line in frames if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES)
    return list(islice(own, 3))


def all_evaluate(membership: Membership, digest: int) -> bool:
    """Whether this evaluation is every member's. One under `if is_main` is not, and the others wait for its end."""
    own = bytes([Purpose.EVALUATE]) + repr((digest, _lines_of_program())).encode()
    while (notes := _share(membership, own)) is not None and set(notes) != {own}:
        if any(data[0] == Purpose.AGREE for data in notes) or (notes[-1][0] == own[0] and notes[-1] != own):
            return False
    return True
