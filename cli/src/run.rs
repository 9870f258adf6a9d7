//! `reknit run`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::{Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_coordinator::status::{JobState, JobStatus};
use reknit_coordinator::{Coordinator, Options};
use reknit_protocol::Timeouts;
use reknit_worker::Config;
use reknit_worker::launch::{Event, Supervisor, TorchEnvironment, unless_set};

use crate::attach::{self, Offer};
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
    /// Add the workers to the job of a `reknit run` that is running on this machine. --job chooses among several.
    #[arg(long, env = "REKNIT_ATTACH", value_parser = BoolishValueParser::new())]
    attach: bool,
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

type Naming = fn(u32) -> String;

/// The names of a worker and of a replica, by their numbers.
const NAMES: (Naming, Naming) = (|number| format!("w{number}"), |number| format!("r{number}"));

impl Run {
    pub fn run(self, own_command: &[OsString], check_built_in: CheckBuiltIn) -> Result<u8> {
        if self.attach {
            self.add_workers(own_command, check_built_in)
        } else {
            self.run_job(own_command, check_built_in)
        }
    }

    fn add_workers(self, own_command: &[OsString], check_built_in: CheckBuiltIn) -> Result<u8> {
        let Run { workers, supervision, device, .. } = self;
        supervision.check_command(check_built_in)?;
        let mut config = supervision.config();
        let (offer, mut link) = attach::find(&config.job, config.job == Config::default().job)?;
        let size = offer.replica_size.unwrap_or(1);
        ensure!(
            workers.is_multiple_of(size) && supervision.replica_size.is_none_or(|own| own == size),
            "the job {:?} has the replica size {size}, so -n must be a multiple of that, and --replica-size no other",
            offer.job
        );
        offer.apply(&mut config);
        let machine = Machine::new(link.reserve(workers)?, offer.replica_size, device, true)?;
        tracing::info!("adding {workers} to the job {:?}, whose dashboard is at {}", offer.job, offer.dashboard);
        let mut launcher = supervision.launcher(own_command)?;
        let variables = |number: u32| {
            let ranks = [("RANK", number), ("LOCAL_RANK", number), ("WORLD_SIZE", offer.workers)];
            let ranks = ranks.map(|(name, value)| (name.into(), value.to_string()));
            let ranks = ranks.into_iter().filter(|_| offer.replica_size.is_none());
            ranks.chain(unless_set("OMP_NUM_THREADS", "1")).chain(offer.variables.clone()).collect()
        };
        machine.start(&mut launcher, &config, NAMES, variables)?;
        launcher.wait(0)
    }

    fn run_job(self, own_command: &[OsString], check_built_in: CheckBuiltIn) -> Result<u8> {
        let Run { workers, supervision, deadlines, device, listen, http, .. } = self;
        let min = supervision.min_workers;
        ensure!(min <= workers, "--min-workers {min} is more than the {workers} that -n starts");
        supervision.check_command(check_built_in)?;
        let machine = Machine::new((0..workers).collect(), supervision.replica_size, device, true)?;
        let mut config = supervision.config();
        config.start_workers = Some(workers);
        let mut options = Options::default();
        (options.listen, options.http, options.timeouts) = (listen, http, deadlines.timeouts());
        options.security = config.security()?;
        let coordinator = Coordinator::start(options)?;
        config.coordinators = vec![coordinator.listen().to_string()];
        config.check()?;
        let (listen, http, dashboard) = (coordinator.listen(), coordinator.http(), page_at(coordinator.http()));
        tracing::info!("coordinator on {listen}; watch it at {dashboard} or with `reknit status --http {http}`");
        // A framework's trainer keeps checkpoints under this id, from which restarted workers resume after a total loss.
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let id =
            ("REKNIT_RUN_ID".into(), if supervision.restarts > 0 { format!("{started:x}") } else { String::new() });
        let numbers = attach::serve(Offer {
            job: config.job.clone(),
            coordinator: listen.to_string(),
            dashboard,
            workers,
            replica_size: supervision.replica_size,
            token_file: config.token_file.as_ref().map(std::path::absolute).transpose()?,
            tls: config.tls,
            insecure: config.insecure,
            variables: vec![id.clone()],
        });

        let mut launcher = supervision.launcher(own_command)?;
        // A replica has a store of its own.
        let torch = supervision.replica_size.is_none().then(|| TorchEnvironment::new(workers)).transpose()?;
        let variables = |number| torch.iter().flat_map(|torch| torch.variables(number)).chain([id.clone()]).collect();
        machine.start(&mut launcher, &config, NAMES, variables)?;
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
                    let size = supervision.replica_size.unwrap_or(1);
                    numbers.release((number as u32 * size..).take(size as usize));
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

/// The address of the dashboard, for a browser on this machine.
fn page_at(http: SocketAddr) -> String {
    if http.ip().is_unspecified() { format!("http://localhost:{}/", http.port()) } else { format!("http://{http}/") }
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
