//! Each mistake gets one clear message, and does no harm to a running job.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use reknit_tests::{Cluster, Process, TEXT};
use rustix::net::{AddressFamily, SocketType};

use crate::REKNIT;
use crate::training::Training;

const TRAIN: &str = "--steps 1500 --hidden 16 --global-batch 64 --exact";

#[track_caller]
fn refused(arguments: &str, expected: &str) {
    let message = Process::start(REKNIT, arguments).fail();
    assert!(message.contains(expected), "{arguments}: {message}");
}

/// A loopback port that is taken for as long as the socket lives, and on which nothing listens.
fn dead_port() -> (std::os::fd::OwnedFd, String) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let address = std::net::SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
    (socket, address.to_string())
}

#[test]
fn bad_files() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    std::fs::write(format!("{folder}/empty"), "").unwrap();
    for command in ["train --steps 10", "demo"] {
        refused(&format!("{command} --data {folder}/missing"), "missing: No such file");
        refused(&format!("{command} --data {folder}/empty"), "empty is empty");
        refused(&format!("{command} --data {folder}"), "Is a directory");
    }
    refused(&format!("train --steps 1 --data {TEXT} --output {folder}/no/weights"), "cannot write");
    refused(
        &format!("run -n 4 --restarts 3 -- reknit train --steps 1 --data {folder}/missing"),
        "missing: No such file",
    );
    refused("run -n 4 -- reknit train --steps 1 --dtaa x", "unexpected argument '--dtaa'");
    refused("run -n 2 -- /no/such/program", "cannot run \"/no/such/program\": No such file");
}

#[test]
fn bad_flags() {
    refused("train --data x --steps 0", "invalid value '0' for '--steps <N>'");
    refused("train --data x --steps 1 --micro-bach 3", "unexpected argument '--micro-bach'");
    refused("run -n 0 -- true", "invalid value '0'");
    refused("run -n 2 --min-workers 3 -- true", "--min-workers 3 is more than");
    refused("run -n 1 --timeout 5 -- true", "such as 500ms, 5s or 10m");
    refused("run -n 1 --transport pigeon -- true", "expected auto, shm or tcp");
    refused("demo --workers 1", "from 2 to 64");
    refused("coordinator --listen nonsense --http 127.0.0.1:0", "cannot listen on nonsense");
    refused("worker --coordinator localhost -- true", "is not HOST:PORT");
    refused("worker --coordinator 127.0.0.1:1 --label zone -- true", "expected KEY=VALUE");
    refused("worker --coordinator 127.0.0.1:1 --start-workers 1 --min-workers 2 -- true", "is below --min-workers");
    refused("worker --coordinator 127.0.0.1:1 --device gpu -- true", "expected auto, cpu, cuda or cuda:N");
}

#[test]
fn bad_variables() {
    let train = || Process::command(REKNIT, &format!("train --data {TEXT} --steps 1"));
    assert!(Process::spawn(train().env("REKNIT_MIN_WORKERS", "two")).fail().contains("REKNIT_MIN_WORKERS=\"two\""));
    assert!(Process::spawn(train().env("WORLD_SIZE", "4")).fail().contains("each process would train alone"));
}

#[test]
fn a_port_in_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    refused(
        &format!("coordinator --listen {taken} --http 127.0.0.1:0"),
        &format!("cannot listen on {taken}: Address already in use"),
    );
    refused(&format!("coordinator --listen 127.0.0.1:0 --http {taken}"), "choose another address with --http");
}

#[test]
fn an_unreachable_coordinator_or_etcd() {
    let (_socket, dead) = dead_port();
    let train = format!("--connect-timeout 1s -- reknit train --data {TEXT} --steps 1");
    refused(
        &format!("worker --coordinator {dead} {train}"),
        &format!("cannot reach a coordinator at {dead}: Connection refused"),
    );
    refused(&format!("status --http {dead}"), "Connection refused");
    refused(&format!("forget job --coordinator {dead}"), "Connection refused");
    let coordinator = format!("coordinator --listen 127.0.0.1:0 --http 127.0.0.1:0 --timeout 1s --etcd http://{dead}");
    refused(&coordinator, &format!("cannot reach etcd at http://{dead}: Connection refused"));

    let cluster = Cluster::start(REKNIT, None, "");
    refused(&format!("worker --coordinator {} {train}", cluster.http), "does not speak Reknit's protocol");
    let both = format!("worker --coordinator {0},{0} {train}", cluster.http);
    refused(&both, "cannot use the coordinator at");
    refused(&format!("status --http {}", cluster.listen), "cannot get a coordinator's status");
}

