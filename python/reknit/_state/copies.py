"""Checking that the ranks of a replica have equal copies of what is not sharded. Importing this imports torch."""

import zlib
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from reknit._arrays.dtensors import is_dtensor, local
from reknit._errors import UsageError, listed, warn_caller
from reknit._state.layouts import layout_of
from reknit._state.model import Model

#: Copies that come from different seeds differ in their first elements.
_SAMPLE = 1024


def _mark(x: Any) -> tuple[Any, int]:
    """Which part of the tensor this rank has, and a digest of it."""
    sample = local(x).detach().flatten()[:_SAMPLE].to("cpu", copy=True, memory_format=torch.contiguous_format)
    return layout_of(x)["offsets"] if is_dtensor(x) else None, zlib.crc32(sample.view(torch.uint8).numpy().tobytes())


def compare_copies(model: Model, data_ranks: Collection[int]) -> None:
    """A collective of torch's. Gradients are summed over the `data_ranks`; the others may differ on purpose."""
    parameters = dict(zip(model.parameter_names, model.parameters, strict=True))
    buffers = {name: table[key] for name, (table, key) in zip(model.slot_names, model.slots, strict=True)}
    own = {name: _mark(x) for name, x in (buffers | parameters).items() if x is not None and x.layout is torch.strided}
    each: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(each, own)

    def differing(ranks: Collection[int]) -> list[str]:
        digests: dict[tuple[str, str], set[int]] = {}
        for name, (part, digest) in (item for rank in ranks for item in each[rank].items()):
            digests.setdefault((name, repr(part)), set()).add(digest)
        return list(dict.fromkeys(name for (name, _), found in digests.items() if len(found) > 1))

    text = (
        "{} is not sharded over the ranks of this replica, and differs between them, so this is not one model. Give "
        "all ranks the same torch.manual_seed before they make it"
    )
    if names := [name for name in differing(data_ranks) if name in parameters]:
        raise UsageError(text.format(listed(names)))
    if (names := differing(range(len(each)))) and dist.get_rank() == 0:
        warn_caller(text.format(listed(names)))
