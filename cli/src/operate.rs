//! `reknit drain` and `reknit forget`: an operator's requests to a running coordinator.

use anyhow::Result;
use clap::Args;

use crate::options::{DEFAULT_LISTEN, TokenFile, tidy};
use crate::status::fetch;

/// Remove the record of a job that has no workers left, so that its name can be used afresh.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit forget default --coordinator 127.0.0.1:7470")]
pub struct Forget {
    /// The job's name.
    job: String,
    /// The addresses of all coordinators, as HOST:PORT, separated by commas.
    #[arg(long, env = "REKNIT_COORDINATOR", value_name = "ADDR", value_delimiter = ',', default_value = DEFAULT_LISTEN)]
    coordinator: Vec<String>,
    #[command(flatten)]
    token: TokenFile,
}

impl Forget {
    pub fn run(self) -> Result<u8> {
        reknit_worker::forget(&tidy(&self.coordinator), &self.token.security()?, &self.job)?;
        crate::stdout::write(format!("Job {:?} is forgotten.\n", self.job));
        Ok(0)
    }
}

/// Have a worker leave at the next commit, with no abort; one later if it keeps sharded state. It then exits with status 0.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit drain w2 --coordinator 127.0.0.1:7470")]
pub struct Drain {
    /// The worker's name, or a replica's. A worker takes the rest of its replica along.
    #[arg(value_name = "NAME")]
    worker: String,
    /// Its job, if several have a worker of that name.
    #[arg(long, env = "REKNIT_JOB", value_name = "NAME")]
    job: Option<String>,
    /// The addresses of all coordinators, as HOST:PORT, separated by commas. [default: 127.0.0.1:7470]
    #[arg(long, env = "REKNIT_COORDINATOR", value_name = "ADDR", value_delimiter = ',')]
    coordinator: Vec<String>,
    /// A coordinator's HTTP address, from which to find the leader.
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
            Some(http) => coordinators.push(leader_behind(http)?),
        }
        reknit_worker::drain(&coordinators, &self.token.security()?, self.job.as_deref(), &self.worker)?;
        crate::stdout::write(format!("{} leaves at the next commit.\n", self.worker));
        Ok(0)
    }
}

/// Where workers connect to the leader, according to the coordinator that serves HTTP at `http`.
fn leader_behind(http: &str) -> Result<String> {
    let (_, status) = fetch(http)?;
    let listen: std::net::SocketAddr = status.listen.parse()?;
    let host = http.trim_start_matches("http://").rsplit_once(':').filter(|_| listen.ip().is_unspecified());
    Ok(status.follows.or(host.map(|(host, _)| format!("{host}:{}", listen.port()))).unwrap_or(status.listen))
}
