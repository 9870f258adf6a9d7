"""`job.rounds`: agreed rounds for a loop that has its own data and its own control flow."""

from collections.abc import Iterator
from types import TracebackType
from typing import Any

from reknit._errors import StepAborted, UsageError, checked_count
from reknit._round.attempt import Attempt, Wording
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._state.state import State
from reknit._train.training import LoopOptions, Training

_WORDING = Wording("round", "for number in round.split(n):")


class Round:
    """A round in progress: a step without data. Share its work out with `split`, and end it with `commit`.

    Change the state only after a commit: an aborted round comes again, and only buffers and gradients are put back.
    """

    #: Counts from 0 in each loop. An aborted round comes again with the same index.
    index: int
    #: After `split`: the numbers of this worker's micro-batches.
    share: range
    #: After the commit: the weighted means of the values that were recorded, and the sums of those that were added.
    metrics: dict[str, float]
    totals: dict[str, Any]

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.index, self.share, self.metrics, self.totals = attempt.index, range(0), {}, {}

    def __repr__(self) -> str:
        return f"<reknit.Round {self.index}>"

    def __enter__(self) -> "Round":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, StepAborted)

    def split(self, n: int) -> Iterator[int]:
        """Gives the round `n` micro-batches, and yields the numbers of this worker's: any number of them, or none.

        All members pass the same `n`. Taking a number ends the micro-batch before it, so call `backward()` first. The
        numbers stop early if a member is lost. In a round that is not split, gradients are averaged over the members.
        """
        if (count := checked_count("the number of micro-batches", n)) == 0:
            raise UsageError("split() needs at least 1 micro-batch")
        self.share = self._attempt.split(count, samples=count)
        return iter(self._attempt.next_batch, None)

    def weight(self, n: Any) -> None:
        """Weights the current micro-batch by `n`, its samples or tokens say, instead of by 1."""
        self._attempt.weight(n)

    def record(self, **means: Any) -> None:
        """As `Step.record`."""
        self._attempt.record(means)

    def add(self, /, **terms: Any) -> None:
        """As `Step.add`."""
        self._attempt.add(terms)

    def commit(self) -> bool:
        """As `Step.commit`."""
        if (commit := self._attempt.commit()) is not None:
            self.metrics, self.totals = commit
        return commit is not None


class Rounds:
    """What `job.rounds` returns: one loop of the job, from its first `begin` to its last, or to the end of `with`."""

    def __init__(self, membership: Membership, state: State, options: LoopOptions, site: Site) -> None:
        self._membership, self._state, self._options, self._site = membership, state, options, site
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
        self._refusal = "begin() was called after the end of `with job.rounds(n) as rounds:`"
        was_open = self._training is not None
        self._close(broke_off=error is None)
        if was_open and error is None:
            self._membership.check_no_step_forgotten()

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
                self._training = Training(self._membership, self._state, self._options, self._site, _WORDING)
            attempt = self._training.begin()
        except BaseException:
            self._refusal = "an earlier begin() has raised, which has ended this loop"
            self._close(broke_off=False)
            raise
        if attempt is None:
            self._has_run_out = True
            self._close(broke_off=False)
            return None
        return Round(attempt)

    def _close(self, broke_off: bool) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.close(broke_off)
