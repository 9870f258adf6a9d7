"""One attempt at one round: this worker's micro-batches with their weights, and the vote."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from reknit import _native
from reknit._arrays.dtensors import whole
from reknit._arrays.readback import Number, Readback, Reading
from reknit._device import is_on_gpu
from reknit._errors import MismatchError, StepAborted, UsageError, warn_caller
from reknit._replica import Abreast
from reknit._round import totals
from reknit._round.totals import Terms


class Wording(NamedTuple):
    """How messages speak of the program's code."""

    #: What it calls a round.
    noun: str
    #: Its loop over micro-batches.
    batch_loop: str

    @property
    def forgotten(self) -> str:
        return (
            f"a {self.noun} was left without commit(); end every {self.noun} with "
            f"`if {self.noun}.commit(): optimizer.step()`, and break only after that"
        )


class Participant(Protocol):
    """Work that follows an attempt's micro-batches, and that takes effect only if the attempt commits.

    It is given the numbers of passes. Those are the micro-batches' own, unless FSDP spans several ranks.
    """

    def split(self, run: range, samples: int) -> None:
        """The round has micro-batches, and this worker has those in `run`."""

    def begin_batches(self) -> None: ...

    def begin_batch(self, number: int, weight: Callable[[], Number]) -> None:
        """`weight` gives the micro-batch's weight as it stands."""

    def end_batch(self) -> None: ...

    def end_batches(self) -> None: ...

    def reduce(self, terms: Terms, skips: bool) -> dict[str, Any] | None:
        """Makes its calls, in which `terms` travel too. Gives their totals, or None if the attempt must not commit.

        If this worker `skips` the update, it may have left its micro-batches early.
        """

    def apply(self, total_weight: float) -> None: ...

    def undo(self) -> None: ...


class Commit(NamedTuple):
    #: The weighted means of what was recorded, and the sums of what was added.
    metrics: dict[str, float]
    totals: dict[str, Any]
    is_skipped: bool


