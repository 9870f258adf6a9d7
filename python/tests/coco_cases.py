"""Seeded COCO data sets with every awkward feature, and pycocotools' answers for them."""

import contextlib
import copy
import io
import random

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def generate(seed, images=12):
    """Boxes on a coarse grid and scores of one digit, so that overlaps, areas and scores tie."""
    rng = random.Random(seed)
    ids, categories = rng.sample(range(1, 10**6), images), rng.sample(range(1, 900), 5)
    truths, detections = [], []

    def box():
        return [rng.randrange(0, 96, 16), rng.randrange(0, 96, 16), *rng.choices([0, 8, 16, 32, 64, 96, 128], k=2)]

    for image in ids:
        own = []
        for _ in range(rng.choice([0, 1, 3, 12])):
            bbox = box()
            area = rng.choice([bbox[2] * bbox[3], bbox[2] * bbox[3] * rng.random(), 1024, 9216])
            place = {"image_id": image, "category_id": rng.choice(categories[:4]), "bbox": bbox}
            own.append(place)
            truths.append(place | {"id": len(truths) + 1, "area": area, "iscrowd": int(rng.random() < 0.15)})
        for _ in range(rng.choice([0, 2, 10, 30, 400])):
            place = {"image_id": image, "category_id": rng.choice(categories[1:3] + categories[4:]), "bbox": box()}
            if own and rng.random() < 0.5:
                place = rng.choice(own)
                place = place | {
                    "bbox": [side + rng.choice([0, 0, 0, 4, 8, rng.randrange(64) / 8]) for side in place["bbox"]]
                }
            detections.append(place | {"score": rng.choice([round(rng.random(), 1), rng.random()])})
    detections.append({"image_id": ids[0], "category_id": categories[0], "bbox": box(), "score": 0.5})
    rng.shuffle(detections)
    listed = [{"id": category, "name": f"class {category}"} for category in categories]
    return {"images": [{"id": image} for image in ids], "categories": listed, "annotations": truths}, detections


def reference(annotations, detections, **settings):
    """The twelve numbers, and each category's AP."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = copy.deepcopy(annotations)
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(detections)), "bbox")
        vars(evaluation.params).update(settings)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    per_class = evaluation.eval["precision"][..., 0, -1].mean((0, 1))
    return list(evaluation.stats), dict(zip(evaluation.params.catIds, per_class, strict=True))


def as_dicts(annotations, detections, convert=np.array):
    """A prediction and a target for each image, in the order of their ids."""

    def columns(entries, image, **keys):
        own = [entry for entry in entries if entry["image_id"] == image]
        boxes = np.array([entry["bbox"] for entry in own], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return {"boxes": convert(boxes)} | {
            name: convert(np.array([entry[key] for entry in own])) for name, key in keys.items()
        }

    return [
        (
            columns(detections, image, labels="category_id", scores="score"),
            columns(annotations["annotations"], image, labels="category_id", area="area", iscrowd="iscrowd")
            | {"image_id": convert(np.array(image))},
        )
        for image in sorted(image["id"] for image in annotations["images"])
    ]
