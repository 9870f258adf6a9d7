"""Ordering a process group's calls on a GPU with the program's streams, as torch's NCCL backend does."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from reknit import _device


class SideStream:
    """The stream of one lane's background calls. The program's own streams go on computing beside it."""

    def __init__(self, gpu: int) -> None:
        self.stream = _device.cuda.new_stream(gpu)
        #: The calls that the stream may not have passed yet, oldest first.
        self.unfinished: deque[DeviceWork] = deque()


class DeviceWork:
    """One call's work on a GPU. It is made on the caller's thread, and comes after that thread's stream so far.

    Without a `side` stream it runs on the caller's. With one, it holds on to `tensors` for as long as the allocator
    could give their memory to other work on the caller's stream too early.
    """

    def __init__(self, gpu: int, side: SideStream | None, tensors: object) -> None:
        self.gpu, self._side = gpu, side
        self._origin = _device.cuda.current_stream(gpu)
        self._stream = self._origin if side is None else side.stream
        self._ready = None if side is None else self._origin.record_event()
        self._tensors = None if side is None else tensors
        self._end: Any = None

    def on_its_stream(self) -> AbstractContextManager[None]:
        return _device.cuda.using(self._stream)

    @contextmanager
    def launching(self) -> Iterator[None]:
        with self.on_its_stream():
            if self._side is not None:
                while self._side.unfinished and self._side.unfinished[0].has_ended():
                    self._side.unfinished.popleft()._tensors = None
                self._stream.wait_event(self._ready)
            try:
                yield
            finally:
                self._end = self._stream.record_event()
                if self._side is not None:
                    self._side.unfinished.append(self)

    def has_ended(self) -> bool:
        """Whether the device has done all that was launched."""
        return self._end is None or bool(self._end.query())

    def order_current_stream(self) -> None:
        """Makes what this thread launches from now on wait for the call. The host does not wait."""
        current = _device.cuda.current_stream(self.gpu)
        if current != self._stream:
            current.wait_event(self._end)
        if current == self._origin:
            self._tensors = None
