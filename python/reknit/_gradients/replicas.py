"""What a step does to a model whose replica has several ranks. Importing this imports torch.

Torch sums each pass inside the replica. Each rank then treats its shards as a plain model, which it reduces with its
counterparts. That begins only after the last backward pass, so the two kinds of collective never run at once.
"""

import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from reknit._arrays.dtensors import is_dtensor, local
from reknit._arrays.readback import Number
from reknit._errors import StepAborted, UsageError
from reknit._gradients.passes import PassSums
from reknit._gradients.reduction import Reducer
from reknit._group.lane import Lane
from reknit._replica import Abreast
from reknit._round.attempt import Attempt
from reknit._round.kept import Remains, Split
from reknit._round.totals import Terms
from reknit._state.copies import compare_copies
from reknit._state.model import Model
from reknit._state.stand_ins import StandIns


class ReplicaReducer:
    """What one loop's reductions share."""

    def __init__(self, reducer: Reducer, data_lane: Lane, abreast: Abreast, replica_size: int) -> None:
        self.inner, self._carried = reducer, reducer.carried
        reducer.data_lane, reducer.abreast, reducer.carried = data_lane, abreast, self
        reducer.takes_turns, reducer.habits.are_final = True, False
        self.stand_ins = StandIns()
        self.sums = PassSums(abreast.ranks, reducer.passes > 0) if abreast.width > 1 else None
        self._committed: list[list[torch.Tensor]] = []
        #: Without torch's group, the ranks are not one model.
        self.has_compared_copies = not dist.is_initialized() or dist.get_world_size() != replica_size

    def begin(self, model: Model, attempt: Attempt) -> "ReplicaReduction":
        if not self.has_compared_copies:
            _keep_own_random_state(model)
        if self.sums is not None:
            self.sums.follow(model)
        return ReplicaReduction(self, model, attempt)

    def committed(self, parameters: list[torch.Tensor], accumulating: Iterable[torch.Tensor]) -> None:
        self._committed = [parameters, list(accumulating)]

    def includes(self, parameter: torch.Tensor) -> bool:
        """A stand-in's gradient is a new object at each look, so nothing shows that the program has dropped it."""
        return True

    def is_kept_work_current(self) -> bool:
        return self.inner.is_kept_work_current()

    def carry(self) -> None:
        """Tells the state of the last commit, once the parameters have their gradients."""
        originals, (committed, self._committed) = self.stand_ins.originals, (self._committed, [])
        if committed:
            self._carried.committed(*([originals.get(id(one), one) for one in each] for each in committed))

    def close(self) -> None:
        self.inner.close()
        if self.sums is not None:
            self.sums.close()


def _keep_own_random_state(model: Model) -> None:
    """At a process's first random operation on a GPU's DTensor, torch would give it rank 0's random state."""
    random = sys.modules.get("torch.distributed.tensor._random")
    on_gpu = next((one for one in model.sharded() if is_dtensor(one) and one.device_mesh.device_type == "cuda"), None)
    if random is not None and on_gpu is not None and random._rng_tracker is None:
        random._rng_tracker = random.OffsetBasedRNGTracker(on_gpu.device_mesh, run_state_sync=False)  # type: ignore[attr-defined]


class ReplicaReduction:
    """One attempt's `Participant`."""

    def __init__(self, reducer: ReplicaReducer, model: Model, attempt: Attempt) -> None:
        self._reducer, self._model, self._goes_on = reducer, model, attempt.goes_on
        self._sums, self._mirroring = reducer.sums, reducer.stand_ins.mirroring
        self._is_split, self._is_warm_up = False, attempt.is_warm_up
        self._marks = self._mark_sharded_slots()
        shards = copy.copy(model)
        shards.parameters = reducer.stand_ins.follow(model.parameters)
        shards.dtensors = reducer.stand_ins.originals
        self._lay_gradients_out()
        with self._mirroring():
            self._inner = reducer.inner.begin(shards, attempt)

    def _mark_sharded_slots(self) -> dict[str, tuple[int, int, int]]:
        each = ((name, table[key]) for name, (table, key) in self._model.sharded_slots.items())
        return {name: (id(x), x._version, local(x)._version) for name, x in each}

    def _with_odd_gradients(self) -> list[Any]:
        """Tensor parallelism may leave a gradient as partial sums."""
        each = self._reducer.stand_ins.dtensors
        return [one for one in each if (x := one.grad) is not None and x._spec.placements != one._spec.placements]

    def _lay_gradients_out(self) -> None:
        """A collective of torch's, if any is odd."""
        for one in self._with_odd_gradients():
            one.grad = one.grad.redistribute(placements=one.placements)

    def _meet(self) -> None:
        if not self._goes_on():
            raise StepAborted("a member was lost")

    def _compare_copies(self) -> None:
        """Once in a loop, when the state is the job's and the ranks have agreed to go on."""
        if not self._reducer.has_compared_copies and not self._is_warm_up:
            self._reducer.has_compared_copies = True
            compare_copies(self._model, self._reducer.inner.abreast.ranks)

    def split(self, split: Split) -> None:
        self._is_split = True
        self._inner.split(split)

    def begin_batches(self) -> None:
        if self._with_odd_gradients():
            if self._goes_on():
                self._lay_gradients_out()
            # Otherwise the attempt is lost, and those gradients with it.
            self._drop_odd_gradients()
        with self._mirroring():
            self._inner.begin_batches()

    def _drop_odd_gradients(self) -> None:
        for one in self._with_odd_gradients():
            one.grad = None

    def begin_batch(self, number: int, weight: Callable[[], Number]) -> None:
        self._compare_copies()
        self._inner.begin_batch(number, weight)
        if self._sums is not None:
            self._sums.begin(self._inner.factor)

    def end_batch(self) -> None:
        self._lay_gradients_out()
        if self._sums is not None:
            self._sums.end()
        with self._mirroring():
            self._inner.end_batch()

    def end_batches(self) -> None:
        self._inner.end_batches()

    def reduce(self, terms: Terms, skips: bool) -> dict[str, Any] | None:
        if changed := [name for name, mark in self._mark_sharded_slots().items() if mark != self._marks[name]]:
            raise UsageError(f"the DTensor {changed[0]} was changed before the commit; change it afterwards")
        sums = self._sums if not self._is_split and self._sums is not None and self._sums.has_others else None
        if not self._is_split and not self._reducer.has_compared_copies:
            self._meet()
            self._compare_copies()
        if sums is not None or self._with_odd_gradients():
            self._meet()
            self._lay_gradients_out()
        if sums is not None:
            sums.sum_others()
        with self._mirroring():
            return self._inner.reduce(terms, skips)

    def apply(self, total_weight: float) -> None:
        with self._mirroring():
            self._inner.apply(total_weight)
        self._reducer.carry()

    @property
    def has_gradients(self) -> bool:
        return self._inner.has_gradients

    def undo(self, may_keep: bool) -> Remains:
        if self._sums is not None:
            self._sums.cancel()
        self._model.fsdp.reset()
        self._drop_odd_gradients()
        with self._mirroring():
            return self._inner.undo(may_keep)