#[test]
fn a_worker_that_starts_before_its_coordinator_keeps_trying_and_says_so() {
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let address = format!("127.{}.{b}.{c}:19999", 128 + a);
    let worker = Process::start(
        REKNIT,
        &format!("worker --coordinator {address} -- reknit train --data {TEXT} --steps 3 --json"),
    );
    worker.wait_for_log("trying for up to 60s");
    let _cluster = Cluster::start(REKNIT, None, &format!("--listen {address}"));
    assert_eq!(worker.succeed().commits().len(), 3);
}

#[test]
fn workers_that_do_not_fit_and_strangers_leave_the_job_unharmed() {
    let cluster = Cluster::start(REKNIT, None, "--timeout 2s");
    let job = Training::start(&cluster, 2, "", TRAIN);
    let twin = job.start_as("w00", TRAIN);
    let misfit = |train: &str| job.start_as("misfit", train).fail();
    assert!(misfit(&format!("{TRAIN} --seed 1")).contains("its seed is 1 and the job's is 0"));
    assert!(
        misfit(&TRAIN.replace("16", "17"))
            .contains("its model is a byte-level model of 11985 weights and the job's is")
    );
    assert!(misfit(&TRAIN.replace("--exact", "")).contains("its exact mode is false"));
    let other_data = format!("reknit train --data {} {TRAIN}", TEXT.replace("LICENSE", "Cargo.toml"));
    assert!(cluster.worker("misfit", "", &other_data).fail().contains("its data digest is"));

    for garbage in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], &[&b"RKNT\x05\0\x05\0"[..], &[0; 33], &[255; 4]].concat(), b"RKNT\x09\0\x09\0"]
    {
        let mut stranger = TcpStream::connect(&cluster.listen).unwrap();
        stranger.write_all(garbage).unwrap();
        let mut answer = Vec::new();
        let _ = stranger.read_to_end(&mut answer);
        assert!(answer.len() <= 41, "a stranger gets the opening and no more");
    }
    refused(&format!("forget default --coordinator {}", cluster.listen), "still has workers");
    assert!(twin.fail().contains("already has a live worker named \"w00\""));
    assert_eq!((cluster.status().jobs[0].view, cluster.metric("reknit_aborts_total")), (1, 0));
    job.finish();
}

#[test]
fn a_peer_of_an_earlier_version_is_refused_and_both_versions_are_named() {
    for version in [1, 3] {
        let opening = [&b"RKNT"[..], &[version, 0, version, 0], &[0; 33]].concat();
        let expected = format!("versions {version} to {version}, and this one 5 to 5");
        // The earlier side names both versions too, so it must be sent this side's before the link closes.
        let exchange_openings = |mut link: TcpStream| {
            let mut heard = [0; 41];
            link.write_all(&opening).unwrap();
            link.read_exact(&mut heard).unwrap();
            assert_eq!(heard[..8], *b"RKNT\x05\0\x05\0");
        };

        let earlier_coordinator = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = earlier_coordinator.local_addr().unwrap();
        let mut command = Process::command(REKNIT, &format!("train --steps 1 --data {TEXT}"));
        let worker = Process::spawn(command.env("REKNIT_COORDINATOR", address.to_string()));
        exchange_openings(earlier_coordinator.accept().unwrap().0);
        assert!(worker.fail().contains(&expected));

        let cluster = Cluster::start(REKNIT, None, "");
        exchange_openings(TcpStream::connect(&cluster.listen).unwrap());
        cluster.coordinator.wait_for_log(&expected);
    }
}

#[test]
fn a_founder_that_differs_is_refused_and_the_majority_goes_on() {
    let cluster = Cluster::start(REKNIT, None, "");
    let start = |name, seed| cluster.train(name, "--start-workers 3", &format!("--steps 20 --seed {seed}"));
    let workers = [start("a", 1), start("b", 2), start("c", 2)];
    assert!(workers[0].fail().contains("its seed is 1 and the job's is 2"));
    assert!(workers[1..].iter().all(|worker| worker.succeed().commits().len() == 20));
}

#[test]
fn a_joiner_that_cannot_reach_the_others_is_dropped() {
    let cluster = Cluster::start(REKNIT, None, "");
    let job = Training::start(&cluster, 2, "--transport tcp", TRAIN);
    let cut_off = cluster.train("cut-off", "--transport shm", TRAIN);
    assert!(cut_off.fail().contains("no transport in common"));
    job.finish();
}

#[test]
fn a_spare_that_does_not_fit_is_refused_before_it_is_needed() {
    let cluster = Cluster::start(REKNIT, None, "");
    let job = Training::start(&cluster, 1, "--max-workers 1", TRAIN);
    assert!(job.start_as("spare", &format!("{TRAIN} --seed 7")).fail().contains("its seed is 7"));
    job.finish();
}
