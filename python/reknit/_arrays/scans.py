"""Loops over a list of parameters, which the native module runs. `python/src/scans.rs` describes each."""

from reknit._native import flags, has_gradients, marks, set_gradients, take_gradients, trainable_forms

__all__ = ["changed", "flags", "has_gradients", "marks", "set_gradients", "take_gradients", "trainable_forms"]

_MARK_BYTES = 16


def changed(then: bytes, now: bytes) -> list[int]:
    """The positions of the tensors whose `marks` differ."""
    starts = range(0 if then == now else len(then))[::_MARK_BYTES]
    return [
        at for at, start in enumerate(starts) if then[start : start + _MARK_BYTES] != now[start : start + _MARK_BYTES]
    ]
