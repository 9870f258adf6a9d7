"""Collectives. This package knows nothing of rounds, state or data."""

# What the first release has pickled names this class here.
from reknit._group.group import Gathered

__all__ = ["Gathered"]
