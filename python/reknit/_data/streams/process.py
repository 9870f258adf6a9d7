"""A loader process that reads lanes. Its worker gives it orders through a pipe, and it answers each in turn."""

import io
import multiprocessing
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from queue import Queue
from typing import Any, NamedTuple

import numpy as np

from reknit._arrays.strides import unusual_strides, with_strides
from reknit._data.loader import Loading, obey_parents_sigterm
from reknit._data.streams.kinds import Opener
from reknit._data.streams.readers import Cursor, LocalReaders, Reading, Recipe, Request

#: A smaller tensor is quicker through the pipe than through shared memory.
_SHARED_BYTES = 1 << 18
#: A socket that is ready for writing takes at least this much.
_ROOM = 1 << 16
#: The first in which an array is written without a copy.
_PROTOCOL = 5


class Failure(NamedTuple):
    """The answer to an order that has raised."""

    text: str
    trace: str
    lane: int


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and (strides := unusual_strides(value)) is not None:
            return with_strides, (value.copy(), strides)
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor and value.layout is torch.strided:
            with suppress(TypeError, RuntimeError):
                # Torch would share all of the storage that a view has.
                if value.nbytes < _SHARED_BYTES or value.nbytes < value.untyped_storage().nbytes():
                    return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _pickled(answer: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, _PROTOCOL).dump(answer)
    return file.getvalue()


def _read(
    readers: LocalReaders, marker: Any, request: Request, cursors: dict[int, Cursor]
) -> tuple[dict[int, Reading], dict[Recipe, Any]]:
    readings, batches = readers.read(request, cursors.__getitem__, lambda _: None), {}
    for recipe in request.recipes:
        if all(end <= readings[lane][0][0] for lane, _, end in recipe[0]):
            marker[0], marker[1], _ = recipe[0][0]
            # The worker collates it again if it needs it, and raises the error itself.
            with suppress(Exception):
                batches[recipe] = readers.batch(recipe, {})
    return readings, batches


def _in_background(work: Callable[[], object]) -> None:
    """The process ends when `work` does."""

    def run() -> None:
        with suppress(OSError):
            work()
        os._exit(0)

    threading.Thread(target=run, daemon=True).start()


class _Outbox:
    """Sends an answer at once if that cannot block, so that a crash does not lose it. A thread sends the others."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._queue, self._poll = pipe, Queue[bytes](), select.poll()
        self._poll.register(pipe, select.POLLOUT)
        _in_background(self._send_queued)

    def _send_queued(self) -> None:
        while True:
            self._pipe.send_bytes(self._queue.get())
            self._queue.task_done()

    def send(self, answer: bytes) -> None:
        if len(answer) < _ROOM and not self._queue.unfinished_tasks and self._poll.poll(0):
            # The next order's read shows that the worker has gone.
            with suppress(OSError):
                self._pipe.send_bytes(answer)
        else:
            self._queue.put(answer)


def serve(pipe: Connection, shared: Any, opener: Opener, loading: Loading, number: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    obey_parents_sigterm(parent)
    _in_background(multiprocessing.parent_process().join)  # type: ignore[union-attr]
    outbox = _Outbox(pipe)
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
    if loading.worker_init_fn is not None and not opener.has_info:
        loading.worker_init_fn(number)
    marker = memoryview(shared).cast("B").cast("q")
    readers = LocalReaders(opener, loading, marker)  # type: ignore[arg-type]
    while True:
        try:
            verb, *arguments = pipe.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            answer = _pickled(
                _read(readers, marker, *arguments) if verb == "read" else getattr(readers, verb)(*arguments)
            )
        except Exception as error:
            answer = _pickled(Failure(str(error), traceback.format_exc(), marker[0]))
        outbox.send(answer)
