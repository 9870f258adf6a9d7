//! `reknit worker -n`, and replicas of the built-in job, all of whose ranks hold the whole model.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use reknit_jobs::train::Committed;
use reknit_tests::{Cluster, Etcd, Process, TEXT, eventually};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::REKNIT;

const TRAIN: &str = "--hidden 8 --global-batch 16 --micro-batch 2 --exact";

fn train(steps: u64) -> String {
    format!("train --data {TEXT} --json {TRAIN} --steps {steps}")
}

#[test]
fn one_supervisor_restarts_each_of_its_workers_by_itself() {
    let cluster = Cluster::start(REKNIT, None, "");
    let machine = cluster.train("a", "-n 3 --restarts 1", &format!("{TRAIN} --steps 1000000 --pace 5ms"));
    let before = ["a-0", "a-1", "a-2"].map(|name| machine.wait_for_commit(|commit| commit.worker == name).pid);
    machine.signal_child(before[1], Signal::KILL);
    let back = machine.wait_for_commit(|commit| commit.worker == "a-1" && commit.pid != before[1]);
    for pid in [before[0], before[2]] {
        machine.wait_for_commit(|commit| commit.step > back.step && commit.pid == pid);
    }
    machine.signal(Signal::TERM);
    machine.succeed();
}

#[test]
fn run_forms_replicas_that_give_the_bits_of_one_worker() {
    let run = Process::start(REKNIT, &format!("run -n 6 --replica-size 3 -- reknit {}", train(30)));
    let alone = Process::start(REKNIT, &train(30));
    assert_eq!(run.succeed().last_commit().digest, alone.succeed().last_commit().digest);
    assert_eq!(run.commits().len(), 6 * 30);
}

#[test]
fn a_size_that_does_not_divide_is_refused_before_anything_starts() {
    for command in ["run", "worker --coordinator 127.0.0.1:1"] {
        let process = Process::start(REKNIT, &format!("{command} -n 6 --replica-size 4 -- echo started"));
        assert!(process.fail().contains("--replica-size 4 does not divide -n 6"));
        assert!(process.stdout().is_empty());
    }
}

#[test]
fn limits_that_no_whole_replicas_can_meet_are_refused() {
    let options = "-n 8 --replica-size 4 --min-workers 6 --max-workers 7";
    let process = Process::start(REKNIT, &format!("worker --coordinator 127.0.0.1:1 {options} -- echo started"));
    assert!(process.fail().contains("no number of replicas of 4 lies between --min-workers 6 and --max-workers 7"));
}

/// Three machines with a replica of two each, and two coordinators.
struct World {
    coordinators: [Cluster; 2],
    machines: Vec<Process>,
    options: String,
    digests: BTreeMap<u64, String>,
    _kept: (Etcd, TempDir),
}

impl World {
    fn new(sharding: &str) -> World {
        let (etcd, folder) = (Etcd::start(), TempDir::new().unwrap());
        let saved = folder.path().display();
        let options = format!("{TRAIN} --steps 100000 --pace 5ms --checkpoint-dir {saved} {sharding}");
        let mut first = Cluster::start(REKNIT, Some(&etcd), "--timeout 2s");
        let coordinators = [first.add_standby(), first];
        let (machines, digests) = Default::default();
        let mut world = World { coordinators, machines, options, digests, _kept: (etcd, folder) };
        world.machines = (0..3).map(|machine| world.start(machine)).collect();
        world
    }

    fn start(&self, machine: usize) -> Process {
        self.coordinators[0].train(&format!("m{machine}"), "-n 2 --replica-size 2", &self.options)
    }

    fn note(&mut self, commits: Vec<Committed>) {
        for Committed { step, digest, worker, members, .. } in commits {
            assert!(members % 2 == 0, "{worker} has committed step {step} with half a replica");
            assert_eq!(*self.digests.entry(step).or_insert(digest.clone()), digest, "{worker} has another step {step}");
        }
    }

    /// Starts a machine again once it has ended.
    fn replace(&mut self, machine: usize) {
        self.machines[machine].wait();
        let new = self.start(machine);
        let old = std::mem::replace(&mut self.machines[machine], new);
        self.note(old.commits());
    }

