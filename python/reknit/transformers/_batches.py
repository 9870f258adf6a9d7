"""What `compute_loss` and the like do to a subclass of the Trainer in one batch: its attributes, and calls of `log`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from reknit._frameworks.effects import Effects


class Batches:
    def __init__(self, trainer: Any, stock: Collection[str]) -> None:
        """`stock` are the attributes that no subclass has added."""
        self._trainer, self.stock, self._effects = trainer, stock, Effects(trainer, stock)
        self._logs: list[dict[str, float]] | None = None

    @contextmanager
    def one(self) -> Iterator[list[Any]]:
        """Holds back what a batch does. The list then has that, for `apply` on every member."""
        done: list[Any] = []
        self._logs = []
        self._effects.begin()
        try:
            yield done
        finally:
            done += [self._effects.end(), self._logs]
            self._logs = None

    def defers(self, logs: dict[str, float]) -> bool:
        if self._logs is not None:
            self._logs.append(dict(logs))
        return self._logs is not None

    def apply(self, done: list[Any]) -> None:
        trainer, (effects, logs) = self._trainer, done
        self._effects.apply(effects)
        for _, path, _ in effects:
            # TRL copies its count of tokens into its metrics in each batch, where that has lacked the other batches.
            if path[0] == "_metrics" and path[-1] == "num_tokens" and hasattr(trainer, "_total_train_tokens"):
                trainer._metrics[path[1]]["num_tokens"] = [trainer._total_train_tokens]
        for one in logs:
            trainer.log(one)
