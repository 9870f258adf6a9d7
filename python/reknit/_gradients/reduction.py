"""What a step does to a torch model: its gradients and its buffers. Importing this imports torch.

Every member makes the same calls in an attempt, whatever its share of the data: one for each bucket, one for the
buffers that are expected to change, the summary, and one for whatever is left if the summary shows that there is any.
All that the host needs from a GPU is read in one wait, just before the summary.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import ne
from typing import Any

import torch

from reknit._arrays.readback import Number, Readback, Reading
from reknit._errors import Error, MismatchError
from reknit._gradients.buckets import Bucket, Factor
from reknit._gradients.buffer_plan import BufferPlan
from reknit._gradients.first_changes import FirstChanges
from reknit._gradients.kept import KeptGradients
from reknit._gradients.loose import Carrier, LooseGradients
from reknit._gradients.stamps import Stamp, checksum, stamp, unwatched, watch
from reknit._gradients.summary import Note, Summary
from reknit._gradients.trainable import Parameters, Tracker
from reknit._group.group import calls_made, seats
from reknit._group.lane import Call, Lane, Started
from reknit._group.mean import Weighting
from reknit._replica import Abreast
from reknit._round.attempt import Attempt
from reknit._round.totals import Terms
from reknit._state.buffer_warnings import BufferWrites
from reknit._state.model import Model
from reknit._state.parameter_writes import ParameterWrites
from reknit._state.snapshot import Snapshot
from reknit._state.state import State

#: A sum in float16 is kept if the scale that it was sent with is within this factor of the true one.
_SCALE_TOLERANCE = 4


@dataclass(frozen=True)
class _Forecast:
    """What a step expects, given the one before. It decides which calls are made, so all members must have the same.

    They do if the same members have committed the step before. Otherwise all of them start from the defaults.
    """

    #: The members and the index of the step that it is for.
    step: tuple[list[str], int] | None = None
    has_gradients: bool = False
    #: What turns a sum of weighted gradients into their mean.
    scale: float | None = None
    buffers: BufferPlan = field(default_factory=lambda: BufferPlan({}))


class Reducer:
    """What one loop's reductions share, and what each leaves for the next."""

    def __init__(self, lane: Lane, state: State, exact: bool, reduce_in_float32: bool, has_gpu: bool) -> None:
        self.lane, self.exact, self.reduce_in_float32, self.has_gpu = lane, exact, reduce_in_float32, has_gpu
        #: The members with whom it shares buffers and the summary, and this one's place in a pass of its replica. They
        #: differ from those on `lane` if FSDP spans several ranks. Gradients are then weighted when they get here.
        self.data_lane, self.abreast = lane, Abreast((0,), 0)
        #: Whether the program makes collectives of its own on the same GPU, which must not run beside these.
        self.takes_turns = False
        self.carried: Carrier = state.gradients
        self.warnings = state.buffer_warnings()
        self.tracker = Tracker()
        #: Whether a gradient is final when backward has produced it. None until a micro-batch has shown that.
        self.overlap: bool | None = None
        self.at_start, self.before_batches = Snapshot(), Snapshot()
        self.kept_gradients = KeptGradients()
        self.parameter_writes = ParameterWrites()
        #: Whether any step has had gradients, and whether this worker's first micro-batch of one has.
        self.has_trained = self.begins_with_gradients = False
        self.forecast = _Forecast()
        #: How many passes each member makes in lockstep, or else 0.
        self.passes = 0

    def keep_in_lockstep(self, passes: int) -> None:
        """Backward passes then make collectives, which the buckets must not come between."""
        self.passes, self.takes_turns, self.overlap = passes, True, False

    def begin(self, model: Model, attempt: Attempt) -> "Reduction":
        return Reduction(self, model, attempt.index, attempt.readback)

    def close(self) -> None:
        self.tracker.close()


