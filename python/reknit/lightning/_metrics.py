"""What a batch does to a module's torchmetrics. Like its other effects, all members apply that afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torchmetrics import Metric, MetricTracker
from torchmetrics.utilities import data

from reknit._errors import warn_caller
from reknit._frameworks.parts import Part
from reknit._frameworks.replacing import replaced
from reknit.lightning._refusals import refuse

#: The reductions with which the state of one batch can be added to that of the earlier ones.
_EXTREMES = {data.dim_zero_max: torch.maximum, data.dim_zero_min: torch.minimum}
_COUNT = "_update_count"


@cache
def _stock_attributes() -> frozenset[str]:
    bare = type("Bare", (Metric,), {"update": lambda _: None, "compute": lambda _: None})
    return frozenset(vars(bare())) - {_COUNT}


def _own_values(metric: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(metric).items() if key not in _stock_attributes()}


def _is_mergeable(metric: Any) -> bool:
    if any(isinstance(inner, Metric) for inner in metric.modules() if inner is not metric):
        return False
    return all(
        isinstance(metric._defaults[name], list) or reduction is data.dim_zero_sum or reduction in _EXTREMES
        for name, reduction in metric._reductions.items()
    )


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value.copy() if isinstance(value, list) else value


def _change(metric: Any, before: dict[str, Any]) -> dict[str, Any]:
    """What the batch has added to each state of a mergeable metric."""
    change = {_COUNT: metric._update_count - before[_COUNT]}
    for name, reduction in metric._reductions.items():
        now, was = getattr(metric, name), before[name]
        change[name] = now[len(was) :] if isinstance(now, list) else now if reduction in _EXTREMES else now - was
    return change


def _merge(metric: Any, change: dict[str, Any]) -> None:
    for name, added in change.items():
        own, extreme = getattr(metric, name), _EXTREMES.get(metric._reductions.get(name))
        setattr(metric, name, own + added if extreme is None or isinstance(own, list) else extreme(own, added))
    metric._computed = None


def _layers(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """With those that it keeps in a plain dict or list."""
    seen: set[torch.nn.Module] = set()
    yield from module.named_modules(seen)
    for name, value in vars(module).items():
        items = value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
        for key, item in items:
            if isinstance(item, torch.nn.Module):
                yield from item.named_modules(seen, f"{name}[{key}]")


class Metrics:
    """A metric's states are merged where its reductions allow that. Otherwise every member repeats its calls."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._has_warned = module, False
        self.find()

    def find(self) -> None:
        """Call it again when start hooks may have made more."""
        layers = dict(_layers(self._module))
        if any(isinstance(one, MetricTracker) for one in layers.values()):
            refuse("MetricTracker", "a joiner could not take its copies over. Append each epoch's values to a list")
        self._all = {name: one for name, one in layers.items() if isinstance(one, Metric)}
        self._outer = {
            name: one for name, one in self._all.items() if not any(name.startswith(f"{x}.") for x in self._all)
        }
        self._mergeable = {name for name, one in self._outer.items() if _is_mergeable(one)}

    def named(self, name: str) -> Any:
        return self._all[name]

    def name_of(self, metric: Any) -> str | None:
        return next((name for name, one in self._all.items() if one is metric), None)

    @contextmanager
    def one_batch(self) -> Iterator[list[Any]]:
        """Holds back the batch's updates. The list then has them, for `apply`."""
        updates: list[Any] = []
        calls: list[Any] = []
        before = {name: _own_values(metric) for name, metric in self._all.items()}
        with ExitStack() as stack:
            for name, metric in self._all.items():
                vars(metric).update({key: _copied(value) for key, value in before[name].items()})
            for name, metric in self._outer.items():
                stack.enter_context(replaced(metric, **self._recorders(name, metric, calls)))
            try:
                yield updates
                merged = self._mergeable - {name for name, verb, _ in calls if verb == "reset"}
                updates += [call for call in calls if call[0] not in merged]
                for name, metric in self._outer.items():
                    if name in merged and metric._update_count != before[name][_COUNT]:
                        updates.append((name, None, _change(metric, before[name])))
            finally:
                for name, metric in self._all.items():
                    vars(metric).update(before[name], _computed=None)

    def _recorders(self, name: str, metric: Any, calls: list[Any]) -> dict[str, Callable[..., Any]]:
        depth = 0

        def recorder(verb: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **keywords: Any) -> Any:
                nonlocal depth
                if not depth and verb == "compute":
                    self._warn(name)
                elif not depth:
                    calls.append((name, verb, (arguments, keywords)))
                depth += 1
                try:
                    return method(*arguments, **keywords)
                finally:
                    depth -= 1

            return call

        return {verb: recorder(verb, getattr(metric, verb)) for verb in ("forward", "update", "reset", "compute")}

    def _warn(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"{name}.compute() in a step lacks the other batches of that step or evaluation, so it is not what one "
                "process would have. Log the metric itself, or compute it in a hook"
            )

    def apply(self, updates: list[Any]) -> None:
        for name, verb, operand in updates:
            if verb is None:
                _merge(self._all[name], operand)
            else:
                getattr(self._all[name], verb)(*operand[0], **operand[1])

    def part(self) -> Part:
        def read() -> dict[str, Any]:
            return {f"{name}/{key}": x for name, metric in self._all.items() for key, x in _own_values(metric).items()}

        def write(values: dict[str, Any]) -> None:
            for path, value in values.items():
                name, _, key = path.rpartition("/")
                if name in self._all:
                    vars(self._all[name]).update({key: value, "_computed": None})

        return Part(read, write)
