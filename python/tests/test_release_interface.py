"""What a release offered is still there. Additions pass."""

import json

import pytest
from release import RELEASES, flags, pinned_lines, python_names, served
from release.etcd import Etcd

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_a_release_is_pinned():
    assert RELEASES


@each_release
def test_python_names_and_signatures(release):
    pinned = json.loads((release / "python-names.json").read_text())
    assert list(python_names.breaks(pinned, python_names.describe())) == []


@each_release
def test_flags_and_their_variables(release):
    assert flags.breaks(pinned_lines(release / "flags.txt"), flags.describe()) == []


def test_routes_status_keys_and_metrics(tmp_path):
    pinned = set().union(*(pinned_lines(release / "served.txt") for release in RELEASES))
    with Etcd(tmp_path / "etcd") as etcd:
        assert sorted(pinned - served.describe(etcd, tmp_path, pinned)) == []


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, d=0, *, e=0, c=2, **more: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_only_a_signature_that_breaks_a_call_is_reported(new, breaks):
    old = python_names.signature(lambda a, b=1, *, c=2: 0)
    assert bool(list(python_names.signature_breaks(old, python_names.signature(new)))) == breaks


def test_only_flags_that_break_a_script_are_reported():
    old = {"reknit run", "reknit run --a", "reknit run requires --a"}
    assert not flags.breaks(old, {"reknit run", "reknit run --a", "reknit run --b", "reknit new requires --c"})
    assert flags.breaks(old, {"reknit run", "reknit run requires --b"}) == [
        "gone: reknit run --a",
        "new: reknit run requires --b",
    ]
