"""What a step does to a torch model: its gradients and its buffers. Importing this imports torch.

Every member makes the same calls in an attempt, whatever its share of the data: one for each bucket, one for the
buffers that are expected to change, the summary, and one for whatever is left if the summary shows that there is any.
All that the host needs from a GPU is read in one wait, just before the summary.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import ne
from typing import Any

import torch

from reknit._arrays import scans
from reknit._arrays.readback import Number, Readback
from reknit._errors import Error, MismatchError
from reknit._gradients.arrivals import Arrivals, Habits
from reknit._gradients.batches import Batch, Batches
from reknit._gradients.buckets import Bucket, Factor
from reknit._gradients.buffer_plan import BufferPlan
from reknit._gradients.kept import KeptGradients
from reknit._gradients.loose import Carrier, LooseGradients
from reknit._gradients.stamps import unwatched
from reknit._gradients.summary import Note, Summary
from reknit._gradients.trainable import Tracker
from reknit._group.group import calls_made, seats
from reknit._group.lane import Call, Lane, Started
from reknit._group.mean import Weighting
from reknit._profiling import span
from reknit._replica import Abreast
from reknit._round.attempt import Attempt
from reknit._round.kept import Remains, Split
from reknit._round.totals import Terms
from reknit._state.buffer_warnings import BufferWrites
from reknit._state.model import Model
from reknit._state.parameter_writes import ParameterWrites
from reknit._state.snapshot import Snapshot
from reknit._state.state import State

#: A sum in float16 is kept if the scale that it was sent with is within this factor of the true one.
_SCALE_TOLERANCE = 4
_NEVER = 2**64 - 1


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


_NO_FORECAST = _Forecast()


class Reducer:
    """What one loop's reductions share, and what each leaves for the next."""

    def __init__(self, lane: Lane, state: State, exact: bool, reduce_in_float32: bool, has_gpu: bool) -> None:
        self.lane, self.exact, self.reduce_in_float32, self.has_gpu = lane, exact, reduce_in_float32, has_gpu
        #: The members with whom it shares buffers and the summary, and this one's place in a pass of its replica. They
        #: differ from those on `lane` if FSDP spans several ranks. Gradients are then weighted when they get here.
        self.data_lane, self.abreast = lane, Abreast((0,), 0)
        #: Whether the program makes collectives of its own on the same GPU, which must not run beside these.
        self.takes_turns = False
        #: False if no attempt is ever given the work of an earlier one.
        self.keeps_work = True
        #: Whether a micro-batch has the same weight on any worker, so that sums with a lost one's terms stay right.
        self.is_repeatable = True
        self.carried: Carrier = state.gradients
        self.warnings = state.buffer_warnings()
        self.changing_buffers = state.changing_buffers
        self.tracker, self.habits = Tracker(), Habits()
        #: What an aborted attempt has left, and the parameters' marks at its end.
        self.kept: tuple[Batches, list[torch.Tensor], bytes] | None = None
        self.at_start, self.before_batches = Snapshot(), Snapshot()
        self.kept_gradients = KeptGradients()
        self.parameter_writes = ParameterWrites()
        #: Whether any step has had gradients, and whether this worker's first micro-batch of one has.
        self.has_trained = self.begins_with_gradients = False
        self.forecast = _NO_FORECAST
        #: How many passes each member makes in lockstep, or else 0.
        self.passes = 0

    def keep_in_lockstep(self, passes: int) -> None:
        """Backward passes then make collectives, which the buckets must not come between."""
        self.passes, self.takes_turns, self.habits.are_final = passes, True, False

    def begin(self, model: Model, attempt: Attempt) -> "Reduction":
        return Reduction(self, model, attempt.index, attempt.readback)

    def is_kept_work_current(self) -> bool:
        """Whether the program has left the parameters alone since the attempt that was aborted."""
        return self.kept is None or scans.marks(self.kept[1]) == self.kept[2]

    def close(self) -> None:
        self.kept = None
        self.tracker.close()


