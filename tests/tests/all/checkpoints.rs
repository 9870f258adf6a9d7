//! Checkpoints of the built-in job. Every resumed run must go on as an undisturbed one does.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use reknit_coordinator::status::JobState;
use reknit_tests::{Cluster, Etcd, Process, TEXT, Threads, eventually};
use reknit_worker::Loop;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::REKNIT;

const TRAIN: &str = "--steps 400 --hidden 16 --global-batch 64 --micro-batch 8 --exact";

/// A file, and what happens to it.
type Damage = (&'static str, fn(&mut Vec<u8>));

fn train(folder: &TempDir) -> String {
    format!("{TRAIN} --checkpoint-dir {} --checkpoint-every 10", folder.path().display())
}

fn launch(launcher: &str, train: &str) -> Process {
    Process::start(REKNIT, &format!("{launcher} train --data {TEXT} --json {train}"))
}

/// The checkpoints, the oldest first.
fn saved(folder: &TempDir) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.file_name().unwrap().to_string_lossy().starts_with("loop"));
    paths.sort();
    paths
}

fn step_of(checkpoint: &Path) -> u64 {
    checkpoint.to_string_lossy().rsplit('-').next().unwrap().parse().unwrap()
}

/// Checks that `process` runs to the end with the reference's weights, and returns its first step.
#[track_caller]
fn finishes(process: &Process) -> u64 {
    static DIGESTS: LazyLock<Vec<String>> =
        LazyLock::new(|| launch("", TRAIN).succeed().commits().into_iter().map(|commit| commit.digest).collect());
    let commits = process.succeed().commits();
    assert!(commits.iter().all(|commit| commit.digest == DIGESTS[commit.step as usize]));
    assert!(process.wait_for_line("done").contains(&DIGESTS[399]));
    commits.first().map_or(400, |commit| commit.step)
}

/// A directory that a drained job has left three checkpoints in.
fn drained(launcher: &str) -> (TempDir, u64) {
    let folder = TempDir::new().unwrap();
    let job = launch(launcher, &format!("{} --pace 20ms", train(&folder)));
    eventually("three checkpoints", || (saved(&folder).len() == 3).then_some(()));
    job.signal(Signal::TERM);
    job.wait();
    let next = job.commits().iter().map(|commit| commit.step).max().unwrap() + 1;
    assert_eq!(step_of(saved(&folder).last().unwrap()), next, "{}", job.stderr().join("\n"));
    (folder, next)
}

#[test]
fn a_drained_job_resumes_at_its_next_step_with_any_number_of_workers() {
    for (first, second) in [("run -n 3 -- reknit", ""), ("", "run -n 4 -- reknit")] {
        let (folder, next) = drained(first);
        let resumed = launch(second, &train(&folder));
        assert_eq!(finishes(&resumed), next);
        resumed.wait_for_log(&format!("resumes at step {next} of loop 0"));
        assert_eq!((folder.path().read_dir().unwrap().count(), step_of(&saved(&folder)[2])), (3, 400));
        assert_eq!(finishes(&launch(first, &train(&folder))), 400);
        let (tensors, exported) = (reknit_worker::load(folder.path()).unwrap(), folder.path().join("exported"));
        Process::start(REKNIT, &format!("checkpoints export {} {}", folder.path().display(), exported.display()))
            .succeed();
        let file = std::fs::read(exported).unwrap();
        let weights = safetensors::SafeTensors::deserialize(&file).unwrap().tensor("weights").unwrap();
        assert_eq!(
            (tensors["weights"].as_bytes(), tensors["updates"].to_vec::<i64>().unwrap()),
            (Some(weights.data()), vec![400])
        );
    }
}

