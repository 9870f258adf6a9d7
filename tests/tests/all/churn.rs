//! Kills, freezes, joins and drains of real processes. Every job must end as a one-worker run does.

use std::time::Duration;

use reknit_coordinator::status::JobState;
use reknit_tests::{Cluster, Etcd};
use rustix::process::Signal;

use crate::REKNIT;
use crate::training::Training;

const EXACT: &str = "--steps 700 --hidden 32 --global-batch 96 --micro-batch 8 --exact";
const ROUNDED: &str = "--steps 700 --hidden 32 --global-batch 96 --micro-batch 8";
/// Long enough that only a death notice or a closed socket can explain a worker's removal.
const NO_TIMEOUT: &str = "--timeout 10m";

/// Puts the next fault at some moment within a step. Any moment must do, so there is nothing to wait for.
fn any_moment() {
    std::thread::sleep(Duration::from_micros(fastrand::u64(..8000)));
}

fn names(job: &Training) -> Vec<String> {
    job.cluster.status().jobs[0].members.iter().map(|member| member.name.clone()).collect()
}

fn kills_at_every_kind_of_moment(etcd: bool, transport: &str, train: &str) {
    let etcd = etcd.then(Etcd::start);
    let cluster = Cluster::start(REKNIT, etcd.as_ref(), NO_TIMEOUT);
    let mut job = Training::start(&cluster, 4, &format!("--transport {transport}"), train);
    let replace = |job: &mut Training| {
        job.wait_for_all();
        while job.alive.len() < 4 {
            job.add();
            job.wait_for_all();
        }
    };

    for rank in 0..4 {
        let mut order = names(&job);
        any_moment();
        job.kill(&[rank]);
        job.wait_for_all();
        order.remove(rank);
        assert_eq!(names(&job), order, "survivors keep their order");
        replace(&mut job);
    }

    // Two at once.
    any_moment();
    job.kill(&[2, 0]);
    replace(&mut job);

    // During a join: first a worker that is sending the state, and then the joiner itself.
    for victim in [1, 4] {
        let joined = format!("{} joined", job.next_name());
        job.add();
        cluster.coordinator.wait_for_log(&joined);
        job.kill(&[victim]);
        replace(&mut job);
    }

    // During a view change. etcd can be held still, so that the second death surely comes within it.
    etcd.iter().for_each(|etcd| etcd.process.signal(Signal::STOP));
    job.kill(&[3]);
    if etcd.is_some() {
        cluster.wait_for_job(|job| job.reason.as_ref().is_some_and(|reason| reason.contains("waiting for the store")));
    }
    job.kill(&[0]);
    etcd.iter().for_each(|etcd| etcd.process.signal(Signal::CONT));
    replace(&mut job);
    job.finish();
}

macro_rules! on_each_store_and_transport {
    ($($name:ident: $etcd:expr, $transport:expr, $train:expr;)+) => {
        $(#[test]
        fn $name() {
            kills_at_every_kind_of_moment($etcd, $transport, $train);
        })+
    };
}

on_each_store_and_transport! {
    kills_in_memory_over_shm_exact: false, "shm", EXACT;
    kills_in_memory_over_tcp_exact: false, "tcp", EXACT;
    kills_on_etcd_over_shm_exact: true, "shm", EXACT;
    kills_on_etcd_over_tcp_exact: true, "tcp", EXACT;
    kills_in_memory_over_shm_to_rounding: false, "shm", ROUNDED;
    kills_in_memory_over_tcp_to_rounding: false, "tcp", ROUNDED;
    kills_on_etcd_over_shm_to_rounding: true, "shm", ROUNDED;
    kills_on_etcd_over_tcp_to_rounding: true, "tcp", ROUNDED;
}

#[test]
fn a_drain_and_a_join_abort_no_attempt() {
    let cluster = Cluster::start(REKNIT, None, NO_TIMEOUT);
    let mut job = Training::start(&cluster, 3, "", EXACT);
    for rank in [0, 1] {
        any_moment();
        job.alive[rank].signal(Signal::TERM);
        assert!(
            job.retire(rank).succeed().stdout().is_empty(),
            "a drained worker does not run the code after the loop"
        );
        job.add();
        job.wait_for_all();
    }
    job.finish();
    assert_eq!((cluster.metric("reknit_aborts_total"), cluster.metric("reknit_commits_total")), (0, 700));
    assert_eq!(cluster.metric("reknit_view_changes_total{cause=\"drain\""), 2);
}

#[test]
fn a_job_pauses_below_its_minimum_and_resumes_with_a_joiner() {
    let cluster = Cluster::start(REKNIT, None, NO_TIMEOUT);
    let mut job = Training::start(&cluster, 2, "--min-workers 2", EXACT);
    job.kill(&[0]);
    let paused = cluster.wait_for_job(|job| job.state == JobState::Paused);
    job.alive[0].wait_for_log("paused with 1 of at least 2 workers");
    assert_eq!(cluster.status().jobs[0].step, paused.step);
    job.add();
    assert!(job.alive[1].wait_for_commit(|_| true).step == paused.step);
    assert!(job.alive[0].commits().iter().all(|commit| commit.members == 2));
    job.finish();
}

