"""A GPU for the Python tests: torch's CPU tensors pass for a GPU's, against the test double of the driver and NCCL.

`FakeCuda` takes the place of `reknit._device.Cuda`. Torch's own work is done at once, which the double knows as the
stream with handle 1. NCCL's work runs on the double's threads, so code that does not order the two gets wrong numbers.
"""

import ctypes
import json
import math
import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from harness import ROOT
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import reknit
from reknit import _device

IMMEDIATE = 1


class Double:
    """Builds the double, and gives it the driver's name."""

    def __init__(self, folder):
        build = ["cargo", "build", "-p", "reknit-double", "--locked", "--message-format=json"]
        messages = subprocess.run(build, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.splitlines()
        files = [name for message in messages for name in json.loads(message).get("filenames", [])]
        self._library = next(name for name in files if name.endswith("libreknit_double.so"))
        # A fork cannot change its library path. The loader also finds a library that is loaded by its soname, though.
        self._driver = str(folder / "libcuda.so.1")
        link = ["-shared", "-Wl,-soname,libcuda.so.1,--no-as-needed", self._library]
        subprocess.run(["cc", *link, "-o", self._driver], check=True)

    def install(self, gpu):
        """Gives this process, which must be a fork, the GPU with that number."""
        os.environ.update(REKNIT_DOUBLE_HOST_MEMORY="1", REKNIT_NCCL_LIBRARY=self._library, REKNIT_DEVICE=f"cuda:{gpu}")
        is_first = ctypes.CDLL(self._driver)._handle == ctypes.CDLL("libcuda.so.1")._handle
        assert is_first, "this process has loaded NVIDIA's driver already, so the double cannot take its place"
        _device.cuda = FakeCuda(gpu)
        return _device.cuda


class Event:
    def __init__(self, stream):
        self.stream = stream
        #: The events that its stream had been made to wait for.
        self.after = list(stream.awaited)

    def query(self):
        return not self.stream.cuda.is_busy


class Stream:
    """It keeps a record of how it was ordered. All of them are the double's immediate stream."""

    def __init__(self, cuda, handle=IMMEDIATE):
        self.cuda, self.cuda_stream, self.awaited = cuda, handle, []

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.awaited.append(event)

    def synchronize(self):
        self.cuda.synchronized.append(self)


class Future(torch.futures.Future):
    """Like one that knows its GPU, it gives each callback a new stream."""

    def then(self, callback):
        cuda = _device.cuda

        def on_new_stream(future):
            cuda.callback_streams.append(stream := Stream(cuda))
            with cuda.using(stream):
                return callback(future)

        return super().then(on_new_stream)


class FakeCuda(_device.Cuda):
    def __init__(self, gpu):
        self.gpu = gpu
        #: How often the host has waited for the device.
        self.downloads = 0
        #: While this is set, no event has passed.
        self.is_busy = False
        #: Every storage that was allocated, with its stream. None is freed, since the double may still be using it.
        self.allocations = []
        #: The address of each storage that was recorded for a stream, with that stream.
        self.recorded = []
        #: The batches that were put in page-locked memory.
        self.pinned = []
        #: The streams that the host has waited for, and those that futures have given to their callbacks.
        self.synchronized, self.callback_streams = [], []
        self._default, self._generator, self._thread = Stream(self), torch.Generator(), threading.local()

    def is_available(self):
        return True

    def current_gpu(self):
        return self.gpu

    def has_context(self, gpu):
        return gpu == self.gpu

    def gpu_of(self, x):
        with torch._C.DisableTorchFunction():
            is_hosts = not x.is_cpu or (x.layout is torch.strided and hasattr(x.untyped_storage(), "is_hosts"))
        return None if is_hosts else self.gpu

    def device(self, gpu):
        assert gpu == self.gpu
        return torch.device("cpu")

    def select(self, gpu):
        assert gpu == self.gpu

    def without_selecting(self):
        return nullcontext()

    def generator(self, gpu):
        return self._generator

    def current_stream(self, gpu):
        return getattr(self._thread, "stream", self._default)

    def default_stream(self, gpu):
        return self._default

    def external_stream(self, gpu, handle):
        return Stream(self, handle)

    def new_stream(self, gpu):
        return Stream(self)

    @contextmanager
    def using(self, stream):
        before, self._thread.stream = self.current_stream(self.gpu), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def new_storage(self, gpu, nbytes):
        storage = torch.UntypedStorage(nbytes)
        ctypes.memset(storage.data_ptr(), 0xAB, nbytes)
        self.allocations.append((storage, self.current_stream(gpu)))
        return storage

    def record_stream(self, x, stream):
        self.recorded.append((x.untyped_storage().data_ptr(), stream))

    def borrow(self, block, kind):
        memory = (ctypes.c_char * (math.prod(block.shape) * kind.itemsize)).from_address(block.address)
        memory.owner = block
        return torch.frombuffer(memory, dtype=kind).view(block.shape)

    def to_host(self, x):
        self.downloads += 1
        return on_host(x.clone())

    def pin(self, batch):
        self.pinned.append(batch)
        return batch

    def new_future(self, gpu):
        assert gpu == self.gpu
        return Future()


def on_host(x):
    """Marks a tensor as one that is not on the fake GPU."""
    if x.layout is torch.strided:
        x.untyped_storage().is_hosts = True
    return x


def _caller():
    """The innermost frame outside torch and this file, if it is Reknit's."""
    frame, skipped = sys._getframe(), (str(Path(torch.__file__).parent), __file__)
    while frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    is_reknits = frame.f_code.co_filename.startswith(str(Path(reknit.__file__).parent) + os.sep)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if is_reknits else None


class _NoWaits(TorchFunctionMode):
    READS = frozenset(
        {"item", "tolist", "numpy", "cpu", "equal", "allclose", "nonzero", "is_nonzero", "unique", "masked_select"}
        | {"__bool__", "__float__", "__int__", "__index__", "__array__"}
    )

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        # Making a tensor from the host's values waits for the stream too.
        if name == "tensor" or (name in self.READS and _device.is_on_gpu(arguments[0])):
            assert (place := _caller()) is None, f"{name} would wait for a GPU, at {place}"
        return function(*arguments, **(keywords or {}))


class _Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if not function.is_view and (place := _caller()):
            self.counts[str(function)] += 1
            reads = function is torch.ops.aten._local_scalar_dense.default and _device.is_on_gpu(arguments[0])
            assert not reads, f"reading a number would wait for a GPU, at {place}"
        return function(*arguments, **(keywords or {}))


@contextmanager
def watched():
    """Fails if Reknit waits for the device other than through `to_host`. Gives a count of its kernels, by name."""
    with _NoWaits(), _Kernels() as kernels:
        yield kernels.counts
