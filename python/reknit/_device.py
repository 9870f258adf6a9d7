"""All that differs between a CPU and a GPU. No other module uses `torch.cuda`, or asks a tensor where it is.

`Cuda` has the calls that need a real GPU, and no logic. The tests put a stand-in in its place, and so run the rest.
This module never imports torch: a program that has not done so has no tensors.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from reknit._errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage, dtype

#: The driver's two handles for the default stream.
_DEFAULT_STREAMS = (0, 1)


class Block(Protocol):
    """The memory of a result, which the native module has made."""

    address: int
    gpu: int | None
    shape: list[int]
    #: The torch storage that holds it, unless it is the driver's.
    storage: Any

    def dlpack(self) -> Any: ...


def _torch() -> Any:
    return sys.modules.get("torch")


class Cuda:
    """A GPU is its number. Streams and events are torch's."""

    def is_available(self) -> bool:
        return bool(_torch().cuda.is_available())

    def current_gpu(self) -> int | None:
        return int(_torch().cuda.current_device()) if _torch().cuda.is_initialized() else None

    def has_context(self, gpu: int) -> bool:
        return bool(_torch()._C._cuda_hasPrimaryContext(gpu))

    def gpu_of(self, x: "Tensor") -> int | None:
        return x.get_device() if x.is_cuda else None

    def device(self, gpu: int) -> Any:
        return _torch().device("cuda", gpu)

    def select(self, gpu: int) -> None:
        _torch().cuda.set_device(gpu)

    @contextmanager
    def without_selecting(self) -> Iterator[None]:
        """Keeps a library from selecting GPU 0, which would make a context there."""
        module = _torch().cuda
        own, module.set_device = module.set_device, lambda _: None
        try:
            yield
        finally:
            module.set_device = own

    def generator(self, gpu: int) -> Any:
        return _torch().cuda.default_generators[gpu]

    def current_stream(self, gpu: int) -> Any:
        return _torch().cuda.current_stream(gpu)

    def default_stream(self, gpu: int) -> Any:
        return _torch().cuda.default_stream(gpu)

    def external_stream(self, gpu: int, handle: int) -> Any:
        return _torch().cuda.ExternalStream(handle, gpu)

    def new_stream(self, gpu: int) -> Any:
        return _torch().cuda.Stream(gpu)

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        # The device comes first, because a new thread would otherwise make a context on GPU 0.
        with _torch().cuda.device(stream.device), _torch().cuda.stream(stream):
            yield

    def new_storage(self, gpu: int, nbytes: int) -> Any:
        return _torch().UntypedStorage(nbytes, device=self.device(gpu))

    def record_stream(self, x: "Tensor", stream: Any) -> None:
        x.record_stream(stream)

    def borrow(self, block: Block, kind: "dtype") -> Any:
        return _torch().from_dlpack(block.dlpack()).view(kind)

    def to_host(self, x: "Tensor") -> "Tensor":
        return x.cpu()

    def pin(self, batch: Any) -> Any:
        return importlib.import_module("torch.utils.data._utils.pin_memory").pin_memory(batch)

    def new_future(self, gpu: int) -> Any:
        return _torch().futures.Future(devices=[self.device(gpu)])


cuda = Cuda()


def gpu_of(x: "Tensor") -> int | None:
    return cuda.gpu_of(x)


def is_on_gpu(x: object) -> bool:
    """Whether `x` is a tensor on a GPU. A worker has one GPU, and the native module refuses tensors on any other."""
    torch = _torch()
    return torch is not None and isinstance(x, torch.Tensor) and cuda.gpu_of(x) is not None


def is_on_host(x: "Tensor") -> bool:
    return x.is_cpu and cuda.gpu_of(x) is None


def current_gpu() -> int | None:
    """The GPU that torch uses on this thread, if it has started to use one."""
    return None if _torch() is None else cuda.current_gpu()


def busy_gpu() -> int | None:
    """`current_gpu`, unless nothing has run on it. Without `set_device` it is GPU 0, wherever the tensors are."""
    return gpu if (gpu := current_gpu()) is not None and cuda.has_context(gpu) else None


def given() -> str:
    """The device that the worker was given or offered. It is empty if there is none."""
    name = os.environ.get("REKNIT_DEVICE", "").strip()
    if not name and (offered := os.environ.get("REKNIT_OFFERED_GPU")) and _torch() and cuda.is_available():
        return f"cuda:{offered}"
    return name


