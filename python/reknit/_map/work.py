"""A map's data, as the native module asks for it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from reknit._data.loader import Key, Loader
from reknit._data.seeds import seed_of_batch
from reknit._data.streams.readers import Cursor, Opening, Piece, Readers, Reading, Recipe, Request
from reknit._replica import Abreast

#: Takes a batch and its seed, and gives its result.
Compute = Callable[[Any, int], Any]


class BatchWork:
    """That of an indexed data set."""

    def __init__(self, loader: Loader, compute: Compute, seed: int) -> None:
        self._loader, self._compute, self._seed = loader, compute, seed
        self._expected: list[tuple[int, int]] = []
        self.close = loader.close

    def _key(self, start: int, end: int) -> Key:
        return list(range(start, end)), seed_of_batch(self._seed, start)

    def expect(self, batches: list[tuple[int, int]]) -> None:
        self._expected = batches

    def run(self, start: int, end: int) -> Any:
        def following() -> Iterator[Key]:
            return (self._key(*later) for later in self._expected[self._expected.index((start, end)) + 1 :])

        return self._compute(self._loader.load(self._key(start, end), following), seed_of_batch(self._seed, start))


class LaneWork:
    """That of a stream."""

    def __init__(self, readers: Readers, compute: Compute, seed: int, lanes: int, batch: int, abreast: Abreast) -> None:
        self._readers, self._compute, self._seed = readers, compute, seed
        self._lanes, self._batch, self._abreast = lanes, batch, abreast
        #: The number that each of its lanes has among them, and the latest cursors of those that it has begun.
        self._numbers: dict[int, int] = {}
        self._cursors: dict[int, Cursor] = {}
        self.close = readers.close

    def _recipe(self, piece: Piece) -> Recipe:
        return (piece,), seed_of_batch(seed_of_batch(~self._seed, piece[0]), piece[1])

    def _request(self, lane: int, passes: int) -> Request:
        """That of a pass which comes this many after the lane's latest."""
        size = self._abreast.width * self._batch
        first = self._cursors[lane][0] + passes * size
        start = first + self._abreast.position * self._batch
        return Request(((lane, first + size, first + size),), (self._recipe((lane, start, start + self._batch)),))

    def hold(self, lanes: Sequence[int], is_whole: bool) -> None:
        self._numbers = {lane: number for lane, number in self._numbers.items() if lane in lanes}
        self._cursors = {lane: cursor for lane, cursor in self._cursors.items() if lane in lanes}
        for lane in lanes:
            self._numbers.setdefault(lane, next(number for number in count() if number not in self._numbers.values()))
        seen = 1 if is_whole else self._lanes
        self._readers.keep({lane: (Opening(0, seen, self._seed), at) for lane, at in self._numbers.items()})

    def read(self, lane: int, cursor: Cursor, upto: int) -> Reading:
        self._cursors[lane] = cursor
        request = self._request(lane, 0)._replace(asks=((lane, upto, upto),))
        reading = self._readers.read(request, self._cursors.__getitem__, lambda _: None)[lane]
        ahead = range(1, self._readers.depth(len(self._numbers)) + 1)
        requests = [self._request(one, passes) for passes in ahead for one in self._cursors]
        self._readers.expect(requests, self._cursors.__getitem__)
        return reading

    def run(self, piece: Piece) -> Any:
        recipe = self._recipe(piece)
        return self._compute(self._readers.batch(recipe, {}), recipe[1])
