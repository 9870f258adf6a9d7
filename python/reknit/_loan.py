"""Sending a joiner the state's large tensors from where they are, while the step runs. Importing this imports torch.

A copy would stall the job for as long as it takes. A program is not to change its state inside a step, apart from
buffers, which are copied. If it does all the same, the attempt is spoilt, and from then on everything is copied.
"""

from typing import Any

import torch

_LEAST_BYTES = 1 << 16
_PROBES = 64


def _probes(x: torch.Tensor) -> torch.Tensor:
    return x.detach().view(-1)[:: x.numel() // _PROBES].contiguous().view(torch.uint8)


class Loan:
    def __init__(self, arrays: list[tuple[str, Any]], buffers: list[Any]) -> None:
        changing = {one.untyped_storage().data_ptr() for one in buffers if self._is_plain(one)}
        self.tensors = [
            (name, x)
            for name, x in arrays
            if self._is_plain(x)
            and x.nbytes >= _LEAST_BYTES
            and x.is_contiguous()
            and x.untyped_storage().data_ptr() not in changing
        ]
        # A version misses writes through `data`. Those are to whole tensors as a rule, and so show in any few elements.
        self._before = [(x._version, _probes(x)) for _, x in self.tensors]

    @staticmethod
    def _is_plain(x: Any) -> bool:
        is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.layout is torch.strided
        return is_dense and not (x.is_inference() or x.is_conj() or x.is_neg())

    def is_intact(self) -> bool:
        pairs = zip(self.tensors, self._before, strict=True)
        return all(x._version == version and torch.equal(_probes(x), probes) for (_, x), (version, probes) in pairs)
