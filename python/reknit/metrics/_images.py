"""From the dicts of torchvision and torchmetrics to matched images."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from reknit import _native
from reknit._arrays.kinds import is_tensor
from reknit._errors import UsageError

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")

#: An image's id if it has one, a digest of its truth, and its matches.
Image = tuple[int | str | None, str, bytes]


def _array(value: Any) -> Any:
    if is_tensor(value):
        value = value.detach().cpu()
        return (value.double() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _field(entry: Mapping[str, Any], key: str, count: int | None = None) -> Any:
    if key not in entry:
        raise ValueError(f"it has no {key!r}")
    values = _array(entry[key])
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its {key!r} are not numbers")
    if count is not None and values.size != count:
        raise ValueError(f"it has {values.size} {key!r} for {count} boxes")
    return values if count is None else values.reshape(count)


def _boxes(entry: Any, box_format: str) -> Any:
    """As x, y, width and height."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"it is a {type(entry).__name__}, and must be a dict with 'boxes' and 'labels'")
    boxes = _field(entry, "boxes").astype(np.float64)
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1:] != (4,)):
        raise ValueError(f"its 'boxes' have the shape {list(boxes.shape)}, and must have [N, 4]")
    boxes = boxes.reshape(-1, 4)
    if box_format == "xyxy":
        boxes[:, 2:] -= boxes[:, :2]
    elif box_format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    return boxes


def _rows(entry: Mapping[str, Any], boxes: Any, *columns: Any) -> tuple[bytes, bytes]:
    labels = _field(entry, "labels", len(boxes))
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == np.round(labels))).all():
        raise ValueError("its 'labels' are not whole numbers")
    return labels.astype(np.int64).tobytes(), np.column_stack([boxes, *columns]).astype(np.float64).tobytes()


def _id(entry: Mapping[str, Any]) -> int | str | None:
    given = entry.get("image_id")
    if given is None or isinstance(given, str | int):
        return given
    values = _array(given)
    if values.size != 1 or not (isinstance(value := values.item(), str) or float(value).is_integer()):
        raise ValueError(f"its 'image_id' must be one whole number or a string, not {given!r}")
    return value if isinstance(value, str) else int(value)


def match(coco: _native.Coco, box_format: str, number: int, prediction: Any, target: Any) -> Image:
    where = f"targets[{number}]"
    try:
        boxes = _boxes(target, box_format)
        area = boxes[:, 2] * boxes[:, 3] if target.get("area") is None else _field(target, "area", len(boxes))
        crowd = np.zeros(len(boxes)) if target.get("iscrowd") is None else _field(target, "iscrowd", len(boxes))
        truths, image_id = _rows(target, boxes, area, crowd), _id(target)
        where = f"predictions[{number}]"
        boxes = _boxes(prediction, box_format)
        detections, own_id = _rows(prediction, boxes, _field(prediction, "scores", len(boxes))), _id(prediction)
        if None not in (image_id, own_id) and own_id != image_id:
            raise ValueError(f"its image_id is {own_id!r}, and its target's is {image_id!r}")
        where = f"image {number} of this update (box_format={box_format!r})"
        matches = coco.match_image(truths, detections)
    except (TypeError, ValueError) as problem:
        raise UsageError(f"{where}: {problem}") from None
    digest = hashlib.blake2b(b"".join(truths), digest_size=8).hexdigest()
    return own_id if image_id is None else image_id, digest, matches


def in_order(images: list[Image]) -> list[Image]:
    """Each id once. If all images have one they are sorted by it, which is how pycocotools breaks ties."""
    first: dict[object, Image] = {}
    for number, image in enumerate(images):
        if first.setdefault((number,) if image[0] is None else image[0], image)[1] != image[1]:
            raise UsageError(f"two images with different targets have the image_id {image[0]!r}")
    kept = list(first.values())
    if any(image[0] is None for image in kept):
        return kept
    return sorted(kept, key=lambda image: (isinstance(image[0], str), image[0]))
