//! `reknit coordinator`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_coordinator::{Coordinator, EtcdAccess, Options};
use reknit_worker::output::{self, STDOUT};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::options::{DEFAULT_HTTP, DEFAULT_LISTEN, Deadlines, Protection, duration, tidy};

/// How long `/healthz` names a part that has died, before the process exits so that it can be started again.
const REPORT_FAILURE_FOR: Duration = Duration::from_secs(10);

/// Coordinate any number of jobs.
///
/// When it is ready, it prints its two addresses as one line of JSON. Port 0 means any free port, and :PORT
/// every address of this machine.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit coordinator --listen 127.0.0.1:7470 --etcd http://127.0.0.1:2379")]
pub struct Serve {
    /// Where workers connect.
    #[arg(long, env = "REKNIT_LISTEN", value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    listen: String,
    /// Where to serve the dashboard, /metrics, /healthz, /readyz and /api/v1/status.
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
    etcd_access: EtcdFiles,
    /// How long to keep the record of a job that has ended. Till then, a worker that comes late does not start it again.
    #[arg(long, env = "REKNIT_RETENTION", value_name = "TIME", default_value = "7d", value_parser = duration)]
    retention: Duration,
    /// When the last worker that holds a job's state is drained, it works on for up to this long, in case another comes
    /// to take the state.
    #[arg(long, env = "REKNIT_HANDOVER_TIMEOUT", value_name = "TIME", default_value = "0s", value_parser = duration)]
    handover_timeout: Duration,
    /// The address at which standbys reach this coordinator. [default: that of --listen, or else the host's name]
    #[arg(long, env = "REKNIT_ADVERTISE", value_name = "IP")]
    advertise: Option<IpAddr>,
    /// If etcd does not answer at the start, stand by until it does, and do not fail.
    #[arg(long, env = "REKNIT_WAIT_FOR_ETCD", value_parser = BoolishValueParser::new())]
    wait_for_etcd: bool,
    #[command(flatten)]
    deadlines: Deadlines,
    #[command(flatten)]
    protection: Protection,
}

#[derive(Args)]
struct EtcdFiles {
    /// The authority that has signed etcd's certificates, as PEM. [default: this system's]
    #[arg(long, env = "REKNIT_ETCD_CA", value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd, as PEM.
    #[arg(long, env = "REKNIT_ETCD_CERT", value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// That certificate's key, as PEM.
    #[arg(long, env = "REKNIT_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user to log in to etcd as.
    #[arg(long, env = "REKNIT_ETCD_USER", value_name = "NAME", requires = "etcd_password_file")]
    etcd_user: Option<String>,
    /// A file with that user's password.
    #[arg(long, env = "REKNIT_ETCD_PASSWORD_FILE", value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
}

impl EtcdFiles {
    fn read(self) -> Result<EtcdAccess> {
        let read = |path: PathBuf| {
            let bytes = std::fs::read(&path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
            let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
            anyhow::ensure!(!is_malformed, "cannot read {}: it is not text in UTF-8", path.display());
            Ok(text.trim().to_owned())
        };
        let [ca, cert, key, password] = [self.etcd_ca, self.etcd_cert, self.etcd_key, self.etcd_password_file]
            .map(|path| path.map(read).transpose());
        let mut access = EtcdAccess::default();
        (access.authority, access.identity) = (ca?.map(Into::into), cert?.map(Into::into).zip(key?.map(Into::into)));
        access.user = self.etcd_user.zip(password?);
        Ok(access)
    }
}

impl Serve {
    pub fn run(self) -> Result<u8> {
        let mut options = Options::default();
        (options.listen, options.http, options.timeouts) = (self.listen, self.http, self.deadlines.timeouts());
        (options.etcd, options.etcd_prefix) = (tidy(&self.etcd), self.etcd_prefix);
        anyhow::ensure!(
            !options.etcd.iter().any(|url| url.contains('@')),
            "--etcd takes no user; give --etcd-user and --etcd-password-file"
        );
        (options.etcd_access, options.retention) = (self.etcd_access.read()?, self.retention);
        (options.handover, options.advertise) = (self.handover_timeout, self.advertise);
        options.wait_for_etcd = self.wait_for_etcd;
        options.security = self.protection.security()?;
        let token = options.security.token.clone();
        let coordinator = Coordinator::start(options)?;
        let mut signals = Signals::new([SIGTERM, SIGINT])?;
        let (listen, http) = (coordinator.listen(), coordinator.http());
        match token.filter(|_| !listen.ip().is_loopback()) {
            None if !listen.ip().is_loopback() => {
                tracing::warn!("anyone who can reach {listen} can join or disturb its jobs")
            }
            Some(token) if token.is_short() => {
                tracing::warn!("the token is short enough to guess; use 32 random bytes")
            }
            _ => {}
        }
        STDOUT.print(format!("{{\"listen\": \"{listen}\", \"http\": \"{http}\"}}\n"));
        let mut failed: Option<Instant> = None;
        while signals.pending().next().is_none() && failed.is_none_or(|since| since.elapsed() < REPORT_FAILURE_FOR) {
            failed = failed.or(coordinator.failure().map(|_| Instant::now()));
            std::thread::sleep(Duration::from_millis(20));
        }
        output::hurry();
        coordinator.failure().map_or(Ok(0), |failure| Err(anyhow!("{failure}")))
    }
}
