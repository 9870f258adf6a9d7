"""Finding the optimizers that would give another result if each member stepped only some of the parameters."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

import torch

from reknit._arrays.dtensors import is_dtensor, local
from reknit._errors import UsageError, warn_caller
from reknit._shards.cuts import is_elementwise, per_parameter

#: A step method without torch's hooks.
Step = Callable[..., Any]

_TRIAL_STEPS = 4


def refuse(optimizer: object, why: str) -> NoReturn:
    raise UsageError(f"{type(optimizer).__name__} cannot be sharded: {why}")


def check_optimizer(optimizer: torch.optim.Optimizer, step: Step) -> None:
    closure = inspect.signature(step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        refuse(optimizer, "it needs a closure, and so the loss of all parameters within a step")
    if any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values()):
        refuse(optimizer, "it wraps another optimizer, and changes the parameters by state of its own")
    if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
        refuse(optimizer, "its methods train and eval change the parameters by its state, outside step()")
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        refuse(optimizer, "its step has been replaced; call reknit.shard before that")


def check_parameters(optimizer: torch.optim.Optimizer, kind: type, parameters: list[torch.Tensor]) -> None:
    """`kind` is the optimizer's class before it was sharded."""
    if not is_elementwise(kind) and any(map(is_dtensor, parameters)):
        refuse(optimizer, "its parameters are DTensors, and it may need other ranks' shards to update one")
    parameters = list(map(local, parameters))
    if any(group.get("differentiable") for group in optimizer.param_groups):
        refuse(optimizer, "with differentiable=True, autograd would have to see every update")
    for number, one in enumerate(parameters):
        if torch.nn.parameter.is_lazy(one):
            refuse(optimizer, f"its parameter {number} is of a lazy layer that has not run yet")
        if one.layout is not torch.strided or type(one).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            refuse(
                optimizer, f"its parameter {number} is a {type(one).__name__} that is sparse, or wraps other tensors"
            )
    spans = sorted((one.data_ptr(), one.nbytes, at) for at, one in enumerate(parameters) if one.is_contiguous())
    for (start, size, first), (following, _, other) in pairwise(span for span in spans if span[0] and span[1]):
        if following < start + size:
            refuse(optimizer, f"its parameters {first} and {other} share memory; tie weights by using one Parameter")


def check_references(optimizer: torch.optim.Optimizer, mastered: list[torch.Tensor]) -> None:
    """The optimizer is given master weights in place of the parameters that are `mastered`, and would not know them."""
    ids = set(map(id, mastered))
    for name, value in vars(optimizer).items():
        items = value if isinstance(value, list | tuple | set | frozenset | dict) and name != "state" else [value]
        if any(id(item) in ids or (type(item) is int and item in ids) for item in items):
            refuse(optimizer, f"its {name} refers to parameters, which master weights replace; use parameter groups")


def check_independence(optimizer: torch.optim.Optimizer, step: Step) -> None:
    """Steps small stand-ins for a few parameters together, and each by itself. The results must be the same."""
    chosen = [(at, one) for at, group in enumerate(optimizer.param_groups) for one in _varied(group["params"])][:12]
    try:
        together, settings = _trial(optimizer, step, chosen, range(len(chosen)))
        apart = [_trial(optimizer, step, chosen, [number])[0][0] for number in range(len(chosen))]
        idle_settings = _trial(optimizer, step, chosen, [])[1]
    except Exception as problem:
        return warn_caller(
            f"{type(optimizer).__name__} has failed on small stand-ins for its parameters ({problem!r}), so it is not "
            "known to update each by itself. If one's update depends on another's, sharding changes the result"
        )
    if not all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in zip(together, apart, strict=True)):
        refuse(optimizer, "a parameter's update depends on the other parameters, or on a random stream")
    if idle_settings != settings:
        refuse(optimizer, "its step changes its groups or its common state, by which parameters there are")


def _varied(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Two of each number of dimensions."""
    by_kind = defaultdict[int, list[torch.Tensor]](list)
    for one in parameters:
        by_kind[one.ndim].append(one)
    return [one for alike in by_kind.values() for one in alike[:2]]


def _trial(
    optimizer: torch.optim.Optimizer, step: Step, chosen: list[tuple[int, torch.Tensor]], numbers: "range | list[int]"
) -> tuple[list[torch.Tensor], str]:
    """Has a copy of the optimizer take a few steps on stand-ins for these `numbers` of `chosen`.

    It gives those, and a description of what all members would have in common.
    """
    stand_ins, randoms, states = {}, {}, defaultdict[Any, Any](dict)
    states.update(copy.deepcopy({key: x for key, x in optimizer.state.items() if not isinstance(key, torch.Tensor)}))
    for number in numbers:
        real, randoms[number] = chosen[number][1], torch.Generator().manual_seed(number)
        corner = tuple(slice(8) for _ in real.shape)
        values = torch.randn(real[corner].shape, generator=randoms[number]).to(real.device, real.dtype)
        stand_ins[number] = torch.nn.Parameter(values)
        vars(stand_ins[number]).update(vars(real))
        for name, value in optimizer.state.get(real, {}).items():
            fits = isinstance(value, torch.Tensor) and value.shape == real.shape
            states[stand_ins[number]][name] = value[corner].clone() if fits else copy.deepcopy(value)
    twin = object.__new__(type(optimizer))
    # The real parameters are not copied.
    shared: dict[int, Any] = {id(one): one for group in optimizer.param_groups for one in group["params"]}
    own = {name: value for name, value in vars(optimizer).items() if name not in ("state", "step")}
    shared |= {id(value): type(value)() for name, value in own.items() if name.startswith("_optimizer_")}
    vars(twin).update(copy.deepcopy(own, shared | {id(optimizer): twin}), state=states)
    lists = [per_parameter(twin, group) for group in twin.param_groups]
    for at, group in enumerate(twin.param_groups):
        places = {id(one): place for place, one in enumerate(group["params"])}
        present = [number for number in stand_ins if chosen[number][0] == at]
        group.update({name: [x[places[id(chosen[number][1])]] for number in present] for name, x in lists[at].items()})
        group["params"] = [stand_ins[number] for number in present]
        # A warm-up may begin at a rate that would hide any difference.
        group.update({"lr": group["lr"] or 0.01} if "lr" in group else {})
    with torch.random.fork_rng({one.device for _, one in chosen if one.device.type != "cpu"}):
        for _ in range(_TRIAL_STEPS):
            for number, one in stand_ins.items():
                gradient = (10 * (number + 1) * torch.randn(one.shape, generator=randoms[number])).to(one)
                one.grad = gradient.to_sparse() if isinstance(twin, torch.optim.SparseAdam) else gradient
            step(twin)
    groups = [
        {name: x for name, x in group.items() if name not in own}
        for group, own in zip(twin.param_groups, lists, strict=True)
    ]
    common = {key: x for key, x in twin.state.items() if not isinstance(key, torch.Tensor)}
    return [one.detach() for one in stand_ins.values()], repr((groups, common))
