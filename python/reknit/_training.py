"""What a step does to a torch model: its gradients and its buffers. Importing this imports torch.

Every member makes the same calls in an attempt, whatever its share of the data: one for each bucket, one that
says who has which gradients, and one for buffers and sparse gradients if any member has some.
"""

import math
import struct
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from reknit import _native
from reknit._buckets import Bucket, Layout, divide, wide
from reknit._errors import MismatchError, StepAborted, UsageError
from reknit._model import Model, Snapshot, put

_GATHER = _native.Operation("all_gather")


class Trainer:
    """What lasts from step to step in one loop."""

    def __init__(self, group: _native.Group, exact: bool) -> None:
        self.group = group
        self.exact = exact
        self.trainable: list[torch.Tensor] = []
        #: The other parameters. A micro-batch may thaw one and freeze it again.
        self.frozen: list[torch.Tensor] = []
        self.buckets: list[Layout] = []
        self.sparse: list[int] = []
        #: A digest of which parameters are trainable.
        self.digest = b""
        #: Whether a gradient is final when backward has produced it. None until a micro-batch has shown that.
        self.overlap: bool | None = None
        self.on_gradient: Callable[[int, torch.Tensor], None] | None = None
        self._key: object = None
        self._hooks: list[Any] = []

    def follow(self, model: Model) -> None:
        """Takes up the parameters that are trainable now."""
        trainable = [parameter for parameter in model.parameters if parameter.requires_grad]
        self.frozen = [parameter for parameter in model.parameters if not parameter.requires_grad]
        key = [(id(parameter), parameter.dtype, parameter.data_ptr()) for parameter in trainable]
        if key == self._key:
            return
        self.close()
        self._key, self.trainable = key, trainable
        self.sparse = [number for number, parameter in enumerate(trainable) if id(parameter) in model.sparse]
        self.buckets = divide([parameter for parameter in trainable if id(parameter) not in model.sparse])
        self.digest = zlib.crc32(bytes(parameter.requires_grad for parameter in model.parameters)).to_bytes(4, "little")
        # The last bucket is complete only when backward is, so there is nothing for it to overlap.
        for number, bucket in enumerate(self.buckets[:-1]):
            hook = partial(self._notify, number)
            self._hooks += [parameter.register_post_accumulate_grad_hook(hook) for parameter in bucket.parameters]

    def _notify(self, bucket: int, parameter: torch.Tensor) -> None:
        if self.on_gradient is not None:
            self.on_gradient(bucket, parameter)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._key = self.on_gradient = None


class _Watched(torch.Tensor):
    """A gradient whose version also counts the writes through `data`, which torch does not."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def _stamp(parameter: torch.Tensor) -> tuple[int, int] | None:
    """Changes whenever the parameter's gradient is replaced or written."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)


