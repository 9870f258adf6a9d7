//! Workers that hang, crash in a loop, are slow or have diverged, and one that an operator drains.

use std::sync::mpsc::channel;
use std::time::Duration;

use parking_lot::Mutex;
use reknit_coordinator::Options;
use reknit_tests::{Cluster, Process, Threads};
use reknit_worker::Loop;

use crate::REKNIT;
use crate::training::Training;

const TRAIN: &str = "--steps 700 --hidden 16 --global-batch 96 --micro-batch 8 --exact";

#[test]
fn an_operator_drains_a_worker_by_name_and_a_spare_steps_in() {
    let cluster = Cluster::start(REKNIT, None, "");
    let mut job = Training::start(&cluster, 2, "--max-workers 2 --restarts 3", TRAIN);
    let drain = |arguments: String| Process::start(REKNIT, &format!("drain {arguments}"));
    assert!(drain(format!("nobody --coordinator {}", cluster.listen)).fail().contains("no job has a worker named"));
    for way in [format!("w00 --coordinator {}", cluster.listen), format!("w01 --job default --http {}", cluster.http)] {
        job.add();
        cluster.wait_for_job(|job| job.candidates.len() == 1);
        drain(way).succeed();
        job.retire(0).succeed();
        job.wait_for_all();
    }
    job.finish();
    assert_eq!(cluster.metric("reknit_aborts_total"), 0);
}

#[test]
fn a_worker_that_crashes_in_a_loop_is_slowed_down_and_the_job_goes_on() {
    let cluster = Cluster::start(REKNIT, None, "");
    let job = Training::start(&cluster, 2, "", TRAIN);
    let crasher = cluster.train("crasher", "--restarts 4", &format!("{TRAIN} --pace 6ms"));
    let mut dead = Vec::new();
    for _ in 0..5 {
        dead.push(crasher.wait_for_commit(|commit| !dead.contains(&commit.pid)).pid);
        crasher.signal_child(*dead.last().unwrap(), rustix::process::Signal::KILL);
    }
    assert_eq!(crasher.wait().code(), Some(137));
    job.alive.iter().for_each(|worker| assert_eq!(worker.succeed().commits().len(), 700));
}

#[test]
fn a_worker_that_hangs_in_its_own_code_is_named_and_dropped() {
    let mut options = Options::default();
    (options.timeouts.silence, options.timeouts.step) = (Duration::from_secs(2), Duration::from_secs(4));
    let (threads, (done, hang)) = (Threads::with(options), channel());
    let hang = Mutex::new(hang);
    let sizes = threads.run(3, |number, job| {
        let (mut steps, mut sizes) =
            (job.steps(Loop::over(12).global_batch(6).micro_batch(2).steps(3)).unwrap(), Vec::new());
        while let Some(mut step) = steps.next(&mut ()).unwrap() {
            if (number, step.index()) == (1, 1) {
                let reason = || threads.coordinator.status().jobs.remove(0).reason;
                reknit_tests::eventually("it to be named", || {
                    reason().filter(|reason| reason.contains("waiting for r1"))
                });
                (0..2).for_each(|_| hang.lock().recv().unwrap());
                return sizes;
            }
            while step.next_batch().is_some() {}
            sizes.extend(step.commit().unwrap().map(|_| job.world().size()));
        }
        done.send(()).unwrap();
        sizes
    });
    assert_eq!(sizes, [vec![3, 2, 2], vec![3], vec![3, 2, 2]]);
}

#[test]
fn a_straggler_is_named_and_gets_less_data() {
    let threads = Threads::default();
    let shares = threads.run(3, |number, job| {
        let (mut steps, mut shares) =
            (job.steps(Loop::over(120).global_batch(12).micro_batch(1).steps(14)).unwrap(), Vec::new());
        while let Some(mut step) = steps.next(&mut ()).unwrap() {
            // The pauses are the work.
            let taken = std::iter::from_fn(|| step.next_batch())
                .inspect(|_| std::thread::sleep(Duration::from_millis([1, 100, 1][number])));
            shares.push(taken.count());
            assert_eq!(step.commit().unwrap().unwrap().weight(), 12.0);
        }
        let members = threads.coordinator.status().jobs.remove(0).members;
        job.world().barrier().unwrap();
        assert!(members[1].slowness.is_some());
        shares
    });
    assert!(shares[1][0] == 4 && shares[1][13] <= 1, "{shares:?}");
}

#[test]
fn a_member_whose_state_has_diverged_is_healed_from_the_majority() {
    let threads = Threads::default();
    let states = threads.run(3, |number, job| {
        let (mut state, mut steps) = (vec![0_u64; 1000], job.steps(Loop::plain(u64::MAX)).unwrap());
        while let Some(step) = steps.next(&mut state).unwrap() {
            let index = step.index();
            let flaws = job.world().all_reduce(&vec![state[500]].into(), reknit_worker::Op::Max);
            if step.commit().unwrap().is_some() {
                state[0] += 1;
                state[500] += u64::from((number, index) == (0, 5));
                if index > 5 && flaws.unwrap().unwrap().to_vec::<u64>().unwrap() == [0] {
                    break;
                }
            }
        }
        state
    });
    assert!(states.iter().all(|state| *state == states[1] && state[0] > 6 && state[500] == 0));
    assert_eq!(threads.metric("reknit_aborts_total"), 1);
}
