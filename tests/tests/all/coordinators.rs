//! The coordinator as a service: its routes, many jobs, and its standbys on real etcd.

use reknit_coordinator::status::JobState;
use reknit_tests::{Cluster, Etcd, Process, eventually};
use rustix::process::Signal;

use crate::REKNIT;
use crate::training::Training;

const TRAIN: &str = "--steps 600 --hidden 16 --global-batch 64 --micro-batch 8 --exact";

#[test]
fn routes_and_the_status_command_show_a_running_job() {
    let cluster = Cluster::start(REKNIT, None, "");
    assert_eq!([cluster.get("/healthz"), cluster.get("/readyz")], ["ok\n", "ok\n"]);
    let job = Training::start(&cluster, 2, "--label zone=a --label rack=7", TRAIN);

    let status = Process::start(REKNIT, &format!("status --json --http {}", cluster.http));
    let status: serde_json::Value = serde_json::from_str(&status.succeed().stdout()[0]).unwrap();
    let first = &status["jobs"][0];
    assert!(
        status["leader"] == true
            && first["name"] == "default"
            && first["view"] == 1
            && first["step"].as_u64() > Some(0)
    );
    assert_eq!([&first["members"][0]["name"], &first["members"][1]["name"]], ["w00", "w01"]);
    let table = Process::start(REKNIT, &format!("status --http {}", cluster.http));
    table.wait_for_line("     1  w01  working   rack=7,zone=a  compute ");
    assert_eq!([cluster.metric("reknit_leader"), cluster.metric("reknit_members{job_name=\"default\"}")], [1, 2]);
    job.finish();
}

#[test]
fn a_worker_whose_metrics_port_is_taken_trains_and_serves_them_once_it_is_free() {
    let (cluster, taken) = (Cluster::start(REKNIT, None, ""), std::net::TcpListener::bind("127.3.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    assert!(cluster.train("open", "--metrics :0", "--steps 1").fail().contains("needs a token"));
    assert!(cluster.train("bad", "--metrics 7472", "--steps 1").fail().contains("is not HOST:PORT"));
    let worker = cluster.train("w0", &format!("--metrics {address}"), "--steps 100000 --pace 10ms");
    worker.wait_for_log("cannot serve metrics");
    worker.last_commit();
    drop(taken);
    let text = eventually("the metrics", || reknit_tests::http_get(&format!("http://{address}/metrics")));
    assert!(text.contains("reknit_worker_samples_total{job_name=\"default\",worker=\"w0\"}"), "{text}");
}

#[test]
fn jobs_on_one_coordinator_are_isolated() {
    let cluster = Cluster::start(REKNIT, None, "");
    let mut jobs =
        [0, 1, 2].map(|n| Training::start(&cluster, 2, &format!("--job j{n}"), &format!("{TRAIN} --seed {n}")));
    jobs[1].kill(&[0]);
    jobs.into_iter().for_each(Training::finish);
    assert_eq!(
        cluster.metric("reknit_aborts_total{job_name=\"j0\"}") + cluster.metric("reknit_aborts_total{job_name=\"j2\"}"),
        0
    );
    assert!(cluster.status().jobs.iter().all(|job| job.state == JobState::Complete));
}

#[test]
fn a_job_runs_over_ipv6() {
    let cluster = Cluster::start(REKNIT, None, "--listen [::1]:0 --http [::1]:0");
    assert!(cluster.listen.starts_with("[::1]:"));
    let mut job = Training::start(&cluster, 3, "--transport tcp", TRAIN);
    job.kill(&[1]);
    job.finish();
}

#[test]
fn a_standby_takes_over_from_a_dead_leader_and_no_worker_restarts() {
    let etcd = Etcd::start();
    let mut leader = Cluster::start(REKNIT, Some(&etcd), "");
    let standby = leader.add_standby();
    assert!(leader.status().leader && !standby.status().leader && standby.get("/readyz") == "ok\n");
    let mut job = Training::start(&standby, 3, "", TRAIN);
    leader.coordinator.signal(Signal::KILL);
    let recovered = standby.wait_for_job(|job| job.state == JobState::Running);
    assert_eq!(recovered.members.iter().map(|member| &member.name).collect::<Vec<_>>(), ["w00", "w01", "w02"]);
    job.kill(&[0]);
    job.finish();

    // That the job is complete is stored too.
    let mut standby = standby;
    let third = standby.add_standby();
    standby.coordinator.signal(Signal::TERM);
    standby.coordinator.succeed();
    third.wait_for_job(|job| job.state == JobState::Complete);
}

#[test]
fn a_leader_that_was_frozen_is_fenced_and_becomes_a_standby() {
    let etcd = Etcd::start();
    let mut leader = Cluster::start(REKNIT, Some(&etcd), "--timeout 3s");
    let standby = leader.add_standby();
    let mut job = Training::start(&standby, 3, "", TRAIN);
    leader.coordinator.signal(Signal::STOP);
    standby.wait_for_job(|job| job.state == JobState::Running);
    job.wait_for_all();

    // It wakes to find all its connections closed, and tries to store a view without those workers.
    leader.coordinator.signal(Signal::CONT);
    eventually("the old leader to stand down", || (!leader.status().leader).then_some(()));
    job.kill(&[2]);
    job.wait_for_all();
    standby.coordinator.signal(Signal::TERM);
    assert_eq!(leader.wait_for_job(|job| job.state == JobState::Running).members.len(), 2);
    job.finish();
}

#[test]
fn a_paused_coordinator_blames_nobody_for_its_own_silence() {
    let cluster = Cluster::start(REKNIT, None, "--timeout 2s");
    let job = Training::start(&cluster, 2, "", TRAIN);
    cluster.coordinator.signal(Signal::STOP);
    job.alive.iter().for_each(|worker| _ = worker.wait_for_log("cannot reach a coordinator"));
    cluster.coordinator.signal(Signal::CONT);
    job.finish();
    assert_eq!(cluster.metric("reknit_view_changes_total{cause=\"timeout\""), 0);
}

#[test]
fn steps_go_on_while_etcd_is_away() {
    let etcd = Etcd::start();
    let cluster = Cluster::start(REKNIT, Some(&etcd), "");
    let job = Training::start(&cluster, 2, "", TRAIN);
    etcd.process.signal(Signal::STOP);
    job.alive[0].wait_for_commit(|commit| commit.step == 599);
    etcd.process.signal(Signal::CONT);
    job.finish();
}

#[test]
fn workers_of_a_restarted_memory_coordinator_do_not_train_on_as_a_new_job() {
    // An address of its own, so that the port is still free for the second coordinator.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let first = Cluster::start(REKNIT, None, &format!("--listen 127.{}.{b}.{c}:0", 128 + a));
    let job = Training::start(&first, 2, "", TRAIN);
    first.coordinator.signal(Signal::KILL);
    first.coordinator.wait();
    let _second = Cluster::start(REKNIT, None, &format!("--listen {}", first.listen));
    assert!(job.alive.iter().all(|worker| worker.fail().contains("restarted without --etcd")));
}
