"""One progress bar for a whole job. Whichever member is the main one draws it."""

import sys
from typing import Any

from reknit._round.attempt import Attempt
from reknit._round.membership import Membership

#: The seconds between two drawings, on a terminal and anywhere else.
_ON_TERMINAL, _IN_LOG = 0.1, 1.0
_MOST_METRICS = 4


class Progress:
    def __init__(self, membership: Membership, total: int | None) -> None:
        self._membership, self._total = membership, total
        self._bar: Any = None

    def show(self, attempt: Attempt) -> None:
        """The attempt has committed."""
        if not self._membership.is_main:
            return self.close()
        names = sorted(attempt.metrics, key=lambda name: name != "loss")[:_MOST_METRICS]
        values = [f"{name}={attempt.metrics[name]:.4g}" for name in names]
        shown = ", ".join([*values, f"workers={self._membership.own_world.size}"])
        if self._bar is None:
            from tqdm import tqdm

            # It begins after a step, so that neither the start nor other workers' steps count for the time left.
            self._bar = tqdm(
                total=self._total,
                initial=attempt.index + 1,
                postfix=shown,
                unit="step",
                dynamic_ncols=True,
                miniters=1,
                mininterval=_ON_TERMINAL if sys.stderr.isatty() else _IN_LOG,
            )
        else:
            self._bar.set_postfix_str(shown, refresh=False)
            self._bar.update(attempt.index + 1 - self._bar.n)

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()
