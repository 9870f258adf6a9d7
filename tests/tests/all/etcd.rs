//! Faults of etcd and of the coordinators on it. Partitions are in the chaos run.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, IsCa, KeyPair};
use reknit_coordinator::status::JobState;
use reknit_tests::{Cluster, Etcd, Process, eventually};
use rustix::process::Signal;
use serde_json::json;

use crate::REKNIT;
use crate::training::Training;

const TRAIN: &str = "--steps 2500 --hidden 16 --global-batch 64 --micro-batch 8 --exact";
const SHORT: &str = "--steps 300 --hidden 16 --global-batch 64 --micro-batch 8 --exact";

#[test]
fn a_standby_takes_over_from_a_dead_leader_whose_lease_never_runs_out() {
    let etcd = Etcd::start_with(|_| "--election-timeout 5000 --heartbeat-interval 100".into());
    let mut leader = Cluster::start(REKNIT, Some(&etcd), "--timeout 10m");
    let standby = leader.add_standby();
    let job = Training::start(&standby, 2, "", SHORT);
    let lease = etcd.gateway().post("lease/leases", &json!({})).unwrap()["leases"][0].clone();
    leader.coordinator.signal(Signal::KILL);
    eventually("the standby to lead", || {
        etcd.gateway().post("lease/keepalive", &lease).unwrap();
        standby.status().leader.then_some(())
    });
    assert!(etcd.gateway().post("lease/timetolive", &lease).unwrap()["TTL"] != "-1");
    job.finish();
}

#[test]
fn a_death_that_the_leader_has_missed_reaches_its_successor() {
    let etcd = Etcd::start();
    let mut leader = Cluster::start(REKNIT, Some(&etcd), "--timeout 10m");
    let standby = leader.add_standby();
    let mut job = Training::start(&standby, 3, "", SHORT);
    leader.coordinator.signal(Signal::STOP);
    job.kill(&[1]);
    eventually("the standby to lead", || standby.status().leader.then_some(()));
    leader.coordinator.signal(Signal::KILL);
    job.finish();
}

#[test]
fn workers_wait_for_the_only_coordinator_to_return_and_say_so() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::start(REKNIT, Some(&etcd), "");
    let workers = ["a", "b"].map(|name| cluster.train(name, "--start-workers 2", &format!("{SHORT} --pace 6ms")));
    workers[0].wait_for_commit(|_| true);
    cluster.coordinator.signal(Signal::KILL);
    workers.iter().for_each(|worker| _ = worker.wait_for_log("cannot reach a coordinator"));
    cluster.restart();
    assert!(workers.iter().all(|worker| worker.succeed().commits().iter().map(|commit| commit.step).eq(0..300)));
}

#[test]
fn a_restart_a_compaction_and_revoked_leases_neither_stop_a_job_nor_drop_a_worker() {
    let mut etcd = Etcd::start();
    let mut leader = Cluster::start(REKNIT, Some(&etcd), "--timeout 10m");
    let standby = leader.add_standby();
    let mut job = Training::start(&standby, 2, "", TRAIN);
    job.add();
    job.wait_for_all();

    // A joiner that comes while etcd is down waits, and the job does not.
    etcd.kill();
    job.add();
    let seen = job.alive[0].last_commit().step;
    leader.wait_for_job(|job| job.candidates.len() == 1);
    leader.coordinator.wait_for_log("cannot reach etcd");
    job.alive[0].wait_for_commit(|commit| commit.step > seen + 150);
    etcd.restart();
    job.wait_for_all();

    // The compaction is at the revision of the leader key's deletion.
    eventually("a lease to revoke", || (etcd.gateway().revoke_leases() > 0).then_some(()));
    etcd.gateway().compact();
    job.wait_for_all();
    assert!(job.alive[0].commits().is_sorted_by_key(|commit| commit.members));
    job.kill(&[1]);
    job.wait_for_all();
    let members = |cluster: &Cluster| cluster.status().jobs.first().map(|job| job.members.len());
    eventually("no ghost member", || (members(&leader).xor(members(&standby)) == Some(3)).then_some(()));
    job.finish();
}

#[test]
fn a_frozen_endpoint_is_passed_over() {
    let (frozen, etcd) = (Etcd::start(), Etcd::start());
    frozen.process.signal(Signal::STOP);
    let cluster = Cluster::start(REKNIT, None, &format!("--timeout 30s --etcd {},{}", frozen.url, etcd.url));
    let mut job = Training::start(&cluster, 2, "", SHORT);
    job.kill(&[0]);
    job.finish();
}

#[test]
fn the_record_of_a_finished_job_is_removed_after_its_retention() {
    let etcd = Etcd::start();
    let cluster = Cluster::start(REKNIT, Some(&etcd), "--retention 1s");
    let job = Training::start(&cluster, 1, "", SHORT);
    assert_eq!(etcd.gateway().keys()["count"], "3");
    job.finish();
    eventually("the record to go", || {
        (etcd.gateway().keys()["count"] == "2" && cluster.status().jobs.is_empty()).then_some(())
    });
    assert!(!cluster.get("/metrics").contains("job_name"));
}

#[test]
fn tls_with_a_client_certificate_and_a_password_whose_token_is_lost_in_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let mut etcd = Etcd::start_with(|ip| {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (key, mut own) = (KeyPair::generate().unwrap(), CertificateParams::new([ip.to_owned()]).unwrap());
        own.distinguished_name = DistinguishedName::new();
        own.distinguished_name.push(rcgen::DnType::OrganizationName, "test");
        write("ca", &authority.pem());
        write("cert", &own.signed_by(&key, &authority).unwrap().pem());
        write("key", &key.serialize_pem());
        format!(
            "--cert-file {path}/cert --key-file {path}/key --trusted-ca-file {path}/ca --client-cert-auth --bcrypt-cost 4"
        )
    });
    let root = json!({"name": "root", "user": "root", "role": "root", "password": "open sesame"});
    for route in ["user/add", "role/add", "user/grant", "enable"] {
        etcd.gateway().post(&format!("auth/{route}"), &root).expect(route);
    }
    write("right", "open sesame\r\n");
    write("wrong", "shut sesame");
    let url = etcd.secure_url.clone();
    let options = |password| {
        let tls = format!("--etcd-ca {path}/ca --etcd-cert {path}/cert --etcd-key {path}/key");
        format!("--etcd {url} {tls} --etcd-user root --etcd-password-file {path}/{password} --log debug")
    };
    let refused = |options: String| {
        Process::start(REKNIT, &format!("coordinator --listen 127.0.0.1:0 --http 127.0.0.1:0 --timeout 1s {options}"))
    };
    let (wrong, untrusted) = (refused(options("wrong")), refused(format!("--etcd {url}")));

    let cluster = Cluster::start(REKNIT, None, &format!("{} --timeout 30s", options("right")));
    let mut job = Training::start(&cluster, 2, "", TRAIN);
    etcd.kill();
    etcd.restart();
    job.kill(&[0]);
    job.finish();
    cluster.wait_for_job(|job| job.state == JobState::Complete);
    assert!(wrong.fail().contains("authentication failed") && untrusted.fail().contains("cannot reach etcd"));
    assert!(![&wrong, &cluster.coordinator].iter().any(|process| process.stderr().concat().contains("sesame")));
}
