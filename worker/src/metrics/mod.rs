//! A worker's Prometheus metrics. They exist only if it has been given an address to serve them at.

mod server;
mod stopwatch;

use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, exponential_buckets,
};
use reknit_protocol::{Effort, Security};

use self::server::Server;
pub(crate) use self::stopwatch::Stopwatch;
use crate::{Config, Result};

pub(crate) struct Metrics {
    _server: Server,
    attempts: IntCounterVec,
    samples: IntCounter,
    phases: CounterVec,
    collectives: HistogramVec,
    bytes: IntCounterVec,
    shapes: IntCounterVec,
    transfers: HistogramVec,
    transferred: IntCounterVec,
    pub checkpoints: CheckpointMetrics,
}

#[derive(Clone)]
pub(crate) struct CheckpointMetrics {
    pub duration: Histogram,
    pub bytes: IntCounter,
    pub failures: IntCounter,
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names and labels are valid");
    registry.register(Box::new(metric.clone())).expect("metric names are distinct");
    metric
}

impl Metrics {
    pub fn serve(config: &Config, security: &Security) -> Result<Option<Metrics>> {
        let Some(address) = &config.metrics else { return Ok(None) };
        let registry = Registry::new();
        let options =
            |name, help| Opts::new(name, help).const_label("job_name", &config.job).const_label("worker", &config.name);
        let timed = |name, help, least, buckets| {
            let buckets = exponential_buckets(least, 4.0, buckets).expect("the buckets are valid");
            HistogramOpts::from(options(name, help)).buckets(buckets)
        };
        // Series that exist from the start show a first event as an increase.
        let counters = |name, help, label, values: &[&str]| {
            let counters = add(&registry, IntCounterVec::new(options(name, help), &[label]));
            values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
            counters
        };
        let counter = |name, help| add(&registry, IntCounter::with_opts(options(name, help)));
        let phases = options("reknit_worker_step_phase_seconds_total", "This worker's time in steps, by phase.");
        let collectives = timed("reknit_worker_collective_duration_seconds", "Time in a collective.", 4e-6, 14);
        let transfers = timed("reknit_worker_state_transfer_duration_seconds", "Time to move the state.", 0.001, 10);
        let checkpoints = timed("reknit_worker_checkpoint_duration_seconds", "Time to write a checkpoint.", 0.001, 10);
        Ok(Some(Metrics {
            attempts: counters(
                "reknit_worker_attempts_total",
                "Attempts, by verdict.",
                "verdict",
                &["commit", "abort"],
            ),
            samples: counter("reknit_worker_samples_total", "This worker's samples in committed steps."),
            phases: add(&registry, CounterVec::new(phases, &["phase"])),
            collectives: add(&registry, HistogramVec::new(collectives, &["operation"])),
            bytes: counters(
                "reknit_worker_collective_sent_bytes_total",
                "Bytes sent in collectives.",
                "operation",
                &[],
            ),
            shapes: counters(
                "reknit_worker_shape_lookups_total",
                "Named gathers: a hit had all shapes from the table, and a miss exchanged them.",
                "result",
                &["hit", "miss"],
            ),
            transfers: add(&registry, HistogramVec::new(transfers, &["direction"])),
            transferred: counters(
                "reknit_worker_state_transfer_bytes_total",
                "Bytes of state moved.",
                "direction",
                &["sent", "received"],
            ),
            checkpoints: CheckpointMetrics {
                duration: add(&registry, Histogram::with_opts(checkpoints)),
                bytes: counter("reknit_worker_checkpoint_bytes_total", "Bytes of checkpoints written."),
                failures: counter("reknit_worker_checkpoint_failures_total", "Checkpoints that could not be written."),
            },
            _server: Server::start(address, &config.name, security, registry.clone())?,
        }))
    }

    pub fn count_attempt(&self, committed: bool, effort: &Effort) {
        self.attempts.with_label_values(&[if committed { "commit" } else { "abort" }]).inc();
        self.samples.inc_by(if committed { effort.samples } else { 0 });
        for (phase, time) in effort.spent.phases() {
            self.phases.with_label_values(&[phase]).inc_by(time.as_secs_f64());
        }
    }

    /// `verb` is one of a few fixed names, which bounds the number of series.
    pub fn count_collective(&self, verb: &'static str, time: Duration, sent: usize) {
        self.collectives.with_label_values(&[verb]).observe(time.as_secs_f64());
        self.bytes.with_label_values(&[verb]).inc_by(sent as u64);
    }

    pub fn count_lookup(&self, hit: bool) {
        self.shapes.with_label_values(&[if hit { "hit" } else { "miss" }]).inc();
    }

    pub fn count_transfer(&self, direction: &'static str, time: Duration, bytes: usize) {
        self.transfers.with_label_values(&[direction]).observe(time.as_secs_f64());
        self.transferred.with_label_values(&[direction]).inc_by(bytes as u64);
    }
}
