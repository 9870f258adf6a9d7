"""Reading this worker's lanes ahead, in loader processes. Each lane has one of them."""

import multiprocessing
import multiprocessing.util
import os
import signal
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from reknit._data.loader import Loading, starting_processes
from reknit._data.streams.kinds import Opener
from reknit._data.streams.process import Failure, serve
from reknit._data.streams.readers import Committed, Cursor, Opening, Piece, Readers, Reading, Recipe, Request
from reknit._errors import Error

#: How long a process whose pipe has closed may take to end, and how often a silent one is looked at.
_SECONDS = 1.0


class _RemoteTraceback(Exception):
    pass


class _Process:
    """The worker's end of one loader process."""

    def __init__(self, opener: Opener, loading: Loading, number: int) -> None:
        context, self._timeout = loading.multiprocessing_context, loading.timeout
        context = context if hasattr(context, "Process") else multiprocessing.get_context(context)
        (self._pipe, theirs), self._marker = context.Pipe(), context.RawArray("q", [-1, 0])
        theirs_too = loading._replace(collate_fn=loading.collator(), pin_memory=False, multiprocessing_context=None)
        arguments = theirs, self._marker, opener, theirs_too, number, os.getpid()
        self._process = context.Process(target=serve, args=arguments, daemon=True)
        with starting_processes(), theirs:
            self._process.start()
        #: What the orders that are under way are known by, or None for one whose answer nobody needs.
        self._pending: deque[Hashable] = deque()
        self._answers: dict[Hashable, Any] = {}

    def has_order(self, key: Hashable) -> bool:
        return key in self._answers or key in self._pending

    def order(self, key: Hashable, *message: Any) -> None:
        # Waiting for the answer shows a death.
        with suppress(OSError):
            self._pipe.send(message)
        self._pending.append(key)

    def forget_all_but(self, keys: Sequence[Hashable]) -> None:
        self._pending = deque(key if key in keys else None for key in self._pending)
        self._answers = {key: answer for key, answer in self._answers.items() if key in keys}

    def _receive(self) -> Any:
        waited = 0.0
        # A process that it has forked may keep the pipe open.
        while not self._pipe.poll(min(_SECONDS, self._timeout or _SECONDS)):
            waited += min(_SECONDS, self._timeout or _SECONDS)
            if not self._process.is_alive():
                raise EOFError
            if self._timeout and waited >= self._timeout:
                raise TimeoutError
        return self._pipe.recv()

    def _loss(self, error: Exception) -> Failure:
        lane, position = self._marker
        self._process.join(0 if isinstance(error, TimeoutError) else _SECONDS)
        if (status := self._process.exitcode) is None:
            how = (
                f"has not answered for {self._timeout} s"
                if isinstance(error, TimeoutError)
                else f"has failed ({error})"
            )
        else:
            how = f"has died of {signal.strsignal(-status)!r}" if status < 0 else f"has exited with status {status}"
        where = "before it has read a lane" if lane < 0 else f"while it read lane {lane} at position {position}"
        return Failure(f"the loader process {self._process.pid} {how}, {where}", "", lane)

    def answer(self, key: Hashable, report: Callable[[int], None] = lambda _: None) -> Any:
        while key not in self._answers:
            try:
                self._answers[self._pending[0]] = self._receive()
                self._pending.popleft()
            except (EOFError, OSError) as error:
                self._answers[key] = self._loss(error)
        self._answers.pop(None, None)
        if isinstance(answer := self._answers.pop(key), Failure):
            if answer.lane >= 0:
                report(answer.lane)
            raise Error(answer.text) from (
                _RemoteTraceback(f"in the loader process:\n{answer.trace}") if answer.trace else None
            )
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


class LaneProcesses(Readers):
    def __init__(self, opener: Opener, loading: Loading) -> None:
        super().__init__(loading)
        # Each process would make a folder of its own for sharing tensors, and leave it behind.
        multiprocessing.util.get_temp_dir()
        self._processes = [_Process(opener, loading, number) for number in range(loading.num_workers)]
        self._lanes: Mapping[int, tuple[Opening, int]] = {}
        #: The anchor that each lane's process has been sent, by its position. It need not be sent again.
        self._anchors: dict[int, int] = {}
        self._batches: dict[Recipe, Any] = {}

    def _process_of(self, lane: int) -> _Process:
        return self._processes[self._lanes[lane][1] % len(self._processes)]

    def keep(self, lanes: Mapping[int, tuple[Opening, int]]) -> None:
        if lanes == self._lanes:
            return
        staying = [lane for lane in lanes if lanes[lane] == self._lanes.get(lane)]
        # What was read ahead is of no use once its lane has been closed.
        closes_any = len(staying) < len(self._lanes)
        self._lanes, self._anchors = dict(lanes), {lane: at for lane, at in self._anchors.items() if lane in staying}
        for process in self._processes:
            if closes_any:
                process.forget_all_but([])
            process.order(None, "keep", {lane: one for lane, one in lanes.items() if self._process_of(lane) is process})

    def _cursor(self, lane: int, committed: Cursor) -> Cursor:
        *place, anchor = committed
        position = -1 if anchor is None else anchor.position
        is_known, self._anchors[lane] = self._anchors.get(lane) == position, position
        return (*place, None) if is_known else committed  # type: ignore[return-value]

    def _order(self, request: Request, committed: Committed) -> list[tuple[_Process, Request]]:
        """Gives each process its part of the request, unless it has that already."""
        orders = []
        for process in self._processes:
            asks = tuple(ask for ask in request.asks if self._process_of(ask[0]) is process)
            lanes = {lane for lane, _, _ in asks}
            part = Request(asks, tuple(one for one in request.recipes if all(piece[0] in lanes for piece in one[0])))
            if asks and not process.has_order(part):
                process.order(part, "read", part, {lane: self._cursor(lane, committed(lane)) for lane in lanes})
            orders += [(process, part)] if asks else []
        return orders

    def read(self, request: Request, committed: Committed, report: Callable[[int], None]) -> dict[int, Reading]:
        readings: dict[int, Reading] = {}
        if request.recipes:
            self._batches = {}
        for process, part in self._order(request, committed):
            read, batches = process.answer(part, report)
            readings |= read
            self._batches |= batches
        return readings

    def depth(self, batches: int) -> int:
        return max(2, -(-(self._loading.prefetch_factor or 2) * len(self._processes) // max(batches, 1)))

    def expect(self, requests: Sequence[Request], committed: Committed) -> None:
        orders = [order for request in requests for order in self._order(request, committed)]
        for process in self._processes:
            process.forget_all_but([part for other, part in orders if other is process])

    def _ask(self, verb: str, piece: Piece) -> Any:
        process = self._process_of(piece[0])
        process.order(verb, verb, piece)
        return process.answer(verb)

    def samples(self, piece: Piece) -> list[Any]:
        return list(self._ask("samples", piece))

    def packed(self, piece: Piece) -> bytes | str:
        packed: bytes | str = self._ask("packed", piece)
        return packed

    def batch(self, recipe: Recipe, received: Mapping[Piece, list[Any]]) -> Any:
        if recipe in self._batches:
            return self._loading.placed(self._batches.pop(recipe))
        return super().batch(recipe, received)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()