#[test]
fn a_periodic_part_is_written_during_its_attempt_and_counts_only_after_the_commit() {
    let folder = TempDir::new().unwrap();
    let inside = |path: PathBuf| path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let staged = || {
        let files = inside(folder.path().into()).flat_map(inside).flat_map(inside);
        Vec::from_iter(files.filter(|file| file.ends_with("part-00000.safetensors")))
    };
    let saving = |_, config: &mut reknit_worker::Config| {
        (config.checkpoint_dir, config.checkpoint_every) = (Some(folder.path().into()), Some(1));
    };
    Threads::default().run_with(1, saving, |_, job| {
        // It is larger than the pipe to the writer.
        let (mut state, mut rounds) = (vec![1_u32; 5 << 20], job.rounds(Loop::plain(3)).unwrap());
        rounds.begin(&mut state).unwrap().unwrap().commit().unwrap().unwrap();
        let aborted = rounds.begin(&mut state).unwrap().unwrap();
        let part = eventually("a part", || staged().pop());
        aborted.abort();
        eventually("its removal", || (!part.parent().unwrap().exists()).then_some(()));
        let retried = rounds.begin(&mut state).unwrap().unwrap();
        state.fill(2);
        eventually("a whole part", || staged().pop().filter(|part| part.metadata().unwrap().len() > 20 << 20));
        assert!(saved(&folder).is_empty());
        retried.commit().unwrap().unwrap();
        let checkpoint = eventually("a checkpoint", || saved(&folder).pop());
        assert!(reknit_worker::load(checkpoint).unwrap()["values"].to_vec::<u32>().unwrap() == vec![1; 5 << 20]);
    });
}

#[test]
fn a_sharded_job_goes_through_a_kill_and_resumes_unsharded_and_the_reverse() {
    let folder = TempDir::new().unwrap();
    let mut next = 0;
    for (workers, sharding) in [(4, "--copies 2"), (2, ""), (3, "--copies 2"), (2, "--copies 1")] {
        let launcher = format!("run -n {workers} -- reknit");
        let job = launch(&launcher, &format!("{} --pace 20ms {sharding}", train(&folder)));
        let victim = job.wait_for_commit(|commit| commit.worker == "w1" && commit.step > next + 3).pid;
        if sharding != "--copies 1" {
            job.signal_child(victim, Signal::KILL);
            job.wait_for_commit(|commit| commit.members == workers - 1);
        }
        job.signal(Signal::TERM);
        job.wait();
        let steps: Vec<_> = job.commits().iter().filter(|one| one.worker == "w0").map(|one| one.step).collect();
        assert_eq!(steps, Vec::from_iter(next..next + steps.len() as u64), "{}", job.stderr().join("\n"));
        next = step_of(saved(&folder).last().unwrap());
    }
    assert_eq!(finishes(&launch("run -n 5 -- reknit", &format!("{} --copies 3", train(&folder)))), next);
}

#[test]
fn a_job_with_one_copy_goes_back_to_its_checkpoint_or_fails_and_says_which() {
    for every in [10, 1000] {
        let folder = TempDir::new().unwrap();
        let train = train(&folder).replace("every 10", &format!("every {every} --pace 10ms --copies 1"));
        let job = launch("run -n 3 -- reknit", &train);
        job.wait_for_commit(|commit| commit.step > 30 && (every > 10 || !saved(&folder).is_empty()));
        job.signal_child(job.wait_for_commit(|commit| commit.worker == "w1").pid, Signal::KILL);
        job.wait_for_log("pieces");
        if every == 10 {
            finishes(&job);
            job.wait_for_log("resumes at step");
        } else {
            assert!(!job.wait().success());
            job.wait_for_log("no checkpoint");
        }
    }
}

#[test]
fn a_new_job_begins_with_the_weights_of_another() {
    let (folder, _) = drained("");
    let first_loss = |options: &str| launch("", &format!("{TRAIN} {options}")).succeed().commits()[0].loss;
    assert!(first_loss(&format!("--init-from {}", folder.path().display())) < 0.9 * first_loss(""));
    assert!(
        launch("", &format!("--steps 1 --hidden 8 --init-from {}", folder.path().display())).fail().contains("weights")
    );
}