def choose(parameters: Sequence["Tensor"]) -> str:
    """The device that the worker was given or offered; or else the one that its state is on, or that is in use."""
    own, torch = given(), _torch()
    used = sorted({f"cuda:{gpu}" for gpu in map(gpu_of, parameters) if gpu is not None})
    if len(used) > 1 or (used and own and used != [own]):
        raise UsageError(
            f"a worker has one GPU, and this one's state is on {' and '.join(used)}"
            + (f" while it was given {own}" if own else "")
            + "; move the model with model.to(job.device) after reknit.join"
        )
    if own.startswith("cuda") and torch is not None and not cuda.is_available():
        raise UsageError(f"this worker was given {own}, and torch sees no GPU; run `reknit doctor` to find out why")
    if own or used:
        return own or used[0]
    return "cpu" if (gpu := current_gpu()) is None else f"cuda:{gpu}"


def _number(name: str) -> int:
    return int(name.partition(":")[2] or 0)


def start(name: str) -> None:
    """Makes the device that `choose` gave torch's current one."""
    if name != "cpu" and (torch := _torch()) is not None:
        cuda.select(_number(name))
        # So that a joiner has set CUDA up before the others wait for it.
        torch.zeros(1, device=named(name))


def named(name: str) -> Any:
    """A `torch.device`, or the name itself in a program that has not imported torch."""
    if (torch := _torch()) is None:
        return name
    return torch.device(name) if name == "cpu" else cuda.device(_number(name))


def generators() -> list[Any]:
    """Torch's global random generators: the host's, and the current GPU's."""
    if (torch := _torch()) is None:
        return []
    gpu = cuda.current_gpu()
    return [torch.default_generator] if gpu is None else [torch.default_generator, cuda.generator(gpu)]


def to_host(x: "Tensor") -> "Tensor":
    """This waits for the device, if `x` is on one."""
    return x if cuda.gpu_of(x) is None else cuda.to_host(x)


def pinned(batch: Any) -> Any:
    """`batch` with its tensors in page-locked memory, if there is a GPU to copy them to."""
    return cuda.pin(batch) if _torch() is not None and cuda.is_available() else batch


def current_stream(gpu: int) -> int:
    """The driver's handle of this thread's stream."""
    return 0 if _torch() is None else int(cuda.current_stream(gpu).cuda_stream)


def _stream(gpu: int, handle: int) -> Any:
    return cuda.default_stream(gpu) if handle in _DEFAULT_STREAMS else cuda.external_stream(gpu, handle)


@contextmanager
def _without_modes() -> Iterator[None]:
    torch = _torch()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _view(storage: "UntypedStorage", kind: "dtype", offset: int, shape: Sequence[int]) -> "Tensor":
    x: Tensor = _torch().empty(0, dtype=kind, device=storage.device)
    return x.set_(storage, offset, shape)  # type: ignore[call-overload, no-any-return]


def allocate(gpu: int, nbytes: int, first: int, stream: int) -> "UntypedStorage":
    """Memory from torch's caching allocator, for the streams with these handles. Any thread may call this.

    It may be used at once on `first`, and is not given out again until `stream` has finished with it too.
    """
    with _without_modes(), cuda.using(_stream(gpu, first)):
        storage: UntypedStorage = cuda.new_storage(gpu, nbytes)
        if stream != first:
            cuda.record_stream(_view(storage, _torch().uint8, 0, [nbytes]), _stream(gpu, stream))
    return storage


def adopt(block: Block, kind: "dtype") -> Any:
    """A result on a GPU as a tensor on the storage that holds it, so that `record_stream` works on it."""
    assert block.gpu is not None
    storage, torch = block.storage, _torch()
    if 0 in block.shape:
        return torch.empty(block.shape, dtype=kind, device=cuda.device(block.gpu))
    if storage is None:
        return cuda.borrow(block, kind)
    with _without_modes():
        offset, misaligned = divmod(block.address - storage.data_ptr(), kind.itemsize)
        if misaligned:
            raise ValueError(f"a result of {kind} is not aligned in its storage")
        x = _view(storage, kind, offset, block.shape)
        cuda.record_stream(x, cuda.current_stream(block.gpu))
    return x


def name_torchs_nccl() -> None:
    """Has a command that does not import torch use the NCCL that came with it."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        for library in Path(folder).glob("*/lib/libnccl.so.2"):
            os.environ.setdefault("REKNIT_NCCL_LIBRARY", str(library))
