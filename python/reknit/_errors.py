"""What Reknit raises, and its warnings."""

import operator
import sys
import warnings
from typing import Any

#: The modules whose frames a warning passes over: Reknit's, and that of `torch.no_grad` as a decorator.
_OWN_MODULES = ("reknit._", "torch.utils._contextlib")


class Error(RuntimeError):
    """The base of all of Reknit's errors."""


class MismatchError(Error):
    """The members' calls do not fit together. All of them get this, and the group stays usable."""


class StepAborted(Error):
    """A collective in a step was broken off, because a member was lost. `with step:` swallows it."""


class MemberLost(Error):
    """A member that the call cannot do without, such as the source of a broadcast, is gone."""


class UsageError(Error, ValueError, TypeError):
    """An argument or a setting is wrong, or calls were made in the wrong order."""


class Unusable(MismatchError, UsageError):
    """What the member gets whose own arguments made a collective fail on all of them."""


class Released(SystemExit):
    """This worker was drained, or is not needed. It exits with status 0, without running the code after its loop."""

    def __init__(self, reason: str) -> None:
        super().__init__(0)
        self.reason = reason


def listed(names: list[str]) -> str:
    """The first few of the names, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def checked_count(name: str, value: Any) -> int:
    """The argument `name` as a whole number that fits in 64 bits."""
    try:
        count = operator.index(value)
    except TypeError:
        count = -1
    if not 0 <= count < 2**64:
        raise UsageError(f"{name} must be a whole number of 0 or more, not {value!r}")
    return count


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else checked_count(name, value)


def warn_caller(text: str) -> None:
    """Warns at the program's line that has called into Reknit."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


for _public in (Error, MismatchError, StepAborted, MemberLost, UsageError):
    _public.__module__ = "reknit"
