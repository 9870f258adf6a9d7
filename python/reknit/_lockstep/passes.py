"""One pass that all members make together."""

from collections.abc import Callable
from typing import Any, TypeVar

from reknit._errors import StepAborted, UsageError
from reknit._round.attempt import Attempt

T = TypeVar("T")


class Pass:
    """A member that has no sample in it is a shadow. It repeats the work of the first member, sees what that one sees,
    and counts for nothing."""

    def __init__(self, attempt: Attempt, shadows: frozenset[str], has_siblings: bool) -> None:
        self._attempt, self.shadows, self.has_siblings = attempt, shadows, has_siblings
        #: How many differentiable calls it has made in each group.
        self._calls: dict[str, int] = {}
        #: This member's weight when a gradient last went through a collective.
        self._used_weight: float | None = None
        self.is_over = False

    def call(self, collective: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """All ranks of a replica raise `StepAborted` or none. The others would wait in a collective of torch's."""
        try:
            result = collective(*arguments, **keywords)
        except StepAborted:
            if self.has_siblings:
                self._attempt.goes_on()
            raise
        if self.has_siblings and not self._attempt.goes_on():
            raise StepAborted("a member was lost, so this step will be tried again; put its body in `with step:`")
        return result

    def number_call(self, group: str) -> int:
        self._calls[group] = self._calls.get(group, 0) + 1
        return self._calls[group]

    def use_weight(self) -> float:
        """This may wait for the GPU."""
        if self.is_over:
            raise UsageError("backward() has come to a collective of a micro-batch that is over; call it in that one")
        self._check_weight()
        self._used_weight = float(self._attempt.current_weight())
        return self._used_weight

    def _check_weight(self) -> None:
        if self._used_weight is not None and self._used_weight != float(self._attempt.current_weight()):
            raise UsageError("in lockstep, gradients are weighted during backward(); call step.weight() before that")

    def end(self) -> None:
        self.is_over = True
        self._check_weight()
