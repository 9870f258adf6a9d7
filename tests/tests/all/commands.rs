//! `demo`, `run` and `worker` as users run them.

use reknit_tests::{Cluster, Process, TEXT, eventually, is_running};
use rustix::process::Signal;

use crate::REKNIT;

fn with_shell(arguments: &str, script: &str) -> Process {
    // Tests that a shell has started in the background would pass on that SIGINT is ignored.
    let mut command = Process::command("env", "--default-signal=INT");
    Process::spawn(command.arg(REKNIT).args(arguments.split_whitespace()).args(["--", "sh", "-c", script]))
}

#[test]
fn the_demo_shows_its_events_in_plain_lines_and_ends_bit_identical() {
    for arguments in ["demo --steps 600".to_owned(), format!("demo --workers 2 --steps 40 --data {TEXT}")] {
        let lines = Process::start(REKNIT, &arguments).succeed().stdout();
        let events: Vec<_> = lines.iter().filter(|line| line.contains(": stall ")).collect();
        assert!(
            events.len() == 3
                && events.iter().zip(["SIGKILL", "joined", "drained"]).all(|(line, act)| line.contains(act))
        );
        let losses: Vec<f64> = lines.iter().filter_map(|line| line.split_once(" loss ")?.1.parse().ok()).collect();
        assert!(losses.len() == 11 && losses[10] < 0.7 * losses[0], "{losses:?}");
        assert_eq!(lines.last().unwrap(), "The weights are bit-identical.");
        assert!(!lines.concat().contains(['\x1b', '\r']));
    }
}

#[test]
fn run_succeeds_whoever_dies_on_the_way() {
    let train = format!("reknit train --data {TEXT} --steps 500 --hidden 16 --exact --json");
    let run = Process::start(REKNIT, &format!("run -n 3 -- {train} --pace 6ms"));
    run.signal_child(run.wait_for_commit(|commit| commit.worker == "w0").pid, Signal::KILL);
    let alone = Process::start(REKNIT, train.trim_start_matches("reknit "));
    assert_eq!(run.succeed().last_commit().digest, alone.succeed().last_commit().digest);
    assert_eq!(run.stdout().len(), 2);
}

#[test]
fn run_starts_without_a_worker_that_died_before_it_joined() {
    let script = format!("[ $REKNIT_NAME = w0 ] && exit 3; exec {REKNIT} train --data {TEXT} --steps 4 --json");
    assert!(with_shell("run -n 3", &script).succeed().commits().iter().map(|commit| commit.members).eq([2; 8]));
    assert!(with_shell("run -n 3 --min-workers 3", &script).fail().contains("2 of the 3 workers"));
}

#[test]
fn run_fails_if_the_job_does_not_finish() {
    assert!(with_shell("run -n 2", "exit 7").fail().contains("w0 exited with status 7, w1 exited with status 7"));
    let run = Process::start(REKNIT, &format!("run -n 2 -- reknit train --data {TEXT} --steps 1000000 --json"));
    run.last_commit();
    run.signal(Signal::TERM);
    assert_eq!(run.wait().code(), Some(143));
}

#[test]
fn stdout_passes_through_in_whole_lines() {
    let script =
        "for i in $(seq 200); do printf '%s ' $REKNIT_NAME; printf '%9000s' ''; echo $REKNIT_NAME; done; printf end";
    let lines = with_shell("run -n 4", script).succeed().stdout();
    let whole = |line: &&String| line.len() == 9005 && line[..2] == line[9003..];
    assert_eq!((lines.len(), lines.iter().filter(whole).count()), (804, 800));
}

#[test]
fn a_worker_is_restarted_as_often_as_asked_and_its_status_is_passed_on() {
    let cluster = Cluster::start(REKNIT, None, "");
    let worker = with_shell(
        &format!("worker --coordinator {} --restarts 2 --label a=b", cluster.listen),
        "echo $REKNIT_LABEL; exit 5",
    );
    assert_eq!((worker.wait().code(), worker.stdout()), (Some(5), vec!["a=b".to_owned(); 3]));
}

#[test]
fn a_killed_launcher_or_supervisor_leaves_no_process_behind() {
    let cluster = Cluster::start(REKNIT, None, "");
    let script = format!("sleep 1000 & {REKNIT} train --data {TEXT} --steps 1000000 --pace 10ms --json; true");
    let launchers = [
        (with_shell("run -n 2", &script), Signal::KILL, 8),
        (with_shell("run -n 2", &script), Signal::INT, 8),
        (with_shell(&format!("worker --coordinator {}", cluster.listen), &script), Signal::KILL, 4),
    ];
    for (launcher, signal, processes) in launchers {
        launcher.last_commit();
        let descendants = launcher.descendants();
        assert_eq!(descendants.len(), processes, "a guardian, a shell, its sleep and the worker, for each");
        launcher.signal(signal);
        eventually("every descendant to end", || (!descendants.iter().copied().any(is_running)).then_some(()));
    }
}

#[test]
fn the_regression_example_gives_the_same_line_alone_and_in_a_job() {
    let example = env!("CARGO_BIN_EXE_example-regression");
    let line = |process: Process| process.succeed().wait_for_line(": y = ").split_once(": ").unwrap().1.to_owned();
    assert_eq!(line(Process::start(REKNIT, &format!("run -n 3 -- {example}"))), line(Process::start(example, "")));
    assert!(line(Process::start(example, "")).starts_with("y = 2.9999 x -1.0000"));
}

#[test]
fn run_serves_a_worker_that_was_added_from_outside_until_the_job_ends() {
    let train = format!("reknit train --data {TEXT} --steps 400 --hidden 16 --pace 10ms --json");
    let run = Process::start(REKNIT, &format!("run -n 1 -- {train}"));
    let pid = run.last_commit().pid;
    let address = run.wait_for_log("coordinator on ").split_once("coordinator on ").unwrap().1.to_owned();
    let outsider =
        Process::start(REKNIT, &format!("worker --coordinator {} -- {train}", address.split(';').next().unwrap()));
    outsider.last_commit();
    run.signal_child(pid, Signal::KILL);
    assert_eq!(outsider.succeed().last_commit().step, 399);
    run.succeed();
}

#[test]
fn run_names_and_then_kills_a_worker_that_stays_frozen_after_the_job() {
    let train = format!("reknit train --data {TEXT} --steps 200 --hidden 16 --pace 10ms --json");
    let run = Process::start(REKNIT, &format!("run -n 2 --timeout 2s --step-timeout 4s -- {train}"));
    run.signal_child(run.wait_for_commit(|commit| commit.worker == "w1").pid, Signal::STOP);
    run.succeed().wait_for_log("for w1 to exit");
}
