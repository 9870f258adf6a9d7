"""What a module's step does in one batch: its calls of `log`, and its changes of metrics and attributes."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from reknit._errors import UsageError
from reknit._frameworks.effects import Effects
from reknit._frameworks.replacing import replaced
from reknit.lightning._metrics import Metrics
from reknit.lightning._package import find, pl

_extract_batch_size = find("utilities.data.extract_batch_size")
#: The parameters of `log` after the name and the value.
_OPTIONS = list(inspect.signature(pl.LightningModule.log).parameters)[3:]


@cache
def stock_attributes() -> frozenset[str]:
    """Those that every module has."""
    return frozenset({*vars(pl.LightningModule()), "log", "on_before_backward", "on_after_backward"})


class _Logged(NamedTuple):
    name: str
    #: For a metric, that is its value on this batch alone.
    value: Any
    options: dict[str, Any]
    metric: str | None


def _combined(calls: list[_Logged]) -> tuple[Any, dict[str, Any]]:
    """The value and the options that stand for the same call in each of a batch's micro-batches."""
    first = calls[0]
    if len(calls) == 1 or first.value is None:
        return first.value, first.options
    values = torch.stack([torch.as_tensor(call.value).squeeze() for call in calls])
    values = values if values.dtype is torch.float64 else values.float()
    sizes = [call.options.get("batch_size") for call in calls]
    options = first.options | ({} if None in sizes else {"batch_size": sum(filter(None, sizes))})
    reduction = first.options.get("reduce_fx", "mean")
    if reduction in ("sum", "max", "min"):
        return getattr(values, f"a{reduction}" if reduction != "sum" else reduction)(0), options
    if None in sizes or len(set(sizes)) == 1:
        return values.mean(0), options
    weights = values.new_tensor(sizes).view(-1, *[1] * (values.ndim - 1))
    return (values * weights).sum(0) / weights.sum(), options


class Batches:
    def __init__(self, module: Any) -> None:
        self._module, self._effects, self.metrics = module, Effects(module, stock_attributes()), Metrics(module)
        self.is_in_batch = False

    def _held_back(self, batch: Any, name: str, value: Any, options: dict[str, Any]) -> _Logged:
        if not isinstance(reduction := options.get("reduce_fx", "mean"), str):
            reduction = getattr(reduction, "__name__", repr(reduction))
        options = options | {"reduce_fx": reduction.lower(), "sync_dist_group": None, "enable_graph": False}
        if isinstance(value, Metric):
            if (metric := self.metrics.name_of(value)) is None:
                raise UsageError(f"the metric that is logged as {name!r} must be an attribute of the module")
            return _Logged(name, value._forward_cache, options, metric)
        by_default = self._module._current_fx_name != "training_step"
        is_epochs = by_default if options.get("on_epoch") is None else options["on_epoch"]
        if is_epochs and options.get("batch_size") is None and options["reduce_fx"] in ("mean", "avg"):
            options["batch_size"] = _extract_batch_size(batch)
        return _Logged(name, value.detach().clone() if isinstance(value, torch.Tensor) else value, options, None)

    @contextmanager
    def one(self, batch: Any) -> Iterator[list[Any]]:
        """Holds back what the module does with `batch`. The list then has that, for `apply` on every member."""
        done: list[Any] = []
        logs: list[tuple[Any, ...]] = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def log(name: str, value: Any, *arguments: Any, **options: Any) -> None:
            logs.append(
                tuple(self._held_back(batch, name, value, dict(zip(_OPTIONS, arguments, strict=False)) | options))
            )

        with replaced(self._module, log=log), self.metrics.one_batch() as updates:
            self._effects.begin()
            self.is_in_batch = True
            try:
                yield done
            finally:
                self.is_in_batch = False
                done += [self._effects.end(), updates, logs]

    @staticmethod
    def charted(done: list[Any]) -> dict[str, Any]:
        """The single numbers that the batch has logged."""
        values = {one.name: one.value for one in map(_Logged._make, done[2]) if one.options["reduce_fx"] == "mean"}
        return {name: x for name, x in values.items() if isinstance(x, int | float) or getattr(x, "shape", None) == ()}

    def apply(self, hook: str, each: Sequence[list[Any]]) -> None:
        """`each` has what the micro-batches of one batch have done in `hook`. They log together, as one batch."""
        calls: dict[tuple[str, int], list[_Logged]] = {}
        for effects, updates, logs in each:
            self._effects.apply(effects)
            self.metrics.apply(updates)
            counts = Counter[str]()
            for logged in map(_Logged._make, logs):
                counts[logged.name] += 1
                calls.setdefault((logged.name, counts[logged.name]), []).append(logged)
        with replaced(self._module, _current_fx_name=hook):
            for (name, _), same in calls.items():
                value, options = _combined(same)
                if same[0].metric is not None:
                    value, cached = self.metrics.named(same[0].metric), value
                    value._forward_cache = cached
                self._module.log(name, value, **options)
