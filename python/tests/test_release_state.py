"""Checkpoints and etcd records that a release wrote go on as they did under that release."""

import json

import pytest
from release import RELEASES, checkpoints, exact, records
from release.etcd import Etcd


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def reports(release, tmp_path_factory):
    return checkpoints.resume_python(release / "python", tmp_path_factory.mktemp("resumed"))


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


def roughly(value):
    """Floats differ in their last bits between CPUs and versions of torch. Everything else must be equal."""
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.parametrize("place", checkpoints.RUST_PLACES)
def test_the_built_in_job_resumes(release, place, tmp_path):
    pinned = json.loads((release / f"rust/{place}.json").read_text())
    assert checkpoints.resume_rust(release / "rust" / place, tmp_path) == roughly(pinned)


@pytest.mark.parametrize("place", checkpoints.PYTHON_PLACES)
def test_a_python_job_resumes(release, reports, place):
    pinned, report = json.loads((release / f"python/{place}.json").read_text()), reports[place]
    assert "error" not in report, report["error"]
    assert report["loaded"] == pinned["loaded"], "reknit.load reads something else"
    assert report["plain"] == pinned["plain"], "the job's plain values have changed"
    assert report["trace"] == pinned["trace"], "the samples or the seeds have changed"
    assert report["result"] == roughly(pinned["result"])


@pytest.mark.parametrize("workers", [1, 3])
def test_exact_mode_gives_the_releases_bits(release, workers, start_device):
    pinned = json.loads((release / "exact.json").read_text())["gradients"]
    assert exact.describe(workers, start_device) == [pinned] * workers


@pytest.mark.parametrize("state", records.STATES)
def test_a_record_means_what_it_did(release, etcd, state, tmp_path):
    record = release / f"etcd/{state}.bin"
    pinned = json.loads(record.with_suffix(".json").read_text())
    status, reason = records.status(etcd, record)
    assert status == pinned["status"]
    # The cause is stored in the record. The words around it may change.
    assert state not in ("lost", "failed") or pinned["reason"].split(": ")[-1] in reason
    assert records.arrive(etcd, record, tmp_path) == pinned["arrival"]
