"""What `exchange` needs to know of torch. Importing this imports torch."""

import zlib
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from reknit import _device
from reknit._arrays.kinds import BYTES, MKLDNN, NUMBERS, TORCH

_mkldnn: Any = torch._mkldnn  # type: ignore[attr-defined]


def _number(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    return NUMBERS.get(name, (zlib.crc32(name.encode()) | 2) << 8 | dtype.itemsize)


_NUMBER_OF = {dtype: _number(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_OF = {number: dtype for dtype, number in _NUMBER_OF.items()}
_EVERYDAY = {one: number for one, number in _NUMBER_OF.items() if number < BYTES and not one.is_complex}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED = {str(layout): layout for layout in (*_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)}


def _check(x: torch.Tensor) -> None:
    if not (x.is_cpu or _device.is_on_gpu(x)):
        cure = "; give the model memory first, with to_empty" if x.is_meta else ""
        raise TypeError(f"a tensor is on {x.device}, and Reknit runs on CPUs and CUDA GPUs{cure}")
    wraps = type(x) not in _PLAIN_TYPES and type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or x.is_quantized or x.is_nested:
        kind = type(x).__name__ if wraps else "quantized tensor" if x.is_quantized else "nested tensor"
        raise TypeError(f"a {kind} cannot be sent; convert it to plain tensors")


def export(x: torch.Tensor, mark: int = TORCH) -> Any:
    if type(x).__name__ == "AsyncCollectiveTensor":
        x = x.wait()  # type: ignore[attr-defined]
    _check(x)
    if x.layout is not torch.strided:
        return export(x.detach().to_dense(), MKLDNN) if x.layout is _mkldnn else _export_sparse(x.detach())
    gpu = _device.gpu_of(x)
    if gpu is not None and not x.is_contiguous():
        x = x.detach().contiguous()
    address = x.data_ptr()
    # The bytes of a lazy view are not its values, and a tensor that is known to be zero has none.
    if x.is_conj() or x.is_neg() or address % x.itemsize or (not address and x.numel()):
        if not address and not x._is_zerotensor():
            raise ValueError("a tensor's storage has been freed")
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
        address = x.data_ptr()
    strides = None if x.is_contiguous() else x.stride()
    # Its storage, unlike the tensor, cannot be swapped for another while the call runs.
    return x.untyped_storage(), address, _NUMBER_OF[x.dtype], x.shape, strides, mark, gpu


def plain(x: Any) -> tuple[int, int, Any] | None:
    """The address, dtype and shape of an everyday tensor: dense, contiguous, on the host, and not empty."""
    if type(x) is not torch.Tensor or not _device.is_on_host(x) or x.layout is not torch.strided or x.is_nested:
        return None
    number = _EVERYDAY.get(x.dtype)
    if number is None or not x.is_contiguous() or x.is_neg() or not (address := x.data_ptr()) or address % x.itemsize:
        return None
    return address, number, x.shape


def _export_sparse(x: torch.Tensor) -> Any:
    if x.is_sparse:
        return "sparse_coo", _NUMBER_OF[x.dtype], x.shape, [export(x._indices()), export(x._values())]
    indices = [x.crow_indices(), x.col_indices()] if x.layout in _BY_ROWS else [x.ccol_indices(), x.row_indices()]
    if _is_plain_csr(x):
        return "sparse_csr", _NUMBER_OF[x.dtype], x.shape, [*(export(i.long()) for i in indices), export(x.values())]
    return str(x.layout), BYTES, x.shape, [export(part) for part in (*indices, x.values())]


def _is_plain_csr(x: torch.Tensor) -> bool:
    return x.layout is torch.sparse_csr and x.crow_indices().ndim == 1


def adopt(block: _device.Block, number: int, mark: int) -> torch.Tensor:
    dtype = _DTYPE_OF[number]
    x: torch.Tensor = from_dlpack(block.dlpack()) if block.gpu is None else _device.adopt(block, dtype)
    if x.dtype is not dtype:
        x = x.view(dtype)
    return x.to_mkldnn() if mark == MKLDNN else x


def decode(layout: str, shape: list[int], parts: list[Any]) -> torch.Tensor:
    # The sums that Reknit makes itself carry no mark.
    *indices, values = (torch.as_tensor(part) for part in parts)
    # On a GPU the parts may not have arrived yet.
    check = _device.is_on_host(values)
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(indices[0], values, shape, check_invariants=check)
    known = _COMPRESSED.get(layout) or _COMPRESSED.get(f"torch.{layout}")
    if known is None:
        raise TypeError(f"a member has sent a tensor in the layout {layout!r}, which has no Python type")
    return torch.sparse_compressed_tensor(indices[0], indices[1], values, shape, layout=known, check_invariants=check)


def is_sparse(x: torch.Tensor) -> bool:
    return x.layout is not torch.strided and x.layout is not _mkldnn


def dense(x: torch.Tensor) -> torch.Tensor:
    return x if x.layout is torch.strided else x.detach().to_dense()


def summable(x: torch.Tensor, op: str) -> torch.Tensor:
    """`x` in a layout that an all-reduce with `op` can take."""
    if not is_sparse(x) or (op == "sum" and _device.is_on_host(x) and (x.is_sparse or _is_plain_csr(x))):
        return x
    return dense(x)


def in_layout_of(x: torch.Tensor, value: Any) -> torch.Tensor:
    """The result of a reduction, in the layout that this member gave."""
    result = torch.as_tensor(value)
    if result.is_sparse:
        result = result.coalesce()
    if result.layout is x.layout:
        return result
    if not is_sparse(x):
        return result.to_mkldnn() if x.layout is _mkldnn else dense(result)
    blocked = x.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = x.values().shape[x.ndim - x.dense_dim() - 1 :][:2] if blocked else None
    return dense(result).to_sparse(layout=x.layout, blocksize=blocksize, dense_dim=x.dense_dim())


def writable(out: torch.Tensor) -> torch.Tensor:
    """`out`, or a plain copy of it if the native module cannot write it."""
    _check(out)
    if out.layout is not torch.strided:
        return dense(out)
    if out.is_contiguous() and not (out.is_conj() or out.is_neg() or out.data_ptr() % out.itemsize):
        return out
    if any(stride == 0 and size > 1 for stride, size in zip(out.stride(), out.shape, strict=True)):
        raise ValueError("an output is an expanded tensor, whose elements share memory")
    return torch.empty(out.shape, dtype=out.dtype, device=out.device).copy_(out.detach())


def assign(out: torch.Tensor, value: Any) -> None:
    with torch.inference_mode() if out.is_inference() else torch.no_grad():
        value = in_layout_of(out, value)
        if is_sparse(out) and not out.is_sparse:
            out.resize_as_sparse_(value)
        out.copy_(value)


def from_state(array: Any, number: int, mark: int) -> torch.Tensor:
    """A tensor of the training state, which arrives without its mark."""
    x = torch.as_tensor(array).view(_DTYPE_OF[number])
    return x.to_mkldnn() if mark == MKLDNN else x


def read(kind: str, body: Any, *rest: Any) -> Any:
    """The values of torch's own types that a state may hold."""
    if kind == "sparse":
        shape, layout = rest
        coo = decode("sparse_coo", shape, body)
        return coo if layout == str(torch.sparse_coo) else coo.to_sparse(layout=_COMPRESSED[layout])
    if kind == "dtype":
        return next(dtype for dtype in _NUMBER_OF if str(dtype) == body)
    return torch.Size(body) if kind == "Size" else torch.device(body)


def moved(array: Any, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(array).to(device)
