//! `reknit coordinator`.

use anyhow::Result;
use clap::Args;
use reknit_coordinator::{Coordinator, Options};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::options::{DEFAULT_HTTP, DEFAULT_LISTEN, Deadlines, tidy};

/// Coordinate any number of jobs.
///
/// When it is ready, it prints its two addresses as one line of JSON. Port 0 means any free port.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit coordinator --listen 127.0.0.1:7470 --etcd http://127.0.0.1:2379")]
pub struct Serve {
    /// Where workers connect.
    #[arg(long, env = "REKNIT_LISTEN", value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    listen: String,
    /// Where to serve /metrics, /healthz, /readyz and /api/v1/status.
    #[arg(long, env = "REKNIT_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    http: String,
    /// etcd's client URLs, separated by commas. Without them membership is kept in memory, and jobs end with this
    /// process.
    #[arg(long, env = "REKNIT_ETCD", value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// The keys to use in etcd. Coordinators with the same prefix elect one leader; the others stand by.
    #[arg(long, env = "REKNIT_ETCD_PREFIX", value_name = "PREFIX", default_value = "/reknit")]
    etcd_prefix: String,
    #[command(flatten)]
    deadlines: Deadlines,
}

impl Serve {
    pub fn run(self) -> Result<u8> {
        let mut options = Options::default();
        (options.listen, options.http, options.timeouts) = (self.listen, self.http, self.deadlines.timeouts());
        (options.etcd, options.etcd_prefix) = (tidy(&self.etcd), self.etcd_prefix);
        let coordinator = Coordinator::start(options)?;
        let mut signals = Signals::new([SIGTERM, SIGINT])?;
        let (listen, http) = (coordinator.listen(), coordinator.http());
        if !listen.ip().is_loopback() {
            tracing::warn!("anyone who can reach {listen} can join or disturb its jobs; keep it on a trusted network");
        }
        crate::emit(format!("{{\"listen\": \"{listen}\", \"http\": \"{http}\"}}\n"));
        signals.forever().next();
        Ok(0)
    }
}
