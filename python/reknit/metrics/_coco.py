"""COCO box mAP over a group."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from reknit import _native
from reknit._errors import MemberLost, MismatchError, UsageError
from reknit._group.group import Group, seats
from reknit._map.sinks import Lineage, maps
from reknit._round.membership import joined
from reknit._round.position import position
from reknit.metrics._images import BOX_FORMATS, Image, in_order, match

#: The name of a member's own images, among those of the maps that have fed it.
_OWN = ""


def _check_outside_map(verb: str) -> None:
    if maps.in_batch:
        raise UsageError(f"CocoMap.{verb}() belongs after job.map, whose function's updates arrive when it returns")


def _pack(images: list[Image]) -> tuple[str, Any]:
    index = [(image_id, digest, len(matches)) for image_id, digest, matches in images]
    return json.dumps(index), np.frombuffer(b"".join(image[2] for image in images), np.uint8)


def _unpack(packed: tuple[str, Any]) -> list[Image]:
    index, data = json.loads(packed[0]), packed[1].tobytes()
    ends = accumulate(size for _, _, size in index)
    return [
        (image_id, digest, data[end - size : end]) for (image_id, digest, size), end in zip(index, ends, strict=True)
    ]


class _Store:
    """A metric's images, by the map that they have come from. It is the metric's sink."""

    def __init__(self) -> None:
        self.images: dict[str, list[Image]] = {}
        self.lineage = Lineage()

    def receive(self, map_name: str, updates: list[Any]) -> None:
        self.images[map_name] = [image for update in updates for image in _unpack(update)]


class CocoMap:
    """COCO box mAP, with the numbers that pycocotools gives.

    Members update it with any images, or none, and all call `compute`. Update it inside the function of `job.map`, or
    on every member with all of a map's results, and it loses nothing when workers die.

    `group` is the job's world by default. `area_ranges` are the least and greatest areas of all, small, medium and
    large objects, and `max_detections` are three limits on an image's detections in one class.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        box_format: str = "xyxy",
        iou_thresholds: Sequence[float] | None = None,
        area_ranges: Sequence[Sequence[float]] | None = None,
        max_detections: Sequence[int] = (1, 10, 100),
    ) -> None:
        if group is not None and not isinstance(group, Group):
            raise UsageError(f"group must be job.world or come from job.group, not {group!r}")
        if box_format not in BOX_FORMATS:
            raise UsageError(f"box_format must be one of {BOX_FORMATS}, not {box_format!r}")
        try:
            ious = None if iou_thresholds is None else [float(iou) for iou in iou_thresholds]
            areas = None if area_ranges is None else [[float(end) for end in ends] for ends in area_ranges]
            self._coco = _native.Coco(ious, areas, list(max_detections))
        except (TypeError, ValueError, OverflowError) as problem:
            wanted = "a list of iou_thresholds, four area_ranges of two numbers each, and three max_detections"
            raise UsageError(f"CocoMap takes {wanted}: {problem}") from None
        self._given_group, self._box_format, self._limits = group, box_format, list(max_detections)
        caller = sys._getframe(1)
        self._name, self._store = position.name_object("CocoMap", caller), _Store()
        self._images, self._lineage = self._store.images, self._store.lineage
        maps.add_sink(self._name, self._store)
        self._clear()

    def reset(self) -> None:
        """Forgets all images."""
        _check_outside_map("reset")
        self._lineage.reset()
        self._clear()

    def _clear(self) -> None:
        self._images.clear()
        #: The ids and the matches that the last result was made of.
        self._scored: dict[object, set[int]] = {}
        #: How many of this member's own images have come from each map's results, and how many from elsewhere.
        self._sources: Counter[tuple[str, int] | None] = Counter()
        #: Who has been a member while this one was updating, and who was one at the start.
        self._peers: set[str] = set()
        self._first_peers = self._seats()

    def _group(self) -> Group | None:
        membership = joined()
        return self._given_group or (None if membership is None else membership.world)

    def _seats(self) -> list[str]:
        group = self._group()
        return [] if group is None else seats(group)

    def update(self, predictions: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]]) -> None:
        """Adds images, each as one dict in either list. The values may be tensors, arrays or lists.

        A prediction has `boxes`, `scores` and `labels`. A target has `boxes` and `labels`, and may have `iscrowd`,
        `area` and `image_id`. An `image_id` that comes again counts once. This involves no other worker.
        """
        if isinstance(predictions, Mapping) or isinstance(targets, Mapping):
            raise UsageError("update() takes two lists with one dict for each image, not dicts")
        if len(predictions) != len(targets):
            raise UsageError(f"update() got {len(predictions)} predictions for {len(targets)} targets")
        pairs = list(zip(predictions, targets, strict=True))
        images = [match(self._coco, self._box_format, number, *pair) for number, pair in enumerate(pairs)]
        if maps.in_batch:
            maps.update(self._name, _pack(images))
            return
        self._images.setdefault(_OWN, []).extend(images)
        self._peers.update(self._seats())
        self._sources.update(next(filter(None, map(maps.origin, found.values())), None) for found, _ in pairs)

    def compute(self) -> dict[str, Any] | None:
        """The result over all members' images, on each of them; None on a non-member.

        `stats` has the twelve numbers in pycocotools' order, and they also have torchmetrics' names: `map`, `map_50`,
        `mar_100` and so on. `map_per_class` and `mar_100_per_class` go with `classes`. A number is -1 where there is
        nothing to score. It raises `MemberLost` if a worker that is gone may have had images that nobody else has.
        """
        _check_outside_map("compute")
        group = self._group()
        images = [image for part in self._images.values() for image in part] if group is None else self._gather(group)
        if images is None:
            return None
        scored: dict[object, set[int]] = {}
        for image_id, _, matches in (image for image in images if image[0] is not None):
            scored.setdefault(image_id, set()).add(hash(matches))
        if again := [key for key, kinds in scored.items() if not kinds <= self._scored.get(key, kinds)]:
            raise UsageError(
                f"the image {again[0]!r} has been scored with other predictions before; call reset() first"
            )
        self._scored = scored
        stats, classes = self._coco.summarise(b"".join(image[2] for image in in_order(images)))
        sizes = ["small", "medium", "large"]
        names = ["map", *(f"map_{end}" for end in [50, 75, *sizes]), *(f"mar_{end}" for end in self._limits + sizes)]
        return {
            "stats": stats,
            **dict(zip(names, stats, strict=True)),
            "classes": [label for label, _ in classes],
            "map_per_class": [scores[0] for _, scores in classes],
            f"mar_{self._limits[2]}_per_class": [scores[1] for _, scores in classes],
        }

    def _gather(self, group: Group) -> list[Image] | None:
        packed = {name: _pack(images) for name, images in self._images.items() if images or name != _OWN}
        digests = {
            name: hashlib.blake2b(index.encode() + data.tobytes()).hexdigest() for name, (index, data) in packed.items()
        }
        whole = all(source and count == source[1] for source, count in self._sources.items())
        own = {
            "settings": self._coco.describe(),
            "digests": digests,
            "whole": whole and bool(self._sources),
            "peers": sorted(self._peers | set(self._seats())),
            "first peers": self._first_peers,
            "lineage": self._lineage.report(),
        }
        senders: list[tuple[str, str]] | None = None
        while True:
            # The first gather shows who has what. In the second, what several members have travels from one of them.
            me = None if group.rank is None else group.members[group.rank]
            parts = {name: packed[name] for name, sender in senders or [] if sender == me}
            gathered = group.all_gather((json.dumps(own), parts))
            if gathered is None:
                return None
            reports = {
                member: json.loads(report) for member, (report, _) in zip(gathered.members, gathered, strict=True)
            }
            own["peers"] = sorted({seat for report in reports.values() for seat in report["peers"]})
            self._lineage.pool([report["lineage"] for report in reports.values()])
            for report in reports.values():
                report["digests"] = {
                    name: one for name, one in report["digests"].items() if name not in self._lineage.discarded
                }
            _check(reports, self._lineage, self._seats())
            sent, senders = senders, _senders(reports)
            if sent == senders:
                received = {member: parts for member, (_, parts) in zip(gathered.members, gathered, strict=True)}
                return [image for name, sender in senders for image in _unpack(received[sender][name])]


