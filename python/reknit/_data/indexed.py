"""Feeding a loop from an indexed data set."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from reknit._data.loader import Key, Loader
from reknit._data.orders import GlobalBatch, Order
from reknit._data.schedule import Cursors, Cut, Feed, Schedule, Serving, Sharing

#: A forecast ends after this many steps in a row in which this worker has nothing to do.
_MOST_IDLE_STEPS = 2


class IndexedFeeder:
    def __init__(self, order: Order, loader: Loader, micro_batch: int) -> None:
        self._order, self._loader, self._micro_batch = order, loader, micro_batch

    def serve(self, step: int, schedule: Schedule, sharing: Sharing, feed: Feed) -> Serving:
        return self._serving(step, self._order.begin(step, schedule, feed), schedule, sharing)

    def warm_up(self, step: int, schedule: Schedule, sharing: Sharing, cursors: Cursors) -> Serving:
        return self._serving(step, self._order.peek(step, schedule, cursors), schedule, sharing)

    def _serving(self, step: int, batch: GlobalBatch, schedule: Schedule, sharing: Sharing) -> Serving:
        cut = sharing.cut(batch.samples, self._micro_batch, batch.parts)

        def key(step: int, batch: GlobalBatch, cut: Cut, number: int) -> Key:
            start, end = cut.part(number)
            seed = partial(schedule.micro_batch_seed, step)
            # In lockstep a micro-batch's samples change with the members, and their transforms must not.
            return batch.indices(start, end), list(map(seed, range(start, end))) if sharing.passes else seed(number)

        def following(number: int) -> Iterator[Key]:
            idle = 0
            for index, later in enumerate(chain([batch], self._order.following(step, schedule, batch)), step):
                its_cut = sharing.cut(later.samples, self._micro_batch, later.parts)
                own = sharing.own(its_cut.count, is_later=index > step)
                yield from (key(index, later, its_cut, one) for one in own if index > step or one > number)
                if (idle := 0 if own else idle + 1) == _MOST_IDLE_STEPS:
                    return

        def load(number: int) -> Any:
            return self._loader.load(key(step, batch, cut, number), partial(following, number))

        return Serving(batch.epoch, batch.ends_epoch, cut, load)

    def close(self) -> None:
        self._loader.close()
        self._order.close()
