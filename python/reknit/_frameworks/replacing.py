"""Giving a framework's object other attributes for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    table = vars(owner)
    before = {name: table[name] for name in attributes if name in table}
    table.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del table[name]
        table.update(before)