def _own_are_copies(reports: dict[str, Any]) -> bool:
    """Whether the members' own images are all the same ones, as when each has gone through all of a map's results."""
    holders = [report for report in reports.values() if _OWN in report["digests"]]
    if len({report["digests"][_OWN] for report in holders}) != 1:
        return False
    return len(holders) == len(reports) > 1 or any(report["whole"] for report in holders)


def _senders(reports: dict[str, Any]) -> list[tuple[str, str]]:
    """Each set of images, with the member to take it from."""
    first: dict[str, str] = {}
    for member, report in reports.items():
        for name in report["digests"]:
            first.setdefault(name, member)
    owners = [(_OWN, member) for member, report in reports.items() if _OWN in report["digests"]]
    return [part for part in first.items() if part[0] != _OWN] + (owners[:1] if _own_are_copies(reports) else owners)


def _check(reports: dict[str, Any], lineage: Lineage, present: list[str]) -> None:
    first, *others = reports
    if odd := [member for member in others if reports[member]["settings"] != reports[first]["settings"]]:
        raise MismatchError(f"CocoMap.compute: {', '.join(odd)} made it with other settings than {first}")
    held = {name for report in reports.values() for name in report["digests"]}
    advice = "so the result would be partial. Call reset() and evaluate again; through job.map, nothing is lost"
    if lineage.missed or lineage.fed - held:
        raise MemberLost(f"CocoMap.compute: every worker that took part in an earlier map is gone, {advice}")
    if held and (_OWN not in held or _own_are_copies(reports)):
        return
    peers = {seat for report in reports.values() for seat in report["peers"] + ([] if held else report["first peers"])}
    if lost := sorted({seat.rpartition("@")[0] for seat in peers.difference(present)}):
        raise MemberLost(f"CocoMap.compute: {', '.join(lost)} may have had updates that nobody else holds, {advice}")