class Attempt:
    def __init__(self, native: _native.Round, wording: Wording, abreast: Abreast, passes: int, has_state: bool) -> None:
        self._native, self._wording, self.abreast = native, wording, abreast
        #: How many each member makes in lockstep, or else 0.
        self.passes = passes
        self._has_state = has_state
        #: Whether this worker skips the update, and whether it has aborted the attempt in order to say so in the next.
        self._skips = self.owes_skip = False
        self.index = native.index
        #: Everything that the attempt needs from a GPU is read through this, in one wait.
        self.readback = Readback()
        self._participant: Participant | None = None
        self._open, self._has_committed = True, False
        self._is_split = self._begun = self._in_batch = self._exhausted = False
        #: How many of its micro-batches this worker has yet to take, and the number of the latest.
        self._left = self._number = 0
        #: How many the round has, and whether this worker only repeats another's in the latest pass.
        self._count = 0
        self._repeats = False
        #: The weights of this worker's micro-batches so far.
        self._weights: list[Number] = []
        #: By the position of the micro-batch among this worker's, and the name.
        self._recorded: dict[tuple[int, str], Number] = {}
        self._terms = Terms(self.readback)

    @property
    def is_open(self) -> bool:
        return self._open

    @property
    def has_committed(self) -> bool:
        return self._has_committed

    @property
    def has_begun_batches(self) -> bool:
        return self._begun

    @property
    def batches_taken(self) -> int:
        return len(self._weights)

    @property
    def feed(self) -> _native.Round:
        """What the loop's data is agreed through."""
        return self._native

    @property
    def members(self) -> int:
        """How many take different micro-batches, in lockstep."""
        return max(self._native.shares, 1) * self.abreast.width

    def include(self, participant: Participant) -> None:
        """Has `participant` follow this attempt. Call it before any other method."""
        self._participant = participant

    def goes_on(self) -> bool:
        """Whether all ranks of the replica go on with this attempt, and so may make a collective of torch's."""
        return self._native.goes_on()

    def share(self) -> Callable[[int], range]:
        """Gives this worker's part of any number of passes, for as long as the shares stay as they are."""
        native = self._native
        return lambda count: range(*native.part_of(count))

    def split(self, count: int, samples: int) -> range:
        """Gives the round `count` micro-batches, and returns this worker's. Their weights sum to about `samples`."""
        if not self._open or self._is_split:
            noun = self._wording.noun
            raise UsageError(f"split() belongs once in each {noun}, before its commit()")
        abreast = self.abreast
        self._native.split(abreast.passes(count))
        run = range(*self._native.part_of(abreast.passes(count)))
        self._is_split, self._left, self._count = True, run.stop - run.start, count
        if self._participant is not None:
            self._participant.split(run, samples)
        return range(min(abreast.own(run.start), count), min(abreast.own(run.stop), count), abreast.width)

    def next_batch(self) -> int | None:
        """Ends a micro-batch and begins the next, with weight 1. There are no more once a member is lost."""
        if not self._is_split or self._exhausted or not self._open:
            return None
        participant = self._participant
        if not self._begun:
            self._begun = True
            if participant is not None:
                participant.begin_batches()
        self._end_batch()
        if (number := self._native.next_batch()) is None:
            self._exhausted = True
            if participant is not None and not self._left:
                participant.end_batches()
            return None
        self._left, self._in_batch = self._left - 1, True
        self._number = self.abreast.taken(number, self._count)
        self._repeats = self._number != self.abreast.own(number)
        weights = self._weights
        weights.append(0.0 if self._repeats else 1.0)
        if participant is not None:
            participant.begin_batch(number, lambda: weights[-1])
        return self._number

    def count_samples(self, samples: int, is_repeat: bool) -> None:
        """The current micro-batch has this many samples, which is its weight until it is given another.

        One that `is_repeat` is another member's, and counts for nothing here.
        """
        if is_repeat:
            self._repeats, self._weights[-1] = True, 0.0
        elif not self._repeats:
            self._native.count_samples(samples if self.abreast.reports else 0)
            self._weights[-1] = float(samples)

    def _end_batch(self) -> None:
        if self._in_batch:
            self._in_batch = False
            if not isinstance(weight := self._weights[-1] if self.abreast.reports else 0.0, Reading):
                self._native.weight(weight)
            if self._participant is not None:
                self._participant.end_batch()

    def _check_in_batch(self, verb: str) -> None:
        if not self._in_batch:
            noun, batch_loop = self._wording
            raise UsageError(f"{noun}.{verb}() belongs inside the micro-batch loop, `{batch_loop}`")

    def _one_number(self, call: str, value: Any) -> Number:
        value = whole(value)
        # Reading a value that is on a GPU would wait for it, so that is left to the commit.
        if is_on_gpu(value) and value.numel() == 1 and not value.is_complex():
            return self.readback.keep(value)
        try:
            return float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as problem:
            raise UsageError(f"{self._wording.noun}.{call} must be one number: {problem}") from None

    def _valid(self, weight: float) -> float:
        if not 0 <= weight < math.inf:
            raise UsageError(f"{self._wording.noun}.weight({weight}) must be finite, and at least 0")
        return weight

    def weight(self, n: Any) -> None:
        self._check_in_batch("weight")
        weight = self._one_number("weight()", n)
        if not self._repeats:
            self._weights[-1] = weight if isinstance(weight, Reading) else self._valid(weight)

    def current_weight(self) -> Number:
        """That of the current micro-batch. In a round without any, each member's work has weight 1."""
        return self._weights[-1] if self._weights else 1.0

    def skip(self) -> None:
        if not self._open:
            noun = self._wording.noun
            raise UsageError(
                f"{noun}.skip() belongs before {noun}.commit(). After that all members see the same gradients and "
                "metrics, so each can leave out optimizer.step() by itself"
            )
        self._skips = True
        # The program may break out of its micro-batches now.
        self._native.allow_collectives()

    def record(self, means: Mapping[str, Any]) -> None:
        self._check_in_batch("record")
        for name, mean in means.items():
            self._recorded[len(self._weights) - 1, name] = self._one_number(f"record({name}=)", mean)

    def add(self, terms: Mapping[str, Any]) -> None:
        self._check_in_batch("add")
        for name, term in terms.items():
            term = whole(term)
            if not self._repeats:
                self._terms.add(name, self._number, term)

    def commit(self) -> Commit | None:
        """Votes. None means that the attempt was aborted on every member."""
        if not self._open:
            raise UsageError(f"commit() was called twice in one {self._wording.noun}")
        has_broken_off = self._left > 0
        try:
            sums = self._reduce()
            outcome = None if sums is None else self._vote()
        except StepAborted:
            sums = outcome = None
        except BaseException:
            self.abandon()
            raise
        if sums is None or outcome is None:
            if mismatch := self.abandon():
                raise MismatchError(mismatch)
            return None
        self._open, self._has_committed, (total_weight, metrics, is_skipped) = False, True, outcome
        participant, self._participant = self._participant, None
        if participant is None:
            sums = totals.add_up(totals.take_from_metrics(metrics)) if metrics else sums
        elif is_skipped:
            participant.undo()
        else:
            participant.apply(total_weight)
        if has_broken_off and sums:
            warn_caller(
                "totals lack the micro-batches that this worker has left out after skip(), so they depend on the "
                "number of workers; use continue instead of break"
            )
        return Commit(metrics, sums, is_skipped)

    def _reduce(self) -> dict[str, Any] | None:
        """The totals that the participant has carried, or None if the attempt is lost."""
        if self.passes and self._in_batch and self._native.is_doomed():
            # A collective has raised in the middle of the pass.
            return None
        if self._skips and self._left and not self.passes and not self._native.has_siblings:
            while self.next_batch() is not None:
                self._weights[-1] = 0.0
        if self._left and not self._native.is_doomed():
            raise UsageError(
                f"commit() was called with {self._left} of this worker's micro-batches left; "
                f"run `{self._wording.batch_loop}` to its end first"
            )
        if self._left:
            return None
        self.next_batch()
        return {} if self._participant is None else self._participant.reduce(self._terms, self._skips)

    def _vote(self) -> tuple[float, dict[str, float], bool] | None:
        # Telling of skips takes a call of its own in a round without micro-batches. One without a state makes that call
        # only when it is tried again.
        skips = self._skips if self._is_split or self._has_state or self._native.is_retry else None
        if skips is None and self._skips:
            self.owes_skip = True
            return None
        if not self.abreast.reports:
            return self._native.commit(skips)
        for position, weight in enumerate(self._weights):
            if isinstance(weight, Reading):
                self._native.weight_at(position, self._valid(float(weight)))
        if self._participant is None and self._terms:
            self._record_terms()
        if self._recorded:
            self._native.record([(*key, float(value)) for key, value in self._recorded.items()])
        return self._native.commit(skips)

    def _record_terms(self) -> None:
        position = next((at for at, weight in enumerate(self._weights) if float(weight)), None)
        if position is None:
            # Only a micro-batch with weight has metrics. Without a participant, this weight has no other effect.
            position, self._recorded = 0, {}
            self._native.weight_at(position, 1.0)
        self._recorded[position, totals.as_metric(self._terms.encode())] = 0.0

    def is_forgotten(self) -> bool:
        """Whether the program has left this attempt without a commit, though nothing had aborted it."""
        return self._open and not self._native.is_doomed()

    def abandon(self) -> str | None:
        """Ends the attempt without a commit, unless it is over. Gives the mismatch of a call that nobody waited for."""
        if not self._open:
            return None
        self._open = self._in_batch = False
        mismatch = self._native.abort()
        # Torch may be torn down already at the exit.
        if self._participant is not None and not sys.is_finalizing():
            self._participant.undo()
        self._participant = None
        return mismatch
