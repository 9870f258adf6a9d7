"""How a DTensor lies on the ranks of a replica, as plain values; and DTensors made from those."""

import functools
import importlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from reknit._arrays.dtensors import local, shard_like
from reknit._errors import UsageError

#: Has the whole tensor's `shape` and `stride`, the `offsets` and `sizes` of this rank's shard, the `mesh`'s ranks, the
#: `names` of its dimensions, and the `placements`. Checkpoints store it as JSON.
Layout = dict[str, Any]


class Shard(NamedTuple):
    """An array of a saved state that is one rank's part of a DTensor, and what makes that of it."""

    array: Any
    wrap: Callable[[Any], Any]


def _describe(placement: Any) -> list[Any]:
    if hasattr(placement, "split_factor"):
        return ["strided", placement.dim, int(placement.split_factor)]
    if not (placement.is_shard() or placement.is_replicate()):
        raise ValueError(f"it is a DTensor with the placement {placement}; redistribute it to Shard or Replicate")
    return ["shard", placement.dim] if placement.is_shard() else ["replicate"]


def _placement(kind: str, *numbers: int) -> Any:
    types = importlib.import_module("torch.distributed.tensor.placement_types")
    if kind == "strided":
        return types._StridedShard(numbers[0], split_factor=numbers[1])
    return types.Shard(*numbers) if kind == "shard" else types.Replicate()


@functools.lru_cache(1 << 12)
def _layout(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...], stride: tuple[int, ...]) -> Layout:
    described, coordinate = list(map(_describe, placements)), mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("it is a DTensor whose mesh does not have this rank")
    offsets, sizes = [0] * len(shape), list(shape)
    # FSDP cuts the shard that tensor parallelism has left, and calls that strided.
    for kind in "shard", "strided":
        for at, (own, *numbers) in enumerate(described):
            if own == kind:
                dim = numbers[0]
                earlier = (mesh.size(other) for other, one in enumerate(described) if one == ["shard", dim])
                if kind == "strided" and numbers[1] != math.prod(earlier):
                    raise ValueError(f"it is a DTensor whose shards are not blocks, with the placements {placements}")
                chunk = -(-sizes[dim] // mesh.size(at))
                start = min(coordinate[at] * chunk, sizes[dim])
                offsets[dim], sizes[dim] = offsets[dim] + start, min(chunk, sizes[dim] - start)
    place = {"shape": list(shape), "stride": list(stride), "offsets": offsets, "sizes": sizes}
    return place | {"mesh": mesh.mesh.tolist(), "names": list(mesh.mesh_dim_names or []), "placements": described}


def layout_of(x: Any) -> Layout:
    """Raises `ValueError` for a DTensor that cannot be saved shard by shard."""
    layout = _layout(x.device_mesh, tuple(x.placements), tuple(x.shape), tuple(x.stride()))
    if local(x).numel() != math.prod(layout["sizes"]):
        raise ValueError(f"it is a DTensor whose shard has the shape {list(local(x).shape)}, not {layout['sizes']}")
    return layout


def replicated_layout(model: Any, shape: Iterable[int]) -> Layout:
    """That of a tensor of which every rank of the mesh of the DTensor `model` has a copy."""
    mesh, torch = model.device_mesh, importlib.import_module("torch")
    like = torch.empty(list(shape), device="meta")
    return _layout(mesh, (_placement("replicate"),) * mesh.ndim, tuple(like.shape), like.stride())


def summary_of(x: Any) -> str:
    """What the layout of a DTensor has in common on all ranks."""
    ranks = x.device_mesh.mesh
    return f"{(ranks - ranks.min()).tolist()} {x.placements}"


class Meshes:
    """Makes DTensors on the meshes that some of this worker's own are on."""

    def __init__(self, own: Iterable[Any]) -> None:
        self._alike = {repr(layout_of(x)): x for x in own}
        self._on_mesh = {repr([layout_of(x)["mesh"], layout_of(x)["names"]]): x for x in self._alike.values()}

    def has(self, layout: Layout) -> bool:
        return repr([layout["mesh"], layout["names"]]) in self._on_mesh

    def shard(self, name: str, array: Any, layout: Layout) -> Any:
        """`array` as this rank's part under `layout`. A whole tensor needs no mesh, and stays plain without one."""
        if not self.has(layout) and layout["sizes"] == layout["shape"]:
            return array
        if not self.has(layout):
            raise UsageError(f"{name} is a DTensor on the mesh {layout['mesh']} in the job, and this worker has none")
        return Shard(array, functools.partial(self._wrap, layout))

    def _wrap(self, layout: Layout, shard: Any) -> Any:
        if (model := self._alike.get(repr(layout))) is not None:
            return shard_like(shard.to(local(model).device).reshape(local(model).shape), model)
        model = self._on_mesh[repr([layout["mesh"], layout["names"]])]
        placements, torch = [_placement(*one) for one in layout["placements"]], importlib.import_module("torch")
        return importlib.import_module("torch.distributed.tensor").DTensor.from_local(
            shard, model.device_mesh, placements, shape=torch.Size(layout["shape"]), stride=tuple(layout["stride"])
        )
