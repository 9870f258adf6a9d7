//! Collectives while members die.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use reknit_tests::{Cluster, Process, Threads, eventually};
use reknit_worker::{Error, Group, Job, Members, Op, Tensor, TensorMut};
use rustix::process::Signal;

use super::{marked, value};
use crate::REKNIT;

const GATHERER: &str = env!("CARGO_BIN_EXE_gatherer");

fn pid(worker: &Process) -> u32 {
    let announced = |line: &String| line.strip_prefix("pid ")?.parse().ok();
    eventually("a worker to join", || worker.stdout().iter().rev().find_map(announced))
}

fn rounds(worker: &Process) -> Vec<String> {
    worker.stdout().into_iter().filter(|line| line.starts_with("round ")).collect()
}

/// Waits until `worker` has finished some more rounds.
fn goes_on(worker: &Process) {
    let before = rounds(worker).len();
    eventually("more rounds", || (rounds(worker).len() > before + 3).then_some(()));
}

#[test]
fn survivors_of_kills_during_subgroup_gathers_get_the_same_members_and_bytes() {
    for (seed, transport) in (0..).zip(["shm", "tcp"].repeat(4)) {
        let (cluster, folder, mut random) =
            (Cluster::start(REKNIT, None, ""), tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let stop = folder.path().join("stop");
        let start = |name: String, team: &str| {
            let options = format!("--start-workers 7 --transport {transport} --label team={team}");
            cluster.worker(&name, &options, &format!("{GATHERER} outside {}", stop.display()))
        };
        let mut team: Vec<_> = (0..6).map(|number| start(format!("w{number}"), "a")).collect();
        let outsider = start("w3x".into(), "b");

        goes_on(&team[0]);
        outsider.signal_child(pid(&outsider), Signal::KILL);
        cluster.wait_for_job(|job| job.members.len() == 6);
        goes_on(&team[0]);
        assert_eq!(cluster.metric("reknit_collective_retries_total"), 0, "a death outside the subgroup disturbed it");

        let mut victims = Vec::new();
        for at_once in [1, 2, 1] {
            thread::sleep(Duration::from_micros(random.u64(..5000)));
            for _ in 0..at_once {
                let victim = team.remove(random.usize(..team.len()));
                victim.signal_child(pid(&victim), Signal::KILL);
                victims.push(victim);
            }
            cluster.wait_for_job(|job| job.members.len() == team.len());
            goes_on(&team[0]);
        }
        fs::write(stop, "").unwrap();
        let history = rounds(team[0].succeed());
        assert_eq!(rounds(team[1].succeed()), history);
        assert_eq!(history.last().unwrap().matches('w').count(), 2);
        assert!(cluster.metric("reknit_collective_retries_total") >= 3);
        // What a victim was given before it died is part of the same history.
        assert!(victims.iter().all(|victim| !victim.wait().success() && history.starts_with(&rounds(victim))));
    }
}

/// The files that a process has open or mapped.
fn files_of(pid: u32) -> Vec<String> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let open =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().filter_map(|fd| fs::read_link(fd.path()).ok());
    let path_and_inode = |line: &str| Some(format!("{} {}", &line[line.find('/')?..], line.split(' ').nth(4)?));
    let mapped: BTreeSet<_> = maps.lines().filter_map(path_and_inode).collect();
    mapped.into_iter().chain(open.map(|path| path.display().to_string())).collect()
}

#[test]
fn shared_memory_needs_no_dev_shm_and_fifty_kills_leave_nothing_behind() {
    let arguments = "bench --collectives all_reduce -b 256M -e 256M --iters 1 -w 1 --transport shm --json";
    assert!(Process::start(REKNIT, arguments).succeed().stdout()[0].ends_with("\"wrong\":0}"));

    let (cluster, folder) = (Cluster::start(REKNIT, None, ""), tempfile::tempdir().unwrap());
    let command = format!("{GATHERER} steps {}", folder.path().join("stop").display());
    let start = |name: &str| cluster.worker(name, "--transport shm --label team=a", &command);
    let survivor = start("survivor");
    let files = || files_of(pid(&survivor));
    let count = |files: &[String], kind: &str| files.iter().filter(|file| file.starts_with(kind)).count();
    let mut sockets = BTreeSet::new();
    for _ in 0..50 {
        goes_on(&survivor);
        let victim = start("victim");
        goes_on(&victim);
        let during = files();
        // One segment, and the supervisor's lifeline.
        assert_eq!((count(&during, "/dev/shm"), count(&during, "/memfd:reknit")), (0, 2), "{during:?}");
        victim.signal_child(pid(&victim), Signal::KILL);
        victim.wait();
        let after =
            eventually("the segment to go", || Some(files()).filter(|files| count(files, "/memfd:reknit") == 1));
        sockets.insert(count(&after, "socket:"));
    }
    assert!(sockets.last().unwrap() - sockets.first().unwrap() <= 2, "sockets pile up: {sockets:?}");
}

