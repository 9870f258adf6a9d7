"""Loops over a list of parameters, which the native module runs. `python/src/scans.rs` describes each."""

from reknit import _native

flags, marks, trainable_forms = _native.flags, _native.marks, _native.trainable_forms
has_gradients, take_gradients, set_gradients = _native.has_gradients, _native.take_gradients, _native.set_gradients
release_freed = _native.release_freed

_MARK_BYTES = 16


def changed(then: bytes, now: bytes) -> list[int]:
    """The positions of the tensors whose `marks` differ."""
    starts = range(0 if then == now else len(then))[::_MARK_BYTES]
    return [
        at for at, start in enumerate(starts) if then[start : start + _MARK_BYTES] != now[start : start + _MARK_BYTES]
    ]