class Attempt:
    """One try at one step. In a loop without data, the whole body counts as each member's one micro-batch."""

    def __init__(self, trainer: Trainer, model: Model, run: tuple[int, int] | None, samples: int) -> None:
        self._trainer, self._model, self._run, self._samples = trainer, model, run, samples
        self._at_start = Snapshot(model.slots)
        self._old_gradients = {id(one): (one.grad, _stamp(one)) for one in model.parameters if one.grad is not None}
        self._before_batches: Snapshot | None = None
        self._buckets: list[Bucket] = []
        self._launched: list[_native.Handle] = []
        #: A byte for each trainable parameter, in one integer: 1 if it has had a gradient.
        self._used = 0
        #: Gradients from outside the micro-batches, sparse ones from inside, and the buffers of micro-batch 0.
        self._outside: dict[int, torch.Tensor] = {}
        self._sparse: dict[int, list[torch.Tensor]] = {}
        self._buffers: dict[int, torch.Tensor | None] = {}
        #: The frozen parameters' gradients from outside the micro-batches, and those from inside.
        self._frozen_outside: dict[int, torch.Tensor] = {}
        self._thawed: dict[int, list[torch.Tensor]] = {}
        #: The norm of the gradients that came after the micro-batches, on a member that has had some of those.
        self._late = math.nan
        self._summaries: list[Any] = []
        #: Set if a gradient changed after it had left, so that this attempt must not commit.
        self.spoilt = False
        self._number = 0
        self._weight: Callable[[], float] = float
        self._arrivals: dict[int, tuple[torch.Tensor, object, float]] = {}
        self._missing: list[int] = []
        self._regular = True
        model.start_scalers()

    def begin_batches(self) -> None:
        trainer = self._trainer
        trainer.follow(self._model)
        exact = trainer.exact and self._run is not None
        self._buckets = [Bucket(layout, exact) for layout in trainer.buckets]
        if self._run is not None:
            self._before_batches = Snapshot(self._model.slots)
            self._take_outside()

    def _take_outside(self) -> list[torch.Tensor]:
        taken = []
        for parameters, kept in (self._trainer.trainable, self._outside), (self._trainer.frozen, self._frozen_outside):
            for number, parameter in enumerate(parameters):
                if (gradient := parameter.grad) is not None:
                    earlier, parameter.grad = kept.get(number), None
                    kept[number] = gradient if earlier is None else earlier + gradient
                    taken.append(gradient)
        return taken

    def begin_batch(self, number: int, weight: Callable[[], float]) -> None:
        """`weight` gives the micro-batch's weight as it stands."""
        assert self._run is not None
        self._number, self._weight, self._arrivals, self._regular = number, weight, {}, True
        overlaps = self._trainer.overlap and number == self._run[1] - 1
        self._missing = [len(bucket.parameters) for bucket in self._buckets] if overlaps else []
        self._trainer.on_gradient = self._on_gradient if overlaps or self._trainer.overlap is None else None

    def _on_gradient(self, bucket: int, parameter: torch.Tensor) -> None:
        self._regular &= id(parameter) not in self._arrivals
        if type(parameter.grad) is torch.Tensor:
            parameter.grad.__class__ = _Watched
        self._arrivals[id(parameter)] = parameter, _stamp(parameter), self._weight()
        if self._missing and self._regular:
            self._missing[bucket] -= 1
            while not self._missing[len(self._launched)]:
                ready = self._buckets[len(self._launched)]
                ready.add(self._number, self._weight() / self._samples)
                self._launched.append(self._trainer.group.start(ready.reduction(self._run or (0, 0))))

    def end_batch(self, weight: float) -> None:
        trainer = self._trainer
        trainer.on_gradient = None
        if self._arrivals:
            changed = any((_stamp(one), weight) != (stamp, then) for one, stamp, then in self._arrivals.values())
            trainer.overlap = self._regular and not changed
            if self._launched and not trainer.overlap:
                self.spoilt = True
                print(
                    "reknit: a gradient or its weight changed after backward() had produced it, so this step is tried "
                    "again, and from now on gradients are reduced only after the last micro-batch",
                    file=sys.stderr,
                )
        self._collect(self._number, weight / self._samples)
        self._collect_thawed(weight / self._samples)
        assert self._before_batches is not None
        if self._number == 0:
            changes = self._before_batches.changes().items()
            self._buffers = {number: None if one is None else one.detach().clone() for number, one in changes}
        self._before_batches.restore()

    def _collect(self, number: int, factor: float) -> None:
        """Moves the parameters' gradients into the sums."""
        trainable = self._trainer.trainable
        for bucket in self._buckets[len(self._launched) :]:
            bucket.add(number, factor)
        for at in self._trainer.sparse:
            if (gradient := trainable[at].grad) is not None and factor:
                self._sparse.setdefault(at, []).append(gradient.detach().to(wide(gradient.dtype)) * factor)
        if factor:
            self._used |= int.from_bytes(bytes([parameter.grad is not None for parameter in trainable]), "little")
        for parameter in trainable:
            parameter.grad = None

    def _collect_thawed(self, factor: float) -> None:
        for at, parameter in enumerate(self._trainer.frozen):
            gradient = parameter.grad
            if gradient is None or self._old_gradients.get(id(parameter), (None, None))[1] == _stamp(parameter):
                continue
            parameter.grad = None
            if factor:
                terms = [*self._thawed.get(at, []), gradient.detach().to(wide(gradient.dtype)) * factor]
                self._thawed[at] = terms if self._trainer.exact else [_add_up(terms)]

    def reduce(self) -> None:
        """Makes this attempt's calls. Raises `StepAborted` if a member is lost."""
        group = self._trainer.group
        if self._run is None:
            self.begin_batches()
            if not self._model.parameters and not self._model.slots:
                return
            self._samples = group.size()
            self._buffers = self._at_start.changes() if group.rank() == 0 else {}
            if any(parameter.grad is not None for parameter in self._trainer.trainable):
                self._collect(0, 1 / max(self._samples, 1))
            self._collect_thawed(1 / max(self._samples, 1))
            # Such a step often has no gradients at all, so the summary comes first.
            self._share_summaries()
            if not self._used:
                self._buckets = []
        else:
            late = [one.coalesce().values() if one.is_sparse else one for one in self._take_outside()]
            if self._run[0] < self._run[1]:
                self._late = math.hypot(*(float(one.to(wide(one.dtype)).norm()) for one in late))
        try:
            for handle in self._launched:
                handle.wait()
            for bucket in self._buckets[len(self._launched) :]:
                group.perform(bucket.reduction(self._run or (0, 0)))
            if self._run is not None:
                self._share_summaries()
        except MismatchError as error:
            raise MismatchError(f"workers must train the same parameters in a step: {error}") from None

    def _share_summaries(self) -> None:
        # The holder of micro-batch 0 speaks for all. Gradients that were only zeroed need not travel.
        speaks = self._run is not None and self._run[0] == 0 < self._run[1]
        outside = {at: one if one.is_sparse or one.any() else None for at, one in self._outside.items() if speaks}
        parts = {"outside": outside, "sparse": self._sparse, "thawed": self._thawed, "buffers": self._buffers}
        extras, trainer = {kind: part for kind, part in parts.items() if part}, self._trainer
        used = self._used.to_bytes(len(trainer.trainable), "little")
        notes = trainer.group.share(trainer.digest + struct.pack("<?d", bool(extras), self._late) + used)
        if odd := [name for name, note in notes if not note.startswith(trainer.digest)]:
            raise MismatchError(f"{', '.join(odd)} set requires_grad on other parameters than this worker")
        norms = [(name, norm) for name, note in notes if math.isfinite(norm := struct.unpack_from("<d", note, 5)[0])]
        if odd := [name for name, norm in norms if not math.isclose(norm, norms[0][1], rel_tol=1e-3)]:
            raise UsageError(
                f"after their micro-batch loops, {', '.join(odd)} made other gradients than {norms[0][0]}. Call "
                "backward() inside `for batch in step:`, before the next batch is taken: not on list(step)"
            )
        for _, note in notes:
            self._used |= int.from_bytes(note[13:], "little")
        if any(note[4] for _, note in notes):
            reply = trainer.group.perform(_native.Call(_GATHER, [extras]))
            if reply is None:
                raise StepAborted("this worker was dropped from the job")
            self._summaries = reply[0]

    @torch.no_grad()
    def apply(self, total_weight: float) -> None:
        """The step has committed: gives the model its gradients and buffers."""
        trainable = self._trainer.trainable
        scale = self._samples / total_weight if total_weight else 1.0
        for bucket in self._buckets:
            for parameter, gradient in zip(bucket.parameters, bucket.gradients(scale), strict=True):
                parameter.grad = gradient
        for parameter, is_used in zip(trainable, self._used.to_bytes(len(trainable), "little"), strict=True):
            if not is_used:
                parameter.grad = None
        for at in self._trainer.sparse:
            if terms := [term for summary in self._summaries for term in summary.get("sparse", {}).get(at, [])]:
                trainable[at].grad = (_add_up(terms) * scale).to(trainable[at].dtype)
        for at, gradient in self._frozen_outside.items():
            self._trainer.frozen[at].grad = gradient
        for at in {at for summary in self._summaries for at in summary.get("thawed", {})}:
            parameter = self._trainer.frozen[at]
            terms = [term for summary in self._summaries for term in summary.get("thawed", {}).get(at, [])]
            total = (_add_up(terms) * scale).to(parameter.dtype)
            parameter.grad = total if parameter.grad is None else _add_up([parameter.grad, total])
        for summary in self._summaries:
            for at, gradient in summary.get("outside", {}).items():
                parameter = trainable[at]
                if gradient is not None:
                    parameter.grad = gradient.clone() if parameter.grad is None else _add_up([gradient, parameter.grad])
                elif parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        if self._run is None and self._trainer.group.rank() != 0:
            self._at_start.restore()
        for summary in self._summaries:
            for number, value in summary.get("buffers", {}).items():
                put(self._model.slots[number], value)

    def undo(self) -> None:
        """The step has not committed: takes back what it did to the buffers and the gradients."""
        self._trainer.on_gradient = None
        self._at_start.restore()
        kept = {id(self._trainer.trainable[at]): gradient for at, gradient in self._outside.items()}
        kept |= {id(self._trainer.frozen[at]): gradient for at, gradient in self._frozen_outside.items()}
        for parameter in self._model.parameters:
            # What an earlier step left, and the program has not touched, belongs to that step.
            old, stamp = self._old_gradients.get(id(parameter), (None, None))
            is_there = old is not None and kept.get(id(parameter), parameter.grad) is old
            parameter.grad = old if is_there and stamp == (id(old), old._version) else None  # type: ignore[union-attr]


def _add_up(terms: list[torch.Tensor]) -> torch.Tensor:
    """The sum from left to right. It is sparse if all terms are."""
    if not all(term.is_sparse for term in terms):
        return sum((term.to_dense() for term in terms[1:]), terms[0].to_dense())
    indices, values = torch.cat([term._indices() for term in terms], 1), torch.cat([term._values() for term in terms])
    return torch.sparse_coo_tensor(indices, values, terms[0].shape, check_invariants=False).coalesce()
