"""One attempt at one step."""

import math
from types import TracebackType
from typing import TYPE_CHECKING, Any

from reknit import _native
from reknit._device import is_on_gpu
from reknit._errors import StepAborted, UsageError
from reknit._loader import Loader
from reknit._seeds import AFTER_BATCHES, seed_all

if TYPE_CHECKING:
    from reknit._training import Attempt


def _number(what: str, value: Any) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as problem:
        raise UsageError(f"{what} must be one number: {problem}") from None


class Step:
    """A step in progress. Iterate over it for this worker's micro-batches, and end it with `commit`.

    A worker may get any number of micro-batches, or none. Change the state only after a commit: an aborted step comes
    round again, and only buffers and gradients are put back for you.
    """

    #: Counts from 0 in each loop. An aborted step comes round again with the same index.
    index: int
    epoch: int
    #: After the commit: the weighted mean, over the whole global batch, of each value that was recorded.
    metrics: dict[str, float]

    def __init__(self, native: _native.Step, share: _native.Share, loader: Loader | None, attempt: "Attempt | None"):
        self.index, self.epoch, self.metrics = native.index, native.epoch, {}
        self._native, self._share, self._loader, self._attempt = native, share, loader, attempt
        self._open = True
        self._begun = self._in_batch = self._exhausted = False
        self._left = len(range(*share.of(self.index)))
        self._weight = 0.0
        #: By the position of the micro-batch among this worker's, and the name.
        self._recorded: dict[tuple[int, str], Any] = {}
        self._position = -1
        if loader is not None:
            seed_all(native.seed)

    def __repr__(self) -> str:
        return f"<reknit.Step {self.index} in epoch {self.epoch}>"

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, StepAborted)

    def __iter__(self) -> "Step":
        return self

    def __next__(self) -> Any:
        if self._loader is None or self._exhausted or not self._open:
            raise StopIteration
        if not self._begun:
            self._begun = True
            if self._attempt is not None:
                self._attempt.begin_batches()
        self._end_batch()
        batch = self._native.next_batch()
        if batch is None:
            self._exhausted = True
            seed_all(self._native.seed ^ AFTER_BATCHES)
            raise StopIteration
        number, samples, seed = batch
        self._left -= 1
        data = self._loader.load(self._share, self.index, number, (samples, seed))
        self._in_batch, self._weight, self._position = True, len(samples), self._position + 1
        if self._attempt is not None:
            self._attempt.begin_batch(number, lambda: self._weight)
        seed_all(seed)
        return data

    def _end_batch(self) -> None:
        if self._in_batch:
            self._in_batch = False
            self._native.weight(self._weight)
            if self._attempt is not None:
                self._attempt.end_batch(self._weight)

    def _check_in_batch(self, verb: str) -> None:
        if not self._in_batch:
            raise UsageError(f"step.{verb}() belongs inside the micro-batch loop, `for batch in step:`")

    def weight(self, n: Any) -> None:
        """Weights the current micro-batch by `n`, its tokens say, instead of by its number of samples."""
        self._check_in_batch("weight")
        weight = _number("step.weight()", n)
        if not 0 <= weight < math.inf:
            raise UsageError(f"step.weight({weight}) must be finite, and at least 0")
        self._weight = weight

    def record(self, **means: Any) -> None:
        """Records the current micro-batch's mean of something, such as `loss=loss`, for `metrics`."""
        self._check_in_batch("record")
        for name, mean in means.items():
            # Reading a value that is on a GPU would wait for it, so that is left to the commit.
            later = is_on_gpu(mean) and mean.numel() == 1
            value = mean.detach().clone() if later else _number(f"step.record({name}=)", mean)
            self._recorded[self._position, name] = value

    def commit(self) -> bool:
        """Reduces the gradients and votes. All members get the same answer.

        True means that the gradients are those of the whole global batch, and it is time for the optimizer's step.
        False means that a member was lost, and the step comes round again.
        """
        if not self._open:
            raise UsageError("commit() was called twice in one step")
        try:
            outcome = self._vote()
        except StepAborted:
            outcome = None
        except BaseException:
            self._abandon()
            raise
        if outcome is None:
            self._abandon()
            return False
        self._open, (total_weight, self.metrics) = False, outcome
        if self._attempt is not None:
            self._attempt.apply(total_weight)
        self._attempt = None
        return True

    def _vote(self) -> tuple[float, dict[str, float]] | None:
        if self._left and not self._native.is_doomed():
            raise UsageError(
                f"commit() was called with {self._left} of this worker's micro-batches left; "
                "run `for batch in step:` to its end first"
            )
        if self._left:
            return None
        next(self, None)
        if self._attempt is not None:
            if self._attempt.spoilt:
                return None
            self._attempt.reduce()
        if self._recorded:
            self._native.record([(*key, float(value)) for key, value in self._recorded.items()])
        return self._native.commit()

    def _is_forgotten(self) -> bool:
        """Whether the program has left this step without a commit, though nothing had aborted it."""
        return self._open and not self._native.is_doomed()

    def _abandon(self) -> None:
        """Ends the step without a commit, unless it is over."""
        if self._open:
            self._open = self._in_batch = False
            self._native.abort()
            if self._attempt is not None:
                self._attempt.undo()
            self._attempt = None
