"""Metrics that give the one-process answer with any workers."""

from reknit.metrics._coco import CocoMap

__all__ = ["CocoMap"]
