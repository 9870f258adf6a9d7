"""Feeding a loop from a stream.

A worker owns the lanes that mostly feed its micro-batches while shares are even. At a step's start it reads its part of
them, and members exchange cursors until they agree on the step's layout. What a micro-batch needs of another's lanes is
then sent to it.
"""

from functools import partial
from typing import Any

from reknit import _native
from reknit._data.batching import Batching
from reknit._data.schedule import Cursors, Cut, Feed, Schedule, Serving, Sharing
from reknit._data.streams.encoding import decode
from reknit._data.streams.readers import Opening, Piece, Readers, Recipe, Request
from reknit._errors import Error, warn_caller


class StreamFeeder:
    def __init__(self, readers: Readers, batching: Batching, lanes: int, may_be_whole: bool) -> None:
        self._readers, self._batching, self._lanes, self._may_be_whole = readers, batching, lanes, may_be_whole
        self._slots = lanes if callable(batching.global_batch) else batching.first_slots()
        #: What the lanes that are open depend on: the epoch, whether lane 0 has all, and this worker's slots.
        self._kept: tuple[int, bool, list[int]] | None = None
        self._own: set[int] = set()
        #: Other workers' lanes that it reads too, because their samples cannot be sent.
        self._borrowed: set[int] = set()
        self._has_warned = False

    def _demand(self, step: int) -> tuple[int, int, int | None]:
        return self._batching.wanted(step), self._batching.most, self._batching.wanted_next(step)

    def _cut(self, sharing: Sharing, samples: int) -> Cut:
        return sharing.cut(samples, self._batching.most)

    def _follow_share(self, schedule: Schedule, sharing: Sharing, draft: _native.Draft, feed: Feed) -> None:
        abreast, slots = sharing.abreast, sharing.members if sharing.passes else self._slots
        own = [abreast.own(one) for one in range(*feed.reading_part_of(abreast.passes(slots))) if abreast.reports]
        if self._kept != (kept := (draft.epoch, draft.is_whole, [slots, *own])):
            self._kept, self._borrowed, is_own = kept, set(), set(own).__contains__
            self._own = {lane for lane in range(self._lanes) if is_own(_native.slot_of(lane, self._lanes, slots))}
            self._keep(schedule, draft)

    def _keep(self, schedule: Schedule, draft: _native.Draft) -> None:
        # A slot's lanes take turns, and those of one step should be in different processes.
        turns, count = max(self._lanes // self._slots, 1), 1 if draft.is_whole else self._lanes
        self._readers.keep(
            {
                lane: (Opening(draft.epoch, count, schedule.lane_seed(draft.epoch, 0)), sum(divmod(lane, turns)))
                for lane in self._own | self._borrowed
            }
        )

    def _plan(
        self, step: int, schedule: Schedule, sharing: Sharing, draft: _native.Draft, is_later: bool = False
    ) -> tuple[Cut, dict[int, Recipe], Request]:
        """The cut, this worker's micro-batches by their numbers, and what they and the others need of its lanes."""
        cut = self._cut(sharing, draft.samples)
        seed = partial(schedule.micro_batch_seed, step)
        own = sharing.own(cut.count, is_later)
        recipes = {number: (tuple(draft.pieces(*cut.part(number))), seed(number)) for number in own}
        return cut, recipes, Request(tuple(ask for ask in draft.asks() if ask[0] in self._own), tuple(recipes.values()))

    def serve(self, step: int, schedule: Schedule, sharing: Sharing, feed: Feed) -> Serving:
        draft, wants = feed.draft(self._demand(step), self._may_be_whole), None
        while wants is None:
            self._follow_share(schedule, sharing, draft, feed)
            cut, recipes, request = self._plan(step, schedule, sharing, draft)
            readings = self._readers.read(request, draft.committed, lambda lane: feed.report_reading(lane, self._lanes))
            foreign = [piece for pieces, _ in recipes.values() for piece in pieces if piece[0] not in self._own]
            wants = feed.share_readings(draft, readings, foreign)
        received = self._exchange(wants, schedule, draft, feed) if any(wants) else {}

        requests, later = [], draft
        for index in range(step + 1, step + 1 + self._readers.depth(len(recipes))):
            if (forecast := self._forecast(index, later)) is None:
                break
            requests.append(self._plan(index, schedule, sharing, later := forecast, is_later=True)[2])
        self._readers.expect(requests, draft.committed)
        return Serving(
            draft.epoch, draft.ends_epoch, cut, lambda number: self._readers.batch(recipes[number], received)
        )

    def warm_up(self, step: int, schedule: Schedule, sharing: Sharing, cursors: Cursors) -> Serving | None:
        step = cursors.place_in_order()[0]
        draft = cursors.draft(self._demand(step), self._may_be_whole)
        if not draft.samples:
            return None
        cut = self._cut(sharing, draft.samples)
        number = sharing.abreast.taken(0, cut.count)
        recipe = tuple(draft.pieces(*cut.part(number))), schedule.micro_batch_seed(step, number)
        self._kept, self._own, self._borrowed = None, {lane for lane, _, _ in recipe[0]}, set()
        self._keep(schedule, draft)
        asks = tuple(ask for ask in draft.asks() if ask[0] in self._own)
        readings = self._readers.read(Request(asks, (recipe,)), draft.committed, lambda _: None)
        if any(readings[lane][0][0] < end for lane, _, end in recipe[0]):
            return None
        return Serving(draft.epoch, False, cut, lambda _: self._readers.batch(recipe, {}))

    def _forecast(self, step: int, before: _native.Draft) -> _native.Draft | None:
        try:
            return None if step == self._batching.steps else before.forecast(self._demand(step))
        except Exception:
            # That is a ramp's, and the step that needs it raises it.
            return None

    def _exchange(
        self, wants: list[list[Piece]], schedule: Schedule, draft: _native.Draft, feed: Feed
    ) -> dict[Piece, list[Any]]:
        """Sends each member what it wants of this worker's lanes, and gives what this one has got."""
        packed = {piece: self._pack(piece) for piece in set().union(*wants) if piece[0] in self._own}
        parts = [[(piece, packed[piece]) for piece in pieces if piece in packed] for pieces in wants]
        received = dict(feed.deliver(parts))
        for lane in {lane for (lane, _, _), data in received.items() if data is None}:
            self._borrow(lane, schedule, draft)
        return {piece: decode(data) for piece, data in received.items() if data is not None}

    def _pack(self, piece: Piece) -> bytes | None:
        if isinstance(packed := self._readers.packed(piece), bytes):
            return packed
        if not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"other workers need samples of lane {piece[0]}, and have to read it themselves. Yield tensors, arrays "
                f"and plain values instead: {packed}"
            )
        return None

    def _borrow(self, lane: int, schedule: Schedule, draft: _native.Draft) -> None:
        if lane not in self._borrowed:
            self._borrowed.add(lane)
            self._keep(schedule, draft)
        position, digest = draft.reading(lane)[:2]
        own, _ = self._readers.read(Request(((lane, position, position),), ()), draft.committed, lambda _: None)[lane]
        if own[:2] != (position, digest):
            raise Error(_native.lane_changed(lane, self._lanes, draft.epoch, position))

    def close(self) -> None:
        self._readers.close()
