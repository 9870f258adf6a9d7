"""A clear error where a framework has changed a private part that a plug-in relies on."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

from reknit._errors import UsageError


def refuse_version(package: Any, tested: str, change: str) -> NoReturn:
    name = package.__name__.partition(".")[0]
    raise UsageError(
        f"Reknit relies on {change}, which {name} {package.__version__} does not have. It was tested with {tested}: "
        f"pip install '{name}=={tested}.*'"
    )


def check_methods(package: Any, tested: str, kind: type, methods: Mapping[str, str]) -> None:
    """`methods` has the names of each one's parameters, with spaces between. It may have more that have defaults."""
    for name, expected in methods.items():
        method, names = getattr(kind, name, None), expected.split()
        own = list(inspect.signature(method).parameters.values())[1:] if callable(method) else []
        is_optional = all(one.default is not one.empty or "VAR" in one.kind.name for one in own[len(names) :])
        if not callable(method) or [one.name for one in own[: len(names)]] != names or not is_optional:
            refuse_version(package, tested, f"{kind.__name__}.{name}({', '.join(names)})")
