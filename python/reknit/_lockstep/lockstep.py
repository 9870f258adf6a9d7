"""The passes of one loop in lockstep."""

import sys
from collections.abc import Callable
from typing import Any

from reknit import _device
from reknit._arrays.kinds import uses_torch
from reknit._errors import listed, warn_caller
from reknit._group.group import Group, set_pass
from reknit._lockstep.group import PassGroup
from reknit._lockstep.passes import Pass
from reknit._round.attempt import Attempt
from reknit._state.state import State

_TOO_LARGE = (
    "this worker takes {} samples at once, more than micro_batch={}, so that a pass in lockstep has the same samples "
    "with any workers. To save memory, add workers, or cut each step into N passes with lockstep=N"
)
_BATCH_NORM = (
    "in lockstep the BatchNorm {} normalises over each worker's part of a pass, so the result depends on the number of "
    "workers. Use torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)"
)
_RANDOM = (
    "a pass in lockstep has drawn random numbers, as dropout does. Which samples get which depends on the number of "
    "workers, so the result is not the same with any workers, though it is as good"
)


def _torchs_streams() -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in _device.generators()]


class Lockstep:
    def __init__(self, world: Group, state: State, has_siblings: bool, micro_batch: int | None) -> None:
        self._world, self._state, self._has_siblings, self._micro_batch = world, state, has_siblings, micro_batch
        self._pass: Pass | None = None
        self._has_begun = False
        #: Torch's random streams as the loop's first pass began, until it ends.
        self._streams: list[bytes] | None = None
        self._undo: Callable[[], None] = lambda: None
        self._stand_in = self._call
        if uses_torch():
            from reknit._lockstep.sync_norm import take_over

            self._undo = take_over(world, lambda: self._pass is not None)
            self._stand_in = sys.modules["torch"].compiler.disable(self._call)

    def _call(self, plain: Group, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        assert self._pass is not None
        if plain.is_member:
            return getattr(PassGroup(self._pass, plain), name)(*arguments, **keywords)
        attribute = getattr(plain, name)
        return attribute(*arguments, **keywords) if callable(attribute) else attribute

    def begin_pass(self, attempt: Attempt, samples: int | None, busy_members: int | None) -> None:
        """This worker has so many `samples`, or None in a loop without data."""
        shadows = frozenset(() if busy_members is None else self._world.members[busy_members:])
        self._pass = Pass(attempt, shadows, self._has_siblings)
        set_pass(self._stand_in)
        if samples is None:
            return
        if self._micro_batch is not None and samples > self._micro_batch:
            warn_caller(_TOO_LARGE.format(samples, self._micro_batch))
            self._micro_batch = None
        if not self._has_begun and attempt.members > 1:
            self._has_begun, self._streams = True, _torchs_streams()
            self._warn_of_batch_norms()

    def _warn_of_batch_norms(self) -> None:
        model: Any = self._state.model(afresh=False)
        if model is not None and (names := [name for name, norm in model.local_norms if norm.training]):
            warn_caller(_BATCH_NORM.format(listed(names)))

    def end_pass(self) -> None:
        (ended, self._pass), (streams, self._streams) = (self._pass, None), (self._streams, None)
        set_pass(None)
        if streams is not None and streams != _torchs_streams():
            warn_caller(_RANDOM)
        if ended is not None:
            ended.end()

    def close(self) -> None:
        self._pass = None
        set_pass(None)
        self._undo()
