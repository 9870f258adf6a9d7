"""This worker's open lanes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from reknit import _native
from reknit._data.loader import Loading
from reknit._data.seeds import LOADING, seed_all
from reknit._data.streams.encoding import encode
from reknit._data.streams.kinds import Opener
from reknit._data.streams.reader import Marker, Reader
from reknit._errors import UsageError

#: A lane, and the start and the end of some of its samples.
Piece = tuple[int, int, int]
#: A position, its digest, the lane's end and an anchor.
Cursor = tuple[int, int, int | None, _native.Anchor | None]
#: Gives the cursor that the job has committed for a lane.
Committed = Callable[[int], Cursor]
#: A reader's cursor, and whether it has turned out to know nothing of lanes.
Reading = tuple[Cursor, bool]
#: The pieces of a micro-batch, and its seed.
Recipe = tuple[tuple[Piece, ...], int]


class Opening(NamedTuple):
    """What a lane is opened with."""

    epoch: int
    lanes: int
    #: It is the same for all lanes.
    seed: int


class Request(NamedTuple):
    """What one step needs of this worker's lanes."""

    #: For each lane: its number, up to where the step takes it, and how far to look.
    asks: tuple[Piece, ...]
    recipes: tuple[Recipe, ...]


class Readers(ABC):
    def __init__(self, loading: Loading) -> None:
        self._loading, self._collate = loading, loading.collator()

    @abstractmethod
    def keep(self, lanes: Mapping[int, tuple[Opening, int]]) -> None:
        """These are its lanes from now on, each with a number that spreads them over loader processes."""

    @abstractmethod
    def read(self, request: Request, committed: Committed, report: Callable[[int], None]) -> dict[int, Reading]:
        """`report` is told of a lane before that can end this worker."""

    def depth(self, batches: int) -> int:
        """How many requests with this many micro-batches each it wants to know ahead."""
        return 0

    def expect(self, requests: Sequence[Request], committed: Committed) -> None:  # noqa: B027
        """These probably come next."""

    @abstractmethod
    def samples(self, piece: Piece) -> list[Any]: ...

    @abstractmethod
    def packed(self, piece: Piece) -> bytes | str:
        """The samples for another worker, or why they cannot be sent."""

    def batch(self, recipe: Recipe, received: Mapping[Piece, list[Any]]) -> Any:
        """A micro-batch of the latest request. The pieces of other workers' lanes have been `received`."""
        pieces, seed = recipe
        samples = [sample for piece in pieces for sample in received.get(piece) or self.samples(piece)]
        if self._loading.collate_fn is not None:
            seed_all(seed ^ LOADING)
        # Many functions replace the items of their dicts, and an aborted step needs the samples again.
        return self._loading.placed(self._collate([one.copy() if type(one) is dict else one for one in samples]))

    @abstractmethod
    def close(self) -> None: ...


class LocalReaders(Readers):
    """Reads in this process."""

    def __init__(self, opener: Opener, loading: Loading, marker: Marker = None) -> None:
        super().__init__(loading)
        self._opener, self._marker = opener, marker
        self._openings: dict[int, Opening] = {}
        self._open: dict[int, tuple[Reader, _native.Window]] = {}

    def keep(self, lanes: Mapping[int, tuple[Opening, int]]) -> None:
        epochs = {lane: opening.epoch for lane, (opening, _) in lanes.items()}
        self._open = {lane: one for lane, one in self._open.items() if epochs.get(lane) == self._openings[lane].epoch}
        self._openings = {lane: opening for lane, (opening, _) in lanes.items()}

    def read(self, request: Request, committed: Committed, report: Callable[[int], None]) -> dict[int, Reading]:
        readings = {}
        for lane, upto, peek in request.asks:
            report(lane)
            if lane not in self._open:
                epoch, lanes, seed = self._openings[lane]
                reader = Reader(self._opener, lane, lanes, epoch, seed, self._marker)
                self._open[lane] = reader, _native.Window(reader, lane, lanes, epoch)
            reader, window = self._open[lane]
            with reader.entered():
                readings[lane] = window.read(committed(lane), upto, peek), reader.is_whole
        return readings

    def samples(self, piece: Piece) -> list[Any]:
        reader, window = self._open[piece[0]]
        with nullcontext() if window.holds_fresh(*piece[1:]) else reader.entered():
            return window.samples(*piece[1:])

    def packed(self, piece: Piece) -> bytes | str:
        samples = self.samples(piece)
        try:
            return encode(samples, "samples")
        except UsageError as error:
            return str(error).partition(", which cannot")[0]

    def close(self) -> None:
        self._open = {}