class Reduction:
    """Reduces the gradients and buffers of one attempt, as its `Participant`.

    In a round that is not split, the whole body counts as each member's one micro-batch.
    """

    def __init__(self, reducer: Reducer, model: Model, index: int, readback: Readback) -> None:
        self._reducer, self._model, self._readback, self._lane = reducer, model, readback, reducer.lane
        #: None until the round is split.
        self._split: Split | None = None
        self._data_lane = reducer.data_lane
        members = seats(self._lane.group)
        self._weighting = Weighting(max(len(members), 1))
        self._step = members, index
        self._forecast = reducer.forecast if reducer.forecast.step == self._step else _NO_FORECAST
        reducer.at_start.take(model.slots)
        reducer.kept_gradients.take(model.parameters, reducer.carried.includes)
        self._loose = LooseGradients(model, reducer.kept_gradients, reducer.carried)
        self._has_begun = False
        self._batches: Batches
        #: How many buckets have been sent, and the calls that have been started and not waited for.
        self._sent = 0
        self._launched: list[Started] = []
        #: Why a call could not be started. It is raised at the commit, and not in the program's backward pass.
        self._failure: Error | None = None
        self._buffer_writes: BufferWrites | None = None
        #: The model's flags before this worker's micro-batches, and after the latest.
        self._flags_before = self._flags_after = b""
        self._summary: Summary | None = None
        self._extras: list[Any] = []
        #: Set if this attempt must not commit, though no member was lost.
        self._must_retry = False
        self._skips = False
        #: The current micro-batch, and for each bucket that has its gradients: which parameters had any.
        self._number, self._is_last = 0, False
        self._present: dict[int, bytes] = {}
        self._weight: Callable[[], Number] = float
        self._last_factor: Factor | None = None
        self._arrivals: Arrivals | None = None
        #: All passes that it has in the step, in the order in which it takes them.
        self._runs: list[range] = []
        model.start_scalers()
        if not reducer.passes:
            reducer.warnings.of_sync_norms(model)

    def split(self, split: Split) -> None:
        self._split, self._weighting = split, Weighting(split.samples)
        if not split.keeps:
            self._reducer.kept = None
        if split.is_resumed:
            self._forecast = _NO_FORECAST

    def begin_batches(self) -> None:
        reducer, split, self._has_begun = self._reducer, self._split, True
        parameters = reducer.tracker.follow(self._model)
        self._loose.follow(parameters)
        reducer.kept_gradients.review()
        kept, reducer.kept = reducer.kept, None
        if split is not None and kept is not None and kept[0].parameters is parameters:
            self._batches = kept[0]
        else:
            snapshot = reducer.at_start if split is None else reducer.before_batches
            exact, may_be_kept = split is not None and reducer.exact, split is not None and reducer.keeps_work
            # A lone member's sums on a GPU are not worth a copy, since it has nobody to lose.
            may_be_kept &= not reducer.has_gpu or len(self._step[0]) > 1
            self._batches = Batches(parameters, exact, may_be_kept, snapshot, self._readback)
            # The work that the others count on was for other parameters.
            self._must_retry |= split is not None and split.keeps
        if split is not None:
            self._runs = _joined([*(range(one.number, one.number + 1) for one in self._batches.done), *split.runs])
            reducer.before_batches.take(self._model.slots)
            self._buffer_writes = BufferWrites(self._model)
            self._flags_before = self._flags_after = self._model.flags()
            self._loose.take_outside()

    def begin_batch(self, number: int, weight: Callable[[], Number]) -> None:
        assert self._split is not None
        reducer, runs, layouts = self._reducer, self._split.runs, self._batches.parameters.buckets
        if number == runs[0].start:
            reducer.parameter_writes.begin(self._model.parameters)
        self._number, self._weight, self._is_last = number, weight, number == runs[-1].stop - 1
        habits = reducer.habits
        if len(layouts) > 1 and (
            habits.are_final is None or (habits.are_final and (habits.are_unused or self._is_last))
        ):
            self._arrivals = Arrivals(habits, layouts, weight, self._readback, self._take_early)
            reducer.tracker.listen(self._arrivals.note)

    def factor(self) -> Factor:
        """That of the current micro-batch, as its weight stands."""
        if self._last_factor is None or self._last_factor.weight != self._weight():
            self._last_factor = Factor(self._weight(), self._weighting)
        return self._last_factor

    def _take_early(self, bucket: int) -> None:
        """Sums a bucket during the backward pass. After the last micro-batch's, buckets leave in their order."""
        assert self._split is not None
        buckets = self._batches.buckets
        with span("accumulate"):
            self._present[bucket] = buckets[bucket].add(self._number, self.factor())
        while self._is_last and self._sent in self._present and not (self._split.is_mixed or self._must_retry):
            self._start(self._reduction(buckets[self._sent]))
            self._sent += 1

    def end_batch(self) -> None:
        reducer, batches = self._reducer, self._batches
        assert self._buffer_writes is not None
        if (problem := self._end_arrivals()) is not None and not self._must_retry:
            self._retry(*problem)
        with unwatched(), span("accumulate"):
            had_gradients = self._collect(self._number, self.factor())
        if len(batches.buckets) > 1 and not reducer.has_gpu:
            scans.release_freed()
        if len(batches.done) == 1:
            batches.began_empty, batches.calls_made = not had_gradients, calls_made()
            reducer.begins_with_gradients |= had_gradients
        if self._is_last:
            reducer.parameter_writes.end(self._readback)
            self._flags_after = self._model.flags()
        if self._model.slots:
            batches.changes.offer(self._model, self._number, self._weight())
            self._buffer_writes.scan()
            reducer.before_batches.restore()

    def _end_arrivals(self) -> tuple[str, str] | None:
        arrivals, self._arrivals = self._arrivals, None
        self._reducer.tracker.listen(None)
        return None if arrivals is None else arrivals.end()

    def _retry(self, cause: str, remedy: str) -> None:
        self._must_retry = True
        print(f"reknit: {cause}, so this step is tried again, and from now on {remedy}", file=sys.stderr)

    def _collect(self, number: int, factor: Factor) -> bool:
        """Moves the parameters' gradients into the sums, and says whether there were any."""
        batches, early, self._present = self._batches, self._present, {}
        is_weighted = self._split is not None and self._reducer.abreast.width > 1
        left = Factor(float(self._weighting.unit), self._weighting) if is_weighted else factor
        present = b""
        if self._split is not None or 1 in scans.has_gradients(batches.parameters.trainable):
            present = b"".join([early.get(at) or one.add(number, left) for at, one in enumerate(batches.buckets)])
        if loose := self._loose.take_inside():
            batches.loose.add(loose, number, left)
        batches.done.append(Batch(number, factor, present, [at for kind, at, _ in loose if kind == "sparse"]))
        has_gradients = bool(loose) or 1 in present
        batches.has_gradients |= has_gradients
        return has_gradients

    def end_batches(self) -> None:
        """On a GPU, sends the rest now: all members must launch in one order, before the program's next calls."""
        if self._reducer.has_gpu and not (self._reducer.takes_turns or self._is_mixed() or self._must_retry):
            self._send_planned()

    def _is_mixed(self) -> bool:
        return self._split is not None and self._split.is_mixed

    def _send_planned(self) -> None:
        self._send_buckets()
        self._send_buffers()

    def _send_buckets(self) -> None:
        buckets = self._batches.buckets
        remaining, self._sent = buckets[self._sent :], len(buckets)
        for bucket in remaining if self._skips else ():
            bucket.spoil()
        self._send(map(self._reduction, remaining))

    def _use_reduced(self) -> None:
        """Has each byte that an earlier attempt has reduced come from one member that has it."""
        buckets, rank = self._batches.buckets, self._lane.group.rank or 0
        notes = [
            json.loads(note) for _, note in self._lane.share(json.dumps([one.reduced for one in buckets]).encode())
        ]
        # Members with other buckets fail the summary.
        for bucket, *by_rank in zip(buckets, *notes, strict=False):
            bucket.make_way(by_rank, rank)

    def _send_buffers(self) -> None:
        if plan := self._forecast.buffers:
            if self._data_lane is not self._lane:
                self._wait()
            self._send(plan.calls(self._batches.changes.possible(), self._first_batch()), self._data_lane)

    def _first_batch(self) -> int:
        if self._split is None:
            return self._data_lane.group.rank or 0
        # One without micro-batches comes after all that have any.
        return self._reducer.abreast.own(min(run.start for run in self._runs)) if self._runs else _NEVER

    def _first_weighted(self) -> int:
        """The number of this worker's first micro-batch with weight. This may wait for the GPU."""
        weighted = [one.number for one in self._batches.done if float(one.factor.weight)]
        return self._reducer.abreast.own(min(weighted)) if weighted and self._runs else self._first_batch()

    def _narrow_scale(self, bucket: Bucket) -> float | None:
        """What to multiply the bucket by if it is sent in half precision. Float16 has room only for a mean."""
        if self._reducer.reduce_in_float32:
            return None
        return {torch.bfloat16: 1.0, torch.float16: self._forecast.scale}.get(bucket.dtype)

    def _reduction(self, bucket: Bucket) -> Call:
        return bucket.reduction(self._runs, self._narrow_scale(bucket))

    def _start(self, call: Call, lane: Lane | None = None) -> None:
        if self._failure is None:
            try:
                with span("start_all_reduce"):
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
                with span("all_reduce"):
                    (lane or self._lane).perform(call)

    def _wait(self) -> None:
        """Waits for the started calls. On a GPU it only orders the current stream after them."""
        while self._launched:
            with span("wait"):
                self._launched.pop(0).wait()
        if self._failure is not None:
            raise self._failure

    def reduce(self, terms: Terms, skips: bool) -> dict[str, Any] | None:
        """Makes the rest of this attempt's calls. Raises `StepAborted` if a member is lost."""
        if self._must_retry:
            return None
        self._skips = skips
        try:
            summary = self._reduce_without_data(terms) if self._split is None else self._reduce_batches(terms)
            self._wait()
        except MismatchError as error:
            raise MismatchError(
                f"workers must train the same parameters in a step, and make the same calls: {error}"
            ) from None
        self._summary = summary
        return None if self._must_retry else {} if summary is None else summary.totals

    def _reduce_batches(self, terms: Terms) -> Summary:
        self._loose.measure(self._readback, reports_outside=any(run.start == 0 for run in self._runs))
        if self._is_mixed():
            self._use_reduced()
        if not self._reducer.has_gpu or self._reducer.takes_turns or self._is_mixed():
            self._send_planned()
        summary = self._summarise(terms)
        expected = self._forecast.scale
        if expected is not None and not self._reducer.reduce_in_float32 and summary.weight > 0:
            error = expected / self._weighting.scale(summary.weight)
            if not 1 / _SCALE_TOLERANCE <= error <= _SCALE_TOLERANCE:
                # Those sums may have overflowed or underflowed. This member's terms are still there in float32.
                self._send(one.reduction(self._runs) for one in self._batches.buckets if one.dtype is torch.float16)
        return summary

    def _reduce_without_data(self, terms: Terms) -> Summary | None:
        self.begin_batches()
        if not self._model.parameters and not self._model.slots:
            return None
        if self._data_lane.group.rank == 0:
            self._batches.changes.offer(self._model, 0, 1.0)
        self._collect(0, Factor(1.0, self._weighting))
        # Such a loop often has no gradients at all, so the buckets wait for the summary unless the last step had some.
        if self._forecast.has_gradients:
            self._send_buckets()
        self._send_buffers()
        summary = self._summarise(terms)
        if any(summary.used):
            self._send_buckets()
        else:
            self._batches.buckets = []
        return summary

    def _gradients_are_late(self, late_norm: float) -> bool:
        """Whether gradients came after the micro-batch loop, though this worker's steps never begin with any.

        That is right only for a first micro-batch of weight 0, or for gradients that all come from a collective.
        """
        batches, done = self._batches, self._batches.done
        count = len(done) * self._reducer.abreast.width
        if self._reducer.begins_with_gradients or not batches.began_empty or count < 2 or late_norm == 0:
            return False
        is_shared = calls_made() > batches.calls_made and not any(one.has_gradients for one in done)
        return float(done[0].factor) > 0 and not is_shared

    def _summarise(self, terms: Terms) -> Summary:
        self._wait()
        reducer, batches, slots = self._reducer, self._batches, self._model.slots
        zeroed, extras = self._loose.report(batches.loose)
        used, present = batches.reached(only_weighted=True), batches.reached(only_weighted=False)
        # A bucket gives such a parameter zeros if no micro-batch had a gradient for it.
        if zeroed:
            used, present = (bytes(x or at in zeroed for at, x in enumerate(flags)) for flags in (used, present))
        changes = batches.changes.settled()
        confirmed, writes = changes.confirmed(), self._buffer_writes
        carried, buffers = self._forecast.buffers.split(confirmed) if slots else (b"", {})
        changed = writes.to_warn_of(reducer.before_batches.comparable(confirmed)) if writes and slots else set()
        extras = {kind: part for kind, part in extras.items() if part}
        is_comparable = bool(self._runs) and not self._skips
        late_norm = self._loose.late_norm() if is_comparable else math.nan
        written = reducer.parameter_writes.first_written()
        is_switched = self._flags_before != self._flags_after
        own = Note(
            batches.parameters.trainable_digest,
            batches.parameters.strides_digest,
            has_gradients=bool(extras),
            has_buffers=bool(buffers or changes.parted),
            gradients_are_late=not self._skips and self._gradients_are_late(late_norm),
            late_norm=late_norm,
            weight=sum(float(one.factor.weight) for one in batches.done),
            first_batch=self._first_batch(),
            first_weighted=self._first_weighted(),
            last_batch=max((run.stop - 1 for run in self._runs), default=0),
            position=reducer.abreast.position,
            batches=len(batches.done),
            written=-1 if written is None else written,
            used=used,
            present=present,
            buffers=carried,
            changed=bytes(map(changed.__contains__, range(len(slots)))),
            flags=b"" if self._split is None else self._model.flags(),
            switched=bytes(map(ne, self._flags_before, self._flags_after) if is_switched else len(self._flags_before)),
            terms=terms.encode(),
        )
        with span("summary"):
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
        for bucket in self._batches.buckets:
            scans.set_gradients(bucket.parameters, bucket.gradients(scale))
        if 0 in summary.used:
            for parameter, is_used in zip(self._batches.parameters.trainable, summary.used, strict=True):
                if not is_used:
                    parameter.grad = None
        self._loose.apply(self._extras, scale, is_weightless=not summary.weight)
        # A member without micro-batches has not run the code in them that freezes a layer or switches its mode.
        if 1 in summary.switched:
            each = zip(summary.switched, summary.flags, self._model.flags(), strict=False)
            self._model.set_flags(bytes(last if is_switched else own for is_switched, last, own in each))
        adopted, plan = self._adopt_buffers(summary), self._forecast.buffers
        reducer.changing_buffers.update(adopted)
        if summary.source is not None and (adopted or plan):
            # With weights on a GPU, a member sends its buffers before it knows whether micro-batch 0 has any weight.
            plan = plan.following(adopted, rows=2 if reducer.has_gpu and self._split is not None else 1)
        members, index = self._step
        reducer.forecast = _Forecast((members, index + 1), any(summary.used), scale, plan)
        reducer.has_trained |= any(summary.used)
        if summary.batches > 1 and 1 in summary.changed:
            reducer.warnings.of_step(self._model, summary.changed, reducer.has_trained, reducer.passes == 1)

    def _adopt_buffers(self, summary: Summary) -> dict[int, torch.Tensor | None]:
        reducer, source = self._reducer, summary.source
        if self._split is None and self._data_lane.group.rank != 0:
            reducer.at_start.restore()
        adopted = {} if source is None else self._forecast.buffers.received(source.buffers, source.first_batch)
        for extras in self._extras:
            adopted |= extras.get("buffers", {})
            reducer.at_start.separate(extras.get("parted", []))
        reducer.at_start.adopt(adopted)
        return adopted

    @property
    def has_gradients(self) -> bool:
        kept = self._reducer.kept
        return self._batches.has_gradients if self._has_begun else kept is not None and kept[0].has_gradients

    def undo(self, may_keep: bool) -> Remains:
        """The step has not committed: takes back what it did to the buffers, the gradients and the flags."""
        reducer, parameters = self._reducer, self._model.parameters
        self._must_retry |= self._end_arrivals() is not None
        # Which flags the later micro-batches begin with would depend on the attempts.
        may_keep &= not self._flags_before or self._model.flags() == self._flags_before
        self._model.set_flags(self._flags_before)
        reducer.parameter_writes.abort(self._readback)
        reducer.at_start.restore()
        reducer.kept_gradients.restore(parameters)
        batches = self._batches if self._has_begun else reducer.kept[0] if reducer.kept else None
        remains = Remains.WRONG if self._must_retry else batches.salvage() if batches and may_keep else Remains.LOST
        if remains is Remains.MIXED and not reducer.is_repeatable:
            remains = Remains.LOST
        reducer.kept = (batches, parameters, scans.marks(parameters)) if batches and remains < Remains.LOST else None
        return remains


def _joined(runs: Iterable[range]) -> list[range]:
    """The same numbers in the same order, in as few runs as can be."""
    joined: list[range] = []
    for run in runs:
        joined.append(range(joined.pop().start, run.stop) if joined and joined[-1].stop == run.start else run)
    return joined
