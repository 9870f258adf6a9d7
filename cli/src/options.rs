//! Options that several commands share, and the parsers of their values.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_protocol::{MAX_REPLICA_SIZE, Security, Timeouts};
use reknit_worker::launch::Capture;
use reknit_worker::{Config, Transport};

use crate::launch::Launcher;

pub const DEFAULT_LISTEN: &str = "127.0.0.1:7470";
pub const DEFAULT_HTTP: &str = "127.0.0.1:7471";

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed =
        humantime::parse_duration(text).map_err(|_| "expected a time with a unit, such as 500ms, 5s or 10m")?;
    if parsed <= YEAR { Ok(parsed) } else { Err("the most is a year".into()) }
}

fn timeout(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|&time| time >= Duration::from_millis(100)).ok_or_else(|| "the least is 100ms".into())
}

pub fn within<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: FromStr + PartialOrd + Display + Clone,
{
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
    }
}

/// The items of a comma-separated option, without blanks.
pub fn tidy(items: &[String]) -> Vec<String> {
    items.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect()
}

#[derive(Args)]
pub struct Deadlines {
    /// Drop a worker that has been silent for this long. A death is noticed at once, whatever this is.
    #[arg(long, env = "REKNIT_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = timeout)]
    timeout: Duration,
    /// Drop a live worker that has kept the others waiting for this long.
    #[arg(long, env = "REKNIT_STEP_TIMEOUT", value_name = "TIME", default_value = "10m", value_parser = timeout)]
    step_timeout: Duration,
}

impl Deadlines {
    pub fn timeouts(&self) -> Timeouts {
        Timeouts { silence: self.timeout, step: self.step_timeout }
    }
}

#[derive(Args)]
pub struct TokenFile {
    /// A file with the secret that the coordinator, its workers and its operators share. It is proved, and never sent.
    #[arg(long, env = "REKNIT_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl TokenFile {
    pub fn security(&self) -> anyhow::Result<Security> {
        Ok(reknit_worker::read_security(self.token_file.as_deref(), false, false)?)
    }
}

#[derive(Args)]
pub struct Protection {
    #[command(flatten)]
    token: TokenFile,
    /// Encrypt TCP links, with keys that the token vouches for. On a coordinator, this covers all of its workers.
    #[arg(long, env = "REKNIT_TLS", value_parser = BoolishValueParser::new())]
    tls: bool,
    /// Listen beyond loopback without a token. Anyone who can reach the address can then read or change the job.
    #[arg(long, env = "REKNIT_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
}

impl Protection {
    pub fn security(&self) -> anyhow::Result<Security> {
        Ok(reknit_worker::read_security(self.token.token_file.as_deref(), self.tls, self.insecure)?)
    }
}

/// Checks a command line that begins with `reknit`, without running it.
pub type CheckBuiltIn = fn(&[OsString]) -> anyhow::Result<()>;

/// What `run` and `worker` both need to know.
#[derive(Args)]
pub struct Supervision {
    /// The job's name.
    #[arg(long, env = "REKNIT_JOB", value_name = "NAME", default_value = "default")]
    job: String,
    /// Pause the job while it has fewer workers than this.
    #[arg(long, env = "REKNIT_MIN_WORKERS", value_name = "M", default_value = "1", value_parser = within(1..=u32::MAX))]
    pub min_workers: u32,
    /// Start a worker that fails again, as a joiner, up to this many times.
    #[arg(long, env = "REKNIT_RESTARTS", value_name = "K", default_value = "0", value_parser = within(0..=u32::MAX))]
    pub restarts: u32,
    /// Form replicas of this many workers, which hold one model between them, and fail and are restarted together.
    #[arg(long, env = "REKNIT_REPLICA_SIZE", value_name = "R", value_parser = within(1..=MAX_REPLICA_SIZE))]
    pub replica_size: Option<u32>,
    /// How workers exchange data: shm (shared memory), tcp, or auto (shared memory where a probe gets through).
    #[arg(long, env = "REKNIT_TRANSPORT", value_name = "KIND", default_value = "auto")]
    transport: Transport,
    /// Where a worker serves its own /metrics. Worker N adds N to the port.
    #[arg(long, env = "REKNIT_METRICS", value_name = "ADDR")]
    metrics: Option<String>,
    /// Begin each line of a worker's stdout and stderr with its name, as [w0].
    #[arg(long, env = "REKNIT_TAG_OUTPUT", value_parser = BoolishValueParser::new())]
    tag_output: bool,
    /// Also append each worker's stdout and stderr to DIR/NAME.log.
    #[arg(long, env = "REKNIT_LOG_DIR", value_name = "DIR")]
    log_dir: Option<PathBuf>,
    #[command(flatten)]
    protection: Protection,
    /// The worker's program and its arguments, after `--`.
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Supervision {
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        (config.job, config.min_workers, config.transport) = (self.job.clone(), self.min_workers, self.transport);
        let Protection { token, tls, insecure } = &self.protection;
        (config.token_file, config.tls, config.insecure) = (token.token_file.clone(), *tls, *insecure);
        config.metrics = self.metrics.clone().filter(|address| !address.is_empty());
        config
    }

    /// Finds the mistakes in a built-in command here and once, so that no worker has to fail for them.
    pub fn check_command(&self, check_built_in: CheckBuiltIn) -> anyhow::Result<()> {
        let script = std::path::Path::new(&self.command[0]);
        anyhow::ensure!(
            script.extension().is_none_or(|kind| kind != "py") || script.exists(),
            "there is no {script:?}"
        );
        if self.command[0] == "reknit" { check_built_in(&self.command) } else { Ok(()) }
    }

    /// What runs the command in the foreground.
    pub fn launcher(&self, own_command: &[OsString]) -> anyhow::Result<Launcher> {
        let capture = Capture { tags: self.tag_output, log_dir: self.log_dir.clone() };
        Launcher::new(self.command(own_command), self.restarts).in_foreground(capture)
    }

    /// The command. A bare `reknit` means this very program, whether or not it is on the path, and a Python
    /// script is run by the Python that this program is installed in, as `torchrun` would.
    fn command(&self, own_command: &[OsString]) -> Vec<OsString> {
        match self.command.split_first() {
            Some((program, arguments)) if program == "reknit" => [own_command, arguments].concat(),
            Some((program, _)) if program.as_encoded_bytes().ends_with(b".py") => {
                let python = if let [python, _, _] = own_command { python.clone() } else { "python3".into() };
                [python].into_iter().chain(self.command.clone()).collect()
            }
            _ => self.command.clone(),
        }
    }
}