#[test]
fn a_spare_steps_in_and_the_last_holder_hands_over_before_it_drains() {
    let cluster = Cluster::start(REKNIT, None, NO_TIMEOUT);
    let mut job = Training::start(&cluster, 1, "--max-workers 1", EXACT);
    job.add();
    cluster.wait_for_job(|job| job.candidates.len() == 1);
    let seen = job.alive[0].last_commit().step;
    assert_eq!(job.alive[0].wait_for_commit(|commit| commit.step > seen + 5).members, 1);
    job.alive[0].signal(Signal::TERM);
    job.retire(0).succeed();
    job.finish();
}

#[test]
fn the_last_holder_works_on_until_a_successor_comes_or_its_patience_ends() {
    let cluster = Cluster::start(REKNIT, None, &format!("{NO_TIMEOUT} --handover-timeout 10m"));
    let mut job = Training::start(&cluster, 2, "--drained-status 75", EXACT);
    job.alive[1].signal(Signal::TERM);
    assert_eq!(job.retire(1).wait().code(), Some(75));
    reknit_tests::Process::start(REKNIT, &format!("drain w00 --coordinator {}", cluster.listen)).succeed();
    cluster.coordinator.wait_for_log("w00 is the last holder, and waits");
    let seen = job.alive[0].last_commit().step;
    job.alive[0].wait_for_commit(|commit| commit.step > seen + 5);
    job.add();
    assert_eq!(job.retire(0).wait().code(), Some(75));
    job.finish();

    let cluster = Cluster::start(REKNIT, None, "--handover-timeout 100ms");
    let alone = cluster.train("alone", "", "--steps 100000 --pace 10ms");
    alone.last_commit();
    alone.signal(Signal::TERM);
    alone.succeed().wait_for_log("no worker left to take over");
}

#[test]
fn a_frozen_worker_is_dropped_and_comes_back_as_a_joiner() {
    for transport in ["shm", "tcp"] {
        let cluster = Cluster::start(REKNIT, None, "--timeout 2s");
        let job = Training::start(&cluster, 3, &format!("--transport {transport}"), EXACT);
        any_moment();
        job.signal(0, Signal::STOP);
        let without = job.alive[1].wait_for_commit(|commit| commit.members == 2);
        job.signal(0, Signal::CONT);
        job.alive[0].wait_for_commit(|commit| commit.step > without.step);
        assert_eq!(names(&job), ["w01", "w02", "w00"]);
        job.finish();
    }
}

#[test]
fn the_supervisor_tells_of_a_death_while_the_sockets_are_still_open() {
    let cluster = Cluster::start(REKNIT, None, NO_TIMEOUT);
    let mut job = Training::start(&cluster, 2, "", EXACT);
    // Copies of the victim's sockets stay open here, as they would in a forked data loader.
    let victim = rustix::process::Pid::from_raw(job.pid(1) as i32).unwrap();
    let handle = rustix::process::pidfd_open(victim, rustix::process::PidfdFlags::empty()).unwrap();
    let copy = |file| rustix::process::pidfd_getfd(&handle, file, rustix::process::PidfdGetfdFlags::empty());
    let copies: Vec<_> = (3..100).filter_map(|file| copy(file).ok()).collect();
    assert!(copies.len() > 5);
    job.kill(&[1]);
    cluster.coordinator.wait_for_log("w01 died");
    job.finish();
}

#[test]
fn a_killed_worker_is_restarted_and_joins_under_its_name() {
    let cluster = Cluster::start(REKNIT, None, NO_TIMEOUT);
    let job = Training::start(&cluster, 2, "--restarts 1", EXACT);
    let first = job.pid(0);
    job.signal(0, Signal::KILL);
    let back = job.alive[0].wait_for_commit(|commit| commit.pid != first);
    assert_eq!((back.worker.as_str(), names(&job)), ("w00", vec!["w01".into(), "w00".into()]));
    let done = job.alive.iter().map(|worker| worker.succeed().last_commit().digest).collect::<Vec<_>>();
    assert_eq!(done[0], done[1]);
}

#[test]
fn a_job_that_lost_every_holder_refuses_newcomers_until_it_is_forgotten() {
    let cluster = Cluster::start(REKNIT, None, NO_TIMEOUT);
    let mut job = Training::start(&cluster, 2, "", EXACT);
    job.kill(&[1, 0]);
    cluster.wait_for_job(|job| job.state == JobState::Failed);
    let newcomer = cluster.train("new", "", "--steps 5");
    assert!(newcomer.fail().contains("has lost its state") && newcomer.fail().contains("reknit forget default"));
    assert!(newcomer.commits().is_empty());

    reknit_tests::Process::start(REKNIT, &format!("forget default --coordinator {}", cluster.listen)).succeed();
    assert_eq!(cluster.train("new", "", "--steps 5").succeed().commits().len(), 5);
    let late = cluster.train("late", "", "--steps 5");
    assert!(late.succeed().commits().is_empty() && late.stdout().is_empty());
    late.wait_for_log("already complete. To start afresh under that name, run `reknit forget default --coordinator");
}
