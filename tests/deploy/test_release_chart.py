"""The values of a release's chart are still accepted, and each still has an effect."""

import json
from functools import cache

import pytest
from kubernetes import CHART
from release import RELEASES
from release.chart import render


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_values(release):
    values = json.loads((release / "chart.json").read_text())
    assert render(CHART, {path: value["default"] for path, value in values.items()})
    rendered = cache(lambda settings: render(CHART, json.loads(settings)))
    ignored = [
        path
        for path, value in values.items()
        if render(CHART, value["context"] | {path: value["other"]}) == rendered(json.dumps(value["context"]))
    ]
    assert ignored == []
