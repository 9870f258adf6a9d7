"""Which of a model's parameters are trained, in which buckets, and the hooks on them. Importing this imports torch."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from reknit._arrays import scans
from reknit._gradients.layouts import Layout, divide, gradient_dtype
from reknit._state.model import Model


@dataclass(frozen=True)
class Parameters:
    """A model's parameters at one moment, by how their gradients are reduced."""

    trainable: list[torch.Tensor] = field(default_factory=list)
    #: The other parameters. A micro-batch may thaw one and freeze it again.
    frozen: list[torch.Tensor] = field(default_factory=list)
    #: The positions in `trainable` of those with sparse gradients, and the buckets of all the others.
    sparse: Sequence[int] = ()
    buckets: Sequence[Layout] = ()
    #: Digests of which parameters are trainable and their forms, and of the order of their elements in the buckets.
    trainable_digest: int = 0
    strides_digest: int = 0

    @cached_property
    def in_buckets(self) -> list[int]:
        """The positions in `trainable` of the buckets' parameters, one bucket after the other."""
        positions = {id(one): at for at, one in enumerate(self.trainable)}
        return [positions[id(one)] for bucket in self.buckets for one in bucket.parameters]


NO_PARAMETERS = Parameters()


class Tracker:
    """Keeps the buckets and the hooks for as long as the same parameters are trainable."""

    def __init__(self) -> None:
        self._parameters = NO_PARAMETERS
        self._keep_strides = True
        self._listener: Callable[[int, torch.Tensor], None] | None = None
        self._key: object = None
        self._hooks: list[Any] = []

    def follow(self, model: Model) -> Parameters:
        """The model's parameters as they are now."""
        key = self._keep_strides, scans.trainable_forms(model.parameters)
        if key == self._key:
            return self._parameters
        self.close()
        trainable = [parameter for parameter in model.parameters if parameter.requires_grad]
        frozen = [parameter for parameter in model.parameters if not parameter.requires_grad]
        buckets = divide([one for one in trainable if id(one) not in model.sparse], self._keep_strides)
        self._key = key
        forms = [(model.dtensors.get(id(one), one).shape, gradient_dtype(one)) for one in trainable]
        self._parameters = Parameters(
            trainable,
            frozen,
            sparse=[number for number, parameter in enumerate(trainable) if id(parameter) in model.sparse],
            buckets=buckets,
            trainable_digest=zlib.crc32(repr(([one.requires_grad for one in model.parameters], forms)).encode()),
            strides_digest=zlib.crc32(repr([bucket.strides for bucket in buckets]).encode()),
        )
        # The last bucket is complete only when backward is, so there is nothing for it to overlap.
        for number, bucket in enumerate(buckets[:-1]):
            # Compiled autograd would trace the hook, which starts collectives.
            hook = partial(torch.compiler.disable(self._notify), number)
            self._hooks += [parameter.register_post_accumulate_grad_hook(hook) for parameter in bucket.parameters]
        return self._parameters

    def use_contiguous_buckets(self) -> None:
        """Members keep a parameter in different memory formats, so buckets can no longer follow its strides."""
        self._keep_strides = False

    def listen(self, listener: Callable[[int, torch.Tensor], None] | None) -> None:
        """`listener` is given a bucket's number and a parameter, when backward has produced that one's gradient."""
        self._listener = listener

    def _notify(self, bucket: int, parameter: torch.Tensor) -> None:
        if self._listener is not None:
            self._listener(bucket, parameter)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._key = self._listener = None
