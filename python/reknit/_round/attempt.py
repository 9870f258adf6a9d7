"""One attempt at one round: this worker's micro-batches with their weights, and the vote."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from reknit import _native
from reknit._arrays.dtensors import whole
from reknit._arrays.readback import Number, Readback, Reading
from reknit._device import is_on_gpu
from reknit._errors import MismatchError, StepAborted, UsageError, warn_caller
from reknit._profiling import span
from reknit._replica import Abreast
from reknit._round import totals
from reknit._round.kept import Kept, Numbers, Remains, Results, Split
from reknit._round.totals import Terms
from reknit._round.warm_up import WarmUpRound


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

    def split(self, split: Split) -> None: ...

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

    @property
    def has_gradients(self) -> bool: ...

    def undo(self, may_keep: bool) -> Remains:
        """Takes its effects back. If it `may_keep` the work of the micro-batches, it does so as far as it can."""


class Commit(NamedTuple):
    #: The weighted means of what was recorded, and the sums of what was added.
    metrics: dict[str, float]
    totals: dict[str, Any]
    is_skipped: bool


class Attempt:
    def __init__(
        self,
        native: _native.Round | WarmUpRound,
        wording: Wording,
        abreast: Abreast,
        passes: int,
        has_state: bool,
        kept: Kept | None = None,
    ) -> None:
        """`kept` is from the attempt before. Whether it is used depends on the other members."""
        self._native, self._wording, self.abreast = native, wording, abreast
        self.is_warm_up = type(native) is WarmUpRound
        #: How many each member makes in lockstep, or else 0.
        self.passes = passes
        self._has_state = has_state
        #: Whether this worker skips the update, and whether it has aborted the attempt in order to say so in the next.
        self._skips = self.owes_skip = False
        self.index = native.index
        #: Everything that the attempt needs from a GPU is read through this, in one wait.
        self.readback = Readback() if kept is None else kept.readback
        #: After an abort: what has become of the work so far, and the results that go with it.
        self.remains, self.kept = Remains.LOST, kept
        #: How long the program has taken for its first micro-batch, or for a round without any.
        self.pace: float | None = None
        self._since = time.perf_counter()
        #: Says at the commit whether the state is still as it was when it was lent to a joiner.
        self.is_lent_state_intact: Callable[[], bool] | None = None
        #: What a commit multiplies the mean gradient by, for a program that sums over part of its micro-batches.
        self.gain = 1
        #: After the commit: the means of what was recorded.
        self.metrics: dict[str, float] = {}
        self._participant: Participant | None = None
        self._open, self._has_committed = True, False
        self._is_split = self._begun = self._in_batch = self._exhausted = False
        #: How many of its micro-batches this worker has yet to take, and the number of the latest.
        self._left = self._number = 0
        #: How many the round has, and whether this worker only repeats another's in the latest pass.
        self._count = 0
        self._repeats = False
        self._results = Results(self.readback)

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
        return len(self._results.weights)

    @property
    def feed(self) -> _native.Round:
        """What the loop's data is agreed through."""
        assert not isinstance(self._native, WarmUpRound)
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
        """Gives this worker's part of any number of passes in a later step, if the shares stay as they are."""
        native = self._native
        return lambda count: range(*native.part_of(count))

    def runs_of(self, passes: int) -> list[range]:
        """Those that it makes in this attempt. They leave out what members keep from an earlier one."""
        return [range(*run) for run in self._native.runs_of(passes)]

    def split(self, count: int, samples: int) -> list[range]:
        """Gives the round `count` micro-batches, and returns this worker's passes. Weights sum to about `samples`."""
        if not self._open or self._is_split:
            noun = self._wording.noun
            raise UsageError(f"split() belongs once in each {noun}, before its commit()")
        passes = self.abreast.passes(count)
        (keeps, is_mixed), runs = self._native.split(passes), self.runs_of(passes)
        self._is_split, self._left, self._count = True, sum(run.stop - run.start for run in runs), count
        if keeps and self.kept is not None:
            self._results = self.kept.results
        if self._participant is not None:
            self._participant.split(Split(runs, samples, keeps, is_mixed is not None, bool(is_mixed)))
        return runs

    def numbers(self, runs: list[range]) -> Sequence[int]:
        """This worker's own micro-batches in those passes."""
        abreast, count = self.abreast, self._count
        own = [
            range(min(abreast.own(one.start), count), min(abreast.own(one.stop), count), abreast.width) for one in runs
        ]
        if len(own) > 1:
            return Numbers(number for run in own for number in run)
        return own[0] if own else range(0)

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
        if self.pace is None:
            self._since = time.perf_counter()
        self._number = self.abreast.taken(number, self._count)
        self._repeats = self._number != self.abreast.own(number)
        weights = self._results.weights
        weights.append(0.0 if self._repeats else 1.0)
        if participant is not None:
            participant.begin_batch(number, lambda: weights[-1])
        return self._number

    def count_samples(self, samples: int, is_repeat: bool) -> None:
        """The current micro-batch has this many samples, which is its weight until it is given another.

        One that `is_repeat` is another member's, and counts for nothing here.
        """
        if is_repeat:
            self._repeats, self._results.weights[-1] = True, 0.0
        elif not self._repeats:
            self._native.count_samples(samples if self.abreast.reports else 0)
            self._results.weights[-1] = float(samples)

    def _end_batch(self) -> None:
        if self._in_batch:
            self._in_batch = False
            self._note_pace()
            if self._participant is not None:
                self._participant.end_batch()

    def _note_pace(self) -> None:
        if self.pace is None:
            self.pace = time.perf_counter() - self._since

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
            self._results.weights[-1] = weight if isinstance(weight, Reading) else self._valid(weight)

    def current_weight(self) -> Number:
        """That of the current micro-batch. In a round without any, each member's work has weight 1."""
        return self._results.weights[-1] if self._results.weights else 1.0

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
            self._results.recorded[len(self._results.weights) - 1, name] = self._one_number(f"record({name}=)", mean)

    def add(self, terms: Mapping[str, Any]) -> None:
        self._check_in_batch("add")
        for name, term in terms.items():
            term = whole(term)
            if not self._repeats:
                self._results.terms.add(name, self._number, term)

    def commit(self) -> Commit | None:
        """Votes. None means that the attempt was aborted on every member."""
        if not self._open:
            raise UsageError(f"commit() was called twice in one {self._wording.noun}")
        has_broken_off = self._left > 0
        if not self._is_split:
            self._note_pace()
        try:
            sums = self._reduce()
            outcome = None if sums is None else self._vote()
        except StepAborted:
            sums = outcome = None
        except BaseException:
            self.abandon(may_keep=False)
            raise
        if sums is None or outcome is None:
            if mismatch := self.abandon():
                self.remains, self.kept = max(self.remains, Remains.LOST), None
                raise MismatchError(mismatch)
            return None
        self._open, self._has_committed, (total_weight, metrics, is_skipped) = False, True, outcome
        participant, self._participant, self.kept = self._participant, None, None
        if participant is None:
            sums = totals.add_up(totals.take_from_metrics(metrics)) if metrics else sums
        elif is_skipped:
            participant.undo(may_keep=False)
        else:
            with span("apply"):
                participant.apply(total_weight / self.gain)
        if has_broken_off and sums:
            warn_caller(
                "totals lack the micro-batches that this worker has left out after skip(), so they depend on the "
                "number of workers; use continue instead of break"
            )
        self.metrics = metrics
        return Commit(metrics, sums, is_skipped)

    def _reduce(self) -> dict[str, Any] | None:
        """The totals that the participant has carried, or None if the attempt is lost."""
        if self.passes and self._in_batch and self._native.is_doomed():
            # A collective has raised in the middle of the pass.
            return None
        if self._skips and self._left and not self.passes and not self._native.has_siblings:
            while self.next_batch() is not None:
                self._results.weights[-1] = 0.0
        if self._left and not self._native.is_doomed():
            raise UsageError(
                f"commit() was called with {self._left} of this worker's micro-batches left; "
                f"run `{self._wording.batch_loop}` to its end first"
            )
        if self._left or self.is_warm_up:
            return None
        self.next_batch()
        if self._participant is None:
            return {}
        with span("reduce"):
            return self._participant.reduce(self._results.terms, self._skips)

    def _vote(self) -> tuple[float, dict[str, float], bool] | None:
        # Telling of skips takes a call of its own in a round without micro-batches. One without a state makes that call
        # only when it is tried again.
        skips = self._skips if self._is_split or self._has_state or self._native.is_retry else None
        if skips is None and self._skips:
            self.owes_skip = True
            return None
        if self.is_lent_state_intact is not None and not self.is_lent_state_intact():
            return None
        if self._results.weights:
            self._native.set_results(*self._weights_and_metrics())
        with span("vote"):
            return self._native.commit(skips)

    def _weights_and_metrics(self) -> tuple[list[float], list[tuple[int, str, float]]]:
        results = self._results
        if not self.abreast.reports:
            return [0.0] * len(results.weights), []
        weights = [self._valid(float(weight)) for weight in results.weights]
        metrics = [(*key, float(value)) for key, value in results.recorded.items()]
        if self._participant is None and results.terms:
            if (position := next((at for at, weight in enumerate(weights) if weight), None)) is None:
                # Only a micro-batch with weight has metrics. Without a participant, this weight has no other effect.
                position, weights[0], metrics = 0, 1.0, []
            metrics.append((position, totals.as_metric(results.terms.encode()), 0.0))
        return weights, metrics

    def is_forgotten(self) -> bool:
        """Whether the program has left this attempt without a commit, though nothing had aborted it."""
        return self._open and not self._native.is_doomed()

    def abandon(self, may_keep: bool = True) -> str | None:
        """Ends the attempt without a commit, unless it is over. Gives the mismatch of a call that nobody waited for."""
        if not self._open:
            return None
        participant, results = self._participant, self._results
        may_keep &= not (self._in_batch or self._skips or self.passes or self.is_warm_up)
        if self._is_split:
            # Micro-batches that give Reknit nothing are run for what the program makes of them.
            may_keep &= bool(results.recorded or results.terms or (participant and participant.has_gradients))
            self.kept = Kept(results, self.readback)
        self._open, self._in_batch, self._participant = False, False, None
        mismatch = self._native.abort()
        # Torch may be torn down already at the exit.
        if participant is not None and not sys.is_finalizing():
            self.remains = participant.undo(may_keep)
        elif may_keep:
            self.remains = Remains.WHOLE
        return mismatch
