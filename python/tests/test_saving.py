"""A live holder saves whatever happens to its coordinators, and a sick directory stops nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import REKNIT, Cluster, Command, eventually

import reknit

#: It takes steps until the file `end` exists. Other files have it save, or begin a new loop.
SCRIPT = """
import os, sys, time, numpy, reknit
count, has = numpy.zeros(1), lambda name: os.path.exists(f"{sys.argv[1]}/{name}")
state = {"count": count, "ballast": numpy.ones(3 << 20)} if has("is large") else {"count": count}
job = reknit.join(state, checkpoint_dir=f"{sys.argv[1]}/saved", checkpoint_every=int(sys.argv[2]))
print("process", os.getpid())
for step in job.steps(steps=int(sys.argv[3])):
    time.sleep(0.01)
    flags = None
    with step:
        flags = job.world.all_reduce(numpy.array([has("end"), has("save")], float))
    if step.commit():
        count += 1
        print("members", job.world.size, "count", int(count[0]))
        if flags[1]:
            try:
                job.save()
            except reknit.Error as error:
                print("caught:", error)
        if flags[0]:
            break
print("done")
"""


@pytest.fixture
def disk(tmp_path, tmp_path_factory, monkeypatch):
    """A folder for the script, in which files also switch on the faults of `disk_faults.c`."""
    library = tmp_path_factory.getbasetemp() / "disk_faults.so"
    if not library.exists():
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("disk_faults.c")], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("DISK_FAULTS", str(tmp_path))
    return tmp_path


def start(cluster, folder, count=2, every=10**6, steps=10**9):
    arguments = "-c", SCRIPT, folder, every, steps
    workers = [cluster.supervise(number, f"--start-workers {count}", *arguments) for number in range(count)]
    for worker in workers:
        worker.line("count 3")
    return workers


def last_count(worker):
    return int([line for line in worker.output.splitlines() if " count " in line][-1].split()[-1])


def process_of(worker):
    return int(worker.line("process").split()[1])


def freeze_in_a_save(folder, workers):
    """The workers, after the one that has frozen. All write a part, so it is whichever comes first."""

    def is_stopped(worker):
        return Path(f"/proc/{process_of(worker)}/stat").read_text().rpartition(")")[2].split()[0] == "T"

    (folder / "freezes").touch(), (folder / "save").touch()
    eventually(lambda: any(map(is_stopped, workers)))
    return sorted(workers, key=is_stopped, reverse=True)


def assert_saved(folder, workers):
    assert reknit.load(folder / "saved")["count"] == max(map(last_count, workers))


def test_sigterm_to_the_coordinator_and_all_workers_leaves_a_checkpoint_without_waiting_for_it(tmp_path):
    # A worker that waited for any of the coordinator's deadlines would outlast the test.
    with Cluster("--timeout=10m") as cluster:
        workers = start(cluster, tmp_path, 3)
        cluster._coordinator.process.terminate()
        cluster._coordinator.wait()
        for worker in workers:
            worker.process.terminate()
        for worker in workers:
            worker.wait()
    assert_saved(tmp_path, workers)


def test_holders_save_when_the_only_coordinator_has_forgotten_them(cluster, tmp_path):
    workers = start(cluster, tmp_path)
    cluster._coordinator.stop()
    again = Command(*REKNIT, "coordinator", f"--listen={cluster.listen}", "--http=127.0.0.1:0")
    assert all("has no record of the job" in worker.wait(1) for worker in workers)
    again.stop()
    assert_saved(tmp_path, workers)


@pytest.mark.parametrize("in_a_save", [False, True])
def test_another_holder_saves_when_the_coordinator_dies_with_the_writer(in_a_save, disk):
    with Cluster("--timeout=2s", "--step-timeout=5s") as cluster:
        workers = start(cluster, disk, 3)
        writer, *others = freeze_in_a_save(disk, workers) if in_a_save else workers
        cluster._coordinator.stop()
        os.kill(process_of(writer), signal.SIGKILL)
        assert all("cannot reach a coordinator" in worker.wait(1) for worker in others)
    assert_saved(disk, others)


def test_a_holder_saves_before_reknit_run_gives_up_for_want_of_workers(tmp_path):
    job = Command(*REKNIT, "run", "-n2", "--min-workers=2", "--", sys.executable, "-c", SCRIPT, tmp_path, 10**6, 10**9)
    job.line("count 3")
    os.kill(process_of(job), signal.SIGKILL)
    assert "none can be restarted" in job.wait(1)
    assert reknit.load(tmp_path / "saved")["count"] >= last_count(job)


def test_a_holder_that_breaks_off_its_loop_without_a_coordinator_saves(tmp_path):
    program = """
