//! A panic in each actor of a coordinator and of a worker.

use std::net::TcpStream;

use reknit_coordinator::status::JobState;
use reknit_tests::{Cluster, Etcd, PATIENCE, TEXT, Threads, eventually, http_get};
use reknit_worker::Error;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};

use crate::REKNIT;
use crate::training::Training;

const PANICKING: &str = env!("CARGO_BIN_EXE_panicking");
const TRAIN: &str = "--steps 600 --hidden 16 --global-batch 64 --micro-batch 8 --exact";

/// Waits until `/healthz` fails, and checks that it names `part` and that the coordinator takes no more workers.
fn assert_unhealthy(cluster: &Cluster, part: &str) {
    let body = eventually("/healthz to fail", || {
        let request = ureq::get(format!("http://{}/healthz", cluster.http)).config().proxy(None);
        let mut answer = request.http_status_as_error(false).timeout_global(Some(PATIENCE)).build().call().unwrap();
        (answer.status() == 503).then(|| answer.body_mut().read_to_string().unwrap())
    });
    assert!(body.contains(part) && body.contains("an injected fault"), "{body}");
    assert_eq!(http_get(&format!("http://{}/readyz", cluster.http)), None);
    eventually("the listener to close", || TcpStream::connect(&cluster.listen).err());
}

#[test]
fn a_job_whose_actor_panics_goes_on_from_the_store_in_a_new_term() {
    for etcd in [None, Some(Etcd::start())] {
        let cluster = Cluster::start(PANICKING, etcd.as_ref(), "panic-once=w02");
        let mut jobs = ["a", "b"].map(|name| Training::start(&cluster, 2, &format!("--job {name}"), TRAIN));
        jobs[0].add();
        cluster.coordinator.wait_for_log("an injected fault");
        jobs[0].wait_for_all();
        jobs.into_iter().for_each(Training::finish);
        assert_eq!([cluster.metric("reknit_job_panics_total"), cluster.metric("reknit_elections_won_total")], [1, 2]);
        assert_eq!(cluster.get("/healthz"), "ok\n");
    }
}

#[test]
fn a_job_whose_actor_always_panics_is_shown_and_tried_ever_more_rarely() {
    let cluster = Cluster::start(PANICKING, None, "panic-always=actors::job:+job+\"bad\"");
    let good = Training::start(&cluster, 2, "--job good", TRAIN);
    let _bad = cluster.train("w0", "--job bad", TRAIN);
    let shown = cluster.wait_for_job(|job| job.reason.as_ref().is_some_and(|why| why.contains("an injected fault")));
    assert_eq!((&shown.name[..], shown.state), ("bad", JobState::Recovering));
    cluster.coordinator.wait_for_log("from the store in 4s");
    assert!((4..=6).contains(&cluster.metric("reknit_job_panics_total")));
    good.finish();
}

#[test]
fn healthz_fails_when_the_election_has_panicked_and_then_the_coordinator_exits() {
    let etcd = Etcd::start();
    let cluster = Cluster::start(PANICKING, Some(&etcd), "panic-once=actors::election");
    etcd.kill();
    assert_unhealthy(&cluster, "election");
    assert_eq!(cluster.coordinator.wait().code(), Some(1));
    cluster.coordinator.wait_for_log("error: the coordinator's election");
}

#[test]
fn healthz_fails_when_the_store_actor_has_panicked() {
    let etcd = Etcd::start();
    let cluster = Cluster::start(PANICKING, Some(&etcd), "panic-once=actors::writer");
    let mut job = Training::start(&cluster, 2, "", "--steps 1000000 --hidden 16");
    etcd.kill();
    job.kill(&[1]);
    assert_unhealthy(&cluster, "store");
}

#[test]
fn healthz_fails_when_the_registry_has_panicked() {
    let etcd = Etcd::start();
    let options = format!("--etcd {} --etcd-prefix /p panic-once=has+taken+over", etcd.url);
    let cluster = Cluster::start(PANICKING, None, &options);
    // A write of the key `/p/term` deposes the leader, which the registry logs.
    etcd.gateway().post("kv/put", &serde_json::json!({"key": "L3AvdGVybQ=="})).unwrap();
    assert_unhealthy(&cluster, "registry");
}

#[test]
fn healthz_fails_and_a_standby_takes_over_when_the_accept_loop_has_panicked() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::start(PANICKING, Some(&etcd), "panic-once=cannot+accept");
    let standby = cluster.add_standby();
    let job = Training::start(&cluster, 2, "", TRAIN);
    let pid = Pid::from_raw(cluster.coordinator.pid() as i32);
    let usual = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) }).unwrap();
    let _unaccepted = TcpStream::connect(&cluster.listen);
    cluster.coordinator.wait_for_log("an injected fault");
    prlimit(pid, Resource::Nofile, usual).unwrap();
    assert_unhealthy(&cluster, "accept");
    job.finish();
    assert!(standby.status().leader);
}

#[test]
fn a_worker_whose_control_actor_panics_ends_with_a_message() {
    let cluster = Cluster::start(REKNIT, None, "");
    let train = format!("{PANICKING} train --data {TEXT} --steps 1000000 --json panic-once=cannot+reach");
    let worker = cluster.worker("w0", "", &train);
    worker.last_commit();
    cluster.coordinator.signal(Signal::KILL);
    assert_eq!(worker.wait().code(), Some(1));
    let error = worker.wait_for_log("error: ");
    assert!(error.contains("control actor") && error.contains("an injected fault"), "{error}");
}

#[test]
fn a_worker_whose_lane_panics_leaves_with_a_message_even_if_nobody_waits_for_the_lane() {
    let outcomes = Threads::default().run(2, |rank, job| {
        if rank == 1 {
            drop(job.world().start::<()>(|_| panic!("an injected fault")));
        }
        job.world().barrier().map(|outcome| outcome.map(|outcome| outcome.members().len()))
    });
    assert_eq!(outcomes[0], Ok(Some(1)));
    assert!(matches!(&outcomes[1], Err(Error::System(text)) if text.contains("an injected fault")), "{outcomes:?}");
}
