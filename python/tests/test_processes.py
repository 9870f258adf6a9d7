"""Whole programs: how they end, and what signals and forks do to them."""

import os
import signal
import sys
import textwrap

import pytest
from harness import REKNIT, Cluster, Command, eventually


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text("import os, sys, reknit\n" + textwrap.dedent(text))
        return tmp_path / "script.py"

    return write


def test_an_exception_shows_its_traceback_and_the_others_go_on(script):
    program = script("""
        job = reknit.join()
        for step in job.steps(40, global_batch=4, micro_batch=1, epochs=1):
            for samples in step:
                assert (job.worker, step.index) != ("w0", 3), "my own mistake"
            step.commit()
        print(job.worker, "finished with", job.world.size, "torch" in sys.modules)
    """)
    output = Command(*REKNIT, "run", "-n3", "--", program).wait()
    assert 'script.py", line 6' in output and "AssertionError: my own mistake" in output
    assert "w1 finished with 2 False" in output and "w2 finished with 2 False" in output


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(0)", 0, ""),
        ("sys.exit(3)", 1, "w0 exited with status 3"),
        ("job.finish(); os._exit(0)", 0, ""),
        ("for step in job.steps(2, 2, steps=1):\n            list(step)\n            break", 1, "without commit()"),
    ],
)
def test_a_job_is_complete_only_if_a_member_exits_0(script, ending, status, message):
    program = script(f"""
        job = reknit.join()
        for step in job.steps(steps=2):
            step.commit()
        {ending}
    """)
    assert message in Command(*REKNIT, "run", "-n1", "--", program).wait(status)


@pytest.mark.parametrize(
    "wait",
    [
        "reknit.join()",
        "job.world.barrier()",
        "job.world.barrier(async_op=True).wait()",
        "[step.commit() for step in job.steps(steps=1)]",
    ],
)
def test_ctrl_c_ends_any_wait(script, cluster, wait):
    program = script(f"""
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {wait != "reknit.join()"}:
            job = reknit.join()
        if os.environ["REKNIT_NAME"] == "w1":
            time.sleep(1000)
        print("pid", os.getpid())
        {wait}
    """)
    waiter, _ = (cluster.supervise(number, "--start-workers 2", program) for number in range(2))
    pid = int(waiter.line("pid").split()[1])
    eventually(lambda: cluster.job().get("reason"))
    os.kill(pid, signal.SIGINT)
    assert "KeyboardInterrupt" in waiter.wait(128 + signal.SIGINT)


def test_a_forked_child_leaves_its_parents_links_alone(script):
    program = script("""
        import numpy as np
        job = reknit.join()
        for step in job.steps(8, 4, 2, steps=3):
            list(step)
            handle = job.world.all_reduce(np.ones(1_000_000), async_op=True)
            if (child := os.fork()) == 0:
                links = [os.readlink(entry.path) for entry in os.scandir("/proc/self/fd") if int(entry.name) > 2]
                try:
                    job.world.barrier()
                except reknit.UsageError as error:
                    print(error, "/dev/null" in links)
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0 and handle.wait().sum() == 2e6 and step.commit()
        print("finished with", job.world.size)
    """)
    for transport in ("shm", "tcp"):
        output = Command(*REKNIT, "run", "-n2", "--transport", transport, "--", program).wait()
        assert output.count("cannot use its parent's job or groups True") == 6 and output.count("finished with 2") == 2


def test_a_child_that_outlives_its_parent_does_not_hide_the_death(script):
    program = script("""
        job = reknit.join()
        job.world.barrier()
        if job.worker == "w0":
            if os.fork():
                os.kill(os.getpid(), 9)
            open(sys.argv[1]).read()
            os._exit(0)
        print("left:", job.world.all_gather(0).members)
    """)
    os.mkfifo(gate := program.with_name("gate"))
    with Cluster("--timeout=1h") as cluster:
        settings = {"REKNIT_COORDINATOR": cluster.listen, "REKNIT_START_WORKERS": "2"}
        workers = [Command(sys.executable, program, gate, REKNIT_NAME=f"w{n}", **settings) for n in range(2)]
        try:
            assert "left: ['w1']" in workers[1].wait()
        finally:
            gate.write_text("")


def test_sigterm_drains_each_fork_of_a_process_that_has_had_a_job(script, cluster):
    program = script("""
        import multiprocessing, signal, time

        def work(name):
            os.environ.update(REKNIT_COORDINATOR=sys.argv[1], REKNIT_NAME=name, REKNIT_START_WORKERS="8")
            job = reknit.join()
            os.write(1, f"{name} is {os.getpid()}\\n".encode())
            time.sleep(1000)

        reknit.join().finish()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        for number in range(8):
            multiprocessing.get_context("fork").Process(target=work, args=(f"w{number}",), daemon=True).start()
        signal.sigwait({signal.SIGHUP})
        for child in multiprocessing.active_children():
            child.kill()
    """)
    parent = Command(sys.executable, program, cluster.listen)
    try:
        pids = {name: int(parent.line(f"{name} is").split()[-1]) for name in (f"w{number}" for number in range(8))}
        for count, pid in enumerate(pids.values(), 1):
            os.kill(pid, signal.SIGTERM)
            eventually(lambda: [one["state"] for one in cluster.job()["members"]].count("draining") == count)  # noqa: B023
    finally:
        parent.process.send_signal(signal.SIGHUP)
    parent.wait()


def test_sigterm_to_the_process_group_drains_with_its_loaders(script, cluster):
    program = script("""
        import torch
        job = reknit.join()
        for step in job.steps(torch.arange(1000), 8, 2, steps=10**9, num_workers=2):
            list(step)
            if step.commit() and step.index == 5:
                print("pid", os.getpid())
            if job.world.size == 1:
                break
        print("after the loop")
    """)
    leaver, stayer = (cluster.supervise(number, "--start-workers 2", program) for number in range(2))
    os.killpg(os.getpgid(int(leaver.line("pid").split()[1])), signal.SIGTERM)
    output = leaver.wait()
    assert "drained" in output and "after the loop" not in output and "Traceback" not in output
    assert "after the loop" in stayer.wait() and cluster.aborts() == 0
