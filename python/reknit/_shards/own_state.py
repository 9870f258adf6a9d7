"""A sharded optimizer's `state`, which tells a program that looks there for a parameter whose state is in pieces."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from reknit._errors import warn_caller


class OwnState(defaultdict[Any, Any]):
    lacks: Callable[[object], bool] | None = None

    def _check(self, key: object) -> None:
        if self.lacks is not None and self.lacks(key):
            self.lacks = None
            warn_caller(
                "the state of a sharded optimizer is in pieces, so reading or changing optimizer.state by parameter "
                "does not do what it does without sharding. Use job.save() and reknit.load, or optimizer.state.clear()"
            )

    def __missing__(self, key: Any) -> Any:
        self._check(key)
        return super().__missing__(key)

    def __contains__(self, key: object) -> bool:
        self._check(key)
        return super().__contains__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check(key)
        super().__setitem__(key, value)

    def get(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._check(key)
        return super().pop(key, *default)
