"""A loop of rounds in which the state's gradients are reduced. `job.rounds` and `job.steps` are both made of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from reknit._arrays.kinds import uses_torch
from reknit._data.batching import Settings
from reknit._errors import UsageError
from reknit._group.group import calls_made
from reknit._round.attempt import Attempt, Wording
from reknit._round.loop import LoopSettings, RoundLoop
from reknit._round.membership import Membership
from reknit._round.places import Site
from reknit._round.warm_up import Cue
from reknit._state.state import State
from reknit._train.accelerate import check_accelerate
from reknit._train.progress import Progress

if TYPE_CHECKING:
    from reknit._gradients.optimizers import Guard
    from reknit._gradients.reduction import Reducer
    from reknit._gradients.replicas import ReplicaReducer
    from reknit._state.model import Model


class LoopOptions(NamedTuple):
    """What a loop is opened with."""

    settings: LoopSettings
    exact: bool
    reduce_in_float32: bool
    keeps_work: bool
    has_gpu: bool
    #: How many passes each member makes in lockstep, or else 0.
    passes: int
    #: Whether a micro-batch is the same on any worker: Reknit loads and seeds it, or the program has said so.
    is_repeatable: bool = True
    #: Whether the closure of an optimizer may be the program's, and so may compute gradients.
    checks_closures: bool = True

    @staticmethod
    def of(
        data: Settings, exact: bool, reduce_in_float32: bool, keep_work: bool | None, device: str, passes: int = 0
    ) -> "LoopOptions":
        if exact and not reduce_in_float32:
            raise UsageError("exact=True needs sums in float32; leave out reduce_in_float32=False")
        if exact and passes:
            raise UsageError(
                "exact=True cannot hold with lockstep, where each worker's part of the batch depends on their number. "
                "Leave it out: the result is then the same up to rounding"
            )
        required = data.required | ({} if reduce_in_float32 else {"reduce_in_float32": "False"})
        required |= {"lockstep": str(passes)} if passes else {}
        if exact and uses_torch():
            import torch

            required["number of threads"] = str(torch.get_num_threads())
        keeping = {"keep_work": False} if passes else {} if keep_work is None else {"keep_work": bool(keep_work)}
        settings = LoopSettings(data.numbers | {"exact": exact} | keeping, required, data.shards)
        return LoopOptions(settings, exact, reduce_in_float32, keeping.get("keep_work", True), device != "cpu", passes)


class Training:
    """Making one opens the loop. It must be closed, however that ends."""

    def __init__(
        self,
        membership: Membership,
        state: State,
        options: LoopOptions,
        site: Site,
        wording: Wording,
        progress: Progress | None = None,
    ) -> None:
        check_accelerate(state, membership.is_alone)
        self._progress = progress
        self._membership, self._lane, self._state, self._options = membership, membership.lane, state, options
        self._model: Model | None = None
        self._abreast = state.abreast()
        if options.passes and self._abreast.width != membership.replica.size:
            raise UsageError(
                "lockstep needs every worker to have samples of its own, and these ranks of a replica have the same. "
                "Shard the model with FSDP alone"
            )
        self._loop = RoundLoop(membership, options.settings, site, state, wording, options.passes)
        self._fingerprint: str | None = None
        self._guard: Guard | None = None
        self._reducer: Reducer | ReplicaReducer | None = None
        self._has_checked_state = False
        #: How many collectives had been called as the latest attempt began, and its epoch unless it ends one.
        self._calls_made = 0
        self.epoch: int | None = 0

    @property
    def number(self) -> int:
        """The loop's number in the job, once a round has begun."""
        return self._loop.number

    @property
    def loop(self) -> RoundLoop:
        return self._loop

    def begin(self) -> Attempt | None:
        """The next round, or the same one again after an abort; None at the end."""
        loop, state = self._loop, self._state
        if self._fingerprint is None:
            self._watch_optimizers()
            self._fingerprint, state.cue = state.fingerprint(), None
            if self._membership.is_cold and not state.is_empty:
                loop.prepare(self._fingerprint)
        else:
            self._end_attempt()
        self._check_sharding()
        may_keep = self._reducer is None or self._reducer.is_kept_work_current()
        attempt = loop.begin(self._fingerprint, self._abreast, not state.is_empty, may_keep)
        if attempt is None:
            return None
        self._membership.is_cold, self._calls_made = False, calls_made()
        attempt.is_lent_state_intact = state.loans.take_check()
        if (model := state.model(afresh=False)) is not None:
            self._reducer = self._reducer or self._make_reducer(model)
            attempt.include(self._reducer.begin(model, attempt))
        return attempt

    def audit_if_last(self, attempt: Attempt) -> None:
        self._loop.audit_if_last(attempt)

    def _check_sharding(self) -> None:
        if self._membership.replica.size == 1 and (self._model is None or not self._model.has_dtensors):
            return
        model, self._model = self._model, self._state.model(afresh=False)
        if model is not self._model and self._state.abreast() != self._abreast:
            raise UsageError("the model was sharded inside its step loop; call fully_shard before job.steps")

    def _make_reducer(self, model: "Model") -> "Reducer | ReplicaReducer":
        from reknit._gradients.reduction import Reducer

        options, self._model = self._options, model
        reducer = Reducer(self._lane, self._state, options.exact, options.reduce_in_float32, options.has_gpu)
        reducer.keeps_work, reducer.is_repeatable = options.keeps_work, options.is_repeatable
        if options.passes:
            reducer.keep_in_lockstep(options.passes)
        if self._membership.replica.size == 1 and not model.has_dtensors:
            return reducer
        from reknit._gradients.replicas import ReplicaReducer

        return ReplicaReducer(
            reducer, self._membership.data_lane(self._abreast), self._abreast, self._membership.replica.size
        )

    def watch_gradients(self) -> Callable[[], bool] | None:
        """Gives a function that says whether a backward pass has reached the state since. None if it has no model."""
        if (model := self._state.model(afresh=False)) is None:
            return None
        from reknit._gradients.stamps import watch_for_new

        return watch_for_new(model.parameters)

    def _watch_optimizers(self) -> None:
        if uses_torch():
            from reknit._gradients.optimizers import Guard

            loop = self._loop
            self._guard = Guard(self._state, self._lane.group, lambda: loop.latest, self._options.checks_closures)

    def _show_progress(self) -> None:
        if self._progress is not None and (attempt := self._loop.latest) is not None and attempt.has_committed:
            self._progress.show(attempt)

    def _end_attempt(self) -> None:
        self._loop.end_attempt()
        attempt = self._loop.latest
        self._show_progress()
        if attempt is None or attempt.is_warm_up or self._state.is_empty:
            return
        if calls_made() != self._calls_made:
            self._state.cue = None
        elif attempt.has_committed and self.epoch is not None:
            self._state.cue = Cue(attempt.index, self.epoch, attempt.pace or 0.0)
        self._state.gradients.verify_prediction()
        # An optimizer has its state only after its first step.
        if not self._has_checked_state:
            self._has_checked_state = True
            self._state.check()

    def close(self, broke_off: bool) -> None:
        """`broke_off` says that the program has chosen to leave the loop, and that no exception has ended it."""
        self._state.cue = None
        if self._progress is not None:
            if broke_off:
                self._show_progress()
            self._progress.close()
        if self._guard is not None:
            self._guard.close()
        try:
            self._loop.close(broke_off)
        finally:
            if self._reducer is not None:
                self._reducer.close()
