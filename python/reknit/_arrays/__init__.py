"""NumPy arrays and torch tensors. This package knows nothing of jobs.

The native module calls the functions below by their names here.
"""

from reknit._arrays.exchange import adopt, decode, export
from reknit._arrays.kinds import uses_torch
from reknit._device import allocate, current_stream

__all__ = ["adopt", "allocate", "current_stream", "decode", "export", "uses_torch"]
