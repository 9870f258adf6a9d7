//! `reknit status`, `reknit drain` and `reknit forget`: asking a running coordinator.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_coordinator::Status;

use crate::options::{DEFAULT_HTTP, DEFAULT_LISTEN, TokenFile, tidy};

/// Show a coordinator's jobs and their workers.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit status --http 127.0.0.1:7471")]
pub struct ShowStatus {
    /// The coordinator's HTTP address.
    #[arg(long, env = "REKNIT_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    http: String,
    /// Print the body of /api/v1/status as it is.
    #[arg(long, env = "REKNIT_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

/// The body of a coordinator's status, and what it says.
fn fetch(http: &str) -> Result<(String, Status)> {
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
        let (body, status) = fetch(&self.http)?;
        crate::emit(if self.json { body + "\n" } else { describe(&status)? });
        Ok(0)
    }
}

fn describe(status: &Status) -> Result<String> {
    let mut text = String::new();
    match (status.leader, status.jobs.len()) {
        (false, _) => writeln!(text, "This coordinator is a standby. Ask the leader about jobs.")?,
        (true, 0) => writeln!(text, "No jobs.")?,
        _ => {}
    }
    for job in &status.jobs {
        let state = format!("{:?}", job.state).to_lowercase();
        writeln!(
            text,
            "job {}: {state}, step {}, view {}, {} members",
            job.name,
            job.step,
            job.view,
            job.members.len()
        )?;
        if let Some(reason) = &job.reason {
            writeln!(text, "  {reason}")?;
        }
        let ranks = (0..job.members.len()).map(|rank| rank.to_string()).chain(std::iter::repeat("-".into()));
        let workers = job.members.iter().chain(&job.candidates);
        let width = workers.clone().map(|worker| worker.name.chars().count()).max().unwrap_or(0);
        for (rank, worker) in ranks.zip(workers) {
            let labels: Vec<_> = worker.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let line = format!("  {rank:>4}  {:width$}  {:8}  {}", worker.name, worker.state, labels.join(","));
            let slow = worker.slowness.map(|slowness| format!("  (a straggler: {slowness:.1} times the usual time)"));
            writeln!(text, "{}{}", line.trim_end(), slow.unwrap_or_default())?;
        }
    }
    Ok(text)
}

/// Remove the record of a job that has no workers left, so that its name can be used afresh.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit forget default --coordinator 127.0.0.1:7470")]
pub struct Forget {
    /// The job's name.
    job: String,
    /// The addresses of all coordinator replicas, as HOST:PORT, separated by commas.
    #[arg(long, env = "REKNIT_COORDINATOR", value_name = "ADDR", value_delimiter = ',', default_value = DEFAULT_LISTEN)]
    coordinator: Vec<String>,
    #[command(flatten)]
    token: TokenFile,
}

impl Forget {
    pub fn run(self) -> Result<u8> {
        reknit_worker::forget(&tidy(&self.coordinator), &self.token.security()?, &self.job)?;
        crate::emit(format!("Job {:?} is forgotten.\n", self.job));
        Ok(0)
    }
}

/// Have a worker leave at the next commit, with no abort. It then exits with status 0.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit drain w2 --coordinator 127.0.0.1:7470")]
pub struct Drain {
    /// The worker's name.
    #[arg(value_name = "NAME")]
    worker: String,
    /// Its job, if several have a worker of that name.
    #[arg(long, env = "REKNIT_JOB", value_name = "NAME")]
    job: Option<String>,
    /// The addresses of all coordinator replicas, as HOST:PORT, separated by commas. [default: 127.0.0.1:7470]
    #[arg(long, env = "REKNIT_COORDINATOR", value_name = "ADDR", value_delimiter = ',')]
    coordinator: Vec<String>,
    /// The leader's HTTP address, from which to find its other one.
    #[arg(long, env = "REKNIT_HTTP", value_name = "ADDR")]
    http: Option<String>,
    #[command(flatten)]
    token: TokenFile,
}

impl Drain {
    pub fn run(self) -> Result<u8> {
        let mut coordinators = tidy(&self.coordinator);
        match &self.http {
            _ if !coordinators.is_empty() => {}
            None => coordinators.push(DEFAULT_LISTEN.into()),
            Some(http) => {
                let listen: std::net::SocketAddr = fetch(http)?.1.listen.parse()?;
                let host = http.trim_start_matches("http://").rsplit_once(':').filter(|_| listen.ip().is_unspecified());
                coordinators.push(host.map_or(listen.to_string(), |(host, _)| format!("{host}:{}", listen.port())));
            }
        }
        reknit_worker::drain(&coordinators, &self.token.security()?, self.job.as_deref(), &self.worker)?;
        crate::emit(format!("{} leaves at the next commit.\n", self.worker));
        Ok(0)
    }
}
