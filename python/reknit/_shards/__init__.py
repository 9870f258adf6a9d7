"""Sharded optimizers: each member keeps some pieces of the state, updates those, and gathers the parameters."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T", bound="torch.optim.Optimizer")


def shard(optimizer: T, copies: int = 2, master_dtype: "torch.dtype | None" = None) -> T:
    """Shares a torch optimizer's state out among the members, and returns that optimizer. Put it in the job's state.

    Each piece of the state is kept by `copies` members, on different hosts where there are that many. Fewer than that
    may die at once with no rollback. `step()` gives the same parameters as without sharding, and all members call it.

    With `master_dtype=torch.float32`, the pieces hold weights of that dtype for parameters that have a smaller one.
    """
    from reknit._shards import optimizers

    optimizers.shard(optimizer, copies, master_dtype)
    return optimizer
