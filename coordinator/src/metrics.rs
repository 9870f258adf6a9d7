//! The coordinator's Prometheus metrics.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    exponential_buckets,
};

use crate::core::Cause;

/// Prometheus keeps `job` for itself.
const JOB: &str = "job_name";

const CAUSES: [(Cause, &str); 8] = [
    (Cause::Start, "start"),
    (Cause::Join, "join"),
    (Cause::Finish, "finish"),
    (Cause::Drain, "drain"),
    (Cause::Recovery, "recovery"),
    (Cause::Refusal, "refusal"),
    (Cause::Timeout, "timeout"),
    (Cause::Death, "death"),
];

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    pub leader: IntGauge,
    pub store_writes: Histogram,
    members: IntGaugeVec,
    commits: IntCounterVec,
    aborts: IntCounterVec,
    retries: IntCounterVec,
    view_changes: IntCounterVec,
}

impl Metrics {
    pub fn new() -> Metrics {
        let registry = Registry::new();
        fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
            let metric = metric.expect("metric names and labels are valid");
            registry.register(Box::new(metric.clone())).expect("metric names are distinct");
            metric
        }
        let counter = |name, help, labels| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let writes = HistogramOpts::new("reknit_store_write_duration_seconds", "Time to store a view.")
            .buckets(exponential_buckets(0.0005, 2.0, 14).expect("the buckets are valid"));
        Metrics {
            leader: add(&registry, IntGauge::new("reknit_leader", "1 if this coordinator leads, 0 on a standby.")),
            store_writes: add(&registry, Histogram::with_opts(writes)),
            members: add(&registry, IntGaugeVec::new(Opts::new("reknit_members", "Members in the view."), &[JOB])),
            commits: counter("reknit_commits_total", "Steps committed.", &[JOB]),
            aborts: counter("reknit_aborts_total", "Attempts aborted.", &[JOB]),
            retries: counter(
                "reknit_collective_retries_total",
                "Collectives outside a step that were tried again.",
                &[JOB],
            ),
            view_changes: counter("reknit_view_changes_total", "Views stored, by cause.", &[JOB, "cause"]),
            registry,
        }
    }

    pub fn for_job(&self, name: &str) -> JobMetrics {
        JobMetrics {
            members: self.members.with_label_values(&[name]),
            commits: self.commits.with_label_values(&[name]),
            aborts: self.aborts.with_label_values(&[name]),
            retries: self.retries.with_label_values(&[name]),
            view_changes: CAUSES.map(|(cause, label)| (cause, self.view_changes.with_label_values(&[name, label]))),
        }
    }

    /// Removes a job's series. Each removal fails only if there is nothing to remove.
    pub fn forget_job(&self, name: &str) {
        let _ = self.members.remove_label_values(&[name]);
        for counter in [&self.commits, &self.aborts, &self.retries] {
            let _ = counter.remove_label_values(&[name]);
        }
        for (_, cause) in CAUSES {
            let _ = self.view_changes.remove_label_values(&[name, cause]);
        }
    }

    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("gathered metrics are well formed")
    }
}

pub struct JobMetrics {
    pub members: IntGauge,
    pub commits: IntCounter,
    pub aborts: IntCounter,
    pub retries: IntCounter,
    view_changes: [(Cause, IntCounter); CAUSES.len()],
}

impl JobMetrics {
    pub fn count_view(&self, cause: Cause) {
        self.view_changes.iter().filter(|(counted, _)| *counted == cause).for_each(|(_, counter)| counter.inc());
    }
}