#[test]
fn a_job_that_loses_every_worker_resumes_on_the_same_coordinator_and_a_thawed_one_joins_it() {
    let (etcd, folder) = (Etcd::start(), TempDir::new().unwrap());
    let cluster = Cluster::start(REKNIT, Some(&etcd), "--timeout 2s");
    let start = |name, options| cluster.train(name, options, &format!("{} --pace 10ms", train(&folder)));
    let [dead, frozen] = ["a", "b"].map(|name| start(name, "--start-workers 2"));
    eventually("a checkpoint", || saved(&folder).pop());
    frozen.signal_child(frozen.last_commit().pid, Signal::STOP);
    dead.signal_child(dead.last_commit().pid, Signal::KILL);

    let heir = start("c", "");
    assert_eq!(heir.wait_for_commit(|_| true).step % 10, 0);
    frozen.signal_child(frozen.last_commit().pid, Signal::CONT);
    heir.wait_for_commit(|commit| commit.members == 2);
    assert!(finishes(&heir) >= 10 && finishes(&frozen) == 0);
    heir.wait_for_log("resumes at step");
    cluster.wait_for_job(|job| job.state == JobState::Complete);
}

#[test]
fn workers_that_restart_after_a_total_loss_resume_and_without_a_checkpoint_they_fail() {
    for every in [10, 1000] {
        let folder = TempDir::new().unwrap();
        let train = train(&folder).replace("every 10", &format!("every {every} --pace 10ms"));
        let job = launch("run -n 2 --restarts 1 -- reknit", &train);
        job.wait_for_commit(|commit| commit.step > 30 && (every > 10 || !saved(&folder).is_empty()));
        let pids = ["w0", "w1"].map(|name| job.wait_for_commit(|commit| commit.worker == name).pid);
        pids.into_iter().for_each(|pid| job.signal_child(pid, Signal::KILL));
        if every == 10 {
            finishes(&job);
        } else {
            assert!(!job.wait().success() && job.commits().iter().all(|commit| pids.contains(&commit.pid)));
            job.wait_for_log("its workers have no checkpoint");
        }
    }
}

#[test]
fn a_damaged_checkpoint_falls_back_loudly_and_only_damaged_ones_are_an_error() {
    let damages: [Damage; 4] = [
        ("part-00000.safetensors", |bytes| bytes[5000] ^= 1),
        ("part-00000.safetensors", |bytes| bytes.truncate(100)),
        ("manifest.json", |bytes| bytes[70] ^= 1),
        ("manifest.json", Vec::clear),
    ];
    let damage = |checkpoint: &Path, (file, change): Damage| {
        let mut bytes = std::fs::read(checkpoint.join(file)).unwrap();
        change(&mut bytes);
        std::fs::write(checkpoint.join(file), bytes).unwrap();
    };
    let (folder, _) = drained("");
    for kind in damages {
        let before = saved(&folder);
        damage(&before[2], kind);
        let resumed = launch("run -n 2 -- reknit", &train(&folder));
        assert_eq!(finishes(&resumed), step_of(&before[1]));
        assert!(resumed.wait_for_log("it is damaged").contains(kind.0));
    }
    saved(&folder).iter().for_each(|checkpoint| damage(checkpoint, damages[0]));
    assert!(launch("", &train(&folder)).fail().contains("every checkpoint in"));
}

#[test]
fn another_jobs_directory_is_refused_and_left_alone() {
    let (folder, _) = drained("");
    let before = saved(&folder);
    for (launcher, change, message) in [
        ("", ("--exact", "--seed 5"), "its seed is 0, and this one's is 5"),
        ("", ("--hidden 16", "--hidden 8"), "its model is"),
        ("", ("--steps 400", "--steps 5"), "this one has only 5 steps"),
        ("run -n 1 --job other -- reknit", ("", ""), "its name is \"default\""),
    ] {
        let refused = launch(launcher, &train(&folder).replace(change.0, change.1));
        assert!(!refused.wait().success() && refused.wait_for_log("belong to another job").contains(message));
    }
    assert_eq!(saved(&folder), before);
    assert!(launch("", &format!("{TRAIN} --checkpoint-dir {TEXT}")).fail().contains("cannot keep checkpoints in"));
}

