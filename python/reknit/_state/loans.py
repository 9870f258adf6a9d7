"""The state's own memory in a transfer: what a holder sends from where it is, and what a joiner receives in place."""

import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from reknit import _device
from reknit._arrays import scans
from reknit._arrays.dtensors import local
from reknit._arrays.exchange import tensors
from reknit._arrays.kinds import is_tensor

if TYPE_CHECKING:
    from reknit._state.model import Model

Named = list[tuple[str, Any]]

#: Copying a smaller array costs nothing to speak of.
_LENT_BYTES = 1 << 16
#: An array of this size on the host arrives in memory of its own.
_HOME_BYTES = 1 << 20


def _is_plain_on_host(x: Any) -> bool:
    if is_tensor(x):
        return tensors().plain(x.detach()) is not None
    return type(x) is np.ndarray and x.flags.c_contiguous


def _can_be_home(x: Any) -> bool:
    if not is_tensor(x):
        return False
    if _device.is_on_gpu(x):
        return str(x.layout) == "torch.strided" and bool(x.is_contiguous())
    return _is_plain_on_host(x) and x.nbytes >= _HOME_BYTES


def _storage(x: Any) -> int:
    return int(x.untyped_storage().data_ptr())


def _address(x: Any) -> int:
    return int(x.data_ptr() if is_tensor(x) else x.ctypes.data)


def _changing(model: "Model | None", changing_buffers: set[int], is_plain: Callable[[Any], bool]) -> set[int]:
    """The storages that a step is expected to write: those of gradients, and of buffers that are small or change."""
    written = [] if model is None else [local(parameter.grad) for parameter in model.parameters]
    for number, (table, key) in enumerate([] if model is None else model.slots):
        if is_tensor(x := table[key]) and (number in changing_buffers or x.numel() * x.itemsize < _HOME_BYTES):
            written.append(x)
    return {_storage(x) for x in written if is_tensor(x) and is_plain(x)}


def checksums(on_gpu: dict[str, Any]) -> dict[str, int]:
    """By name. This waits for the GPU once."""
    if not on_gpu:
        return {}
    from reknit._arrays.flat import word_sums

    sums = [part for x in on_gpu.values() for part in word_sums(x)]
    rows = _device.to_host(sys.modules["torch"].cat(sums)).numpy().reshape(len(on_gpu), -1)
    return {name: zlib.crc32(row) for name, row in zip(on_gpu, rows, strict=True)}


class Loans:
    def __init__(self) -> None:
        #: The tensors that have been lent as this attempt began, and their marks.
        self._lent: tuple[list[Any], bytes] | None = None
        self._may_lend = True
        #: The names of those that are neither parameters nor buffers, which a micro-batch might write through `data`.
        self.guarded: set[str] = set()
        #: The homes of the transfer that is running, and the large arrays of a rough copy that had none.
        self._homes: dict[str, Any] = {}
        self._ahead: dict[str, Any] = {}

    def lend(self, saved: Named, model: "Model | None", changing_buffers: set[int]) -> Named:
        """Those of the `saved` arrays that can be sent while a step runs, which writes gradients and buffers."""
        if not self._may_lend:
            return []
        changing = _changing(model, changing_buffers, _is_plain_on_host)
        large = ((name, x) for name, x in saved if _is_plain_on_host(x) and x.nbytes >= _LENT_BYTES)
        lent = [(name, x) for name, x in large if not is_tensor(x) or _storage(x) not in changing]
        own = [] if model is None else [*model.parameters, *(table[key] for table, key in model.slots)]
        writable = {_storage(x) for x in map(local, own) if is_tensor(x) and _is_plain_on_host(x)}
        self.guarded = {name for name, x in lent if is_tensor(x) and _storage(x) not in writable}
        watched = [x for _, x in lent if is_tensor(x)]
        self._lent = (watched, scans.marks(watched)) if watched else None
        return [(name, x.detach() if is_tensor(x) else x) for name, x in lent]

    def lend_on_gpu(self, saved: Named, model: "Model | None", changing_buffers: set[int]) -> dict[str, int]:
        """The checksums of those of the `saved` tensors on a GPU that can be sent while a step runs."""
        changing = _changing(model, changing_buffers, _can_be_home)
        large = ((name, x) for name, x in saved if self._may_lend and _can_be_home(x) and x.nbytes >= _LENT_BYTES)
        lent = {name: x for name, x in large if _device.is_on_gpu(x) and _storage(x) not in changing}
        if watched := [*(self._lent[0] if self._lent else ()), *lent.values()]:
            self._lent = watched, scans.marks(watched)
        return checksums(lent)

    def take_check(self) -> Callable[[], bool] | None:
        """If tensors have just been lent: a function that says whether torch has seen no write to them since."""
        lent, self._lent = self._lent, None
        return None if lent is None else lambda: self._are_unwritten(*lent)

    def _are_unwritten(self, watched: list[Any], marks: bytes) -> bool:
        if scans.marks(watched) != marks:
            self._may_lend = False
            print("reknit: a step has written the state, so joiners get a copy from now on", file=sys.stderr)
        return self._may_lend

    def homes(self, saved: Named, replaced: Iterable[Any], others: Iterable[Any]) -> Named:
        """Those of the `saved` tensors that a joiner can receive in place: the ones that loading would have `replaced`.

        Memory that two things share here is left out, since in the job they may have parted.
        """
        shared = {_storage(x) for x in others if _can_be_home(x)}
        users = Counter(x.data_ptr() for x in map(local, replaced) if _can_be_home(x) and _storage(x) not in shared)
        own = {name: x.detach() for name, x in saved if _can_be_home(x) and users[x.data_ptr()] == 1}
        self._homes = self._ahead | own
        return list(self._homes.items())

    def received(self, arrays: dict[str, Any], is_rough: bool) -> dict[str, Any]:
        """`arrays`, with the homes on the host themselves, which torch then does not copy onto their own memory."""
        homes, self._homes = self._homes, {}
        large = {name: x for name, x in arrays.items() if _is_plain_on_host(x) and x.nbytes >= _HOME_BYTES}
        at_home = {
            name: homes[name] for name, x in large.items() if name in homes and _address(x) == _address(homes[name])
        }
        self._ahead = {name: x for name, x in large.items() if is_rough and name not in at_home}
        return arrays | at_home
