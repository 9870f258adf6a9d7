"""One attempt at one step."""

import math
from types import TracebackType
from typing import TYPE_CHECKING, Any

from reknit import _native, _totals
from reknit._device import is_on_gpu
from reknit._errors import MismatchError, StepAborted, UsageError
from reknit._loader import Loader
from reknit._readback import Number, Readback, Reading
from reknit._seeds import AFTER_BATCHES, seed_all

if TYPE_CHECKING:
    from reknit._training import Attempt


def _valid(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise UsageError(f"step.weight({weight}) must be finite, and at least 0")
    return weight


class Step:
    """A step in progress. Iterate over it for this worker's micro-batches, and end it with `commit`.

    A worker may get any number of micro-batches, or none. Change the state only after a commit: an aborted step comes
    round again, and only buffers and gradients are put back for you.
    """

    #: Counts from 0 in each loop. An aborted step comes round again with the same index.
    index: int
    epoch: int
    #: Whether this is the last step of an epoch.
    ends_epoch: bool
    #: After the commit: the weighted mean, over the whole global batch, of each value that was recorded.
    metrics: dict[str, float]
    #: After the commit: the sum, over all of the step's micro-batches, of each value that was added.
    totals: dict[str, Any]

    def __init__(
        self,
        native: _native.Step,
        share: _native.Share,
        loader: Loader | None,
        attempt: "Attempt | None",
        readback: Readback,
    ):
        self.index, self.epoch, self.metrics, self.totals = native.index, native.epoch, {}, {}
        self._native, self._share, self._loader, self._attempt = native, share, loader, attempt
        self.ends_epoch = native.ends_epoch
        self._open, self._has_committed = True, False
        self._begun = self._in_batch = self._exhausted = False
        self._left = len(range(*share.of(self.index)))
        self._readback = readback
        #: The weights of this worker's micro-batches so far.
        self._weights: list[Number] = []
        #: By the position of the micro-batch among this worker's, and the name.
        self._recorded: dict[tuple[int, str], Number] = {}
        self._terms, self._number = _totals.Terms(readback), 0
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
            if self._attempt is not None and not self._left:
                self._attempt.end_batches()
            seed_all(self._native.seed ^ AFTER_BATCHES)
            raise StopIteration
        number, samples, seed = batch
        self._left, self._number = self._left - 1, number
        data = self._loader.load(self._share, self.index, number, (samples, seed))
        self._in_batch, weights = True, self._weights
        weights.append(float(len(samples)))
        if self._attempt is not None:
            self._attempt.begin_batch(number, lambda: weights[-1])
        seed_all(seed)
        return data

    def _end_batch(self) -> None:
        if self._in_batch:
            self._in_batch = False
            if not isinstance(weight := self._weights[-1], Reading):
                self._native.weight(weight)
            if self._attempt is not None:
                self._attempt.end_batch()

    def _check_in_batch(self, verb: str) -> None:
        if not self._in_batch:
            raise UsageError(f"step.{verb}() belongs inside the micro-batch loop, `for batch in step:`")

    def _one_number(self, what: str, value: Any) -> Number:
        # Reading a value that is on a GPU would wait for it, so that is left to the commit.
        if is_on_gpu(value) and value.numel() == 1 and not value.is_complex():
            return self._readback.keep(value)
        try:
            return float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as problem:
            raise UsageError(f"{what} must be one number: {problem}") from None

    def weight(self, n: Any) -> None:
        """Weights the current micro-batch by `n`, its tokens say, instead of by its number of samples.

        A tensor on a GPU is not waited for, so a bad value in one is reported by `commit`.
        """
        self._check_in_batch("weight")
        weight = self._one_number("step.weight()", n)
        self._weights[-1] = weight if isinstance(weight, Reading) else _valid(weight)

    def record(self, **means: Any) -> None:
        """Records the current micro-batch's mean of something, such as `loss=loss`, for `metrics`."""
        self._check_in_batch("record")
        for name, mean in means.items():
            self._recorded[len(self._weights) - 1, name] = self._one_number(f"step.record({name}=)", mean)

    def add(self, /, **terms: Any) -> None:
        """Adds the current micro-batch's part of a sum, such as `tokens=mask.sum()`, to `totals`.

        A term is a number, an array or a tensor of any shape. It is not weighted, and counts even if the weight is 0.
        """
        self._check_in_batch("add")
        for name, term in terms.items():
            self._terms.add(name, self._number, term)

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
            if mismatch := self._abandon():
                raise MismatchError(mismatch)
            return False
        self._open, self._has_committed, (total_weight, self.metrics) = False, True, outcome
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            self.totals = attempt.totals
            attempt.apply(total_weight)
        elif self.metrics:
            self.totals = _totals.add_up(_totals.take_from_metrics(self.metrics))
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
            self._attempt.reduce(self._terms)
            if self._attempt.spoilt:
                return None
        for position, weight in enumerate(self._weights):
            if isinstance(weight, Reading):
                self._native.weight_at(position, _valid(float(weight)))
        if self._attempt is None and self._terms:
            self._record_terms()
        if self._recorded:
            self._native.record([(*key, float(value)) for key, value in self._recorded.items()])
        return self._native.commit()

    def _record_terms(self) -> None:
        position = next((at for at, weight in enumerate(self._weights) if float(weight)), None)
        if position is None:
            # Only a micro-batch with weight has metrics. Without a model, this weight has no other effect.
            position, self._recorded = 0, {}
            self._native.weight_at(position, 1.0)
        self._recorded[position, _totals.as_metric(self._terms.encode())] = 0.0

    def _is_forgotten(self) -> bool:
        """Whether the program has left this step without a commit, though nothing had aborted it."""
        return self._open and not self._native.is_doomed()

    def _abandon(self) -> str | None:
        """Ends the step without a commit, unless it is over. Gives the mismatch of a call that nobody waited for."""
        if not self._open:
            return None
        self._open = self._in_batch = False
        mismatch = self._native.abort()
        if self._attempt is not None:
            self._attempt.undo()
        self._attempt = None
        return mismatch
