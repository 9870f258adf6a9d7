"""Following the gradients as backward produces them. Importing this imports torch.

A bucket that is complete can be summed at once, which frees its gradients, and in the last micro-batch it can leave.
That is right only if the program leaves those gradients alone, which the loop's first micro-batch on this worker shows.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from reknit._arrays import scans
from reknit._arrays.readback import Number, Readback, Reading
from reknit._errors import UsageError
from reknit._gradients.layouts import Layout, gradient_dtype
from reknit._gradients.stamps import Stamp, checksum, stamp, unwatched, uses_of_watched, watch

CHANGED = (
    "a gradient or its weight changed after backward() had produced it",
    "gradients are reduced only after the last micro-batch",
)
READ = (
    "a gradient was used in its micro-batch after it had been summed and freed, and gave zeros",
    "gradients are kept until their micro-batch ends",
)


class _Freed(torch.Tensor):
    """Stands for a gradient that has been summed. It is sparse and empty, so a second backward pass can add to it."""

    #: How often the program has used one in this micro-batch; None between micro-batches.
    uses: int | None = None

    @staticmethod
    def of(parameter: torch.Tensor) -> "_Freed":
        with torch.inference_mode(False):
            dtype, device = gradient_dtype(parameter), parameter.device
            empty = torch.zeros(parameter.shape, dtype=dtype, device=device, layout=torch.sparse_coo)
        empty.__class__ = _Freed
        assert isinstance(empty, _Freed)
        return empty

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if cls.uses is None:
            raise UsageError(
                "a .grad was kept beyond its micro-batch, after it had been summed and freed; keep grad.clone() instead"
            )
        cls.uses += 1
        with unwatched():
            arguments, keywords = tree_map_only(_Freed, torch.Tensor.to_dense, (arguments, keywords or {}))
            return function(*arguments, **keywords)


class Habits:
    """What the program does with gradients in the micro-batches of one loop."""

    def __init__(self) -> None:
        #: Whether a gradient is final when backward has produced it. None until a micro-batch has shown that.
        self.are_final: bool | None = None
        #: Whether it does not even read them.
        self.are_unused = self.has_used_freed = False
        self._stand_ins: weakref.WeakKeyDictionary[Layout, list[_Freed]] = weakref.WeakKeyDictionary()

    def stand_ins(self, layout: Layout) -> "list[_Freed]":
        if layout not in self._stand_ins:
            self._stand_ins[layout] = list(map(_Freed.of, layout.parameters))
        return self._stand_ins[layout]


class Arrivals:
    """The gradients of one micro-batch."""

    def __init__(
        self,
        habits: Habits,
        layouts: Sequence[Layout],
        weight: Callable[[], Number],
        readback: Readback,
        take: Callable[[int], None],
    ) -> None:
        """`take` moves the gradients of the bucket with that number into the sums."""
        self._habits, self._layouts, self._weight, self._readback, self._take = habits, layouts, weight, readback, take
        self._missing = [len(layout.parameters) for layout in layouts]
        #: The gradients that the program can still reach, by their parameters' ids.
        self._marks: dict[int, tuple[torch.Tensor, Stamp]] = {}
        self._checksums: list[tuple[torch.Tensor, Reading]] = []
        self._weights: list[Number] = []
        self._arrived: set[int] = set()
        self._is_regular = True
        self._taken: list[int] = []
        self._uses_before, _Freed.uses = uses_of_watched(), 0
        #: Autograd runs the hooks of a CPU's parameters and of a GPU's on different threads.
        self._lock = threading.Lock()

    def note(self, bucket: int, parameter: torch.Tensor) -> None:
        with self._lock, unwatched():
            habits = self._habits
            self._is_regular &= id(parameter) not in self._arrived
            self._arrived.add(id(parameter))
            self._missing[bucket] -= 1
            if not habits.are_unused:
                watch(parameter)
                self._marks[id(parameter)] = parameter, stamp(parameter)
            if habits.are_final is None and parameter.grad is not None:
                self._checksums.append((parameter, self._readback.add(checksum(parameter))))
            if not self._weights or self._weights[-1] != self._weight():
                self._weights.append(self._weight())
            if habits.are_final and self._is_regular and not self._missing[bucket]:
                self._take_bucket(bucket)

    def _take_bucket(self, bucket: int) -> None:
        layout = self._layouts[bucket]
        left = self._habits.stand_ins(layout) if self._habits.are_unused else [one.grad for one in layout.parameters]
        self._take(bucket)
        scans.set_gradients(layout.parameters, left)
        self._taken.append(bucket)

    def end(self) -> tuple[str, str] | None:
        """The micro-batch is over. If sums were made too early, this gives the cause and what is done about it."""
        habits, uses, _Freed.uses = self._habits, _Freed.uses, None
        if not self._arrived:
            return None
        is_first, is_read = habits.are_final is None, uses_of_watched() > self._uses_before
        with unwatched():
            is_same = all(stamp(one) == mark for one, mark in self._marks.values()) and self._weights == [
                self._weight()
            ]
            for layout in (self._layouts[bucket] for bucket in self._taken):
                left = zip(layout.parameters, habits.stand_ins(layout), strict=True) if habits.are_unused else ()
                is_same &= all(one.grad is stand_in for one, stand_in in left)
                scans.set_gradients(layout.parameters, [None] * len(layout.parameters))
            habits.are_final = self._is_regular and is_same and self._checksums_hold()
            is_unused = habits.are_unused or (
                is_first and not (is_read or habits.has_used_freed or self._is_any_held())
            )
        if uses:
            # The next micro-batch shows whether it writes them too.
            habits.are_final, habits.are_unused, habits.has_used_freed = None, False, True
            return READ
        habits.are_unused = bool(habits.are_final) and is_unused
        return CHANGED if self._taken and not habits.are_final else None

    def _is_any_held(self) -> bool:
        """Whether the program refers to a gradient. One that it does not ends when its parameter is given an alias."""
        for parameter, _ in self._marks.values():
            if parameter.grad is not None:
                before, parameter.grad = weakref.ref(parameter.grad), parameter.grad.detach()
                if before() is not None:
                    return True
        return False

    def _checksums_hold(self) -> bool | None:
        """Whether the gradients are as backward left them; None after an overflow. This may wait for the GPU."""
        now = [self._readback.add(checksum(parameter)) for parameter, _ in self._checksums]
        pairs = [(float(then), float(later)) for (_, then), later in zip(self._checksums, now, strict=True)]
        if not all(math.isfinite(then) for then, _ in pairs):
            return None
        return all(then == later for then, later in pairs)
