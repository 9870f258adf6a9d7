"""Many tensors as aligned parts of one, and few kernels for many tensors. Importing this imports torch."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import attrgetter

import torch

#: NCCL and torch's kernels move memory bytewise unless it is aligned to this many bytes.
ALIGNMENT = 16
#: Sums wrap, so changes to a column's signs or exponents would cancel in a single one. A prime spreads a column out.
_SUMS = 251

_kind = attrgetter("device", "dtype")


def offsets(sizes: Iterable[int], unit: int) -> list[int]:
    """Where parts of these sizes begin if each is padded to a multiple of `unit`, and where the last one ends."""
    return list(accumulate((-(-size // unit) * unit for size in sizes), initial=0))


def by_kind(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """The positions of the tensors of each device and dtype. A foreach operation is one kernel only for such a list."""
    groups: dict[object, list[int]] = {}
    for position, kind in enumerate(map(_kind, tensors)):
        groups.setdefault(kind, []).append(position)
    return list(groups.values())


def copy_all(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], groups: list[list[int]] | None = None
) -> None:
    """`groups` is `by_kind(targets)`, or a part of it."""
    # Only in this mode can both ordinary tensors and inference tensors be written.
    with torch.inference_mode():
        for group in by_kind(targets) if groups is None else groups:
            torch._foreach_copy_([targets[at] for at in group], [sources[at] for at in group])


def norms(tensors: Sequence[torch.Tensor], order: int) -> list[tuple[list[int], torch.Tensor]]:
    """For each group of `by_kind`: its positions, and its tensors' norms in at least float32."""
    found = []
    for group in by_kind(tensors):
        own = [tensors[at].detach() for at in group]
        wider = torch.float32 if own[0].itemsize < 4 else None
        found.append((group, torch.stack(torch._foreach_norm(own, order, dtype=wider))))
    return found


def word_sums(x: torch.Tensor) -> list[torch.Tensor]:
    """A few sums in which each byte of a dense tensor has a part. One that is contiguous and aligned is not copied."""
    x = x.detach().resolve_conj().resolve_neg()
    is_plain = x.is_contiguous() and x.storage_offset() * x.itemsize % 8 == 0
    own = x if is_plain else x.clone(memory_format=torch.contiguous_format)
    data, whole = own.as_strided((x.numel(),), (1,)).view(torch.uint8), x.nbytes - x.nbytes % (8 * _SUMS)
    return [data[:whole].view(torch.int64).view(-1, _SUMS).sum(0), data[whole:].sum(0, keepdim=True)]
