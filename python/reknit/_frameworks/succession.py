"""Giving a new main member what start hooks make only on that one, such as a log file or a progress bar."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from reknit._frameworks.member import Member
from reknit._frameworks.parts import Part

_PART = "main member"


def by_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Each under a name that it has on every worker."""
    counts, named = Counter[str](), {}
    for callback in callbacks:
        counts[name := type(callback).__qualname__] += 1
        named[f"{name}#{counts[name]}"] = callback
    return named


def _attributes_of(owner: Any) -> list[str]:
    return [key for key, value in getattr(owner, "__dict__", {}).items() if value is not None]


class Succession:
    """Make it when the start hooks have run."""

    def __init__(self, member: Member, owners: dict[str, Any], start: Callable[[Any, bool], None]) -> None:
        """`start` is given each of the `owners` on a new main member, and whether it lacks what the last one's had."""
        self._member, self._owners, self._start, self._was_main = member, owners, start, member.is_main
        self._attributes = {name: _attributes_of(owner) for name, owner in owners.items()} if member.is_main else {}
        member.handover.add(_PART, Part(lambda: self._attributes, lambda _: None), is_saved=False)

    def follow(self) -> None:
        """Call it whenever this worker may have become the main member."""
        handover = self._member.handover
        if self._was_main or not self._member.membership.is_main:
            return
        self._was_main, before = True, handover.snapshot(only_saved=False)
        with self._member.apart():
            for name, owner in self._owners.items():
                self._start(owner, not set(handover.of_main(_PART, name) or ()).issubset(_attributes_of(owner)))
        # The hooks may have started counts afresh.
        handover.restore(before)
