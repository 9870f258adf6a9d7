"""Warning of buffers that do not get the value that one process would give them. Importing this imports torch."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

from reknit._arrays.readback import Readback
from reknit._errors import listed, warn_caller
from reknit._state.model import Model
from reknit._state.parameter_writes import ParameterWrites
from reknit._state.snapshot import Snapshot, form

_IN_STEPS = (
    "{} changed in a micro-batch, and a step keeps the change of only one of its micro-batches. For a count or a sum, "
    "call step.add(name=x) in each micro-batch, and add step.totals[name] to the buffer after the commit"
)
_STATISTICS = (
    "{} took the statistics of only one micro-batch in each step. To compute statistics over a whole data set, run "
    "torch.optim.swa_utils.update_bn on every member, outside job.steps and job.map; or sum them with step.add"
)
_IN_MAPS = (
    "{} changed in job.map, which puts buffers back after each batch. Put the model in eval mode, or return the counts "
    "from the function and add them up. To compute BatchNorm's statistics, run torch.optim.swa_utils.update_bn on "
    "every member, outside job.map"
)
_PARAMETER_IN_MAPS = (
    "the parameter {} was written in job.map, which only the worker with that batch sees. Change parameters outside "
    "the map, on every member, and use no Embedding(max_norm=)"
)
_SYNC = (
    "the SyncBatchNorm {} normalises over one micro-batch, as BatchNorm does, and not over the global batch. Pass "
    "lockstep=True to job.steps, or use GroupNorm"
)


class BufferWarnings:
    """Gives each kind of warning once for each tensor of a job."""

    def __init__(self) -> None:
        #: The text of each warning that has been given, with the name of its tensor.
        self._given: set[tuple[str, str]] = set()

    def _warn(self, text: str, names: Iterable[str]) -> None:
        if new := [name for name in names if (text, name) not in self._given]:
            self._given.update((text, name) for name in new)
            warn_caller(text.format(listed(new)))

    def of_step(self, model: Model, flags: bytes, has_trained: bool, in_one_pass: bool) -> None:
        """`flags` has a byte for each buffer, which is 1 if it has changed in a step of several micro-batches.

        If those were `in_one_pass` in lockstep, a SyncBatchNorm has seen all of them.
        """
        whole = [norm for _, norm in model.sync_norms if in_one_pass]
        changed = set(compress(range(len(model.slots)), flags))
        self._warn(_IN_STEPS, (model.slot_names[at] for at in sorted(changed.difference(model.statistics))))
        # In training, a moving average over one micro-batch of each step is good enough, and gets no warning.
        each = ((at, norm) for at, norm in model.statistics.items() if at in changed and norm not in whole)
        lacking = (at for at, norm in each if not has_trained or getattr(norm, "momentum", 0) is None)
        self._warn(_STATISTICS, (model.slot_names[at] for at in lacking))

    def of_sync_norms(self, model: Model) -> None:
        self._warn(_SYNC, (name for name, norm in model.sync_norms if norm.training))

    def of_map(self, buffers: Iterable[str], parameters: Iterable[str]) -> None:
        self._warn(_IN_MAPS, buffers)
        self._warn(_PARAMETER_IN_MAPS, parameters)


def _mark(x: Any) -> tuple[Any, int]:
    return x, 0 if x is None or x.is_inference() else x._version


class BufferWrites:
    """Finds written or replaced buffers by their version counters. Kernels such as BatchNorm's do not count there."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._marks = {at: _mark(_value(model, at)) for at in model.watched_slots}
        self._written: set[int] = set()
        self._ignored = set(model.derived)

    def scan(self) -> None:
        """Notes which buffers have been written. Call it before they are restored."""
        for at, (then, version) in self._marks.items():
            now, new_version = _mark(_value(self._model, at))
            if now is not then or new_version != version:
                (self._ignored if self._is_cache(at) else self._written).add(at)

    def _is_cache(self, number: int) -> bool:
        """Whether it is a buffer that no state dict has, and that has taken a new form."""
        if number not in self._model.transient_slots:
            return False
        now, then = _value(self._model, number), self._marks[number][0]
        return now is None or then is None or form(now) != form(then)

    def to_warn_of(self, changed: Iterable[int]) -> set[int]:
        """The buffers that deserve a warning, among those that `scan` has noted and those in `changed`."""
        return self._written.union(changed) - self._ignored


def _value(model: Model, number: int) -> Any:
    table, key = model.slots[number]
    return table[key]


class MapBuffers:
    """Puts the buffers back after each batch of one map, and remembers which buffers and parameters had changed."""

    def __init__(self, warnings: BufferWarnings) -> None:
        self._warnings, self._snapshot = warnings, Snapshot()
        self._batch: tuple[Model, BufferWrites] | None = None
        self._names: dict[str, None] = {}
        self._has_compared = False
        self._parameter_writes, self._parameter_names = ParameterWrites(), dict[str, None]()

    def begin_batch(self, model: Model) -> None:
        self._snapshot.take(model.slots)
        self._parameter_writes.begin(model.parameters)
        self._batch = model, BufferWrites(model)

    def end_batch(self) -> None:
        assert self._batch is not None
        model, writes = self._batch
        writes.scan()
        readback = Readback()
        self._parameter_writes.end(readback)
        # Comparing waits for a GPU, so it is done for one batch.
        compares, self._has_compared = not self._has_compared, True
        differing = self._snapshot.changes(readback, []).confirmed() if compares else {}
        changed = writes.to_warn_of(self._snapshot.comparable(differing))
        self._names |= {model.slot_names[at]: None for at in sorted(changed)}
        if (written := self._parameter_writes.first_written()) is not None:
            self._parameter_names[model.parameter_names[written]] = None
        self._snapshot.restore()

    def warn(self) -> None:
        self._warnings.of_map(self._names, self._parameter_names)
