"""Sums over a step's micro-batches. Every member gets all terms as bytes, and adds them up in the same order."""

import base64
import importlib
import json
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from reknit import _device
from reknit._arrays.kinds import is_tensor
from reknit._arrays.readback import Download, Readback
from reknit._errors import UsageError

#: What a term can be. A total is of the last kind that any of its terms has.
_NUMBER, _ARRAY, _TENSOR, _GPU_TENSOR = range(4)
_LENGTH = struct.Struct("<Q")
#: Begins the name of a metric that is a member's terms in text.
_PREFIX = "\0totals:"


class _Term(NamedTuple):
    name: str
    #: The number of its micro-batch.
    batch: int
    kind: int
    value: Any


def _widened(x: Any) -> Any:
    """A copy of a tensor, in the dtype of its total."""
    torch = importlib.import_module("torch")
    if x.is_complex() or x.is_floating_point():
        dtype = x.dtype if x.itemsize >= 8 else torch.complex64 if x.is_complex() else torch.float32
    else:
        dtype = torch.uint64 if x.dtype is torch.uint64 else torch.int64
    dense = x.detach() if x.layout is torch.strided else x.detach().to_dense()
    return dense.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _widened_array(x: Any) -> Any:
    if x.dtype.kind in "fc":
        return np.array(x, np.promote_types(x.dtype, np.float32))
    return np.array(x, np.uint64 if x.dtype == np.uint64 else np.int64)


class Terms:
    """What this worker has added in one attempt."""

    def __init__(self, readback: Readback) -> None:
        self._readback = readback
        self._terms: list[_Term] = []

    def __bool__(self) -> bool:
        return bool(self._terms)

    def add(self, name: str, batch: int, x: Any) -> None:
        value: Any
        if is_tensor(x):
            kind, value = _GPU_TENSOR if _device.is_on_gpu(x) else _TENSOR, self._readback.array(_widened(x))
        elif (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind in "biufc":
            kind, value = _ARRAY, _widened_array(x)
        elif isinstance(x, int | float | complex):
            kind, value = _NUMBER, x + 0
        else:
            raise UsageError(f"step.add({name}=) takes a number, an array of numbers or a tensor, not {x!r:.60}")
        self._terms.append(_Term(name, batch, kind, value))

    def encode(self) -> bytes:
        """Empty if there are no terms. This may wait for the GPU."""
        if not self._terms:
            return b""
        heads, data = [], []
        for name, batch, kind, value in self._terms:
            if kind == _NUMBER:
                heads.append([name, batch, kind, [value.real, value.imag] if isinstance(value, complex) else [value]])
            else:
                array = value.array() if isinstance(value, Download) else value
                heads.append([name, batch, kind, [array.dtype.str, array.shape]])
                data.append(array.tobytes())
        head = json.dumps(heads).encode()
        return b"".join([_LENGTH.pack(len(head)), head, *data])


def _decode(data: bytes) -> Iterable[_Term]:
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    for name, batch, kind, body in json.loads(data[_LENGTH.size : at]):
        if kind == _NUMBER:
            yield _Term(name, batch, kind, body[0] if len(body) == 1 else complex(*body))
        else:
            array = np.ndarray(body[1], np.dtype(body[0]), data, at)
            at += array.nbytes
            yield _Term(name, batch, kind, array)


def add_up(encoded: Iterable[bytes]) -> dict[str, Any]:
    """The totals of all members' terms."""
    by_name: dict[str, list[_Term]] = {}
    for term in sorted((term for data in encoded if data for term in _decode(data)), key=lambda term: term.batch):
        by_name.setdefault(term.name, []).append(term)
    return {name: _total(terms) for name, terms in by_name.items()}


def _total(terms: list[_Term]) -> Any:
    first, kind = terms[0], max(term.kind for term in terms)
    total = first.value
    for term in terms[1:]:
        if np.shape(term.value) != np.shape(first.value):
            raise UsageError(
                f"step.add({term.name}=) needs one shape, and has {list(np.shape(first.value))} in micro-batch "
                f"{first.batch} and {list(np.shape(term.value))} in micro-batch {term.batch}"
            )
        with np.errstate(all="ignore"):
            total = total + term.value
    if kind == _NUMBER:
        return total
    if kind == _ARRAY:
        return np.array(total)[()]
    tensor, gpu = importlib.import_module("torch").from_numpy(np.array(total)), _device.current_gpu()
    return tensor if kind == _TENSOR or gpu is None else tensor.to(_device.cuda.device(gpu), non_blocking=True)


def as_metric(encoded: bytes) -> str:
    """Terms as the name of a metric. That is how they travel in a step without a model, which only has the commit."""
    return _PREFIX + base64.b64encode(encoded).decode()


def take_from_metrics(metrics: dict[str, float]) -> list[bytes]:
    names = [name for name in metrics if name.startswith(_PREFIX)]
    for name in names:
        del metrics[name]
    return [base64.b64decode(name.removeprefix(_PREFIX)) for name in names]
