"""Telling an Accelerate script that takes a job's workers for its own processes."""

import gc
import sys

from reknit._errors import UsageError, warn_caller
from reknit._state.state import State

_CURE = (
    'Show Accelerate one process: before the Accelerator is made, call os.environ.pop("LOCAL_RANK", None) and '
    'os.environ.pop("WORLD_SIZE", None). docs/frameworks.md has the whole recipe'
)


def check_accelerate(state: State, is_alone: bool) -> None:
    """Raises if it has wrapped the state's model in DDP, and warns if it would."""
    accelerate = sys.modules.get("accelerate.state")
    shared = {} if accelerate is None or is_alone else getattr(accelerate.PartialState, "_shared_state", {})
    if not shared.get("distributed_type", "").startswith("MULTI_") or (model := state.model(afresh=False)) is None:
        return
    ddp, own = sys.modules["torch"].nn.parallel.DistributedDataParallel, set(map(id, model.parameters))
    wrappers = (one for one in gc.get_objects() if issubclass(type(one), ddp))
    if any(not own.isdisjoint(map(id, wrapper.parameters())) for wrapper in wrappers):
        raise UsageError(
            "Accelerate has wrapped the model in DistributedDataParallel, which hangs when workers have different "
            f"numbers of micro-batches, or one is lost. Reknit reduces the gradients itself. {_CURE}"
        )
    warn_caller(
        "Accelerate takes this job's workers for its own processes: its prepare() would wrap a model in "
        f"DistributedDataParallel and step a scheduler once for each, and a worker that joins would hang. {_CURE}"
    )