#[test]
fn a_full_disk_is_reported_and_harms_neither_training_nor_older_checkpoints() {
    let (folder, next) = drained("");
    let (small, copy) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let [from, to, after] = [&folder, &small, &copy].map(|folder| folder.path().display().to_string());
    let script = format!(
        "mount -t tmpfs -o size=1m none {to} && cp -r {from}/. {to} && ! head -c 2m /dev/zero >{to}/ballast; \
         {REKNIT} run -n 2 -- reknit train --data {TEXT} --json {} && cp -r {to}/loop* {after}",
        train(&small)
    );
    let job = Process::spawn(Process::command("unshare", "--user --map-root-user --mount sh -c").arg(script));
    assert_eq!(finishes(&job), next);
    assert!(job.wait_for_log("cannot write the checkpoint").contains("No space left on device"));
    assert_eq!((saved(&copy).len(), finishes(&launch("", &train(&copy)))), (3, next));
}

#[test]
fn a_worker_behind_a_script_drains_and_leaves_the_job_suspended() {
    let (folder, cluster) = (TempDir::new().unwrap(), Cluster::start(REKNIT, None, ""));
    let script = folder.path().join("train.sh");
    std::fs::write(&script, format!("{REKNIT} train --data {TEXT} --json {} --pace 20ms\necho after", train(&folder)))
        .unwrap();
    let worker = cluster.worker("w0", "--drained-status 75", &format!("sh {}", script.display()));
    worker.last_commit();
    worker.signal(Signal::TERM);
    assert_eq!(worker.wait().code(), Some(75));
    cluster.wait_for_job(|job| job.state == JobState::Suspended);
    assert_eq!(finishes(&cluster.train("w1", "", &train(&folder))), worker.last_commit().step + 1);
}

#[test]
fn the_last_holder_saves_on_sigterm_without_a_coordinator_or_without_etcd() {
    let etcd = Etcd::start();
    for has_coordinator in [false, true] {
        let (folder, cluster) = (TempDir::new().unwrap(), Cluster::start(REKNIT, Some(&etcd), "--timeout 2s"));
        let worker =
            cluster.train("w0", "", &format!("{TRAIN} --pace 200ms --checkpoint-dir {}", folder.path().display()));
        worker.wait_for_commit(|commit| commit.step == 1);
        if has_coordinator {
            etcd.kill();
            cluster.coordinator.wait_for_log("cannot reach etcd");
        } else {
            cluster.coordinator.signal(Signal::KILL);
        }
        worker.signal(Signal::TERM);
        worker.wait_for_log("wrote a checkpoint");
        assert!(step_of(&saved(&folder)[0]) < 100);
        assert!(finishes(&launch("", &train(&folder))) > 1);
    }
}

#[test]
fn a_holder_saves_when_etcd_is_wiped_or_is_away_while_the_writer_dies() {
    for is_wiped in [true, false] {
        let (mut etcd, folder) = (Etcd::start(), TempDir::new().unwrap());
        let cluster =
            Cluster::start(REKNIT, Some(&etcd), if is_wiped { "--timeout 2s --step-timeout 10s" } else { "" });
        let train = format!("{TRAIN} --pace 1s --checkpoint-dir {}", folder.path().display());
        let [writer, other] = ["a", "b"].map(|name| cluster.train(name, "--start-workers 2", &train));
        other.wait_for_commit(|commit| commit.step == 1);
        etcd.kill();
        writer.signal_child(writer.last_commit().pid, Signal::KILL);
        if is_wiped {
            etcd.wipe();
            etcd.restart();
        } else {
            other.signal(Signal::TERM);
        }
        assert_eq!(other.wait().success(), !is_wiped);
        assert_eq!(finishes(&launch("", &self::train(&folder))), other.last_commit().step + 1);
    }
}

#[test]
fn of_two_live_runs_on_one_directory_the_second_is_refused() {
    let folder = TempDir::new().unwrap();
    let first = launch("", &format!("{} --pace 20ms", train(&folder)));
    first.last_commit();
    first.signal(Signal::STOP);
    for launcher in ["", "run -n 2 -- reknit"] {
        let second = launch(launcher, &train(&folder));
        assert!(!second.wait().success() && second.commits().is_empty());
        assert!(second.wait_for_log("another run is using it").contains(&format!("process {}@", first.pid())));
    }
    first.signal(Signal::CONT);
    finishes(&first);
    assert_eq!(finishes(&launch("", &train(&folder))), 400);
}
