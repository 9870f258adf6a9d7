"""What people look at while a job runs: its main member, its progress bar, and what it records."""

import json
import re

import numpy as np
from harness import Cluster, alone, die, eventually, outcomes

import reknit


def test_one_member_is_the_main_one_and_the_next_follows_it(cluster):
    def program(number):
        job, steps = reknit.join({"x": np.zeros(1)}), []
        for step in job.steps(steps=8):
            if (number, step.index) == (0, 3):
                die()
            if step.commit() and job.is_main:
                steps.append(step.index)
        return steps

    first, *others = cluster.founders(3, program)
    first.killed()
    assert outcomes(others) == [[3, 4, 5, 6, 7], []]
    assert alone(lambda: program(1)) == list(range(8))


def test_a_joiner_is_not_the_main_member_in_its_warm_up(cluster):
    def program(number):
        job, seen = reknit.join({"x": np.zeros(1)}), set()
        for step in job.steps(10**9, global_batch=4, micro_batch=1, epochs=1):
            for _ in step:
                seen.add((job.world.is_member, job.is_main))
            if step.commit() and job.world.size == 2:
                return seen

    first = cluster.fork(0, program)
    eventually(lambda: cluster.job().get("step", 0) > 2)
    founder, joiner = outcomes([first, cluster.fork(1, program)])
    assert founder == {(True, True)} and (False, False) in joiner and not any(is_main for _, is_main in joiner)


def test_there_is_one_bar_and_it_goes_on_when_its_worker_dies(capfd):
    def program(number):
        for step in reknit.join().steps(40, global_batch=4, micro_batch=1, epochs=2, progress=True):
            if (number, step.index) == (0, 5):
                die()
            for _ in step:
                step.record(accuracy=0.5, loss=step.index)
            step.commit()

    with Cluster() as cluster:
        first, *others = cluster.founders(3, program)
        first.killed(), outcomes(others)
    bars = re.findall(r"(\d+)/20 \[\S+<\S+, +\S+, loss=(\d+), accuracy=0.5, workers=(\d)\]", capfd.readouterr().err)
    assert (bars[0], bars[-1]) == (("1", "0", "3"), ("20", "19", "2")) and ("6", "5", "2") in bars
    assert [int(done) for done, _, _ in bars] == sorted(int(done) for done, _, _ in bars)


def test_a_bar_has_a_count_without_a_length_and_its_last_step_after_a_break(capfd):
    def program():
        job = reknit.join()
        for step in job.steps(reknit.Stream(lambda *_: range(6), 1), global_batch=2, epochs=1, progress=True):
            list(step), step.commit()
        with job.rounds(9, progress=True) as rounds:
            while (round := rounds.begin()).commit() and round.index < 3:
                pass

    alone(program)
    lines = [line.rpartition("\r")[2] for line in capfd.readouterr().err.rstrip().split("\n")]
    assert lines[0].startswith("3step") and " 4/9 " in lines[1]


def test_the_coordinator_has_the_values_of_committed_steps(cluster):
    def program(number):
        for step in reknit.join().steps(4, global_batch=4, micro_batch=2, steps=6):
            if (number, step.index) == (0, 2):
                die()
            for _ in step:
                step.record(loss=step.index, **{'"odd"\\ name': float("nan"), "x" * 200: 1})
                step.add(tokens=1)
            step.commit()

    first, second = cluster.founders(2, program)
    first.killed(), second.outcome()
    assert cluster.job()["recorded"] == {'"odd"\\ name': None, "loss": 5.0}
    assert 'reknit_recorded{job_name="default",name="loss"} 5\n' in cluster._get("/metrics")

    def history():
        intervals = json.loads(cluster._get("/api/v1/status?history=default"))["jobs"][0].get("history", [])
        return sum(one["commits"] for one in intervals) == 6 and intervals

    assert (
        round(sum(one["recorded"]["loss"] * one["commits"] for one in eventually(history) if one["commits"]), 6) == 15
    )