class Reduction:
    """Reduces the gradients and buffers of one attempt, as its `Participant`.

    In a round that is not split, the whole body counts as each member's one micro-batch.
    """

    def __init__(self, reducer: Reducer, model: Model, index: int, readback: Readback) -> None:
        self._reducer, self._model, self._readback, self._lane = reducer, model, readback, reducer.lane
        #: The numbers of this worker's micro-batches, once the round is split.
        self._run: range | None = None
        self._data_lane = reducer.data_lane
        members = seats(self._lane.group)
        self._weighting = Weighting(max(len(members), 1))
        self._step = members, index
        self._forecast = reducer.forecast if reducer.forecast.step == self._step else _Forecast()
        reducer.at_start.take(model.slots)
        reducer.kept_gradients.take(model.parameters)
        self._parameters = Parameters()
        self._loose = LooseGradients(model, reducer.kept_gradients, reducer.carried, reducer.exact)
        self._buckets: list[Bucket] = []
        #: How many buckets have been sent, and the calls that have been started and not waited for.
        self._sent = 0
        self._launched: list[Started] = []
        #: Why a call could not be started. It is raised at the commit, and not in the program's backward pass.
        self._failure: Error | None = None
        #: For each micro-batch: its factor, and a byte for each trainable parameter that is 1 if it had a gradient.
        self._batches: list[tuple[Factor, bytes]] = []
        self._changes = FirstChanges(reducer.at_start, model, readback)
        self._buffer_writes: BufferWrites | None = None
        #: The model's flags before this worker's micro-batches, and after them.
        self._flags_before = self._flags_after = b""
        #: Whether this worker's first micro-batch had no gradient, and how many collectives had been called by its end.
        self._began_empty, self._calls_made = False, 0
        self._summary: Summary | None = None
        self._extras: list[Any] = []
        #: Set if this attempt must not commit, though no member was lost.
        self._must_retry = False
        self._skips = False
        self._number = 0
        self._weight: Callable[[], Number] = float
        self._last_factor: Factor | None = None
        self._arrivals: dict[int, tuple[torch.Tensor, Stamp, Number]] = {}
        #: The gradients' checksums on arrival, until it is known whether the program changes them.
        self._checksums: list[tuple[torch.Tensor, Reading]] = []
        self._missing: list[int] = []
        self._regular = True
        #: Autograd runs the hooks of a CPU's parameters and of a GPU's on different threads.
        self._hook_lock = threading.Lock()
        model.start_scalers()
        if not reducer.passes:
            reducer.warnings.of_sync_norms(model)

    def split(self, run: range, samples: int) -> None:
        self._run, self._weighting = run, Weighting(samples)
        self._changes = FirstChanges(self._reducer.before_batches, self._model, self._readback)

    def begin_batches(self) -> None:
        reducer = self._reducer
        self._parameters = reducer.tracker.follow(self._model)
        self._loose.follow(self._parameters)
        exact = reducer.exact and self._run is not None
        self._buckets = [Bucket(layout, exact) for layout in self._parameters.buckets]
        if self._run is not None:
            reducer.before_batches.take(self._model.slots)
            self._buffer_writes = BufferWrites(self._model)
            self._flags_before = self._flags_after = self._model.flags()
            self._loose.take_outside()

    def begin_batch(self, number: int, weight: Callable[[], Number]) -> None:
        assert self._run is not None
        if number == self._run.start:
            self._reducer.parameter_writes.begin(self._model.parameters)
        self._number, self._weight, self._arrivals, self._regular = number, weight, {}, True
        overlaps = self._reducer.overlap and number == self._run.stop - 1
        self._missing = [len(bucket.parameters) for bucket in self._buckets] if overlaps else []
        self._reducer.tracker.listen(self._on_gradient if overlaps or self._reducer.overlap is None else None)

    def factor(self) -> Factor:
        """That of the current micro-batch, as its weight stands."""
        if self._last_factor is None or self._last_factor.weight != self._weight():
            self._last_factor = Factor(self._weight(), self._weighting)
        return self._last_factor

    def _on_gradient(self, bucket: int, parameter: torch.Tensor) -> None:
        with self._hook_lock, unwatched():
            self._note_gradient(bucket, parameter)

    def _note_gradient(self, bucket: int, parameter: torch.Tensor) -> None:
        self._regular &= id(parameter) not in self._arrivals
        watch(parameter)
        self._arrivals[id(parameter)] = parameter, stamp(parameter), self._weight()
        if self._reducer.overlap is None and parameter.grad is not None:
            self._checksums.append((parameter, self._readback.add(checksum(parameter))))
        if self._missing and self._regular:
            self._missing[bucket] -= 1
            while not self._missing[self._sent]:
                self._buckets[self._sent].add(self._number, self.factor())
                self._start(self._reduction(self._buckets[self._sent]))
                self._sent += 1

    def end_batch(self) -> None:
        reducer, weight = self._reducer, self._weight()
        reducer.tracker.listen(None)
        if self._arrivals:
            changed = any((stamp(one), weight) != (mark, then) for one, mark, then in self._arrivals.values())
            reducer.overlap = self._regular and not changed and self._checksums_hold()
            if self._sent and not reducer.overlap:
                self._retry(
                    "a gradient or its weight changed after backward() had produced it",
                    "gradients are reduced only after the last micro-batch",
                )
        with unwatched():
            had_gradients = self._collect(self._number, self.factor())
        assert self._run is not None and self._buffer_writes is not None
        if self._number == self._run.start:
            self._began_empty, self._calls_made = not had_gradients, calls_made()
            reducer.begins_with_gradients |= had_gradients
        if self._number == self._run.stop - 1:
            reducer.parameter_writes.end(self._readback)
            self._flags_after = self._model.flags()
        self._changes.offer(weight)
        self._buffer_writes.scan()
        reducer.before_batches.restore()
        self._checksums = []

    def _checksums_hold(self) -> bool | None:
        """Whether the gradients are as backward left them; None after an overflow. This may wait for the GPU."""
        now = [self._readback.add(checksum(parameter)) for parameter, _ in self._checksums]
        pairs = [(float(then), float(later)) for (_, then), later in zip(self._checksums, now, strict=True)]
        if not all(math.isfinite(then) for then, _ in pairs):
            return None
        return all(then == later for then, later in pairs)

    def _retry(self, cause: str, remedy: str) -> None:
        self._must_retry = True
        print(f"reknit: {cause}, so this step is tried again, and from now on {remedy}", file=sys.stderr)

    def _collect(self, number: int, factor: Factor) -> bool:
        """Moves the parameters' gradients into the sums, and says whether there were any."""
        trainable = self._parameters.trainable
        present = bytes([parameter.grad is not None for parameter in trainable])
        is_weighted = self._run is not None and self._reducer.abreast.width > 1
        left = Factor(float(self._weighting.unit), self._weighting) if is_weighted else factor
        if self._run is not None or any(present):
            for bucket in self._buckets[self._sent :]:
                bucket.add(number, left)
        has_loose = self._loose.take_inside(left)
        self._batches.append((factor, present))
        for parameter in trainable:
            parameter.grad = None
        return has_loose or any(present)

    def end_batches(self) -> None:
        """On a GPU, sends the rest now: all members must launch in one order, before the program's next calls."""
        if self._reducer.has_gpu and not self._reducer.takes_turns:
            self._send_planned()

    def _send_planned(self) -> None:
        self._send_buckets()
        self._send_buffers()

    def _send_buckets(self) -> None:
        remaining, self._sent = self._buckets[self._sent :], len(self._buckets)
        self._send(map(self._reduction, remaining))

    def _send_buffers(self) -> None:
        if plan := self._forecast.buffers:
            if self._data_lane is not self._lane:
                self._wait()
            self._send(plan.calls(self._changes.possible(), self._first_batch()), self._data_lane)

    def _first_batch(self) -> int:
        return (self._data_lane.group.rank or 0) if self._run is None else self._reducer.abreast.own(self._run.start)

    def _first_weighted(self) -> int:
        """The number of this worker's first micro-batch with weight. This may wait for the GPU."""
        skipped = next((at for at, (factor, _) in enumerate(self._batches) if float(factor.weight)), 0)
        return self._first_batch() + skipped * self._reducer.abreast.width

    def _narrow_scale(self, bucket: Bucket) -> float | None:
        """What to multiply the bucket by if it is sent in half precision. Float16 has room only for a mean."""
        if self._reducer.reduce_in_float32:
            return None
        return {torch.bfloat16: 1.0, torch.float16: self._forecast.scale}.get(bucket.dtype)

    def _reduction(self, bucket: Bucket) -> Call:
        return bucket.reduction(range(0) if self._run is None else self._run, self._narrow_scale(bucket))

    def _start(self, call: Call, lane: Lane | None = None) -> None:
        if self._failure is None:
            try:
                self._launched.append((lane or self._lane).start(call))
            except Error as error:
                self._failure = error

    def _send(self, calls: Iterable[Call], lane: Lane | None = None) -> None:
        """A GPU is given all calls at once. A CPU makes them on this thread, which saves handing them to another."""
        for call in calls:
            if self._reducer.has_gpu:
                self._start(call, lane)
            else:
                self._wait()
                (lane or self._lane).perform(call)

    def _wait(self) -> None:
        """Waits for the started calls. On a GPU it only orders the current stream after them."""
        while self._launched:
            self._launched.pop(0).wait()
        if self._failure is not None:
            raise self._failure

    def reduce(self, terms: Terms, skips: bool) -> dict[str, Any] | None:
        """Makes the rest of this attempt's calls. Raises `StepAborted` if a member is lost."""
        if self._must_retry:
            return None
        self._skips = skips
        try:
            summary = self._reduce_without_data(terms) if self._run is None else self._reduce_batches(self._run, terms)
            self._wait()
        except MismatchError as error:
            raise MismatchError(
                f"workers must train the same parameters in a step, and make the same calls: {error}"
            ) from None
        self._summary = summary
        return None if self._must_retry else {} if summary is None else summary.totals

    def _reduce_batches(self, run: range, terms: Terms) -> Summary:
        self._loose.measure(self._readback, reports_outside=run.start == 0 < run.stop)
        if not self._reducer.has_gpu or self._reducer.takes_turns:
            self._send_planned()
        summary = self._summarise(terms)
        expected = self._forecast.scale
        if expected is not None and not self._reducer.reduce_in_float32 and summary.weight > 0:
            error = expected / self._weighting.scale(summary.weight)
            if not 1 / _SCALE_TOLERANCE <= error <= _SCALE_TOLERANCE:
                # Those sums may have overflowed or underflowed. This member's terms are still there in float32.
                self._send(bucket.reduction(run) for bucket in self._buckets if bucket.dtype is torch.float16)
        return summary

    def _reduce_without_data(self, terms: Terms) -> Summary | None:
        self.begin_batches()
        if not self._model.parameters and not self._model.slots:
            return None
        if self._data_lane.group.rank == 0:
            self._changes.offer(1.0)
        self._collect(0, Factor(1.0, self._weighting))
        # Such a loop often has no gradients at all, so the buckets wait for the summary unless the last step had some.
        if self._forecast.has_gradients:
            self._send_buckets()
        self._send_buffers()
        summary = self._summarise(terms)
        if any(summary.used):
            self._send_buckets()
        else:
            self._buckets = []
        return summary

    def _gradients_are_late(self, late_norm: float) -> bool:
        """Whether gradients came after the micro-batch loop, though this worker's steps never begin with any.

        That is right only for a first micro-batch of weight 0, or for gradients that all come from a collective.
        """
        batches = len(self._batches) * self._reducer.abreast.width
        if self._reducer.begins_with_gradients or not self._began_empty or batches < 2 or late_norm == 0:
            return False
        is_shared = calls_made() > self._calls_made and not any(any(present) for _, present in self._batches)
        return float(self._batches[0][0]) > 0 and not is_shared

    def _summarise(self, terms: Terms) -> Summary:
        self._wait()
        reducer, used, seen = self._reducer, 0, 0
        zeroed, extras = self._loose.report()
        for factor, present in self._batches:
            seen |= (flags := int.from_bytes(present, "little"))
            used |= flags if float(factor) else 0
        # A bucket gives such a parameter zeros if no micro-batch had a gradient for it.
        if zeroed:
            used |= int.from_bytes(bytes(map(zeroed.__contains__, range(len(self._parameters.trainable)))), "little")
        changes = self._changes.settled()
        confirmed, writes = changes.confirmed(), self._buffer_writes
        carried, buffers = self._forecast.buffers.split(confirmed)
        changed = set() if writes is None else writes.to_warn_of(reducer.before_batches.comparable(confirmed))
        extras = {kind: part for kind, part in extras.items() if part}
        is_comparable = self._run is not None and bool(self._batches) and not self._skips
        late_norm = self._loose.late_norm() if is_comparable else math.nan
        written = reducer.parameter_writes.first_written()
        own = Note(
            self._parameters.trainable_digest,
            self._parameters.strides_digest,
            has_gradients=bool(extras),
            has_buffers=bool(buffers or changes.parted),
            gradients_are_late=not self._skips and self._gradients_are_late(late_norm),
            late_norm=late_norm,
            weight=sum(float(factor.weight) for factor, _ in self._batches),
            first_batch=self._first_batch(),
            first_weighted=self._first_weighted(),
            position=reducer.abreast.position,
            batches=len(self._batches),
            written=-1 if written is None else written,
            used=used.to_bytes(len(self._parameters.trainable), "little"),
            present=(used | seen).to_bytes(len(self._parameters.trainable), "little"),
            buffers=carried,
            changed=bytes(map(changed.__contains__, range(len(self._model.slots)))),
            flags=b"" if self._run is None else self._model.flags(),
            switched=bytes(map(ne, self._flags_before, self._flags_after)),
            terms=terms.encode(),
        )
        summary = Summary(self._data_lane, own, self._model.parameter_names)
        if summary.strides_differ:
            reducer.tracker.use_contiguous_buckets()
            self._retry("members keep a parameter in different memory formats", "its gradient is rearranged")
        elif summary.has_extras:
            is_source = own.batches and summary.source is not None and summary.source.first_batch == own.first_batch
            of_buffers = {"buffers": buffers, "parted": changes.parted} if is_source else {}
            if self._data_lane is self._lane:
                self._extras = self._lane.all_gather(extras | of_buffers)
            else:
                self._extras = self._lane.all_gather(extras) + self._data_lane.all_gather(of_buffers)
        return summary

    @torch.no_grad()
    def apply(self, total_weight: float) -> None:
        """The step has committed: gives the model its gradients and buffers."""
        reducer, summary = self._reducer, self._summary
        if summary is None:
            return
        scale = self._weighting.scale(total_weight)
        for bucket in self._buckets:
            for parameter, gradient in zip(bucket.parameters, bucket.gradients(scale), strict=True):
                parameter.grad = gradient
        if not all(summary.used):
            for parameter, is_used in zip(self._parameters.trainable, summary.used, strict=True):
                if not is_used:
                    parameter.grad = None
        self._loose.apply(self._extras, scale, is_weightless=not summary.weight)
        # A member without micro-batches has not run the code in them that freezes a layer or switches its mode.
        if any(summary.switched):
            each = zip(summary.switched, summary.flags, self._model.flags(), strict=False)
            self._model.set_flags(bytes(last if is_switched else own for is_switched, last, own in each))
        adopted, plan = self._adopt_buffers(summary), self._forecast.buffers
        if summary.source is not None:
            # With weights on a GPU, a member sends its buffers before it knows whether micro-batch 0 has any weight.
            plan = plan.following(adopted, rows=2 if reducer.has_gpu and self._run is not None else 1)
        members, index = self._step
        reducer.forecast = _Forecast((members, index + 1), any(summary.used), scale, plan)
        reducer.has_trained |= any(summary.used)
        if summary.batches > 1:
            reducer.warnings.of_step(self._model, summary.changed, reducer.has_trained, reducer.passes == 1)

    def _adopt_buffers(self, summary: Summary) -> dict[int, torch.Tensor | None]:
        reducer, source = self._reducer, summary.source
        if self._run is None and self._data_lane.group.rank != 0:
            reducer.at_start.restore()
        adopted = {} if source is None else self._forecast.buffers.received(source.buffers, source.first_batch)
        for extras in self._extras:
            adopted |= extras.get("buffers", {})
            reducer.at_start.separate(extras.get("parted", []))
        reducer.at_start.adopt(adopted)
        return adopted

    def undo(self) -> None:
        """The step has not committed: takes back what it did to the buffers, the gradients and the flags."""
        self._model.set_flags(self._flags_before)
        self._reducer.parameter_writes.abort(self._readback)
        self._reducer.tracker.listen(None)
        self._reducer.at_start.restore()
        self._reducer.kept_gradients.restore(self._model.parameters)