import os, sys, time, numpy, reknit
count = numpy.zeros(1)
job = reknit.join({"count": count}, checkpoint_dir=sys.argv[1])
for step in job.steps(steps=100):
    count += step.commit()
    print("validating")
    while not os.path.exists(sys.argv[1] + "/end"):
        time.sleep(0.01)
    break
"""
    with Cluster("--timeout=2s", "--step-timeout=3s") as cluster:
        worker = cluster.supervise(0, "", "-c", program, tmp_path)
        worker.line("validating")
        cluster._coordinator.stop()
        worker.line("saves its state at the next step")
        (tmp_path / "end").touch()
        worker.wait(1)
    assert reknit.load(tmp_path / "loop-0000-the-end")["count"] == 1


def test_a_directory_that_hangs_is_named_and_stops_neither_training_nor_a_drain(disk):
    with Cluster("--timeout=2s", "--step-timeout=10s") as cluster:
        workers = start(cluster, disk, 3, every=5)
        (disk / "hangs").touch()
        named = f"the checkpoint directory {disk}/saved has not answered"
        workers[0].line(named)
        eventually(lambda: any(named in event["text"] for event in cluster.job()["events"]))
        workers[0].line(f"members 3 count {last_count(workers[0]) + 100}")
        workers[0].process.terminate()
        workers[0].wait()
        (disk / "save").touch()
        assert named in workers[1].line("caught:")
        (disk / "end").touch()
        assert all("done" in worker.wait() for worker in workers[1:])
        assert "kept the others waiting" not in cluster._coordinator.output


@pytest.mark.parametrize("every", [5, 10**6])
def test_a_part_that_fills_the_pipe_to_a_hanging_directory_holds_up_neither_steps_nor_a_save(every, disk):
    (disk / "is large").touch()
    with Cluster("--timeout=2s", "--step-timeout=5s") as cluster:
        [worker] = start(cluster, disk, 1, every)
        (disk / "hangs").touch()
        worker.line(f"members 1 count {last_count(worker) + 30}")
        (disk / "save").touch()
        assert "has not answered" in worker.line("caught:")
        (disk / "hangs").unlink()
        worker.line(f"members 1 count {(count := last_count(worker)) + 1}")
        eventually(lambda: any(int(one.name[-9:]) > count for one in (disk / "saved").glob("loop-*-step-*")))
        (disk / "end").touch()
        worker.wait()
    assert reknit.load(disk / "saved")["ballast"].sum() == 3 << 20


def test_a_loop_ends_though_its_directory_hangs(disk):
    with Cluster("--timeout=2s", "--step-timeout=10s") as cluster:
        workers = start(cluster, disk, steps=300)
        (disk / "hangs").touch()
        assert all("members 2 count 300\n" in worker.wait() and "done" in worker.output for worker in workers)


def test_a_directory_that_cannot_rename_a_folder_is_refused_at_the_start(disk):
    (disk / "cannot rename").touch()
    output = Command(sys.executable, "-c", SCRIPT, disk, 1, 5).wait(1)
    assert "a folder cannot be renamed there" in output and "members 1" not in output


def test_a_writer_that_freezes_in_a_save_joins_again(disk):
    with Cluster("--timeout=2s") as cluster:
        writer, other = freeze_in_a_save(disk, start(cluster, disk))
        other.line("members 1")
        other.line(f"members 1 count {last_count(other) + 2}")
        os.kill(process_of(writer), signal.SIGCONT)
        eventually(lambda: last_count(writer) > 3 + int(other.line("members 1").split()[-1]) or writer.process.poll())
        (disk / "end").touch()
        assert "done" in writer.wait() and "done" in other.wait() and "caught:" not in writer.output


def test_a_save_on_a_full_disk_raises_on_every_member_and_the_job_goes_on(cluster, disk):
    workers = start(cluster, disk)
    (disk / "is full once").touch(), (disk / "save").touch()
    eventually(lambda: any("No space left on device" in worker.output for worker in workers))
    workers[0].line(f"count {last_count(workers[0]) + 2}")
    # The other member has written that one.
    assert "caught:" not in workers[0].output
    (disk / "is full").touch()
    assert all("No space left on device" in worker.line("caught:") for worker in workers)
    (disk / "is full").unlink(), (disk / "end").touch()
    assert all("done" in worker.wait() for worker in workers)
    assert_saved(disk, workers)
    errors = [line for worker in workers for line in worker.output.splitlines() if "cannot write" in line]
    assert all("No space left on device" in line for line in errors)
