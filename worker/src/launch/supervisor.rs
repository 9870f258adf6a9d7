//! The supervisor: it runs one worker's command, tells the coordinator the moment that it dies, and restarts it.

use std::ffi::OsString;
use std::io;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use reknit_collectives::{ABORT_HUNG, catch_panic};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpgid, kill_process, waitid};

use super::guardian::ProcessGroup;
use super::relay::Relay;
use super::timed_thread::TimedThread;
use crate::lifeline::{self, Watcher};
use crate::output::STDERR;
use crate::request::DeathNotice;
use crate::{Config, Error, Result};

/// How long the notice of a death can hold up a supervisor that has been told to end.
const NOTICE_PATIENCE: Duration = Duration::from_secs(1);
/// Starts are at least this far apart, so that a command that fails at once does not spin.
const START_INTERVAL: Duration = Duration::from_millis(250);
/// After three runs in a row that are shorter than this, the interval doubles with each further one, up to this.
const CRASH_LOOP: Duration = Duration::from_secs(8);

/// A worker that has ended itself because NCCL's abort hung is not at fault, so it is restarted up to this many times
/// without using up its `restarts`.
const MOST_HUNG_ABORTS: u32 = 10;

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

/// A supervised command. It is killed if this process ends, however that happens.
#[derive(Clone, Default)]
pub struct Supervisor {
    child: Arc<Mutex<Child>>,
    /// Notified when the command is told to end.
    ended: Arc<Condvar>,
}

#[derive(Default)]
struct Child {
    /// Set only while the process has not been reaped, so that the id cannot belong to another.
    pid: Option<Pid>,
    lifeline: Option<Arc<Watcher>>,
    /// The signal that was sent to end the command for good.
    ending: Option<Signal>,
}

impl Supervisor {
    /// Starts `command` with `config` and `variables` in its environment, and again up to `restarts` times if it fails.
    pub fn start(
        config: Config,
        variables: Vec<(String, String)>,
        command: Vec<OsString>,
        restarts: u32,
        report: impl Fn(Event) + Clone + Send + 'static,
    ) -> Result<Supervisor> {
        config.check()?;
        let notice = DeathNotice::new(&config)?;
        let supervisor = Supervisor::default();
        let this = supervisor.clone();
        let supervise = move || {
            let (mut restarts_left, mut hangs_left, mut short_runs) = (restarts, MOST_HUNG_ABORTS, 0_u32);
            loop {
                let start = Instant::now();
                let run = || this.run(&config, &notice, &variables, &command, report.clone());
                let outcome = catch_panic("the supervisor", run).unwrap_or_else(|panic| Err(Error::System(panic)));
                short_runs = if start.elapsed() < CRASH_LOOP { short_runs + 1 } else { 0 };
                let next_start = start + (START_INTERVAL * (1 << short_runs.saturating_sub(3).min(8))).min(CRASH_LOOP);
                let has_hung = outcome.as_ref().is_ok_and(|status| status.code() == Some(ABORT_HUNG));
                let left = if has_hung && hangs_left > 0 { &mut hangs_left } else { &mut restarts_left };
                match outcome {
                    Ok(status) if !status.success() && *left > 0 && this.is_wanted_at(next_start) => {
                        *left -= 1;
                        report(Event::Restarting(status));
                    }
                    outcome => return report(Event::Ended(outcome)),
                }
            }
        };
        let started = thread::Builder::new().name("reknit-supervise".into()).spawn(supervise);
        started.map(|_| supervisor).map_err(|error| Error::system("start a supervisor", error))
    }

    /// Sends SIGTERM, which drains the worker, and does not restart it.
    pub fn drain(&self) {
        self.end(Signal::TERM);
    }

    /// Sends SIGKILL, and does not restart the worker.
    pub fn kill(&self) {
        self.end(Signal::KILL);
    }

    fn end(&self, signal: Signal) {
        let mut child = self.child.lock();
        child.ending = Some(signal);
        // SIGTERM goes to the worker itself. A script that has started it would die of that, and have the worker
        // killed.
        let holder = child.lifeline.as_ref().and_then(|lifeline| lifeline.holder()).filter(|_| signal == Signal::TERM);
        let own =
            |pid| holder.filter(|&holder| getpgid(Some(holder)).is_ok_and(|group| Ok(group) == getpgid(Some(pid))));
        child.pid.map(|pid| kill_process(own(pid).unwrap_or(pid), signal));
        self.ended.notify_all();
    }

    /// Waits for `time`, and says whether nobody has ended the command by then.
    fn is_wanted_at(&self, time: Instant) -> bool {
        let mut child = self.child.lock();
        self.ended.wait_while_until(&mut child, |child| child.ending.is_none(), time);
        child.ending.is_none()
    }

    fn run(
        &self,
        config: &Config,
        notice: &DeathNotice,
        variables: &[(String, String)],
        argv: &[OsString],
        report: impl Fn(Event) + Clone + Send + 'static,
    ) -> Result<ExitStatus> {
        let (program, arguments) = argv.split_first().ok_or_else(|| Error::Invalid("no command was given".into()))?;
        let failed = |error: io::Error| Error::system(&format!("run {program:?}"), error);
        let (group, watcher) = (ProcessGroup::new().map_err(failed)?, Arc::new(Watcher::new().map_err(failed)?));
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).env(lifeline::VARIABLE, watcher.path());
        for (name, value) in config.to_env().chain(variables.to_vec()) {
            if value.is_empty() {
                command.env_remove(name)
            } else {
                command.env(name, value)
            };
        }
        // A command that shared a full pipe would block in its own code, even as it printed why it dies.
        if STDERR.has_reader() {
            command.stderr(Stdio::piped());
        }
        group.adopt(&mut command);
        let mut process = command.spawn().map_err(failed)?;
        let pid = Pid::from_child(&process);
        {
            let mut child = self.child.lock();
            (child.pid, child.lifeline) = (Some(pid), Some(watcher.clone()));
            child.ending.map(|signal| kill_process(pid, signal));
        }

        let (notice, lifeline) = (notice.clone(), watcher.clone());
        let notify = move |dead| notice.send(dead);
        let (stdout, stderr, lines) = (process.stdout.take(), process.stderr.take(), report.clone());
        let threads = || {
            let stdout = stdout.map(|stdout| Relay::lines(stdout, move |line| lines(Event::Line(line)))).transpose()?;
            let stderr = stderr.map(|stderr| Relay::bytes(stderr, |bytes| STDERR.pass_on(bytes))).transpose()?;
            io::Result::Ok((TimedThread::spawn("reknit-notify", move || lifeline.watch(notify))?, [stdout, stderr]))
        };
        let threads = threads().inspect_err(|_| _ = kill_process(pid, Signal::KILL));

        let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
        self.child.lock().pid = None;
        let status = process.wait();
        drop(group);
        watcher.stop();
        let (notices, relays) = threads.map_err(|error| Error::system("start a supervisor's thread", error))?;
        while !notices.ends_within(NOTICE_PATIENCE) && self.child.lock().ending.is_none() {}
        relays.iter().flatten().for_each(Relay::wait);
        if watcher.was_drained() {
            report(Event::Drained);
        }
        status.map_err(failed)
    }
}
