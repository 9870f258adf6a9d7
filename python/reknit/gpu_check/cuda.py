"""All that the cases do differently on a GPU. On the CPU these do nothing, so that the rest of each case still runs."""

import ctypes
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from reknit.gpu_check.table import Finding, Verdict, expect


def device() -> torch.device:
    """The device that the launcher gave this worker."""
    return torch.device(os.environ.get("REKNIT_DEVICE") or "cpu")


def on_gpu() -> bool:
    return device().type == "cuda"


def module() -> Any:
    """`torch.cuda`, or `torch.cpu`, whose streams and events do nothing."""
    return torch.cuda if on_gpu() else torch.cpu


def expect_on_gpu(good: bool, detail: str) -> Finding:
    return expect(good, detail) if on_gpu() else Finding(Verdict.NOT_APPLICABLE, "it ran, and only a GPU can show this")


def describe() -> str:
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)} with CUDA {torch.version.cuda}"


def sharers() -> int:
    """How many workers use this worker's device."""
    return 1 if on_gpu() and torch.cuda.device_count() > 1 else int(os.environ["WORLD_SIZE"])


def is_exclusive() -> bool:
    """Whether this worker has a GPU to itself, so that timings mean something."""
    return on_gpu() and sharers() == 1


@contextmanager
def torchs_waits() -> Iterator[list[str]]:
    """Gives a list that afterwards has the file and line of each call in which torch waited for the device."""
    places: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _warn_of_waits(True)
        try:
            yield places
        finally:
            _warn_of_waits(False)
    waits = [one for one in caught if "called a synchronizing" in str(one.message)]
    places += [f"{os.path.basename(one.filename)}:{one.lineno}" for one in waits]


def _warn_of_waits(on: bool) -> None:
    if on_gpu():
        torch.cuda.set_sync_debug_mode("warn" if on else "default")


def allocated() -> int:
    return torch.cuda.memory_allocated() if on_gpu() else 0


def reset_peak() -> None:
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()


def peak() -> int:
    return torch.cuda.max_memory_allocated() if on_gpu() else 0


def empty_cache() -> None:
    if on_gpu():
        torch.cuda.empty_cache()


def free_bytes() -> int:
    """What the driver could still give out."""
    return torch.cuda.mem_get_info()[0] if on_gpu() else 0


def occupy_stream(seconds: float) -> None:
    """Keeps the current stream busy for about this long, at a clock of 2 GHz."""
    if on_gpu():
        torch.cuda._sleep(int(seconds * 2e9))


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if on_gpu():
        tensor.record_stream(stream)


def contexts() -> list[int]:
    """The GPUs on which this process has a context. Asking makes none."""
    if not on_gpu():
        return []
    driver, found = ctypes.CDLL("libcuda.so.1"), []
    for index in range(torch.cuda.device_count()):
        handle, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        status = driver.cuDeviceGet(ctypes.byref(handle), index)
        if status := status or driver.cuDevicePrimaryCtxGetState(handle, ctypes.byref(flags), ctypes.byref(active)):
            raise RuntimeError(f"the driver gave error {status} when asked about GPU {index}")
        found += [index] if active.value else []
    return found
