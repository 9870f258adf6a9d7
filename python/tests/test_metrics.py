"""`CocoMap` gives the one-process answer, or raises."""

import numpy as np
import pytest
import torch
from coco_cases import as_dicts, generate, reference
from harness import die, outcomes, run

import reknit
from reknit.metrics import CocoMap

CASE = generate(7, images=30)
IMAGES = as_dicts(*CASE, torch.tensor)
NAMELESS = [(found, {key: value for key, value in target.items() if key != "image_id"}) for found, target in IMAGES]


def feed(metric, images):
    metric.update([prediction for prediction, _ in images], [target for _, target in images])
    return metric


def alone(images=IMAGES):
    return feed(CocoMap(), images).compute()


@pytest.mark.parametrize("seed", range(40))
def test_random_data_sets(seed):
    case = generate(100 + seed, images=1 + seed % 9)
    stats, per_class = reference(*case)
    result = alone(as_dicts(*case, [np.array, torch.tensor, np.ndarray.tolist][seed % 3])[::-1])
    assert result["stats"] == pytest.approx(stats, rel=0, abs=1e-9)
    assert [result[key] for key in ("map", "map_75", "mar_10", "mar_large")] == [
        result["stats"][at] for at in (0, 2, 7, 11)
    ]
    assert result["map_per_class"] == pytest.approx([per_class[label] for label in result["classes"]], rel=0, abs=1e-9)


def test_defaults_formats_and_reset():
    for box_format, box in {"xyxy": [10, 10, 50, 50], "xywh": [10, 10, 40, 40], "cxcywh": [30, 30, 40, 40]}.items():
        metric, target = CocoMap(box_format=box_format, iou_thresholds=[0.5]), {"boxes": [box], "labels": [3]}
        metric.update([target | {"scores": torch.ones(1, dtype=torch.bfloat16, requires_grad=True)}], [target])
        assert metric.compute()["stats"] == pytest.approx([1, 1, -1, -1, 1, -1, 1, 1, 1, -1, 1, -1])
        metric.reset()
        assert metric.compute()["stats"] == [-1] * 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [np.nan]}, "image 1 of this update.*detection 0: its score is NaN"),
        ({"boxes": [[5, 5, 1, 9]]}, "box_format='xyxy'.*negative width"),
        ({"boxes": [[1, 2, 3]]}, r"predictions\[1\]: its 'boxes' have the shape \[1, 3\]"),
        ({"labels": [1, 2]}, "2 'labels' for 1 boxes"),
        ({"labels": [0.5]}, "not whole numbers"),
        ({"image_id": 2}, "its target's is 1"),
    ],
)
def test_a_bad_update_is_named_and_adds_nothing(change, message):
    good, metric = {"boxes": [[0, 0, 9, 9]], "labels": [1], "scores": [1.0]}, CocoMap()
    with pytest.raises(reknit.UsageError, match=message):
        metric.update([good, good | change], [good, good | {"image_id": 1}])
    assert metric.compute()["classes"] == []


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_every_way_of_feeding_it_gives_the_one_process_answer(count):
    def program(rank):
        job = reknit.join()
        padded = feed(CocoMap(), (IMAGES * 2)[rank : 30 + -30 % count : count])
        few = feed(CocoMap(), IMAGES[3:5][rank::count])
        lopsided = feed(feed(CocoMap(), NAMELESS[:9]), NAMELESS[9:]) if rank == 0 else CocoMap()
        inside, outside = CocoMap(), CocoMap()
        results = job.map(NAMELESS, lambda images: (feed(inside, images), images)[1], batch=4, collate_fn=list)
        for images in results:
            feed(outside, images)
        pair = job.group("pair", members=["w0", "w2"])
        subgroup = feed(CocoMap(pair), IMAGES[pair.rank :: pair.size] if pair.is_member else IMAGES[:1])
        return [metric.compute() for metric in (few, padded, lopsided, inside, outside, inside, subgroup)]

    for rank, results in enumerate(run(count, program)):
        assert results == [alone(IMAGES[3:5]), *[alone()] * 5, alone() if rank in (0, 2) else None]


@pytest.mark.parametrize("inside", [True, False])
def test_through_a_map_it_survives_deaths_and_joins(inside, cluster):
    def program(number):
        metric, job = CocoMap(), reknit.join()

        def work(images):
            if inside:
                feed(metric, images)
            return die() if number == 0 else images

        for images in job.map(NAMELESS, work, collate_fn=list):
            if not inside:
                feed(metric, images)
        return die() if number == 1 else metric.compute()

    cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    assert outcomes([cluster.fork(2, program)]) == [alone()]


@pytest.mark.parametrize("survivor_updates", [True, False])
def test_lost_updates_raise_on_every_survivor(survivor_updates, cluster):
    def program(rank):
        job, metric = reknit.join(), CocoMap()
        feed(metric, IMAGES[rank::3] if survivor_updates or rank == 1 else [])
        if rank == 1:
            die()
        job.world.barrier()
        with pytest.raises(reknit.MemberLost, match="w1 may have had updates that nobody else holds"):
            metric.compute()
        metric.reset()
        return feed(metric, IMAGES[job.world.rank :: 2]).compute()

    assert outcomes(cluster.founders(3, program)[::2]) == [alone()] * 2


def test_a_death_before_the_first_update_does_not_matter(cluster):
    def program(rank):
        job, metric = reknit.join(), CocoMap()
        for step in job.steps(steps=2):
            (die if (rank, step.index) == (0, 1) else step.commit)()
        job.world.barrier()
        return feed(metric, IMAGES[job.world.rank :: job.world.size]).compute()

    assert outcomes(cluster.founders(3, program)[1:]) == [alone()] * 2


def test_a_share_of_a_maps_results_is_not_taken_for_all_of_them(cluster):
    def program(rank):
        metric = CocoMap()
        for images in reknit.join().map(NAMELESS, list, batch=6, collate_fn=list):
            feed(metric, images[rank::2])
        with pytest.raises(reknit.MemberLost):
            die() if rank else metric.compute()

    outcomes(cluster.founders(2, program)[:1])


def test_a_joiner_learns_which_maps_have_fed_it(cluster):
    def program(number):
        job, early, late = reknit.join(), CocoMap(), CocoMap()
        job.map(NAMELESS, lambda images: feed(early, images) and 0, collate_fn=list)
        job.map(NAMELESS, lambda images: die() if number == 0 else feed(late, images) and 0, collate_fn=list)
        with pytest.raises(reknit.MemberLost, match="took part in an earlier map"):
            die() if number == 1 else early.compute()
        return late.compute()

    cluster.founders(2, program, least=2)
    cluster.wait_for("paused")
    assert outcomes([cluster.fork(2, program)]) == [alone()]


def test_a_reset_that_one_member_missed_or_all_forgot():
    def program(rank):
        job, metric = reknit.join(), CocoMap()
        job.map(NAMELESS[:9], lambda images: feed(metric, images) and 0, collate_fn=list)
        if rank:
            metric.reset()
        job.map(IMAGES, lambda images: feed(metric, images) and 0, collate_fn=list)
        result = metric.compute()
        with pytest.raises(reknit.UsageError, match=r"call reset\(\) first"):
            feed(metric, [(IMAGES[1][0], target) for _, target in IMAGES]).compute()
        with pytest.raises(reknit.UsageError, match="belongs after job"):
            job.map(2, lambda _: metric.compute())
        return result

    assert run(2, program) == [alone()] * 2
