//! What a kill, a join and a drain cost the survivors, at default settings.
//!
//! Four workers train the built-in model. Each round kills one at a random moment, starts a replacement, drains
//! another, and replaces that too. A kill's cost is the time from the signal to the next commit without the victim,
//! less one usual step: the lost attempt is not counted, and its repetition is subtracted. The cost of a join or a
//! drain is how much longer than usual the first step of the new view took.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reknit_jobs::train::Committed;
use reknit_tests::{Cluster, Etcd, Process};
use rustix::process::Signal;

const WORKERS: usize = 4;
const ROUNDS: usize = 30;

struct Job<'a> {
    cluster: &'a Cluster,
    transport: &'a str,
    train: String,
    /// In rank order.
    workers: Vec<Process>,
    started: usize,
}

#[derive(Default)]
struct Costs {
    steps: Vec<f64>,
    kills: Vec<f64>,
    joins: Vec<f64>,
    drains: Vec<f64>,
    aborts_in_drains: u64,
}

fn percentile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    1e3 * sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
}

impl Job<'_> {
    fn start_worker(&mut self) {
        let options = format!("--transport {} --start-workers {WORKERS}", self.transport);
        self.workers.push(self.cluster.train(&format!("w{:04}", self.started), &options, &self.train));
        self.started += 1;
    }

    /// The first commit with `members` that the worker `rank` reports after `step`, and the commit before it.
    fn change(&self, rank: usize, step: u64, members: usize) -> (Committed, Committed) {
        let after = self.workers[rank].wait_for_commit(|commit| commit.step > step && commit.members == members);
        (self.workers[rank].wait_for_commit(|commit| commit.step + 1 == after.step), after)
    }

    /// Lets some undisturbed steps pass. Returns the last, and the median time of one.
    fn calm(&self) -> (Committed, f64) {
        let from = self.workers[0].last_commit().step + 2;
        let commits: Vec<_> =
            (from..from + 8).map(|step| self.workers[0].wait_for_commit(|c| c.step == step)).collect();
        let times: Vec<_> = commits.windows(2).map(|pair| pair[1].time - pair[0].time).collect();
        (commits[commits.len() - 1].clone(), percentile(&times, 0.5) / 1e3)
    }

    fn replace(&mut self, costs: &mut Costs) {
        let (last, _) = self.calm();
        self.start_worker();
        let (before, after) = self.change(0, last.step, WORKERS);
        costs.joins.push(after.time - before.time - self.calm().1);
    }

    fn round(&mut self, random: &mut fastrand::Rng, costs: &mut Costs) {
        let (last, step_time) = self.calm();
        costs.steps.push(step_time);
        let victim = self.workers.remove(random.usize(..WORKERS));
        let pid = victim.last_commit().pid;
        std::thread::sleep(Duration::from_secs_f64(random.f64() * step_time));
        let killed = SystemTime::now().duration_since(UNIX_EPOCH).expect("it is after 1970").as_secs_f64();
        victim.signal_child(pid, Signal::KILL);
        let (_, after) = self.change(0, last.step, WORKERS - 1);
        costs.kills.push(after.time - killed - self.calm().1);
        self.replace(costs);

        let aborts = self.cluster.metric("reknit_aborts_total");
        let (last, _) = self.calm();
        let leaver = self.workers.remove(random.usize(..WORKERS));
        leaver.signal(Signal::TERM);
        let (before, after) = self.change(0, last.step, WORKERS - 1);
        assert!(leaver.wait().success());
        costs.drains.push(after.time - before.time - self.calm().1);
        costs.aborts_in_drains += self.cluster.metric("reknit_aborts_total") - aborts;
        self.replace(costs);
    }
}

fn measure(program: &Path, etcd: Option<&Etcd>, transport: &str, hidden: usize) -> Costs {
    let cluster = Cluster::start(program, etcd, "");
    let train = format!("--steps 1000000000 --hidden {hidden}");
    let mut job = Job { cluster: &cluster, transport, train, workers: Vec::new(), started: 0 };
    (0..WORKERS).for_each(|_| job.start_worker());
    job.workers.iter().for_each(|worker| drop(worker.wait_for_commit(|_| true)));
    let (mut random, mut costs) = (fastrand::Rng::with_seed(1), Costs::default());
    (0..ROUNDS).for_each(|_| job.round(&mut random, &mut costs));
    costs
}

fn main() -> ExitCode {
    let program = std::env::current_exe().expect("the program has a path");
    // With arguments, this program is the `reknit` command, so the benchmark always measures this build.
    if std::env::args_os().len() > 1 {
        return ExitCode::from(reknit_cli::main(std::env::args_os(), &[program.into()]));
    }
    let etcd = Etcd::start();
    println!("| store | transport | state | step | kill | join | drain | aborts in drains |");
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    let small = [(None, "shm"), (None, "tcp"), (Some(&etcd), "shm"), (Some(&etcd), "tcp")].map(|(e, t)| (e, t, 128));
    for (etcd, transport, hidden) in small.into_iter().chain([(Some(&etcd), "shm", 4096)]) {
        let costs = measure(&program, etcd, transport, hidden);
        let cell = |values: &[f64]| format!("{:.1} / {:.1}", percentile(values, 0.5), percentile(values, 1.0));
        println!(
            "| {} | {transport} | {:.1} MB | {:.1} | {} | {} | {} | {} |",
            if etcd.is_some() { "etcd" } else { "memory" },
            (hidden * 449 + 4352) as f64 * 12e-6,
            percentile(&costs.steps, 0.5),
            cell(&costs.kills),
            cell(&costs.joins),
            cell(&costs.drains),
            costs.aborts_in_drains,
        );
    }
    ExitCode::SUCCESS
}
