//! A coordinator process, and workers for it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use reknit_coordinator::status::JobStatus;
use reknit_coordinator::status::Status;

use crate::{Etcd, Process, eventually, http_get};

/// The text that tests train on.
pub const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE");

pub struct Cluster {
    pub coordinator: Process,
    pub listen: String,
    pub http: String,
    /// What workers are given as `--coordinator`.
    pub addresses: String,
    program: PathBuf,
    options: String,
}

impl Cluster {
    /// Starts `program coordinator` with `options`, on keys of its own in `etcd` or else in memory.
    pub fn start(program: impl AsRef<Path>, etcd: Option<&Etcd>, options: &str) -> Cluster {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let store =
            etcd.map(|etcd| format!("--etcd {} --etcd-prefix /{}", etcd.url, STARTED.fetch_add(1, Ordering::Relaxed)));
        Cluster::launch(program.as_ref().into(), format!("{} {options}", store.unwrap_or_default()))
    }

    fn launch(program: PathBuf, options: String) -> Cluster {
        let mut command = Process::command(&program, &format!("coordinator {options}"));
        // An address of its own, so that nothing else takes the port of one that has been killed.
        static LAUNCHED: AtomicU32 = AtomicU32::new(0);
        let [_, _, a, b] = (std::process::id() * 251 + LAUNCHED.fetch_add(1, Ordering::Relaxed)).to_be_bytes();
        let coordinator =
            Process::spawn(command.env("REKNIT_LISTEN", format!("127.1.{a}.{b}:0")).env("REKNIT_HTTP", "127.0.0.1:0"));
        let ready: serde_json::Value =
            serde_json::from_str(&coordinator.wait_for_line("listen")).expect("a line of JSON");
        let [listen, http] = ["listen", "http"].map(|key| ready[key].as_str().expect("an address").to_owned());
        Cluster { coordinator, addresses: listen.clone(), listen, http, program, options }
    }

    /// Starts this coordinator again, at the same address.
    pub fn restart(&mut self) {
        let again = Cluster::launch(self.program.clone(), format!("{} --listen {}", self.options, self.listen));
        (self.coordinator, self.http) = (again.coordinator, again.http);
    }

    /// Starts another coordinator. Workers that are started from now on know both.
    pub fn add_standby(&mut self) -> Cluster {
        let mut standby = Cluster::launch(self.program.clone(), self.options.clone());
        self.addresses = format!("{},{}", self.addresses, standby.listen);
        standby.addresses.clone_from(&self.addresses);
        standby
    }

    /// Starts `reknit worker`, with `options`, over `command`.
    pub fn worker(&self, name: &str, options: &str, command: &str) -> Process {
        Process::start(
            &self.program,
            &format!("worker --coordinator {} --name {name} {options} -- {command}", self.addresses),
        )
    }

    /// Starts a worker of the built-in training job.
    pub fn train(&self, name: &str, options: &str, train: &str) -> Process {
        self.worker(name, options, &format!("reknit train --data {TEXT} --json {train}"))
    }

    pub fn get(&self, route: &str) -> String {
        http_get(&format!("http://{}{route}", self.http)).unwrap_or_else(|| panic!("{route} did not answer"))
    }

    pub fn status(&self) -> Status {
        serde_json::from_str(&self.get("/api/v1/status")).expect("the status is JSON")
    }

    /// Waits until some job is as `wanted`.
    #[track_caller]
    pub fn wait_for_job(&self, wanted: impl Fn(&JobStatus) -> bool) -> JobStatus {
        eventually("a job's status", || self.status().jobs.into_iter().find(&wanted))
    }

    pub fn metric(&self, name: &str) -> u64 {
        metric(&self.http, name)
    }
}

/// The sum of a metric's series. `name` may go on into the labels.
pub(crate) fn metric(http: &str, name: &str) -> u64 {
    let metrics = http_get(&format!("http://{http}/metrics")).expect("the coordinator serves metrics");
    let series: Vec<_> = metrics.lines().filter(|line| line.starts_with(name)).collect();
    assert!(!series.is_empty(), "no {name} in\n{metrics}");
    series
        .iter()
        .map(|line| line.rsplit(' ').next().and_then(|value| value.parse::<u64>().ok()).expect("a count"))
        .sum()
}
