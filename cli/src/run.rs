//! `reknit run`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Args;
use reknit_coordinator::status::{JobState, JobStatus};
use reknit_coordinator::{Coordinator, Options};
use reknit_protocol::Timeouts;
use reknit_worker::launch::{Event, Supervisor, TorchEnvironment};

use crate::devices::Choice;
use crate::launch::{Launcher, describe};
use crate::machine::Machine;
use crate::options::{CheckBuiltIn, Deadlines, Supervision, within};

/// Run a job on this machine: a coordinator, and N supervised workers named w0, w1 and so on. Replicas
/// are named r0, r1 and so on.
///
/// The exit status is 0 if the job finished, whoever died on the way. SIGTERM drains the workers, and another after
/// two seconds or more kills them.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit run -n 4 --restarts 3 -- reknit train --data README.md --steps 500")]
pub struct Run {
    /// How many workers to start.
    #[arg(short = 'n', long, env = "REKNIT_WORKERS", value_name = "N", value_parser = within(1..=1024_u32))]
    workers: u32,
    #[command(flatten)]
    supervision: Supervision,
    #[command(flatten)]
    deadlines: Deadlines,
    /// cuda gives each worker a GPU of its own, and cuda:N has all of them share that one. With auto, a PyTorch program
    /// gets one each if there are enough. cpu uses none.
    #[arg(long, env = "REKNIT_DEVICE", value_name = "DEVICE", default_value = "auto")]
    device: Choice,
    /// Where the coordinator listens; `reknit worker` can add workers there.
    #[arg(long, env = "REKNIT_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
    /// Where the coordinator serves metrics and status.
    #[arg(long, env = "REKNIT_HTTP", value_name = "ADDR", default_value = "127.0.0.1:0")]
    http: String,
}

impl Run {
    pub fn run(self, own_command: &[OsString], check_built_in: CheckBuiltIn) -> Result<u8> {
        let Run { workers, supervision, deadlines, device, listen, http } = self;
        let min = supervision.min_workers;
        ensure!(min <= workers, "--min-workers {min} is more than the {workers} that -n starts");
        supervision.check_command(check_built_in)?;
        let machine = Machine::new(workers, supervision.replica_size, device, true)?;
        let mut config = supervision.config();
        config.start_workers = Some(workers);
        let mut options = Options::default();
        (options.listen, options.http, options.timeouts) = (listen, http, deadlines.timeouts());
        options.security = config.security()?;
        let coordinator = Coordinator::start(options)?;
        config.coordinators = vec![coordinator.listen().to_string()];
        config.check()?;
        tracing::info!(
            "coordinator on {}; watch it with `reknit status --http {}`",
            coordinator.listen(),
            coordinator.http()
        );

        let mut launcher = Launcher::new(supervision.command(own_command), supervision.restarts).in_foreground()?;
        // A replica has a store of its own.
        let torch = supervision.replica_size.is_none().then(|| TorchEnvironment::new(workers)).transpose()?;
        let variables = |number| torch.iter().flat_map(|torch| torch.variables(number)).collect();
        let names = (|number| format!("w{number}"), |number| format!("r{number}"));
        machine.start(&mut launcher, &config, names, variables)?;
        let job = || coordinator.status().jobs.into_iter().find(|job| job.name == config.job);
        let (mut failures, mut leftovers, mut is_abandoned) = (Vec::new(), Leftovers::default(), false);
        // Those that have been restarted, and are not members yet. They may resume a job that has lost its state.
        let (mut stranded, mut returning) = (None, BTreeSet::new());
        while let running @ 1.. = launcher.running_names().len() {
            // Workers that are drained without a coordinator soon give up on it, and write a checkpoint first.
            if coordinator.failure().is_some() && !std::mem::replace(&mut is_abandoned, true) {
                launcher.running().for_each(Supervisor::drain);
            }
            if let Some(job) = (!returning.is_empty()).then(job).flatten() {
                let is_member =
                    |name: &String| job.members.iter().any(|one| one.name == *name && one.state != "missing");
                returning.retain(|&number| {
                    job.state != JobState::Complete && !launcher.workers_of(number).iter().all(is_member)
                });
            }
            match launcher.poll() {
                Some((number, Event::Restarting(_))) => _ = returning.insert(number),
                Some((number, Event::Ended(status))) => {
                    returning.remove(&number);
                    let status = status?;
                    launcher.workers_of(number).iter().for_each(|worker| coordinator.excuse(&config.job, worker));
                    failures
                        .extend((!status.success()).then(|| format!("{} {}", launcher.name(number), describe(status))));
                }
                None if stranded.is_some() => leftovers.wait(&launcher, deadlines.timeouts()),
                None if running < min as usize
                    && !launcher.is_terminated()
                    && job().is_some_and(|job| is_stranded(&job, running)) =>
                {
                    // The last holder writes a checkpoint as it drains.
                    launcher.running().for_each(Supervisor::drain);
                    stranded = Some(running);
                }
                None if returning.is_empty() && job().is_some_and(|job| has_ended(&job)) => {
                    leftovers.wait(&launcher, deadlines.timeouts())
                }
                _ => leftovers = Leftovers::default(),
            }
        }
        if let Some(running) = stranded {
            bail!("{running} of the {min} workers that --min-workers asks for are left, and none can be restarted");
        }
        // Workers that were added from outside still need the coordinator.
        let has_workers = |job: &JobStatus| job.members.iter().any(|member| member.state != "missing");
        while job().is_some_and(|job| has_workers(&job)) && !launcher.is_terminated() {
            launcher.poll();
        }

        if let Some(failure) = coordinator.failure() {
            bail!("{failure}");
        }
        match job() {
            Some(JobStatus { state: JobState::Complete, .. }) => Ok(0),
            _ if launcher.has_lost_stdout() => Ok(crate::stdout::CLOSED_STATUS),
            _ if launcher.is_terminated() => {
                tracing::warn!("stopped by SIGTERM before the job finished");
                Ok(143)
            }
            _ if !failures.is_empty() => {
                failures.sort();
                bail!("the job did not finish: {}", failures.join(", "))
            }
            Some(JobStatus { reason: Some(reason), .. }) => bail!("the job did not finish: {reason}"),
            Some(job) if job.step > 0 => bail!("the job did not finish: its workers left at step {}", job.step),
            // A command that never joins the job has only its exit status to go by.
            _ => Ok(0),
        }
    }
}

fn has_ended(job: &JobStatus) -> bool {
    job.state.has_ended() && job.members.is_empty()
}

/// Workers that go on after the job has ended. They may be frozen, or still busy with their own code.
#[derive(Default)]
struct Leftovers {
    since: Option<Instant>,
    named: bool,
}

impl Leftovers {
    fn wait(&mut self, launcher: &Launcher, timeouts: Timeouts) {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited >= timeouts.silence.min(timeouts.step) && !std::mem::replace(&mut self.named, true) {
            let (names, limit) = (launcher.running_names().join(", "), timeouts.step);
            tracing::warn!("the job has ended; waiting up to {limit:?} for {names} to exit");
        }
        if waited >= timeouts.step {
            launcher.running().for_each(Supervisor::kill);
        }
    }
}

/// Whether all of the `running` workers wait for more to come.
fn is_stranded(job: &JobStatus, running: usize) -> bool {
    matches!(job.state, JobState::Paused | JobState::Forming) && job.members.len() + job.candidates.len() >= running
}
