"""Refusing torch's collectives in work that one rank does alone. Importing this imports torch."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from reknit._errors import UsageError

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")


class LoneWork(TorchDispatchMode):
    """The other ranks of the replica wait for this one, so such a call would never end."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            # It comes here again, as calls on the shards.
            return NotImplemented
        if function.namespace in _COLLECTIVES:
            raise UsageError(
                "the function of job.once runs on one worker, and has come to a collective of its replica, as a "
                "sharded model's forward pass and full_tensor() do. Call job.once(fn, replica=True) to run it on all "
                "ranks of one replica"
            )
        return function(*arguments, **(keywords or {}))
