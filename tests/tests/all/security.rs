//! Tokens, TLS, listeners beyond loopback, and limits.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reknit_collectives::{Call, LinkRules, Mesh, Tag, Team, Transport};
use reknit_protocol::{Channel, Decoder, Hello, Intent, Purpose, Security, ToCoordinator, ToWorker, Token, encode};
use reknit_tests::{Cluster, Process, TEXT, Threads, meshes, on_each, patient};
use reknit_worker::{Members, Op, Tensor};
use tempfile::TempDir;

use crate::REKNIT;
use crate::training::Training;

const TRAIN: &str = "--steps 700 --hidden 64 --global-batch 64 --micro-batch 8 --exact";
const SECRET: &str = "correct horse battery staple";

/// The option for a token file with `text`.
fn token(folder: &TempDir, name: &str, text: &str) -> String {
    std::fs::write(folder.path().join(name), text).unwrap();
    format!("--token-file {}", folder.path().join(name).display())
}

/// A proxy in front of `target`, and all bytes that have passed it.
fn tap(target: String) -> (std::net::SocketAddr, Arc<Mutex<Vec<u8>>>) {
    let (listener, seen) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let (address, log) = (listener.local_addr().unwrap(), seen.clone());
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { continue };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let (log, mut buffer) = (log.clone(), [0; 1 << 16]);
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    while let Ok(read @ 1..) = from.read(&mut buffer) {
                        log.lock().extend(&buffer[..read]);
                        let _ = to.write_all(&buffer[..read]);
                    }
                    to.shutdown(std::net::Shutdown::Both)
                });
            }
        }
    });
    (address, seen)
}

fn shows(seen: &Mutex<Vec<u8>>, text: &str) -> bool {
    seen.lock().windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn a_job_with_a_token_keeps_others_out_and_never_shows_it() {
    for (tls, transport) in [("", "shm"), ("--tls", "tcp")] {
        let folder = TempDir::new().unwrap();
        let mut cluster = Cluster::start(REKNIT, None, &format!("{} {tls} --log debug", token(&folder, "a", SECRET)));
        let (address, seen) = tap(cluster.listen.clone());
        cluster.addresses = address.to_string();
        let (right, wrong) = (token(&folder, "b", &format!("\u{feff} {SECRET}\r\n")), token(&folder, "c", "guess"));
        let mut job =
            Training::start(&cluster, 3, &format!("{right} --transport {transport} --label note=visible"), TRAIN);
        for (token, message) in [("", "needs a token"), (&wrong[..], "has another token")] {
            assert!(cluster.train("stranger", token, TRAIN).fail().contains(message));
            for command in ["drain w00", "forget default"] {
                let refused = Process::start(REKNIT, &format!("{command} --coordinator {address} {token}"));
                assert!(refused.fail().contains(message));
            }
        }
        assert_eq!(cluster.status().jobs[0].view, 1);
        job.kill(&[1]);
        job.add();
        job.wait_for_all();
        let told = [cluster.get("/api/v1/status"), cluster.get("/metrics"), job.alive[0].stderr().concat()].concat();
        job.finish();
        assert!(!(told + &cluster.coordinator.stderr().concat()).contains(SECRET));
        assert_eq!((shows(&seen, SECRET), shows(&seen, "visible")), (false, tls.is_empty()));
    }
}

fn secure(mesh: &Mesh, token: &str, tls: bool) {
    let security = Security { token: Token::new(token.as_bytes()), tls, insecure: false };
    mesh.set_rules(LinkRules { security, timeout: Duration::from_secs(60) });
}

#[test]
fn links_between_workers_need_the_token_on_both_transports() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let pair = meshes(&[transport; 2], |_| {});
        secure(&pair[0].0, SECRET, false);
        let ((intruder, team), outcomes) =
            (&pair[1], [("", Some("needs a token")), ("guess", Some("another token")), (SECRET, None)]);
        for (token, message) in outcomes {
            secure(intruder, token, false);
            let failures = intruder.probe(&team.members()[1].profile.endpoint, &team.members()[..1]).unwrap();
            assert!(message.map_or(failures.is_empty(), |message| failures[0].1.contains(message)), "{failures:?}");
        }
    }
}

#[test]
fn tensors_are_encrypted_under_tls_and_idle_connections_do_not_keep_a_peer_out() {
    for tls in [false, true] {
        let taps = Mutex::new(Vec::new());
        let pair = meshes(&[Transport::Tcp; 2], |endpoint| {
            let (address, seen) = tap(endpoint.tcp.unwrap().to_string());
            taps.lock().push((endpoint.tcp.replace(address).unwrap(), seen));
        });
        pair.iter().for_each(|(mesh, team)| secure(mesh, SECRET, tls && team.rank() == 0));
        let (direct, seen) = taps.lock().remove(0);
        let idle: Vec<_> = (0..300).map(|_| TcpStream::connect(direct).unwrap()).collect();
        assert!((&idle[0]).read_to_end(&mut Vec::new()).is_ok_and(|read| read <= 41));
        let share = |mesh: &Mesh, team: &Team| {
            Call::new(mesh, team, Tag::default(), &patient)
                .share("note", Ok("private weights ".repeat(50_000)))
                .unwrap()
        };
        assert!(on_each(&pair, share).concat().iter().all(|note| *note == "private weights ".repeat(50_000)));
        assert_eq!(shows(&seen, "private weights"), !tls);
    }
}

