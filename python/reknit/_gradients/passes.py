"""The weighted sum of the gradients in one pass, over the ranks that FSDP spans. Importing this imports torch."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from reknit._arrays.dtensors import is_dtensor, local, shard_like
from reknit._arrays.readback import Number
from reknit._errors import UsageError
from reknit._gradients.buckets import Factor
from reknit._gradients.layouts import gradient_dtype, wide
from reknit._gradients.stamps import CountsAllWrites
from reknit._state.model import Model


class _Watched(CountsAllWrites, DTensor):
    """A gradient that FSDP has summed, for the rest of its micro-batch."""


class _Scatter:
    """Takes the place of one of FSDP's reduce-scatters, and has `weigh` multiply what this rank puts in."""

    def __init__(self, group: Any, weigh: Callable[[torch.Tensor], bool]) -> None:
        self._group, self._inner, self._weigh = group, group._reduce_scatter_comm, weigh
        self.allocate = self._inner.allocate
        #: The gradients of this micro-batch, each with its shard's version after the backward pass.
        self._watched: list[tuple[Any, int]] = []

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **keywords: Any) -> Any:
        if self._weigh(input_tensor) and torch._C._current_graph_task_id() >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(self._watch)
        return self._inner(output_tensor=output_tensor, input_tensor=input_tensor, **keywords)

    def _watch(self) -> None:
        gradients = (one.sharded_param.grad for one in self._group.fsdp_params)
        self._watched = [(x, x._local_tensor._version) for x in gradients if x is not None]
        for x, _ in self._watched:
            x.__class__ = _Watched

    @property
    def is_in_place(self) -> bool:
        return self._group._reduce_scatter_comm is self and self._group.gradient_divide_factor == 1

    def stop_watching(self) -> bool:
        """Whether the program has written or replaced one of the gradients."""
        watched, self._watched = self._watched, []
        for x, _ in watched:
            x.__class__ = DTensor
        now = {id(one.sharded_param.grad) for one in self._group.fsdp_params} - {id(None)}
        is_replaced = bool(watched and now - {id(x) for x, _ in watched})
        return is_replaced or any(x._version or x._local_tensor._version != then for x, then in watched)


