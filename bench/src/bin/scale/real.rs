//! 32 real workers: which links they open, and whether those outlast a view.

use std::collections::BTreeSet;
use std::path::Path;

use reknit_tests::{Cluster, Etcd, Process};
use rustix::process::Signal;
use serde_json::{Value, json};

const WORKERS: usize = 32;

/// A process's shared segments, by inode. Each is one link.
fn links(pid: u32) -> BTreeSet<String> {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).expect("the worker is running");
    let segments = maps.lines().filter(|line| line.contains("/memfd:reknit "));
    segments.filter_map(|line| line.split_whitespace().nth(4).map(Into::into)).collect()
}

/// `work` is a worker's command.
pub fn measure(program: &Path, etcd: &Etcd, work: &str) -> Value {
    let (cluster, options) = (Cluster::start(program, Some(etcd), ""), format!("--start-workers {WORKERS}"));
    let mut workers: Vec<_> = (0..WORKERS).map(|rank| cluster.worker(&format!("w{rank:02}"), &options, work)).collect();
    let victim = workers.swap_remove(WORKERS / 2);
    let goes_on = |members: usize| {
        let step = cluster.wait_for_job(|job| job.members.len() == members && job.moving).step;
        cluster.wait_for_job(|job| job.step > step + 20)
    };
    let all_links = || workers.iter().map(|worker| worker.descendants().into_iter().flat_map(links).collect());
    let step_time = goes_on(WORKERS).step_time.unwrap_or_default();
    let before: Vec<BTreeSet<_>> = all_links().collect();
    victim.signal(Signal::KILL);
    goes_on(WORKERS - 1);
    let after: Vec<BTreeSet<_>> = all_links().collect();
    let commits = workers.iter().flat_map(Process::commits);
    let (steps, states): (BTreeSet<_>, BTreeSet<_>) = commits.map(|one| (one.step, (one.step, one.digest))).unzip();
    assert_eq!(steps.len(), states.len(), "the workers' weights differ");
    assert!(workers[0].stdout().iter().all(|row| row.contains("\"wrong\":0")), "a result is wrong");
    let mean = |count: fn(&BTreeSet<String>, &BTreeSet<String>) -> usize| {
        let total: usize = before.iter().zip(&after).map(|(before, after)| count(before, after)).sum();
        format!("{:.1}", total as f64 / workers.len() as f64)
    };
    json!([
        mean(|before, _| before.len()),
        mean(|before, after| before.intersection(after).count()),
        mean(|before, after| after.difference(before).count()),
        format!("{:.1}", step_time * 1e3),
    ])
}
