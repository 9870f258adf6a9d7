"""The weighted mean over all members' terms. Rust decides the operations, and a `Term` carries them out."""

from typing import Protocol, TypeAlias, TypeVar

from reknit import _native

#: How weights become factors.
Weighting: TypeAlias = _native.Weighting
#: One worker's sums of its weighted terms.
WeightedSums: TypeAlias = _native.WeightedSums

Sum = TypeVar("Sum")


class Term(Protocol[Sum]):
    """One term of a mean, with the arithmetic that `WeightedSums.add` asks of it."""

    def zeros(self) -> Sum: ...

    def times(self, factor: float) -> Sum: ...

    def add_to(self, total: Sum, factor: float) -> None:
        """Adds `times(factor)` to `total`. In exact mode it must give the bits of that and `merge`."""

    def merge(self, left: Sum, right: Sum) -> None:
        """Adds `right` to `left`, and gives up `right`."""
