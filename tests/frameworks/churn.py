"""Jobs whose workers die at chosen points of a framework's program."""

from harness import Cluster, die, outcomes


class Fate:
    """This process dies when it comes to `point`, once `step` steps have committed. A callback sets `now`."""

    point, step, now = None, 0, 0


def reach(point):
    if point == Fate.point and Fate.now >= Fate.step:
        die()


def doomed(program, point=None, step=0):
    def run(_):
        Fate.point, Fate.step = point, step
        return program()

    return run


def through_churn(program, ends):
    """What two joiners return. Three founders die at their `ends`, and the job pauses with one worker."""
    with Cluster() as cluster:
        founders = [cluster.fork(number, doomed(program, *end), 3, 2) for number, end in enumerate(ends)]
        founders[0].killed(), founders[1].killed()
        # It is not told how many founders there were.
        first = cluster.fork(3, doomed(program), 2, 2)
        founders[2].killed()
        return outcomes([first, cluster.fork(4, doomed(program), 2, 2)])


def lose_all(program, *end, **variables):
    """Both workers of a job die at `end`."""
    with Cluster() as cluster:
        for worker in [cluster.fork(number, doomed(program, *end), 2, **variables) for number in range(2)]:
            worker.killed()


def on_workers(count, program, **variables):
    with Cluster() as cluster:
        return outcomes([cluster.fork(number, doomed(program), count, **variables) for number in range(count)])
