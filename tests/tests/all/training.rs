//! A training job of real processes, and the comparison of its end with a one-worker run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use reknit_jobs::train::Committed;
use reknit_tests::{Cluster, Process, TEXT};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::REKNIT;

pub struct Training<'a> {
    pub cluster: &'a Cluster,
    options: String,
    train: String,
    /// In rank order.
    pub alive: Vec<Process>,
    /// Workers that were killed or sent away.
    gone: Vec<Process>,
    started: usize,
    folder: TempDir,
}

fn weights(path: &Path) -> Vec<f32> {
    let bytes = std::fs::read(path).unwrap();
    let tensors: BTreeMap<_, _> =
        safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().collect();
    tensors.values().flat_map(|tensor| bytemuck::pod_collect_to_vec::<u8, f32>(tensor.data())).collect()
}

impl<'a> Training<'a> {
    /// Starts `founders` workers with `options`, and waits until all have committed a step of `reknit train {train}`.
    /// Steps are paced, so that the job is far from over while a test does things to it.
    pub fn start(cluster: &'a Cluster, founders: usize, options: &str, train: &str) -> Training<'a> {
        let (options, folder) = (format!("--start-workers {founders} {options}"), TempDir::new().unwrap());
        let mut job =
            Training { cluster, options, train: train.into(), alive: vec![], gone: vec![], started: 0, folder };
        (0..founders).for_each(|_| job.add());
        job.wait_for_all();
        job
    }

    /// Starts a worker that is not part of the job as far as the checks go.
    pub fn start_as(&self, name: &str, train: &str) -> Process {
        let output = self.folder.path().join("churn.safetensors");
        self.cluster.train(name, &self.options, &format!("{train} --pace 6ms --output {}", output.display()))
    }

    /// Starts another worker, and does not wait for it.
    pub fn add(&mut self) {
        self.alive.push(self.start_as(&self.next_name(), &self.train));
        self.started += 1;
    }

    pub fn next_name(&self) -> String {
        format!("w{:02}", self.started)
    }

    /// Waits until the workers that are alive, and no others, have committed a step together.
    pub fn wait_for_all(&self) -> Committed {
        let before = self.alive.iter().chain(&self.gone).filter_map(|worker| worker.commits().pop());
        let before = before.map(|commit| commit.step).max();
        let together = |commit: &Committed| Some(commit.step) > before && commit.members == self.alive.len();
        self.alive.iter().map(|worker| worker.wait_for_commit(together)).next_back().unwrap()
    }

    /// The process that the supervisor of `rank` runs.
    pub fn pid(&self, rank: usize) -> u32 {
        let is_worker = |pid: &u32| {
            std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| !line.contains("--coordinator") && line.contains("train"))
        };
        reknit_tests::eventually("the worker to start", || self.alive[rank].descendants().into_iter().find(is_worker))
    }

    pub fn signal(&self, rank: usize, signal: Signal) {
        self.alive[rank].signal_child(self.pid(rank), signal);
    }

    /// Kills the workers of these ranks, which are in descending order, as nearly at once as it can.
    pub fn kill(&mut self, ranks: &[usize]) {
        let pids: Vec<_> = ranks.iter().map(|&rank| self.pid(rank)).collect();
        ranks.iter().zip(pids).for_each(|(&rank, pid)| self.alive[rank].signal_child(pid, Signal::KILL));
        ranks.iter().for_each(|&rank| _ = self.retire(rank));
    }

    /// Counts the worker `rank` as gone.
    pub fn retire(&mut self, rank: usize) -> &Process {
        self.gone.push(self.alive.remove(rank));
        self.gone.last().unwrap()
    }

    /// Waits for the end, and checks it against the same job on one undisturbed worker.
    pub fn finish(self) {
        let output = self.folder.path().join("alone.safetensors");
        let alone =
            Process::start(REKNIT, &format!("train --data {TEXT} --json {} --output {}", self.train, output.display()));
        let reference = alone.succeed().commits();
        let exact = self.train.contains("--exact");

        for survivor in &self.alive {
            let commits = survivor.succeed().commits();
            assert_eq!(
                commits.iter().map(|commit| commit.pid).collect::<BTreeSet<_>>().len(),
                1,
                "a survivor restarted"
            );
            assert_eq!(commits.last().unwrap().step + 1, reference.len() as u64);
            survivor.wait_for_line("\"done\"");
        }
        self.gone.iter().for_each(|worker| _ = worker.wait());

        let mut steps: BTreeMap<u64, Vec<Committed>> = BTreeMap::new();
        for commit in self.alive.iter().chain(&self.gone).flat_map(Process::commits) {
            steps.entry(commit.step).or_default().push(commit);
        }
        assert!(steps.keys().copied().eq(0..reference.len() as u64), "a step is missing");
        let mut unreported = 0;
        for (reports, expected) in steps.values().zip(&reference) {
            let first = &reports[0];
            assert!(
                reports
                    .iter()
                    .all(|other| (&other.digest, other.loss, other.view) == (&first.digest, first.loss, first.view))
            );
            if exact {
                assert_eq!((&first.digest, first.loss), (&expected.digest, expected.loss), "step {}", first.step);
            } else {
                assert!(
                    (first.loss - expected.loss).abs() < 1e-4,
                    "step {}: {first:?} against {expected:?}",
                    first.step
                );
            }
            let samples: Vec<_> = reports.iter().flat_map(|report| &report.samples).collect();
            let (distinct, batch): (BTreeSet<_>, BTreeSet<_>) =
                (samples.iter().copied().collect(), expected.samples.iter().collect());
            assert!(
                distinct.len() == samples.len() && distinct.is_subset(&batch),
                "step {} repeats or invents samples",
                first.step
            );
            // A worker that dies between its vote and its report has its samples in the step, as the weights show.
            assert!(reports.len() < first.members || distinct == batch, "step {} lacks samples", first.step);
            unreported += first.members - reports.len();
        }
        assert!(unreported <= self.gone.len() + 1, "{unreported} commits were not reported");

        let (churned, alone) = (weights(&self.folder.path().join("churn.safetensors")), weights(&output));
        let worst = churned.iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(
            churned.len() == alone.len() && if exact { churned == alone } else { worst < 1e-3 },
            "weights differ by {worst}"
        );
    }
}
