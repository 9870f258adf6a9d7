//! `reknit status`.

use std::fmt::Write;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_coordinator::status::{JobStatus, ReplicaStatus, ShardStatus, Status, WorkerStatus};

use crate::options::DEFAULT_HTTP;

const EVENTS_SHOWN: usize = 5;

/// Show a coordinator's jobs and their workers, and why a job is not moving.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit status --http 127.0.0.1:7471")]
pub struct ShowStatus {
    /// The HTTP address of the leader, or of a standby.
    #[arg(long, env = "REKNIT_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    http: String,
    /// Print the body of /api/v1/status as it is.
    #[arg(long, env = "REKNIT_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    /// Show it again every second.
    #[arg(long, env = "REKNIT_WATCH", value_parser = BoolishValueParser::new())]
    watch: bool,
}

/// The body of a coordinator's status, and what it says.
pub fn fetch(http: &str) -> Result<(String, Status)> {
    let address = http.trim_start_matches("http://").trim_end_matches('/');
    let problem = |error: &dyn std::fmt::Display| {
        anyhow!("cannot get a coordinator's status from {address}: {error}; check --http, and that it is running")
    };
    let request = ureq::get(format!("http://{address}/api/v1/status")).config();
    let request = request.proxy(None).timeout_global(Some(Duration::from_secs(5))).build();
    let body = request.call().and_then(|mut response| response.body_mut().with_config().read_to_string());
    let body = body.map_err(|error| match error {
        ureq::Error::Io(error) => problem(&error),
        other => problem(&other),
    })?;
    let status = serde_json::from_str(&body).map_err(|_| problem(&"the answer is not Reknit's"))?;
    Ok((body, status))
}

impl ShowStatus {
    pub fn run(self) -> Result<u8> {
        let show = || {
            let (body, status) = fetch(&self.http)?;
            anyhow::Ok(if self.json { body + "\n" } else { describe(&status)? })
        };
        if !self.watch {
            crate::stdout::write(show()?);
            return Ok(0);
        }
        let frame = match (self.json, std::io::stdout().is_terminal()) {
            (true, _) => "",
            (false, true) => "\x1b[H\x1b[2J",
            (false, false) => "\n",
        };
        loop {
            match show() {
                Ok(text) => crate::stdout::write(format!("{frame}{text}")),
                // The coordinator may be restarting, so keep watching.
                Err(error) if self.json => tracing::warn!("{error}"),
                Err(error) => crate::stdout::write(format!("{frame}{error}\n")),
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

fn seconds(time: f64) -> String {
    match time {
        ..1.0 => format!("{:.1} ms", time * 1e3),
        ..120.0 => format!("{time:.1} s"),
        ..7200.0 => format!("{:.0} min", time / 60.0),
        _ => format!("{:.1} h", time / 3600.0),
    }
}

fn describe(status: &Status) -> Result<String> {
    let mut text = String::new();
    match (status.leader, &status.follows) {
        (true, _) => {}
        (false, Some(leader)) => writeln!(text, "This coordinator is a standby. The leader is at {leader}.")?,
        (false, None) => writeln!(text, "This coordinator is a standby.")?,
    }
    match &status.reason {
        Some(reason) => writeln!(text, "Warning: {reason}.")?,
        None if status.jobs.is_empty() => writeln!(text, "No jobs.")?,
        None => {}
    }
    status.jobs.iter().try_for_each(|job| describe_job(job, status.time, &mut text))?;
    // Names and reasons come from other processes, so their control characters must not reach the terminal.
    Ok(text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
}

fn describe_job(job: &JobStatus, now: f64, text: &mut String) -> std::fmt::Result {
    let JobStatus { name, step, view, summary, .. } = job;
    writeln!(text, "job {name}: {}, step {step}, view {view}, {} members", job.state.name(), job.members.len())?;
    writeln!(text, "  {summary}")?;
    let figures = [
        job.goodput.map(|goodput| format!("goodput {:.1} %", goodput * 100.0)),
        job.samples_per_second.filter(|&rate| rate > 0.0).map(|rate| format!("{rate:.0} samples a second")),
        job.checkpoint_age.map(|age| format!("last checkpoint {} ago", seconds(age))),
    ];
    let figures: Vec<_> = figures.into_iter().flatten().collect();
    if !figures.is_empty() && !job.state.has_ended() {
        writeln!(text, "  {}", figures.join(", "))?;
    }
    match job.shards {
        Some(ShardStatus { pieces, short: 0, .. }) => {
            writeln!(text, "  sharded state: {pieces} pieces, with all their copies")?
        }
        Some(ShardStatus { pieces, short, copies, fewest_copies }) => writeln!(
            text,
            "  sharded state: {short} of {pieces} pieces are short of copies, with as few as {fewest_copies} of {copies}"
        )?,
        None => {}
    }

    let ranks = (0..job.members.len()).map(|rank| rank.to_string()).chain(std::iter::repeat("-".into()));
    let workers = job.members.iter().chain(&job.candidates);
    let width = workers.clone().map(|worker| worker.name.chars().count()).max().unwrap_or(0);
    for (rank, worker) in ranks.zip(workers) {
        let line = format!("  {rank:>4}  {:width$}  {:8}  {}", worker.name, worker.state, details(worker).join("  "));
        writeln!(text, "{}", line.trim_end())?;
    }
    for ReplicaStatus { name, size, state, workers, .. } in &job.replicas {
        let part = if workers.len() < *size as usize { format!(" ({} of {size})", workers.len()) } else { "".into() };
        writeln!(text, "  replica {name}, {state}: {}{part}", workers.join(", "))?;
    }
    for group in &job.groups {
        let more = if group.size > group.members.len() { format!(", … ({} in all)", group.size) } else { "".into() };
        writeln!(text, "  subgroup {}: {}{more}", group.name, group.members.join(", "))?;
    }
    for row in &job.shapes {
        let shapes: Vec<_> = row.shapes.iter().map(|(worker, shape)| format!("{worker} {shape:?}")).collect();
        writeln!(text, "  tensor {} of {}, {}: {}", row.name, row.group, row.dtype, shapes.join(", "))?;
    }
    for event in &job.events[job.events.len().saturating_sub(EVENTS_SHOWN)..] {
        writeln!(text, "  {:>9} ago, at step {}: {}", seconds(now - event.time), event.step, event.text)?;
    }
    Ok(())
}

fn details(worker: &WorkerStatus) -> Vec<String> {
    let labels: Vec<_> = worker.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let details = [
        Some(labels.join(",")).filter(|labels| !labels.is_empty()),
        worker.time.map(|time| {
            let [compute, communication, waiting] = [time.compute, time.communication, time.waiting].map(seconds);
            format!("compute {compute}, communication {communication}, waiting {waiting}")
        }),
        worker.slowness.map(|slowness| format!("(a straggler: {slowness:.1} times the usual time)")),
        worker.doing.as_ref().map(|doing| format!("({doing})")),
    ];
    details.into_iter().flatten().collect()
}