def _can_train(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


class PassSums:
    """Has FSDP sum where it would average, for as long as one loop runs. Outside a micro-batch it still averages."""

    def __init__(self, ranks: Sequence[int], is_in_lockstep: bool) -> None:
        self._ranks, self._is_in_lockstep = ranks, is_in_lockstep
        self._model: Model | None = None
        #: FSDP's groups, and what they were set to before.
        self._before: list[tuple[Any, Any, float | None, bool]] = []
        self._scatters: list[_Scatter] = []
        #: The parameters that FSDP leaves alone.
        self._others: list[Any] = []
        #: In a micro-batch: what gives its factor, and the weights that FSDP's sums have had.
        self._factor: Callable[[], Factor] | None = None
        self._used: list[Number] = []
        #: The hooks on FSDP's shards, and the shard that autograd has reached in this micro-batch, if any.
        self._hooks: list[Any] = []
        self._reached: str | None = None

    def follow(self, model: Model) -> None:
        if model is self._model:
            return
        self.close()
        managed = set(map(id, model.fsdp.parameters()))
        each: list[tuple[str, Any]] = list(zip(model.parameter_names, model.parameters, strict=True))
        named = [(name, one) for name, one in each if id(one) not in managed]
        for name, one in named:
            spans = is_dtensor(one) and len(set(self._ranks).intersection(one.device_mesh.mesh.flatten().tolist())) > 1
            if spans or id(one) in model.sparse:
                kind = "is a DTensor over FSDP's ranks" if spans else "has sparse gradients"
                raise UsageError(f"the parameter {name} {kind}, and fully_shard does not manage it; let it do so")
        self._model, self._others = model, [one for _, one in named if _can_train(one)]
        self._hooks = [self._hook(name, one) for name, one in each if id(one) in managed and _can_train(one)]
        for group in model.fsdp.groups:
            own = group._reduce_scatter_comm
            self._before.append((group, own, group.gradient_divide_factor, group.force_sum_reduction_for_comms))
            group._reduce_scatter_comm = _Scatter(group, self._weigh)
            self._scatters.append(group._reduce_scatter_comm)
            group.gradient_divide_factor, group.force_sum_reduction_for_comms = 1.0, True

    def _hook(self, name: str, shard: torch.Tensor) -> Any:
        """FSDP's own gradients do not come through this hook."""

        @unserializable_hook  # type: ignore[untyped-decorator]
        def note(_: torch.Tensor) -> None:
            self._reached = name

        is_trainable = shard.requires_grad
        handle = shard.requires_grad_().register_hook(note)
        shard.requires_grad_(is_trainable)
        return handle

    def close(self) -> None:
        self.cancel()
        while self._hooks:
            self._hooks.pop().remove()
        for group, *settings in self._before:
            group._reduce_scatter_comm, group.gradient_divide_factor, group.force_sum_reduction_for_comms = settings
        self._before, self._scatters, self._model = [], [], None

    @property
    def has_others(self) -> bool:
        return bool(self._others)

    def _weigh(self, x: torch.Tensor) -> bool:
        """Returns whether a micro-batch is open."""
        if self._factor is None:
            x.div_(len(self._ranks))
        else:
            factor = self._factor()
            factor.scale(x)
            self._used.append(factor.weight)
        return self._factor is not None

    def begin(self, factor: Callable[[], Factor]) -> None:
        assert self._model is not None
        if names := [name for name, norm in self._model.sync_norms if norm.training and not self._is_in_lockstep]:
            raise UsageError(
                f"the SyncBatchNorm {names[0]} would mix the micro-batches of FSDP's ranks, which have weights of "
                "their own. Pass lockstep=True to job.steps, or use BatchNorm or GroupNorm"
            )
        self._factor, self._used, self._reached = factor, [], None

    def cancel(self) -> None:
        self._factor = None
        for scatter in self._scatters:
            scatter.stop_watching()

    def end(self) -> None:
        """Ends a micro-batch. All gradients are then weighted sums over the pass."""
        assert self._factor is not None and self._model is not None
        if self._model.fsdp.holds_gradients_back():
            raise UsageError(
                "each micro-batch is weighted inside FSDP's reduce-scatter, so that must finish in every backward "
                "pass; leave out set_requires_gradient_sync, set_requires_all_reduce, set_is_last_backward and "
                "set_manual_backward_finalization"
            )
        if not all(scatter.is_in_place for scatter in self._scatters):
            raise UsageError(
                "Reknit weights gradients in FSDP's reduce-scatter; call neither set_gradient_divide_factor nor "
                "set_custom_reduce_scatter in a loop"
            )
        if self._reached is not None:
            raise UsageError(
                f"a micro-batch's loss uses the shard of {self._reached}, so that gradient goes past FSDP and cannot "
                "be weighted. Compute such a penalty, and its backward(), once after the loop over the micro-batches"
            )
        if any(weight != self._factor().weight for weight in self._used):
            raise UsageError("with FSDP, a micro-batch is weighted during backward(); call weight() before that")
        if sum(scatter.stop_watching() for scatter in self._scatters):
            raise UsageError(
                "a gradient was changed in a micro-batch, after FSDP had summed it over the ranks. Clip or scale "
                "gradients after the commit"
            )
        self.sum_others()
        self._factor = None

    def _sum(self, x: torch.Tensor) -> torch.Tensor:
        assert self._model is not None
        for group in self._model.fsdp.process_groups():
            dist.all_reduce(x, group=group)
        return x

    def _in_use(self) -> list[Any]:
        """The others that are trainable, or that were frozen only after a backward pass on some rank."""
        assert self._model is not None
        if all(one.requires_grad for one in self._others):
            return self._others
        flags = [one.requires_grad or one.grad is not None for one in self._others]
        counts = self._sum(torch.tensor(flags, dtype=torch.int32, device=self._model.fsdp.groups[0].device))
        return list(compress(self._others, counts.tolist()))

    @torch.no_grad()
    def sum_others(self) -> None:
        """Does for the other parameters what FSDP does for its own."""
        assert self._model is not None
        others = self._in_use()
        for dtype in dict.fromkeys(wide(gradient_dtype(one)) for one in others):
            alike = [one for one in others if wide(gradient_dtype(one)) == dtype]
            shards = [torch.zeros_like(local(one)) if one.grad is None else local(one.grad) for one in alike]
            flags = torch.tensor([one.grad is not None for one in alike])
            flat = torch.cat([x.reshape(-1).to(self._model.fsdp.groups[0].device, dtype) for x in [*shards, flags]])
            self._weigh(flat[: -len(alike)])
            *sums, counts = self._sum(flat).split([*(x.numel() for x in shards), len(alike)])
            # Only a rank that lacks a gradient has to wait for the GPU.
            present = flags.tolist() if flags.all() else counts.real.tolist()
            for one, shard, total, is_present in zip(alike, shards, sums, present, strict=True):
                own = torch.empty_like(shard, dtype=gradient_dtype(one)).copy_(total.view(shard.shape))
                one.grad = shard_like(own, one) if is_present else None
