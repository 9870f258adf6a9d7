"""One of the job's loops: its rounds, one after the other."""

import sys
from functools import partial
from typing import TypeAlias

from reknit import _native
from reknit._errors import UsageError
from reknit._group.group import set_pass
from reknit._profiling import span
from reknit._replica import Abreast
from reknit._round.attempt import Attempt, Wording
from reknit._round.iteration import close_abandoned
from reknit._round.kept import Remains
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._round.position import position
from reknit._round.warm_up import Cue, WarmUpRound, as_if_admitted

#: What all workers must agree on in a loop. It is made of numbers and of further requirements, both by name.
LoopSettings: TypeAlias = _native.Loop
#: How often a joiner runs a step by itself, if it stays slower than the members.
_MOST_WARM_UPS = 3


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
        #: While this worker warms up: the step that it runs, and how often it has.
        self.cue: Cue | None = None
        self._warm_ups = 0
        position.move("")

    @property
    def latest(self) -> Attempt | None:
        return self._latest

    @property
    def number(self) -> int:
        """The loop's number in the job, once a round has begun."""
        return self._number

    @property
    def cursors(self) -> _native.Rounds:
        """Where the loop's data stands, for a warm-up."""
        return self._native

    def prepare(self, fingerprint: str) -> None:
        """If this worker is a candidate in the job's loop, it gets a rough copy of the state while the job goes on."""
        with span("prepare_to_join"):
            prepared = self._native.prepare(self._state, fingerprint)
        if prepared is not None:
            self._membership.is_cold, (self._number, cue) = False, prepared
            self.cue = Cue.decode(cue) if self._native.all_ranks_agree(bool(cue) and not self._passes) else None

    def _warm_up(self, cue: Cue, abreast: Abreast, has_state: bool) -> Attempt | None:
        """None once this worker can keep pace, or has tried often enough."""
        if self._latest is not None:
            pace = self._latest.pace
            if (
                self._native.all_ranks_agree(pace is None or cue.is_matched_by(pace))
                or self._warm_ups == _MOST_WARM_UPS
            ):
                self._end_warm_up()
                return None
        native = WarmUpRound(cue.step, self._membership.replica.size > 1)
        self._latest, self._warm_ups = Attempt(native, self._wording, abreast, 0, has_state), self._warm_ups + 1
        set_pass(partial(as_if_admitted, self._membership.worker))
        return self._latest

    def _end_warm_up(self) -> None:
        self.cue = self._latest = None
        set_pass(None)

    def begin(self, fingerprint: str, abreast: Abreast, has_state: bool, may_keep: bool) -> Attempt | None:
        """The next round, or the same one again after an abort; None at the end. Workers join and leave here."""
        if self.cue is not None and (attempt := self._warm_up(self.cue, abreast, has_state)) is not None:
            return attempt
        earlier, kept = self._latest, None
        if earlier is not None and not earlier.has_committed:
            self._native.set_remains(earlier.remains if may_keep else max(earlier.remains, Remains.LOST))
            kept = earlier.kept
        with span("begin"):
            native = self._native.begin(self._state, fingerprint, abreast.width, self._passes > 0)
        if native is None:
            return None
        self._number = native.loop_number
        self._latest = Attempt(native, self._wording, abreast, self._passes, has_state, kept)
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
        if self.cue is not None:
            if self._latest is not None:
                self._latest.abandon()
            self._end_warm_up()
            print(
                "reknit: the program has left its loop in a warm-up, in which commit() gives False before this worker "
                "joins. If it cannot run one, pass warm_up=False to reknit.join",
                file=sys.stderr,
            )
        if (attempt := self._latest) is not None:
            # A break before any work loses none.
            if attempt.is_forgotten() and attempt.has_begun_batches:
                self._membership.note_forgotten_step(self._wording.forgotten, broke_off)
            attempt.abandon(may_keep=False)
            self._native.rescue(self._state, not attempt.has_committed, broke_off)
        self._membership.note_missed_loop()
        self._native.close()
