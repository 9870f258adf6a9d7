"""The public Python names, each with what it is: a class and its bases, a signature, or an attribute."""

import importlib
import inspect
from inspect import Parameter

MODULES = ["reknit", "reknit.metrics", "reknit.torch"]
#: Users get the other classes' objects from a call.
CONSTRUCTED = {"reknit.metrics.CocoMap"}
_PROTOCOLS = {"__iter__", "__len__", "__enter__", "__exit__", "__call__", "__getitem__"}
_KINDS = {
    Parameter.POSITIONAL_ONLY: "positional",
    Parameter.POSITIONAL_OR_KEYWORD: "either",
    Parameter.KEYWORD_ONLY: "keyword",
    Parameter.VAR_POSITIONAL: "*",
    Parameter.VAR_KEYWORD: "**",
}


def signature(function):
    """Each parameter's name and kind, and its default if it has one."""
    parameters = inspect.signature(function).parameters.values()
    return [
        [one.name, _KINDS[one.kind], *([] if one.default is one.empty else [repr(one.default)])] for one in parameters
    ]


def _members(path, kind):
    yield path, {"bases": [base.__name__ for base in kind.__mro__[1:] if not base.__name__.startswith("_")]}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("reknit")]):
        for name in [*inspect.get_annotations(base), *vars(base)]:
            if not name.startswith("_") or name in _PROTOCOLS or (name == "__init__" and path in CONSTRUCTED):
                member = getattr(kind, name, None)
                yield f"{path}.{name}", {"parameters": signature(member)} if inspect.isroutine(member) else {}


def describe():
    found = {"reknit.__version__": {}} if hasattr(importlib.import_module("reknit"), "__version__") else {}
    for module in map(importlib.import_module, MODULES):
        found[module.__name__] = {}
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                found.update(_members(path, value))
            else:
                found[path] = {"parameters": signature(value)} if callable(value) else {}
    return found


def signature_breaks(old, new):
    """The ways in which a call that fitted `old` fails on `new`, or means something else."""
    places = [one for one in new if one[1] in ("positional", "either")]
    names = {one[0]: one for one in new if one[1] in ("either", "keyword")}
    matched = []
    for place, (name, kind, *default) in enumerate(old):
        if kind in ("*", "**"):
            now = next((one for one in new if one[1] == kind), None)
        elif kind == "keyword":
            now = names.get(name)
        else:
            now = places[place] if place < len(places) else None
            now = now if kind == "positional" or now is names.get(name) else None
        matched.append(now)
        if now is None:
            yield f"{name} is gone, or has moved"
        elif default and now[2:] != default:
            yield f"{name} no longer defaults to {default[0]}"
    required = [one for one in new if len(one) == 2 and one[1] not in ("*", "**")]
    yield from (f"{one[0]} is required" for one in required if one not in matched)


def breaks(pinned, present):
    for path, old in pinned.items():
        new = present.get(path)
        if new is None or new.keys() != old.keys():
            yield f"{path} is gone, or is another kind of thing"
        elif "bases" in old:
            yield from (f"{path} is no longer a {base}" for base in old["bases"] if base not in new["bases"])
        elif "parameters" in old:
            yield from (f"{path}: {how}" for how in signature_breaks(old["parameters"], new["parameters"]))
