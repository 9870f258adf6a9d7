//! The faults. Each one is made, lasts until the job has shown that it goes on, and is mended.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;

use super::world::{WORKERS, World, gateway};

pub struct Fault {
    pub name: &'static str,
    /// How often it is drawn.
    pub weight: usize,
    pub inflict: fn(&mut World, &mut Rng),
}

/// How long a fault of etcd lasts. It is longer than the leader's lease.
const OUTAGE: Duration = Duration::from_millis(2500);

pub const KILL_LEADER: &str = "the leader is killed";
pub const FREEZE_LEADER: &str = "the leader freezes";

pub const TOTAL_LOSS: Fault =
    Fault { name: "all workers are killed", weight: 0, inflict: |world, _| kill(world, &[0, 1, 2, 3]) };

/// None of these kills the first worker, so that a leak would show in it.
pub const FAULTS: [Fault; 17] = [
    Fault { name: "a worker is killed", weight: 30, inflict: |world, random| kill(world, &[random.usize(1..WORKERS)]) },
    Fault { name: "three workers are killed", weight: 6, inflict: |world, _| kill(world, &[1, 2, 3]) },
    Fault { name: "a worker is drained", weight: 12, inflict: drain },
    Fault { name: "a worker freezes", weight: 5, inflict: freeze_worker },
    Fault { name: "a worker is cut off", weight: 3, inflict: |world, random| cut_worker(world, random, world.hosts()) },
    Fault {
        name: "a worker is cut off from the other workers",
        weight: 2,
        inflict: |world, random| cut_worker(world, random, world.workers.iter().map(|node| node.host).collect()),
    },
    Fault { name: "two workers cannot reach each other", weight: 2, inflict: cut_pair },
    Fault { name: KILL_LEADER, weight: 14, inflict: |world, _| kill_leader(world) },
    Fault { name: FREEZE_LEADER, weight: 3, inflict: |world, _| freeze_leader(world) },
    Fault { name: "the leader is cut off", weight: 3, inflict: |world, _| cut_leader(world, world.hosts()) },
    Fault {
        name: "the leader is cut off from the workers",
        weight: 3,
        inflict: |world, _| cut_leader(world, world.workers.iter().map(|node| node.host).collect()),
    },
    Fault { name: "the leader is cut off from etcd, and a worker is killed", weight: 2, inflict: cut_leader_from_etcd },
    Fault { name: "an etcd member is killed", weight: 3, inflict: kill_member },
    Fault { name: "an etcd member freezes", weight: 1, inflict: |world, random| freeze_members(world, random, 1) },
    Fault { name: "etcd loses its quorum", weight: 1, inflict: |world, random| freeze_members(world, random, 2) },
    Fault {
        name: "etcd is compacted",
        weight: 4,
        inflict: |world, random| gateway(&world.etcd[random.usize(..3)]).compact(),
    },
    Fault {
        name: "etcd's leases are revoked",
        weight: 6,
        inflict: |world, random| _ = gateway(&world.etcd[random.usize(..3)]).revoke_leases(),
    },
];

fn kill(world: &mut World, victims: &[usize]) {
    let programs: Vec<_> =
        victims.iter().map(|&victim| (&world.workers[victim], world.workers[victim].program())).collect();
    programs.into_iter().for_each(|(worker, program)| worker.signal(program, Signal::KILL));
    if victims.len() < WORKERS {
        world.wait_for_commits(Some(WORKERS - victims.len()));
    }
    victims.iter().for_each(|&victim| world.restart_worker(victim));
}

fn drain(world: &mut World, random: &mut Rng) {
    let victim = random.usize(1..WORKERS);
    world.drain(victim);
    world.restart_worker(victim);
}

fn freeze_worker(world: &mut World, random: &mut Rng) {
    let victim = &world.workers[random.usize(..WORKERS)];
    victim.signal(victim.program(), Signal::STOP);
    world.wait_for_commits(Some(WORKERS - 1));
    victim.signal(victim.program(), Signal::CONT);
}

fn cut_worker(world: &World, random: &mut Rng, from: Vec<super::network::Host>) {
    let victim = world.workers[random.usize(..WORKERS)].host;
    victim.cut(&from, true);
    world.wait_for_commits(Some(WORKERS - 1));
    victim.cut(&from, false);
}

fn cut_pair(world: &mut World, random: &mut Rng) {
    let first = random.usize(..WORKERS);
    let [a, b] = [first, (first + random.usize(1..WORKERS)) % WORKERS].map(|worker| world.workers[worker].host);
    a.cut(&[b], true);
    world.wait_for_commits(Some(WORKERS - 1));
    a.cut(&[b], false);
}

fn kill_leader(world: &mut World) {
    let leader = world.leader();
    world.coordinators[leader].process.signal(Signal::KILL);
    world.wait_for_commits(None);
    world.coordinators[leader].restart();
}

fn freeze_leader(world: &World) {
    let leader = &world.coordinators[world.leader()].process;
    leader.signal(Signal::STOP);
    world.wait_for_commits(None);
    leader.signal(Signal::CONT);
}

fn cut_leader(world: &World, from: Vec<super::network::Host>) {
    let leader = world.coordinators[world.leader()].host;
    leader.cut(&from, true);
    world.wait_for_commits(None);
    leader.cut(&from, false);
}

fn cut_leader_from_etcd(world: &mut World, random: &mut Rng) {
    let (leader, members): (_, Vec<_>) =
        (world.coordinators[world.leader()].host, world.etcd.iter().map(|node| node.host).collect());
    leader.cut(&members, true);
    kill(world, &[random.usize(1..WORKERS)]);
    leader.cut(&members, false);
}

fn kill_member(world: &mut World, random: &mut Rng) {
    let victim = random.usize(..3);
    world.etcd[victim].process.signal(Signal::KILL);
    world.wait_for_commits(None);
    world.etcd[victim].restart();
}

fn freeze_members(world: &mut World, random: &mut Rng, count: usize) {
    let first = random.usize(..3);
    let victims = || (first..first + count).map(|member| &world.etcd[member % 3].process);
    victims().for_each(|victim| victim.signal(Signal::STOP));
    std::thread::sleep(OUTAGE);
    world.wait_for_commits(None);
    victims().for_each(|victim| victim.signal(Signal::CONT));
}