    fn signal_rank(&self, machine: usize, rank: usize, signal: Signal) {
        let own = self.machines[machine].commits().into_iter().rfind(|one| one.worker.ends_with(&format!("-{rank}")));
        self.machines[machine].signal_child(own.unwrap().pid, signal);
    }

    /// The supervisor starts that replica again, without `--restarts`.
    fn freeze(&self, machine: usize, rank: usize) {
        let before = BTreeSet::from_iter(self.machines[machine].commits().into_iter().map(|one| one.pid));
        self.signal_rank(machine, rank, Signal::STOP);
        self.machines[machine].wait_for_commit(|one| !before.contains(&one.pid));
    }

    fn replace_leader(&mut self) {
        let leader = eventually("a leader", || self.coordinators.iter().position(|one| one.status().leader));
        self.coordinators[leader].coordinator.signal(Signal::KILL);
        self.coordinators[leader].coordinator.wait();
        self.coordinators[leader].restart();
    }

    /// Waits until all six workers have committed steps together.
    fn settle(&self) {
        let since = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        for (machine, rank) in self.machines.iter().flat_map(|machine| [(machine, "-0"), (machine, "-1")]) {
            let first = machine.wait_for_commit(|one| one.time > since && one.members == 6);
            machine.wait_for_commit(|one| one.step > first.step && one.members == 6 && one.worker.ends_with(rank));
        }
    }

    fn inflict(&mut self, fault: usize, random: &mut Rng) {
        let (victim, rank) = (random.usize(..3), random.usize(..2));
        let count = match fault {
            4 => 2,
            5 => 3,
            _ => 1,
        };
        let victims = Vec::from_iter((0..count).map(|at| ((victim + at) % 3, (rank + at) % 2)));
        let signal = |signal| victims.iter().for_each(|&(machine, rank)| self.signal_rank(machine, rank, signal));
        match fault {
            0 => self.machines[victim].signal(Signal::TERM),
            1 => signal(Signal::TERM),
            2 => return self.freeze(victim, rank),
            3 => return self.replace_leader(),
            // The first deaths could otherwise end the last victim before its turn.
            4 | 5 => [Signal::STOP, Signal::KILL].into_iter().for_each(signal),
            _ => signal(Signal::KILL),
        }
        if fault == 6 {
            self.replace_leader();
        }
        victims.iter().for_each(|&(machine, _)| self.replace(machine));
        if fault == 7 {
            // This falls into the join.
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
            self.replace_leader();
        }
    }
}

/// Each kind of fault comes once, and then any. `REPLICA_FAULTS` makes the run longer.
fn goes_through_random_faults(sharding: &str) {
    let (mut world, mut random) = (World::new(sharding), Rng::with_seed(0));
    world.settle();
    world.machines[0].wait_for_commit(|commit| commit.step > 120);
    for number in 0..std::env::var("REPLICA_FAULTS").map_or(16, |count| count.parse().unwrap()) {
        let fault = if number < 9 { number } else { random.usize(..12) };
        std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
        eprintln!("fault {number}, of kind {fault}");
        world.inflict(fault, &mut random);
        world.settle();
    }
    std::mem::take(&mut world.machines).into_iter().for_each(|machine| world.note(machine.commits()));
    let (alone, last) = (Process::start(REKNIT, &train(100_000)), *world.digests.keys().last().unwrap());
    (0..=last).step_by(1000).chain([last]).for_each(|step| _ = alone.wait_for_commit(|commit| commit.step == step));
    let reference = BTreeMap::from_iter(alone.commits().into_iter().map(|commit| (commit.step, commit.digest)));
    assert_eq!(world.digests.iter().find(|&(step, digest)| reference[step] != *digest), None);
}

#[test]
fn the_bits_stay_through_random_faults() {
    goes_through_random_faults("");
}

#[test]
fn the_bits_of_a_sharded_optimizer_stay_through_random_faults() {
    goes_through_random_faults("--copies 2");
}
