//! `reknit worker`.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use reknit_worker::{Config, Device};

use crate::devices::Choice;
use crate::machine::Machine;
use crate::options::{CheckBuiltIn, Supervision, duration, tidy, within};

/// Supervise one worker of a job, or all of this machine's.
///
/// COMMAND gets these settings as REKNIT_* variables. The coordinator is told the moment that it dies. SIGTERM drains
/// it: it leaves at the next commit and exits 0.
#[derive(Args)]
#[command(
    after_help = "Example:\n  reknit worker --coordinator 127.0.0.1:7470 --name w0 --start-workers 2 -- \\\n    \
                        reknit train --data README.md --steps 500"
)]
pub struct Worker {
    /// The addresses of all coordinators, as HOST:PORT, separated by commas.
    #[arg(long, env = "REKNIT_COORDINATOR", value_name = "ADDR", value_delimiter = ',', required = true)]
    coordinator: Vec<String>,
    /// How many workers to start, such as one for each GPU.
    #[arg(short = 'n', long = "local-workers", env = "REKNIT_LOCAL_WORKERS", value_name = "N", default_value = "1", value_parser = within(1..=1024_u32))]
    workers: u32,
    /// This worker's name, unique in the job. Founders are ranked by name. Several are named NAME-0, NAME-1 and so on,
    /// and replicas NAME-r0. [default: HOSTNAME-PID]
    #[arg(long, env = "REKNIT_NAME", value_name = "NAME")]
    name: Option<String>,
    /// A label by which groups can select this worker. Repeat it, or separate several by commas.
    #[arg(long, env = "REKNIT_LABEL", value_name = "K=V", value_delimiter = ',', value_parser = Config::parse_label)]
    label: Vec<(String, String)>,
    /// Where this worker computes: cpu, or cuda:N for a GPU and NCCL. cuda gives each worker a GPU of its own.
    #[arg(long, env = "REKNIT_DEVICE", value_name = "DEVICE", default_value = "cpu")]
    device: Choice,
    /// Begin the job when this many workers are present. [default: --min-workers]
    #[arg(long, env = "REKNIT_START_WORKERS", value_name = "N", value_parser = within(1..=u32::MAX))]
    start_workers: Option<u32>,
    /// Keep workers above this many as spares, which step in when a member is lost.
    #[arg(long, env = "REKNIT_MAX_WORKERS", value_name = "X", value_parser = within(1..=u32::MAX))]
    max_workers: Option<u32>,
    /// The address at which other workers reach this one. [default: the one that it reaches the coordinator from]
    #[arg(long, env = "REKNIT_ADVERTISE", value_name = "IP")]
    advertise: Option<IpAddr>,
    /// How long to keep trying to reach a coordinator at the start.
    #[arg(long, env = "REKNIT_CONNECT_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = duration)]
    connect_timeout: Duration,
    /// The exit status of a worker that was drained, for a scheduler that must tell it from one whose job has finished.
    #[arg(long, env = "REKNIT_DRAINED_STATUS", value_name = "N", default_value = "0", value_parser = within(0..=u8::MAX))]
    drained_status: u8,
    #[command(flatten)]
    supervision: Supervision,
}

impl Worker {
    pub fn run(self, own_command: &[OsString], check_built_in: CheckBuiltIn) -> Result<u8> {
        let machine = Machine::new((0..self.workers).collect(), self.supervision.replica_size, self.device, false)?;
        self.supervision.check_command(check_built_in)?;
        let mut config = self.supervision.config();
        config.coordinators = tidy(&self.coordinator);
        ensure!(!config.coordinators.is_empty(), "--coordinator is empty; give it HOST:PORT");
        config.name = self.name.unwrap_or(config.name);
        config.labels = self.label.into_iter().collect();
        (config.start_workers, config.max_workers) = (self.start_workers, self.max_workers);
        (config.advertise, config.connect_timeout) = (self.advertise, self.connect_timeout);

        let mut launcher = self.supervision.launcher(own_command)?;
        let (stem, is_alone) = (&config.name, self.workers == 1);
        let name = |number| if is_alone { stem.clone() } else { format!("{stem}-{number}") };
        // With the default device, a PyTorch program goes by where its state is.
        let is_default = matches!(self.device, Choice::All(Device::Cpu));
        let variables = |_| Vec::from_iter(is_default.then(|| ("REKNIT_DEVICE".into(), String::new())));
        machine.start(&mut launcher, &config, (name, |number| format!("{stem}-r{number}")), variables)?;
        launcher.wait(self.drained_status)
    }
}
