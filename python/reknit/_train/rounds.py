"""`job.rounds`: agreed rounds for a loop that has its own data and its own control flow."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

from reknit._errors import StepAborted, UsageError, checked_count
from reknit._round.attempt import Attempt, Wording
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._state.state import State
from reknit._train.progress import Progress
from reknit._train.training import LoopOptions, Training

_WORDING = Wording("round", "for number in round.split(n):")


class Round:
    """A round in progress: a step without data. Share its work out with `split`, and end it with `commit`.

    Change the state only after a commit: an aborted round comes again, and only buffers and gradients are put back.
    """

    #: Counts from 0 in each loop. An aborted round comes again with the same index.
    index: int
    #: After the commit: the weighted means of the values that were recorded, and the sums of those that were added.
    metrics: dict[str, float]
    totals: dict[str, Any]
    #: After the commit: whether a member has skipped the update.
    skipped: bool
    #: After `split`: as `Step.kept`.
    kept: int

    def __init__(self, attempt: Attempt, training: Training) -> None:
        self._attempt, self._training = attempt, training
        self.index, self.metrics, self.totals, self.skipped = attempt.index, {}, {}, False
        self.kept = 0
        self._runs: list[range] | None = None
        #: From `split` to the first number: whether there has been a backward pass since.
        self._has_new_gradients: Callable[[], bool] | None = None

    def __repr__(self) -> str:
        return f"<reknit.Round {self.index}>"

    def __enter__(self) -> "Round":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, StepAborted)

    @property
    def share(self) -> Sequence[int]:
        """The numbers of this worker's micro-batches, without one that it only repeats for its replica's sake.

        It is a `range`, unless work that is kept from an aborted attempt leaves gaps in it.
        """
        if self._runs is None:
            raise UsageError("round.share is known only after round.split(n)")
        return self._attempt.numbers(self._runs)

    def split(self, n: int) -> Iterator[int]:
        """Gives the round `n` micro-batches, and yields the numbers of this worker's: any number of them, or none.

        All members pass the same `n`. Call `backward()` after taking a number, and before taking the next one. The
        numbers stop early if a member is lost. In a round that is not split, gradients are averaged over the members.
        """
        if (count := checked_count("the number of micro-batches", n)) == 0:
            raise UsageError("split() needs at least 1 micro-batch")
        self._runs = self._attempt.split(count, samples=count)
        self.kept = self._attempt.batches_taken
        self._has_new_gradients = self._training.watch_gradients()
        return iter(self._next_number, None)

    def _next_number(self) -> int | None:
        has_new_gradients, self._has_new_gradients = self._has_new_gradients, None
        if has_new_gradients is not None and has_new_gradients():
            raise UsageError(
                "backward() was called between round.split(n) and its first number. Take each number before its "
                "micro-batch, and compute a gradient that belongs to no micro-batch before split()"
            )
        return self._attempt.next_batch()

    def weight(self, n: Any) -> None:
        """Weights the current micro-batch by `n`, its samples or tokens say, instead of by 1."""
        self._attempt.weight(n)

    def record(self, **means: Any) -> None:
        """As `Step.record`."""
        self._attempt.record(means)

    def add(self, /, **terms: Any) -> None:
        """As `Step.add`."""
        self._attempt.add(terms)

    def skip(self) -> None:
        """As `Step.skip`."""
        self._attempt.skip()

    def commit(self) -> bool:
        """As `Step.commit`."""
        if (commit := self._attempt.commit()) is not None:
            self.metrics, self.totals, self.skipped = commit
        return commit is not None and not self.skipped


class Rounds:
    """What `job.rounds` returns: one loop of the job, from its first `begin` to its last, or to the end of `with`."""

    def __init__(self, membership: Membership, state: State, options: LoopOptions, site: Site, progress: bool) -> None:
        self._membership, self._state, self._options, self._site = membership, state, options, site
        self._total = options.settings.total()
        self._progress = Progress(membership, self._total) if progress else None
        #: How many attempts have been begun, and the latest.
        self._begun = 0
        self._latest: Attempt | None = None
        self._training: Training | None = None
        self._was_entered = self._has_run_out = False
        #: Why no round can begin now.
        self._refusal: str | None = "begin() belongs inside `with job.rounds(n) as rounds:`"

    def __enter__(self) -> "Rounds":
        if self._was_entered:
            raise UsageError("these rounds have been used; call job.rounds() again for another loop")
        self._was_entered, self._refusal = True, None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None:
                self._close(broke_off=False)
            elif self._has_counted_calls():
                self._close(broke_off=False)
                raise UsageError(
                    f"begin() was called {self._total} times, but an aborted round has come again, so the last round "
                    "has not been run. Call begin() until it gives None, or rounds.close() to stop early"
                )
            else:
                self.close()
        finally:
            self._refusal = "begin() was called after the end of `with job.rounds(n) as rounds:`"

    def __del__(self) -> None:
        """An exception may have left an `ExitStack` open, as in a notebook's cell."""
        if not sys.is_finalizing():
            self._close(broke_off=False)

    def close(self) -> None:
        """Ends the loop now, as the end of `with` does. All members must call it after the same commit."""
        if self._training is not None and self._has_committed_all():
            # The loop runs out, which writes its last checkpoint.
            self.begin()
        was_open, self._refusal = self._training is not None, "begin() was called after close()"
        self._close(broke_off=True)
        if was_open:
            self._membership.check_no_step_forgotten()

    def _has_counted_calls(self) -> bool:
        """Whether the program seems to have taken each call of `begin` for a round, and an abort has cost it one."""
        if self._training is None or self._latest is None or self._has_committed_all():
            return False
        return self._begun == self._total and not self._latest.is_forgotten()

    def _has_committed_all(self) -> bool:
        return self._latest is not None and self._latest.has_committed and self._latest.index + 1 == self._total

    def begin(self) -> Round | None:
        """Begins the next round, or the same one again if it was aborted. None means that the loop is over.

        Workers join, leave and pause here. A joiner or a resumed job gets the state, and a round with the job's index.
        """
        if self._refusal is not None:
            raise UsageError(self._refusal)
        if self._has_run_out:
            return None
        try:
            if self._training is None:
                self._training = Training(
                    self._membership, self._state, self._options, self._site, _WORDING, self._progress
                )
            attempt = self._training.begin()
        except BaseException:
            self._refusal = "an earlier begin() has raised, which has ended this loop"
            self._close(broke_off=False)
            raise
        if attempt is None:
            self._has_run_out = True
            self._close(broke_off=False)
            return None
        self._begun, self._latest = self._begun + (not attempt.is_warm_up), attempt
        return Round(attempt, self._training)

    def _close(self, broke_off: bool) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.close(broke_off)
