"""Named ranges in `torch.profiler`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager[Any]:
    """The range `reknit::name` while a profiler records, and otherwise nothing."""
    profiler = sys.modules.get("torch.autograd.profiler")
    return profiler.record_function(f"reknit::{name}") if profiler and profiler._is_profiler_enabled else _NOTHING
