"""What Reknit raises."""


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


for _public in (Error, MismatchError, StepAborted, MemberLost, UsageError):
    _public.__module__ = "reknit"
