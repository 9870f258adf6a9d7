//! The supervisor of one worker, or of one replica. It starts its processes again if they fail.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use reknit_collectives::{ABORT_HUNG, catch_panic};
use rustix::process::Signal;

use super::capture::Capture;
use super::process::{Exit, Process, Variables};
use super::replica::Ranks;
use crate::lifeline::Parting;
use crate::request::DeathNotice;
use crate::{Config, Error, Result};

/// Starts are at least this far apart, so that a command that fails at once does not spin.
const START_INTERVAL: Duration = Duration::from_millis(250);
/// After three runs in a row that are shorter than this, the interval doubles with each further one, up to this.
const CRASH_LOOP: Duration = Duration::from_secs(8);

/// A worker that has ended itself because NCCL's abort hung is not at fault, nor is a replica that the job has dropped
/// while all of its ranks were alive. Those are restarted up to this many times without using up their `restarts`.
const MOST_FREE_RESTARTS: u32 = 10;

#[derive(Debug)]
pub enum Event {
    /// A whole line of the command's stdout, with its line break. It is reported on a thread that does nothing else.
    Line(Vec<u8>),
    /// The command has failed, and is started again.
    Restarting(ExitStatus),
    /// The worker has left the job because it was asked to.
    Drained,
    /// The command has ended for good, or could not be started. This is the last event.
    Ended(Result<ExitStatus>),
}

/// Supervised processes. They are killed if this process ends, however that happens.
#[derive(Clone)]
pub struct Supervisor(Arc<[Process]>);

impl Supervisor {
    /// Starts `command` with `config` and `variables` in its environment, and again up to `restarts` times if it fails.
    pub fn start(
        config: Config,
        variables: Variables,
        command: Vec<OsString>,
        capture: &Capture,
        restarts: u32,
        report: impl Fn(Event) + Clone + Send + 'static,
    ) -> Result<Supervisor> {
        config.check()?;
        let (notice, tap, lines) = (DeathNotice::new(&config)?, capture.tap(&config.name)?, report.clone());
        Supervisor::supervise(1, restarts, report, move |processes| {
            let lines = lines.clone();
            processes[0].run(&config, &notice, &variables, &command, &tap, move |line| lines(Event::Line(line)))
        })
    }

    /// The same for the replica `name`, with a process for each of `ranks`. If one fails, all are started again.
    pub fn start_replica(
        name: &str,
        ranks: Vec<(Config, Variables)>,
        command: Vec<OsString>,
        capture: &Capture,
        restarts: u32,
        report: impl Fn(Event) + Clone + Send + 'static,
    ) -> Result<Supervisor> {
        let (size, ranks, lines) = (ranks.len(), Ranks::new(name, ranks, command, capture)?, report.clone());
        let on_line = move |line| lines(Event::Line(line));
        Supervisor::supervise(size, restarts, report, move |processes| ranks.run(processes, on_line.clone()))
    }

    fn supervise(
        size: usize,
        restarts: u32,
        report: impl Fn(Event) + Send + 'static,
        run: impl Fn(&[Process]) -> Result<Exit> + Send + 'static,
    ) -> Result<Supervisor> {
        let processes: Arc<[Process]> = (0..size).map(|_| Process::default()).collect();
        let supervisor = Supervisor(processes.clone());
        let supervise = move || {
            let (mut restarts_left, mut free_left, mut short_runs) = (restarts, MOST_FREE_RESTARTS, 0_u32);
            loop {
                let (start, run) = (Instant::now(), || run(&processes));
                let outcome = catch_panic("the supervisor", run).unwrap_or_else(|panic| Err(Error::System(panic)));
                short_runs = if start.elapsed() < CRASH_LOOP { short_runs + 1 } else { 0 };
                let next_start = start + (START_INTERVAL * (1 << short_runs.saturating_sub(3).min(8))).min(CRASH_LOOP);
                let Exit { status, parting, .. } = match outcome {
                    Ok(exit) => exit,
                    Err(error) => return report(Event::Ended(Err(error))),
                };
                if parting == Some(Parting::Drained) {
                    report(Event::Drained);
                }
                let is_free = status.code() == Some(ABORT_HUNG) || parting == Some(Parting::Dropped);
                let left = if is_free && free_left > 0 { &mut free_left } else { &mut restarts_left };
                if status.success() || *left == 0 || !processes[0].is_wanted_at(next_start) {
                    return report(Event::Ended(Ok(status)));
                }
                *left -= 1;
                report(Event::Restarting(status));
            }
        };
        let started = thread::Builder::new().name("reknit-supervise".into()).spawn(supervise);
        started.map(|_| supervisor).map_err(|error| Error::system("start a supervisor", error))
    }

    /// Sends SIGTERM, which drains the workers, and does not restart them.
    pub fn drain(&self) {
        self.0.iter().for_each(|process| process.end(Signal::TERM));
    }

    /// Sends SIGKILL, and does not restart the workers.
    pub fn kill(&self) {
        self.0.iter().for_each(|process| process.end(Signal::KILL));
    }
}