/// Runs `program` on r0, r2 and r3, after r1 has left. Their view still has it.
fn without_r1(program: impl Fn(usize, &Group) + Sync) {
    let threads = Threads::default();
    let worker = |rank: usize| {
        let job = Job::join_with(threads.config(rank, 4)).unwrap();
        job.world().barrier().unwrap();
        if rank != 1 {
            program(rank, job.world());
            value(job.world().barrier());
        }
    };
    thread::scope(|scope| (0..4).for_each(|rank| drop(scope.spawn(move || worker(rank)))));
}

#[test]
fn lists_by_rank_keep_their_slots_when_a_member_is_lost() {
    without_r1(|rank, world| {
        let chunks: Vec<_> = (0..4).map(|slot| Tensor::from(vec![(10 * slot + rank) as i32; slot])).collect();
        let sum = world.reduce_scatter(&chunks, Op::Sum).unwrap().unwrap();
        assert_eq!(
            (sum.members(), &sum.value),
            (vec!["r0", "r2", "r3"], &Tensor::from(vec![30 * rank as i32 + 5; rank]))
        );
        assert_eq!(world.members(), ["r0", "r2", "r3"]);
    });
    without_r1(|rank, world| {
        let mut slots = [[-1.0_f32]; 4];
        let mut outputs = slots.each_mut().map(|slot| TensorMut::from(&mut slot[..]));
        value(world.all_gather_into(&marked(rank, &[1]), &mut outputs));
        assert_eq!(slots, [[0.0], [-1.0], [2e6], [3e6]]);
    });
    without_r1(|rank, world| {
        let parts: Vec<_> = (0..4).map(|to| marked(rank, &[to])).collect();
        assert_eq!(value(world.all_to_all(&parts)), [0, 2, 3].map(|from| marked(from, &[rank])));
    });
    without_r1(|rank, world| {
        let shapes: Vec<_> = (0..4).map(|rank| vec![rank]).collect();
        assert_eq!(
            value(world.all_gather_given(&marked(rank, &[rank]), &shapes)),
            [0, 2, 3].map(|from| marked(from, &[from]))
        );
    });
}

#[test]
fn ranks_mean_the_workers_that_they_meant_at_the_call() {
    without_r1(|rank, world| {
        // The barrier drops r1 before the broadcast has its turn; rank 2 still means r2. The gate holds it back.
        let (open, gate) = std::sync::mpsc::channel();
        let first = world.start(move |world| gate.recv().map_or(Ok(None), |()| world.barrier()));
        let second = world.start(move |world| world.broadcast(&marked(rank, &[1]), 2));
        open.send(()).unwrap();
        assert_eq!((first.wait().unwrap().unwrap().members().len(), value(second.wait())), (3, marked(2, &[1])));
    });
}

#[test]
fn ranks_do_not_depend_on_how_far_work_in_the_background_has_come() {
    without_r1(|rank, world| {
        let first = world.start(|world| world.barrier());
        if rank == 3 {
            eventually("the retry", || first.is_done().then_some(()));
        }
        let second = world.start(move |world| world.broadcast(&marked(rank, &[1]), 2));
        assert_eq!((world.size(), value(second.wait()), world.size()), (4, marked(2, &[1]), 3));
        value(first.wait());
    });
}

#[test]
fn a_lost_source_or_peer_is_named_and_outputs_stay_untouched() {
    without_r1(|rank, world| {
        let is_lost =
            |error: Error| matches!(error, Error::MemberLost(text) if text.contains("needs r1, which is lost"));
        assert!(is_lost(world.recv(1).unwrap_err()) && is_lost(world.recv(1).unwrap_err()));
        assert!(is_lost(world.send(&marked(rank, &[1]), 1).unwrap_err()));
        let mut out = [7];
        assert!(is_lost(world.broadcast_in_place(&mut TensorMut::from(&mut out[..]), 1).unwrap_err()));
        assert_eq!(out, [7]);
    });
}

#[test]
fn subgroups_share_the_links_and_a_dropped_one_leaves_no_thread() {
    thread_local!(static HELD: std::cell::RefCell<Option<std::sync::mpsc::Sender<()>>> = const { std::cell::RefCell::new(None) });
    Threads::default().run(2, |rank, job| {
        value(job.world().barrier());
        let group = job.group("new", Members::All).unwrap();
        assert!(group.transport_to(1 - rank).is_some(), "it has a link before its first call");
        // The sender lives as long as the group's thread does.
        let (sender, receiver) = std::sync::mpsc::channel();
        let work = |group: &Group| {
            HELD.set(Some(sender));
            group.barrier()
        };
        value(group.start(work).wait());
        assert_eq!(receiver.try_recv(), Err(std::sync::mpsc::TryRecvError::Empty));
        drop(group);
        assert_eq!(receiver.recv_timeout(reknit_tests::PATIENCE), Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
        value(job.world().barrier());
    });
}
