"""What lasts from step to step in one loop. Importing this imports torch."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from reknit import _native
from reknit._buckets import Layout, divide, gradient_dtype
from reknit._buffer_plan import BufferPlan
from reknit._buffer_warnings import Warned
from reknit._kept_gradients import KeptGradients
from reknit._model import Model
from reknit._parameter_writes import ParameterWrites
from reknit._snapshot import Snapshot
from reknit._state import State


@dataclass(frozen=True)
class Forecast:
    """What a step expects from the one before it. It chooses calls, so all members must have the same.

    They do if the same members have committed the step before. Otherwise all of them start from the defaults.
    """

    #: The members and the index of the step that it is for.
    step: tuple[list[str], int] | None = None
    has_gradients: bool = False
    #: What turns a sum of weighted gradients into their mean.
    scale: float | None = None
    buffers: BufferPlan = field(default_factory=lambda: BufferPlan({}))


class Trainer:
    def __init__(self, group: _native.Group, state: State, exact: bool, reduce_in_float32: bool, has_gpu: bool) -> None:
        self.group, self.exact, self.reduce_in_float32, self.has_gpu = group, exact, reduce_in_float32, has_gpu
        self.carried, self.warned = state.gradients, Warned(state.warned)
        self.trainable: list[torch.Tensor] = []
        #: The other parameters. A micro-batch may thaw one and freeze it again.
        self.frozen: list[torch.Tensor] = []
        self.buckets: list[Layout] = []
        self.sparse: list[int] = []
        #: Digests of which parameters are trainable and their forms, and of the order of their elements in the buckets.
        self.trainable_digest = self.strides_digest = 0
        #: False once members have turned out to keep a parameter in different memory formats.
        self.keep_strides = True
        #: Whether a gradient is final when backward has produced it. None until a micro-batch has shown that.
        self.overlap: bool | None = None
        self.on_gradient: Callable[[int, torch.Tensor], None] | None = None
        self.at_start, self.before_batches = Snapshot(), Snapshot()
        self.kept_gradients = KeptGradients()
        self.parameter_writes = ParameterWrites()
        #: Whether any step has had gradients, and whether this worker's first micro-batch of one has.
        self.has_trained = self.begins_with_gradients = False
        self.forecast = Forecast()
        self._key: object = None
        self._hooks: list[Any] = []

    def follow(self, model: Model) -> None:
        """Takes up the parameters that are trainable now."""
        trainable = [parameter for parameter in model.parameters if parameter.requires_grad]
        self.frozen = [parameter for parameter in model.parameters if not parameter.requires_grad]
        forms = [(one.shape, gradient_dtype(one)) for one in trainable]
        key = self.keep_strides, forms, [(id(parameter), parameter.data_ptr()) for parameter in trainable]
        if key == self._key:
            return
        self.close()
        self._key, self.trainable = key, trainable
        self.sparse = [number for number, parameter in enumerate(trainable) if id(parameter) in model.sparse]
        self.buckets = divide([one for one in trainable if id(one) not in model.sparse], self.keep_strides)
        self.trainable_digest = zlib.crc32(repr(([one.requires_grad for one in model.parameters], forms)).encode())
        self.strides_digest = zlib.crc32(repr([bucket.strides for bucket in self.buckets]).encode())
        # The last bucket is complete only when backward is, so there is nothing for it to overlap.
        for number, bucket in enumerate(self.buckets[:-1]):
            # Compiled autograd would trace the hook, which starts collectives.
            hook = partial(torch.compiler.disable(self._notify), number)
            self._hooks += [parameter.register_post_accumulate_grad_hook(hook) for parameter in bucket.parameters]

    def _notify(self, bucket: int, parameter: torch.Tensor) -> None:
        if self.on_gradient is not None:
            self.on_gradient(bucket, parameter)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._key = self.on_gradient = None
