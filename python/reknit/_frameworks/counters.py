"""Which attributes of a program's class are sums. Their values cannot show that, so this reads its methods."""

import dis
import inspect
from functools import cache
from typing import NamedTuple

LIBRARIES = ("torch", "transformers", "lightning", "pytorch_lightning", "reknit", "builtins")


class _Method(NamedTuple):
    name: str
    #: The attributes that it changes with `+=` or `-=`, those that it assigns to, and all names that it uses.
    adds: set[str]
    assigns: set[str]
    uses: tuple[str, ...]


def _methods(kind: type) -> list[_Method]:
    own = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES)
    methods = []
    for function in (inspect.unwrap(one) for base in own for one in vars(base).values() if inspect.isfunction(one)):
        method = _Method(function.__name__, set(), set(), function.__code__.co_names)
        steps = [one for one in dis.get_instructions(function) if one.opname not in ("SWAP", "ROT_TWO", "EXTENDED_ARG")]
        for operation, store in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            is_sum = operation.argrepr in ("+=", "-=") or operation.opname in ("INPLACE_ADD", "INPLACE_SUBTRACT")
            if store.opname == "STORE_ATTR":
                (method.adds if is_sum else method.assigns).add(store.argval)
        methods += [method] * (method.name != "__init__")
    return methods


@cache
def counters(kind: type, user: type) -> frozenset[str]:
    """One that a method of `kind` or of its `user` both adds to and resets, itself or through a call, is none."""
    methods = _methods(kind)
    names = {name for method in methods for name in method.adds}
    for caller in methods if user is kind else methods + _methods(user):
        reached = [caller, *(method for method in methods if method.name in caller.uses)]
        names -= {x for one in reached for x in one.adds} & {x for one in reached for x in one.assigns}
    return frozenset(names)
