"""`reknit run`'s tags, log files, dashboard and `--attach`."""

import json
import os
import re
import sys
import urllib.request

import pytest
from harness import REKNIT, Command, eventually

CHATTY = """if True:
    import os, sys
    name = os.environ["REKNIT_NAME"]
    print("out of", name)
    sys.stderr.write("half of "), sys.stderr.flush(), sys.stderr.write(f"{name}\\ncut short")
    if not os.path.exists(name):
        open(name, "w")
        sys.exit(1)
"""

WAITING = """if True:
    import os, numpy, reknit
    job = reknit.join({"sum": (total := numpy.zeros(1))})
    for step in job.steps(steps=10**9):
        if step.commit():
            total += 1
            stops = job.world.all_reduce(numpy.array([os.path.exists("stop")], float))
            if stops is not None and stops[0]:
                break
    print("done", job.worker, os.environ["LOCAL_RANK"], total[0] == step.index + 1)
"""


@pytest.mark.parametrize("replicas", [[], ["--replica-size=1"]])
def test_lines_have_their_workers_names_and_each_worker_has_a_file(replicas, tmp_path):
    options = ["-n2", "--restarts=1", "--tag-output", "--log-dir=logs/new", "--log=error", *replicas]
    output = Command(*REKNIT, "run", *options, "--", sys.executable, "-c", CHATTY, cwd=tmp_path).wait()
    texts = ["out of {0}", "half of {0}", "cut short"]
    assert sorted(output.splitlines()) == sorted(
        2 * [f"[{w}] {text.format(w)}" for w in ("w0", "w1") for text in texts]
    )
    for name in "w0", "w1":
        log = (tmp_path / f"logs/new/{name}.log").read_text()
        assert [log.count(text) for text in (f"out of {name}\n", "half of", "cut short", "[")] == [2, 2, 2, 0]


def test_a_log_directory_that_cannot_be_written_is_an_error_and_a_full_one_a_warning(tmp_path):
    (tmp_path / "file").touch()
    output = Command(*REKNIT, "run", "-n1", "--log-dir=file", "--", "echo", "ran", cwd=tmp_path).wait(1)
    assert "file/w0.log for --log-dir" in output and "ran" not in output
    (tmp_path / "w0.log").symlink_to("/dev/full")
    output = Command(*REKNIT, "run", "-n1", "--log-dir=.", "--", "echo", "ran", cwd=tmp_path).wait()
    assert "cannot write ./w0.log any more" in output and "\nran\n" in output


def test_attached_workers_join_a_run_under_free_names(tmp_path):
    (tmp_path / "token").write_text("a secret of some length")
    job, program = f"--job=attached-{os.getpid()}", ["--", sys.executable, "-c", WAITING]
    first = Command(*REKNIT, "run", "-n2", job, "--token-file=token", *program, cwd=tmp_path)
    page = re.search(r"http://\S+/", first.line("watch it at"))[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"<title>Reknit</title>" in opener.open(page).read()

    def wait_for(*names):
        def members():
            jobs = json.load(opener.open(f"{page}api/v1/status"))["jobs"]
            return sorted(one["name"] for job in jobs for one in job["members"] if one["state"] == "working")

        eventually(lambda: members() == list(names))

    def attach(*options):
        return Command(*REKNIT, "run", "--attach", *options, *program, cwd=tmp_path)

    wait_for("w0", "w1")
    second = attach("-n2", job)
    wait_for("w0", "w1", "w2", "w3")
    assert page in second.line("adding 2")
    second.process.terminate(), second.wait()
    third = attach("-n1", job)
    wait_for("w0", "w1", "w2")
    assert "Choose one with --job" in (refusal := attach("-n1", "--job=none such").wait(1)) and job[6:] in refusal
    assert "has the replica size 1" in attach("-n2", job, "--replica-size=2").wait(1)
    (tmp_path / "stop").touch()
    assert "done w2 2 True" in third.wait() and first.wait().count("True") == 2
    assert "--attach has found no" in attach("-n1", job).wait(1)
