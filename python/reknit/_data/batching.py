"""What a loop is told of its batches."""

from collections.abc import Callable, Iterable
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple

from reknit._errors import UsageError, checked_count, optional_count

MICRO_BATCH = 32
#: The most shards for which a shuffle makes a table.
_MOST_SHARDS = 1 << 24


class ShardShuffle:
    """A value for `shuffle=`, for an indexed data set whose samples are fetched and cached by the file.

    `sizes` has each shard's number of samples, in the order of the indices. One number says that all but the last have
    that many. `lanes` shards are read at a time, by default one for each micro-batch of the first step. Each is read by
    one worker in one stretch, in a shuffled order.
    """

    def __init__(self, sizes: int | Iterable[int], lanes: int | None = None) -> None:
        is_list = isinstance(sizes, Iterable)
        each = [checked_count("a shard's size", size) for size in (sizes if is_list else [sizes])]  # type: ignore[union-attr]
        if not any(each):
            raise UsageError("ShardShuffle needs shards that have samples")
        self._sizes = each if is_list else each[0]
        self._lanes = optional_count("lanes", lanes)

    def _settings(self, samples: int) -> tuple[list[int], int | None]:
        """Each shard's size, and the lanes."""
        if isinstance(self._sizes, list):
            return self._sizes, self._lanes
        whole, rest = divmod(samples, self._sizes)
        if whole > _MOST_SHARDS:
            raise UsageError(f"a shuffle by shard takes up to {_MOST_SHARDS} shards, not {whole}")
        return [self._sizes] * whole + [rest] * (rest > 0), self._lanes


class Batching(NamedTuple):
    """The arguments of `job.steps` that decide which samples each step has."""

    global_batch: int | Callable[[int], int] | None
    micro_batch: int | None
    epochs: int | None
    steps: int | None
    shuffle: bool | ShardShuffle
    replacement: bool
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    #: The first step's global batch, which default lanes follow from. A ramp is asked once, as it may read the state.
    first: int = 1

    def checked(self) -> "Batching":
        if 0 in (self.global_batch, self.micro_batch):
            raise UsageError("the global batch and the micro-batch must be at least 1")
        return self._replace(first=self.wanted(0))

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def most(self) -> int:
        """The most samples of a micro-batch."""
        return MICRO_BATCH if self.micro_batch is None else self.micro_batch

    def wanted(self, step: int) -> int:
        """How many samples the step takes, unless its epoch ends first."""
        if not callable(self.global_batch):
            return self.global_batch or 1
        samples: object = self.global_batch(step)
        if not isinstance(samples, Integral) or not 1 <= int(samples) < 2**64:
            raise UsageError(f"global_batch({step}) must be a whole number of 1 or more, not {samples!r}")
        return int(samples)

    def wanted_next(self, step: int) -> int | None:
        """With `drop_last`, what must be left after the step for its epoch to go on."""
        if not self.drop_last:
            return None
        try:
            return self.wanted(step + 1)
        except Exception:
            # A ramp need not go on after the loop's last step, though a job that resumes for more steps does.
            if step + 1 != self.steps:
                raise
            return self.wanted(step)

    def first_slots(self) -> int:
        """How many micro-batches the first step has."""
        return -(-self.first // self.most)

    def numbers(self) -> dict[str, int]:
        """The settings that the native module takes as they are."""
        given = {"global_batch": self.global_batch, "epochs": self.epochs, "steps": self.steps}
        return {name: n for name, n in given.items() if isinstance(n, int)} | {"drop_last": self.drop_last}

    def count_steps(self, samples: int, unit: int = 1) -> int:
        """The steps of all epochs, if each has this many samples, which steps take in whole `unit`s."""
        assert self.epochs is not None

        def taken(step: int) -> int:
            return -(-self.wanted(step) // unit) * unit

        step = 0
        for _ in range(self.epochs):
            left = samples
            for step in count(step + 1):  # noqa: B020
                left -= taken(step - 1)
                if left < (self.wanted(step) if self.drop_last else 1):
                    break
        return step


class Settings(NamedTuple):
    """What all workers must agree on of a loop's data."""

    numbers: dict[str, int]
    required: dict[str, str]
    shards: list[int] | None = None


def is_split_by_rank(x: Any) -> bool:
    """Whether a sampler or a data set gives each of torch's ranks only a part."""
    sizes = (getattr(x, name, None) for name in ("num_replicas", "world_size"))
    return any(isinstance(size, int) and size > 1 for size in sizes)


class EpochSetter:
    """Calls `set_epoch`, counting on from the epoch that the program has set."""

    def __init__(self, x: Any, has_one_epoch: bool) -> None:
        first = getattr(x, "epoch", None)
        self._first = first if isinstance(first, int) else 0
        # The program may have set one that does not show, for a loop of its own over the epochs.
        self._is_needed = hasattr(x, "set_epoch") and not has_one_epoch

    def set(self, x: Any, epoch: int) -> None:
        if self._is_needed:
            x.set_epoch(self._first + epoch)
