"""Programs that leave a file for each part that they have finished, and skip those parts when they start again."""

import pytest
from harness import Fork, alone, assert_same, die, eventually, outcomes
from test_places import Run, dies_at


def tune_and_mark(run, fold, folder):
    run.train(("tune", fold), fold, epochs=2, name=f"fold {fold}" if run.gives_names else None)
    (folder / str(fold)).touch()


def tune_in_a_handler(run, folder):
    for fold in range(4):
        try:
            (folder / str(fold)).stat()
        except FileNotFoundError:
            tune_and_mark(run, fold, folder)


def tune_after_a_handler(run, folder):
    for fold in range(4):
        try:
            (folder / str(fold)).stat()
            continue
        except FileNotFoundError:
            pass
        tune_and_mark(run, fold, folder)


def tune_unless_a_handler_skips(run, folder):
    fold = -1
    while fold < 3:
        fold += 1
        try:
            (folder / str(fold)).touch(exist_ok=False)
        except FileExistsError:
            continue
        (folder / str(fold)).unlink()
        tune_and_mark(run, fold, folder)


def tune_unless_marked(run, folder):
    for fold in range(4):
        if not (folder / str(fold)).exists():
            tune_and_mark(run, fold, folder)


def tune_what_is_left(run, folder):
    for fold in [fold for fold in range(4) if not (folder / str(fold)).exists()]:
        tune_and_mark(run, fold, folder)


def tune_the_missing_files(run, folder):
    for path in [path for path in (folder / str(fold) for fold in range(4)) if not path.exists()]:
        tune_and_mark(run, int(path.name), folder)


def tune_in_two_branches(run, folder):
    if not (folder / "0").exists():
        tune_and_mark(run, 0, folder)
    if not (folder / "1").exists():
        tune_and_mark(run, 1, folder)


IN_ROUNDS = [
    tune_in_a_handler,
    tune_after_a_handler,
    tune_unless_a_handler_skips,
    tune_unless_marked,
    tune_what_is_left,
]


def start(program, folder, gives_names, *fault, **options):
    def main():
        run = Run(folder / "saved", *fault, **options)
        run.gives_names = gives_names
        program(run, folder)
        run.job.finish()
        return run.result()

    folder.mkdir(exist_ok=True)
    return Fork(main)


def resume(program, folder, checkpoint, gives_names=False):
    """Kills the program in its second part, with a checkpoint from the "first" or the "second", and starts it again."""
    step, name = (0, "loop-0000-step-000000004") if checkpoint == "first" else (2, "loop-0001-step-000000001")

    def fault(_, *place):
        if place == (("tune", 1), step):
            eventually((folder / "saved" / name).exists)
            die()

    start(program, folder, gives_names, fault, checkpoint_every=1).killed()
    return start(program, folder, gives_names)


@pytest.mark.parametrize("program", [*IN_ROUNDS, tune_the_missing_files, tune_in_two_branches])
def test_a_later_part_does_not_take_the_checkpoint_of_one_that_is_skipped(program, tmp_path):
    assert "has ended before the loop of its checkpoint" in resume(program, tmp_path, "first").outcome(1)


@pytest.mark.parametrize("program", IN_ROUNDS)
def test_skipped_rounds_without_names_are_refused_in_the_round_of_the_checkpoint(program, tmp_path):
    error = resume(program, tmp_path, "second").outcome(1)
    assert "rounds that this one has skipped" in error and error.count("fold=1:") == 2


@pytest.mark.parametrize(
    ("program", "gives_names"), [*((one, True) for one in IN_ROUNDS), (tune_in_two_branches, False)]
)
def test_named_rounds_and_branches_may_be_skipped(program, gives_names, tmp_path):
    resumed = resume(program, tmp_path, "second", gives_names).outcome()
    assert_same(resumed, start(program, tmp_path / "undisturbed", False).outcome())


def test_a_joiner_that_skips_the_first_round_is_not_taken_into_it(cluster, tmp_path):
    def main(_):
        run = Run(None, dies_at(("tune", 0), 1, worker="w1"))
        run.gives_names = False
        tune_unless_marked(run, tmp_path)

    cluster.founders(2, main, least=2)[1].killed()
    (tmp_path / "0").touch()
    assert "has ended before the job's loop" in cluster.fork(2, main).outcome(1)


def test_a_joiner_that_comes_to_the_first_loop_by_another_branch_gets_a_warning(cluster, capfd):
    def main(_):
        run = Run(None, dies_at(("tune", 0), 1, worker="w1"))
        if run.job.worker == "w2":
            run.train(("tune", 0), epochs=2)
        else:
            run.train(("tune", 0), epochs=2)
        return run.result()

    founders = cluster.founders(2, main, least=2)
    founders[1].killed()
    assert_same(outcomes([founders[0], cluster.fork(2, main)]), [alone(lambda: main(0))] * 2)
    assert capfd.readouterr().err.count("is taken for that one") == 1
