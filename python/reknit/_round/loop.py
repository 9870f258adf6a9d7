"""One of the job's loops: its rounds, one after the other."""

from typing import TypeAlias

from reknit import _native
from reknit._errors import UsageError
from reknit._replica import Abreast
from reknit._round.attempt import Attempt, Wording
from reknit._round.iteration import close_abandoned
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._round.position import position

#: What all workers must agree on in a loop. It is made of numbers and of further requirements, both by name.
LoopSettings: TypeAlias = _native.Loop


class RoundLoop:
    """Making one opens the loop. `state` is passed on to the native module, which saves and loads it.

    In lockstep each member makes this many `passes` in a round. Otherwise that is 0.
    """

    def __init__(
        self, membership: Membership, settings: LoopSettings, site: Site, state: object, wording: Wording, passes: int
    ) -> None:
        close_abandoned()
        membership.check_no_step_forgotten()
        self._membership, self._state, self._wording, self._passes = membership, state, wording, passes
        self._native = membership.rounds(settings, site)
        self._latest: Attempt | None = None
        self._number = 0
        position.move("")

    @property
    def latest(self) -> Attempt | None:
        return self._latest

    @property
    def number(self) -> int:
        """The loop's number in the job, once a round has begun."""
        return self._number

    def begin(self, fingerprint: str, abreast: Abreast, has_state: bool) -> Attempt | None:
        """The next round, or the same one again after an abort; None at the end. Workers join and leave here."""
        if (native := self._native.begin(self._state, fingerprint, abreast.width, self._passes > 0)) is None:
            return None
        earlier, self._number = self._latest, native.loop_number
        self._latest = Attempt(native, self._wording, abreast, self._passes, has_state)
        if earlier is not None and earlier.owes_skip and earlier.index == native.index:
            self._latest.skip()
        position.move(f"step {native.index} of loop {self._number}")
        return self._latest

    def audit_if_last(self, attempt: Attempt) -> None:
        """For a loop whose last round is known only when the members have agreed on its data."""
        self._native.audit_if_last(attempt.feed, self._state)

    def end_attempt(self) -> None:
        """The program has finished with the latest attempt. It must have committed, unless something has aborted it."""
        if self._latest is not None and self._latest.is_open:
            is_forgotten = self._latest.is_forgotten()
            self._latest.abandon()
            if is_forgotten:
                raise UsageError(self._wording.forgotten)

    def close(self, broke_off: bool) -> None:
        """`broke_off` says that the program has chosen to leave the loop, and that no exception has ended it."""
        position.move(None)
        if not self._membership.is_open():
            return
        if (attempt := self._latest) is not None:
            # A break before any work loses none.
            if attempt.is_forgotten() and attempt.has_begun_batches:
                self._membership.note_forgotten_step(self._wording.forgotten, broke_off)
            attempt.abandon()
            self._native.rescue(self._state, not attempt.has_committed, broke_off)
        self._membership.note_missed_loop()
        self._native.close()
