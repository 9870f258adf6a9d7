"""The GPU check's own logic, which can run without a GPU."""

import json
import re
import signal
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from harness import Command, alone, eventually

import reknit
from reknit.gpu_check import __main__ as command_line
from reknit.gpu_check.cases import CASES
from reknit.gpu_check.runner import allowance

#: Cases that go wrong on purpose. Most do without torch, so their workers start quickly.
FAULTY = """
import atexit, ctypes, os, sys, threading
from pathlib import Path

from reknit.gpu_check import runner
from reknit.gpu_check.launch import Machine
from reknit.gpu_check.parts import Part, in_workers
from reknit.gpu_check.table import expect
from reknit.gpu_check.worker import job, report


def passes():
    return expect(job().world.all_reduce(1) == 2, "it passed")


def is_wrong():
    return expect(job().worker == "w0", "a wrong number")


def raises():
    assert job().worker == "w0", "a broken promise"
    return passes()


def crashes():
    return passes() if job().worker == "w0" else ctypes.string_at(0)


def hangs():
    Path(os.environ["NCCL_DEBUG_FILE"].replace("%h", "host").replace("%p", str(os.getpid()))).touch()
    print("out of", job().worker)
    print("error of", job().worker, file=sys.stderr)
    reported = threading.Event()
    threading.Thread(target=waits_in_a_thread, args=[reported], daemon=True).start()
    reported.wait()
    if job().worker == "w0":
        job().world.barrier()
    # A native call that keeps the interpreter's lock.
    while True:
        ctypes.PyDLL(None).pause()


def waits_in_a_thread(reported):
    report(hanging=True)
    reported.set()
    threading.Event().wait()


def sees_no_job_settings():
    return expect("REKNIT_CHECKPOINT_DIR" not in os.environ, "it looked")


def with_torch(trial):
    trial.launch(hangs, imports=["torch"]).results()
    yield expect(False, "it returned")


def crashes_at_exit():
    atexit.register(os.abort)
    return passes()


def awaits_exit(trial):
    trial.launch(ends_badly, await_exit=True).results()
    yield expect(True, "it exited")


def ends_badly():
    crashes_at_exit()


def check_is_broken(trial):
    raise KeyError("a mistake")


def alone(function, limit=240):
    return runner.Case(function.__name__, in_workers(Part(function)), limit)


def failing():
    parts = [Part(one, one.__name__) for one in (is_wrong, crashes, crashes, crashes, raises, passes)]
    checks = [runner.Case(one.__name__, one) for one in (awaits_exit, check_is_broken)]
    return [alone(crashes), runner.Case("parts", in_workers(*parts), 240), alone(crashes_at_exit), *checks]


def isolated():
    return [alone(sees_no_job_settings)]


def hanging():
    parts = in_workers(Part(hangs, "hangs"), Part(passes, "passes"))
    return [alone(hangs, limit=1), runner.Case("parts", parts, 16), alone(passes)]


def interrupted():
    return [alone(passes), runner.Case("hangs", with_torch, 240), alone(raises)]


def main():
    sys.exit(runner.run(globals()[sys.argv[1]](), Machine("cpu", 2), Path("out").resolve(), 10_000, "faulty cases"))
"""


def start(folder, cases, **variables):
    (folder / "faulty.py").write_text(FAULTY)
    (folder / "out").mkdir()
    return Command(sys.executable, "-c", "import faulty; faulty.main()", cases, cwd=folder, **variables)


def table(output, printed):
    """Each row's verdict and detail. The saved table must be the printed one."""
    lines = (output / "table.txt").read_text().splitlines()
    assert set(lines) <= set(printed.splitlines())
    return {row[0]: tuple(row[1:]) for line in lines if len(row := re.split(" {2,}", line)) > 1}


def verdicts(rows):
    return {name: row[0] for name, row in rows.items()}


