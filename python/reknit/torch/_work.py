"""Running a process group's calls in order, in the foreground or in the background."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reknit import _device
from reknit._errors import Error
from reknit.torch._streams import DeviceWork, SideStream

#: A future's callbacks may start collectives and wait for them, so they cannot run on the thread of a lane.
_callbacks = ThreadPoolExecutor(64, "reknit-callbacks")
#: How often a wait with a timeout looks at the device.
_POLL_SECONDS = 0.001


class Work(dist.Work):
    """One call. `task` makes it, and returns its result. If its tensors are on a `gpu`, the task only launches it."""

    def __init__(self, task: Callable[[], list[Any]], gpu: int | None = None) -> None:
        super().__init__()
        self.source = -1
        self._task: Callable[[], list[Any]] | None = task
        self._gpu = gpu
        self._on_device: DeviceWork | None = None
        self._result: list[Any] = []
        self._error: BaseException | None = None
        self._done = False
        self._running = threading.Lock()
        self._running.acquire()
        self._futures: deque[Any] = deque()

    def place(self, side_stream: Callable[[int], SideStream] | None) -> None:
        """Orders the call after this thread's stream: on that stream, or on the one that `side_stream` gives."""
        if self._gpu is not None:
            self._on_device = DeviceWork(self._gpu, side_stream and side_stream(self._gpu), self._task)

    def run(self) -> None:
        task, self._task = self._task, None
        assert task is not None
        try:
            with nullcontext() if self._on_device is None else self._on_device.launching():
                self._result = task()
        except BaseException as error:
            self._error = error
        self._done = True
        self._running.release()
        if self._futures:
            _callbacks.submit(self._complete_futures)

    def _complete_futures(self) -> None:
        # A future runs its callbacks on the GPU that is current when it completes, and a new thread's is GPU 0.
        with nullcontext() if self._on_device is None else self._on_device.on_its_stream():
            while True:
                try:
                    self._futures.popleft().set_result(None)
                except IndexError:
                    return

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU it waits for the launch, and orders the current stream. Only a `timeout` makes it wait for more."""
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        if not self._done and self._running.acquire(timeout=timeout.total_seconds() if timeout else -1):
            self._running.release()
        while deadline is not None and not self.is_completed():
            if time.monotonic() >= deadline:
                raise Error(f"a collective has not finished within {timeout}")
            time.sleep(_POLL_SECONDS)
        if self._error is not None:
            raise self._error
        if self._on_device is not None:
            self._on_device.order_current_stream()
        return True

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Any:
        # An error that a callback raises reaches C++ callers as an error. One that is set as a value does not.
        # A future that knows its GPU gives each callback a stream, and orders its users' streams after that one.
        finished: Any = torch.futures.Future() if self._gpu is None else _device.cuda.new_future(self._gpu)
        future = finished.then(lambda _: self.result())
        self._futures.append(finished)
        if self._done:
            self._complete_futures()
        return future

    def result(self) -> list[Any]:
        self.wait()
        return self._result

    def is_completed(self) -> bool:
        return self._done and (self._on_device is None or self._on_device.has_ended())

    def is_success(self) -> bool:
        return self._done and self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank


class Lane:
    """Calls that run one after another. It has a thread only while it has work, and for a moment after."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[Work] = deque()
        self._busy = self._has_thread = False
        self._side_stream = functools.cache(SideStream)

    def is_idle(self) -> bool:
        return not self._queue and not self._busy

    def submit(self, work: Work, blocking: bool) -> Work:
        """Blocking work runs on the caller's thread if nothing is ahead of it, and raises there."""
        work.place(None if blocking else self._side_stream)
        with self._changed:
            here = blocking and not self._busy and not self._queue
            self._busy |= here
            if not here:
                self._wake()
                self._queue.append(work)
        if here:
            self._run(work)
        if blocking:
            work.wait()
        return work

    def _wake(self) -> None:
        if not self._has_thread:
            threading.Thread(target=self._serve, name="reknit-lane", daemon=True).start()
            self._has_thread = True
        self._changed.notify_all()

    def _run(self, work: Work) -> None:
        try:
            work.run()
        finally:
            with self._changed:
                self._busy = False
                if self._queue:
                    self._wake()
                elif self._has_thread:
                    self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue and not self._busy, timeout=2):
                    self._has_thread = False
                    return
                self._busy = True
                work = self._queue.popleft()
            self._run(work)
            del work

    def flush(self) -> None:
        """Returns when everything that has been submitted has run."""
        self.submit(Work(list), True)
