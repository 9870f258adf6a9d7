"""The modules of a model that FSDP2 has sharded. Only this and `_gradients/passes.py` know FSDP's inside."""

import sys
from collections.abc import Iterable
from typing import Any

from reknit._arrays.dtensors import local
from reknit._errors import UsageError


def is_fsdp(module: object) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, getattr(fsdp, "FSDPModule", ()))


def class_name(value: object) -> str:
    """That of `value` before `fully_shard` gave it another class."""
    return (type(value).__bases__[-1] if is_fsdp(value) else type(value)).__name__


def _memory(x: Any) -> int:
    return int(local(x).untyped_storage()._cdata)


class Fsdp:
    def __init__(self) -> None:
        self._modules: list[Any] = []
        #: FSDP's groups of parameters, each of which is gathered and reduced as one.
        self.groups: list[Any] = []

    def add(self, module: Any) -> None:
        if not hasattr(module, "reset_iter_state"):
            raise UsageError("a model that fully_shard has sharded needs torch 2.13 or later")
        self._modules.append(module)
        self.groups += [group for group in module._get_fsdp_state()._fsdp_param_groups if group not in self.groups]
        module.reshard()

    def reshard(self) -> None:
        """Puts the shards in place of any parameters that a forward pass has left gathered.

        That decides whether the next pass gathers them, so all ranks must do it at the same point.
        """
        for group in self.groups:
            group.reshard()

    def reset(self) -> None:
        """Forgets a pass that was left half done. The shards keep their gradients, which torch 2.16 would drop."""
        kept = [(one, one.grad) for one in self.parameters() if one.grad is not None]
        for module in self._modules:
            if module._get_fsdp_state()._is_root:
                module.reset_iter_state()
        for one, gradient in kept:
            one.grad = gradient
        # Torch 2.14 keeps the gradients that a backward pass has made and not yet reduced.
        for one in (one for group in self.groups for one in group.fsdp_params if hasattr(one, "_unsharded_param")):
            one._unsharded_param.grad = None
            if one.unsharded_accumulated_grad is not None:
                one.unsharded_accumulated_grad = None

    def parameters(self) -> Iterable[Any]:
        return (one.sharded_param for group in self.groups for one in group.fsdp_params)

    def check_whole(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """Refuses a shard of FSDP's among these named DTensors whose module has not been added."""
        registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
        groups = (
            one for module in filter(is_fsdp, list(registry)) for one in module._get_fsdp_state()._fsdp_param_groups
        )
        unknown = {
            _memory(one.sharded_param) for group in groups if group not in self.groups for one in group.fsdp_params
        }
        if names := [name for name, x in tensors if _memory(x) in unknown]:
            raise UsageError(
                f"fully_shard manages {names[0]}, and its module is not in the state. Reknit needs that to deal out "
                'the data and to load weights: pass the model itself, as in reknit.join(state={"model": model, ...})'
            )

    def data_ranks(self) -> tuple[int, ...] | None:
        """The ranks over which it sums this rank's gradients. None if it has no parameters."""
        each = {tuple(sorted(group.mesh_info.mesh.mesh.flatten().tolist())) for group in self.groups}
        if len(each) > 1:
            raise UsageError(
                f"fully_shard was given meshes of different ranks, {' and '.join(map(str, sorted(each)))}; the ranks "
                "of one mesh take different micro-batches, so all modules need the same"
            )
        ranks = next(iter(each), None)
        if ranks and len(ranks) > 1 and any(getattr(one.mesh_info, "shard_mesh_size", 1) == 1 for one in self.groups):
            raise UsageError(
                "fully_shard only replicates on this mesh. Reknit replicates by itself: shard over the mesh, or make "
                "the replicas smaller"
            )
        return ranks

    def process_groups(self) -> list[Any]:
        """Summing over these in turn sums over the `data_ranks`."""
        info = self.groups[0].mesh_info
        return [
            getattr(info, name) for name in ("shard_process_group", "replicate_process_group") if hasattr(info, name)
        ]

    def holds_gradients_back(self) -> bool:
        """Whether the program has told it not to finish its reductions in each backward pass."""
        if any(not (group.reduce_grads and group.all_reduce_grads) for group in self.groups):
            return True
        contexts = (module._get_fsdp_state()._state_ctx for module in self._modules)
        return any(not one.is_last_backward or getattr(one, "manual_backward_finalization", False) for one in contexts)