def processes_of(folder):
    """The launchers, guardians and workers, all of which have the folder in their command line."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] if f"{folder}/".encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


def wait_for_the_hang(folder):
    files = [folder / f"w{number}.records" for number in range(2)]
    eventually(lambda: all(file.exists() and "hanging" in file.read_text() for file in files))


def test_every_case_passes_on_the_cpu(tmp_path):
    options = ["--cpu", "--workers=3", "--budget=10000", f"--output={tmp_path}"]
    printed = Command(sys.executable, "-m", "reknit.gpu_check", *options).wait(patience=900)
    rows = verdicts(table(tmp_path, printed))
    cases = {name: name.partition(":")[0] for name in rows}
    assert list(dict.fromkeys(cases.values())) == [case.name for case in CASES]
    only_gpus = {"backend: wait()", "allocator", "joiner-memory", "other-gpus"}
    for name, verdict in rows.items():
        assert verdict in (["not applicable"] if only_gpus & {name, cases[name]} else ["ok", "missed"]), name
    assert not processes_of(tmp_path)


def test_a_failure_hides_no_other_case_or_part(tmp_path):
    output = tmp_path / "out"
    rows = table(output, start(tmp_path, "failing").wait(1))
    crash = "w1 died of signal 11; see w1.stderr"
    assert rows.pop("awaits_exit")[1].endswith(("signal 6; see w0.stderr", "signal 6; see w1.stderr"))
    assert rows == {
        "crashes": ("FAILED", crash),
        "parts: is_wrong": ("FAILED", "a wrong number"),
        "parts: crashes": ("FAILED", f"2 FAILED, 1 NOT RUN; {crash}"),
        "parts: raises": ("FAILED", "w1 raised AssertionError: a broken promise"),
        "parts: passes": ("ok", "it passed"),
        "crashes_at_exit": ("ok", "it passed"),
        "check_is_broken": ("FAILED", "the check itself raised KeyError('a mistake')"),
    }
    assert " in crashes" in (output / "crashes/1-perform/w1.stderr").read_text()
    assert " in raises" in (output / "parts/2-perform/w1.stderr").read_text()
    with tarfile.open(output / "all.tar.gz") as archive:
        assert {"gpu-check/table.txt", "gpu-check/crashes/1-perform/w1.stderr"} <= set(archive.getnames())
    assert not processes_of(tmp_path)


def test_a_hang_hides_no_other_case_or_part(tmp_path):
    rows = table(tmp_path / "out", start(tmp_path, "hanging").wait(1))
    assert verdicts(rows) == {"hangs": "HUNG", "parts: hangs": "HUNG", "parts: passes": "ok", "passes": "ok"}
    for worker in ("w0", "w1"):
        assert " in hangs" in (tmp_path / f"out/parts/1-perform/{worker}.stacks").read_text()
    assert not processes_of(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_keeps_its_table_and_the_logs_and_stacks(tmp_path, number):
    check, folder = start(tmp_path, "interrupted"), tmp_path / "out/hangs/1-hangs"
    wait_for_the_hang(folder)
    assert processes_of(tmp_path)
    check.process.send_signal(number)
    rows = table(tmp_path / "out", check.wait(1))
    assert verdicts(rows) == {"passes": "ok", "hangs": "NOT RUN", "raises": "NOT RUN"}
    for worker in ("w0", "w1"):
        files = {path.suffix: path.read_text() for path in folder.glob(f"{worker}.*")}
        assert (files[".stdout"], f"error of {worker}" in files[".stderr"]) == (f"out of {worker}\n", True)
        assert " in hangs" in files[".stacks"] and " in waits_in_a_thread" in files[".stacks"]
        assert re.search(r"\d+ reknit\S* +[RSD] ", files[".threads"])
        assert worker == "w0" or re.search(r"frame #\d+: pause ", files[".stderr"])
        assert (folder / f"nccl.host.{json.loads(files['.records'].splitlines()[0])['pid']}.log").exists()
    assert not processes_of(tmp_path)


def test_a_killed_check_leaves_no_process(tmp_path):
    check = start(tmp_path, "interrupted")
    wait_for_the_hang(tmp_path / "out/hangs/1-hangs")
    check.stop()
    eventually(lambda: not processes_of(tmp_path))


def test_cases_that_hang_leave_the_later_ones_their_share():
    limits, left = [case.limit for case in CASES], command_line.BUDGET
    for at, limit in enumerate(limits):
        seconds = allowance(limits[at:], left)
        assert 15 <= seconds <= limit
        left -= seconds + 3
    assert left >= 0


def test_the_settings_of_a_real_job_do_not_reach_the_workers(tmp_path):
    start(tmp_path, "isolated", REKNIT_CHECKPOINT_DIR=str(tmp_path / "saved"), REKNIT_MIN_WORKERS="9").wait()


@pytest.mark.parametrize(
    ("output", "complaint"), [("file/below", "cannot write to the output folder"), (".", "is not empty")]
)
def test_an_unusable_output_folder_is_an_error(tmp_path, monkeypatch, output, complaint):
    (tmp_path / "file").touch()
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--cpu", f"--output={tmp_path / output}"])
    with pytest.raises(SystemExit, match=complaint):
        command_line.main()


def test_a_gpu_that_cannot_be_had_is_an_error_and_never_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "sees no GPU" in Command(sys.executable, "-m", "reknit.gpu_check").wait(1)
    monkeypatch.setenv("REKNIT_DEVICE", "cuda:0")
    assert "cannot use cuda:0" in Command(sys.executable, "-c", "import reknit; reknit.join()").wait(1)

    def program():
        with pytest.raises(reknit.UsageError, match="was given cuda:0, and torch sees no GPU"):
            reknit.join(state={"weight": torch.ones(1)})

    alone(program)
