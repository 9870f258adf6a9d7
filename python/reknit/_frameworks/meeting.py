"""The one collective by which the members of a framework's job agree on anything outside a step."""

from enum import IntEnum

from reknit._errors import StepAborted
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


def meet(membership: Membership, purpose: Purpose, note: bytes = b"") -> list[bytes | None] | None:
    """Each member's note in the order of the ranks, with None for one that has come for another purpose.

    A meeting to agree is repeated until all are there for that. A non-member gets None, or `Dropped` inside a loop.
    """
    while True:
        try:
            notes = membership.lane.share(bytes([purpose]) + note)
        except StepAborted:
            if position.in_loop:
                raise Dropped from None
            return None
        own = [data[1:] if data[0] == purpose else None for _, data in notes]
        if purpose != Purpose.AGREE or None not in own:
            return own