#[test]
fn a_listener_beyond_loopback_needs_a_token_or_consent() {
    let folder = TempDir::new().unwrap();
    let refused = |arguments: String, message: &str| {
        assert!(Process::start(REKNIT, &arguments).fail().contains(message), "{arguments}")
    };
    let loopback = "--listen 127.0.0.1:0 --http 127.0.0.1:0";
    refused("coordinator --listen 0.0.0.0:0 --http 127.0.0.1:0".into(), "--listen 0.0.0.0 is not loopback");
    refused("coordinator --listen 127.0.0.1:0 --http [::]:0".into(), "--http :: is not loopback");
    refused("run -n 1 --listen 0.0.0.0:0 -- true".into(), "give --token-file, or --insecure");
    refused(format!("coordinator {loopback} --tls"), "--tls needs --token-file");
    refused(format!("coordinator {loopback} {}", token(&folder, "blank", " \n")), "is empty");
    refused(format!("coordinator {loopback} --token-file /no/such/file"), "cannot read the token file");
    let cluster = Cluster::start(REKNIT, None, "");
    assert!(cluster.train("w", "--advertise 192.0.2.1", TRAIN).fail().contains("is not loopback"));

    // In a network of their own, which nothing else can reach.
    for consent in ["--insecure".into(), token(&folder, "token", SECRET)] {
        let script = format!(
            "PATH=$PATH:/usr/sbin; ip link set lo up && {REKNIT} run -n 2 --listen 0.0.0.0:0 {consent} -- reknit train --data {TEXT} --steps 3"
        );
        Process::spawn(Process::command("unshare", "--user --map-root-user --net sh -c").arg(script)).succeed();
    }
}

/// Says `messages` to a coordinator, and returns the connection with its first answer.
fn say(address: &str, messages: &[ToCoordinator]) -> (TcpStream, ToWorker) {
    let (mut socket, mut channel) =
        (TcpStream::connect(address).unwrap(), Channel::dial(Purpose::Control, &Security::default()));
    messages.iter().for_each(|message| encode(message, &mut channel.outgoing));
    socket.write_all(&channel.outgoing).unwrap();
    let (mut decoder, mut buffer) = (Decoder::new(1 << 20), [0; 256]);
    loop {
        let read = socket.read(&mut buffer).unwrap();
        assert!(read > 0, "the coordinator hung up");
        channel.receive(&buffer[..read], |plain| decoder.push(plain)).unwrap();
        if let Some(answer) = decoder.pop().unwrap() {
            return (socket, answer);
        }
    }
}

#[test]
fn idle_and_deaf_clients_and_too_many_jobs_do_not_stall_another_job() {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )
    .unwrap();
    let cluster = Cluster::start(REKNIT, None, "--timeout 10m");
    let mut job = Training::start(&cluster, 2, "", "--steps 2000 --hidden 16 --global-batch 64 --exact");
    let arrive = |job: &str| {
        let id = reknit_protocol::WorkerId { name: "idle".into(), incarnation: Default::default() };
        let profile = Arc::new(reknit_protocol::Profile {
            id,
            labels: Default::default(),
            endpoint: Default::default(),
            replica: None,
        });
        let (policy, memory, draining, checkpoints) = Default::default();
        let report = reknit_protocol::Report {
            profile,
            policy,
            memory,
            draining,
            checkpoints,
            first_state: None,
            keeping: Default::default(),
            offered: None,
        };
        say(&cluster.listen, &[ToCoordinator::Hello(Hello::new(job, Intent::Work)), ToCoordinator::Report(report)])
    };
    let mut others: Vec<_> = (1..1024).map(|number| arrive(&format!("job {number}")).0).collect();
    assert!(format!("{:?}", arrive("one more").1).contains("limit of 1024 jobs"));

    // This one asks for answers and reads none.
    let mut flood = Vec::new();
    (0..300_000).for_each(|_| encode(&ToCoordinator::Heartbeat, &mut flood));
    others[0].write_all(&flood).unwrap();
    others[1].write_all(&u32::MAX.to_le_bytes()).unwrap();
    let _ = others[1].read_to_end(&mut Vec::new());
    let idle: Vec<_> = (0..200).map(|_| TcpStream::connect(&cluster.listen).unwrap()).collect();
    job.add();
    job.wait_for_all();
    assert!((&idle[0]).read_to_end(&mut Vec::new()).is_ok(), "one that says nothing is closed");
    job.finish();
    assert_eq!(cluster.metric("reknit_aborts_total{job_name=\"default\"}"), 0);
}

#[test]
fn a_worker_has_a_limit_on_its_groups_that_dropping_one_lifts() {
    Threads::default().run(1, |_, job| {
        let mut groups: Vec<_> =
            (0..).map_while(|number| job.group(&format!("g{number}"), Members::All).ok()).collect();
        assert_eq!(groups.len(), 16_383);
        groups.pop();
        assert!(job.group("again", Members::All).unwrap().all_reduce(&Tensor::from(vec![1_u8]), Op::Sum).is_ok());
    });
}
