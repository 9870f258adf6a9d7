//! One worker's process: it runs the command, and tells the coordinator the moment that it dies.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpgid, kill_process, waitid};

use super::capture::Tap;
use super::guardian::ProcessGroup;
use super::relay::Relay;
use super::timed_thread::TimedThread;
use crate::lifeline::{self, Parting, Watcher};
use crate::output::STDERR;
use crate::request::DeathNotice;
use crate::{Config, Error, Result};

/// How long the notice of a death can hold up a supervisor that has been told to end.
const NOTICE_PATIENCE: Duration = Duration::from_secs(1);

/// Variables for a command. One that is blank is removed.
pub type Variables = Vec<(String, String)>;

#[derive(Clone, Copy)]
pub(super) struct Exit {
    pub status: ExitStatus,
    pub parting: Option<Parting>,
    /// Whether it was alive until [`Process::stop`].
    pub was_stopped: bool,
}

#[derive(Default)]
pub(super) struct Process {
    child: Mutex<Child>,
    /// Notified when the command is told to end.
    ended: Condvar,
}

#[derive(Default)]
struct Child {
    /// Set only while the process has not been reaped, so that the id cannot belong to another.
    pid: Option<Pid>,
    lifeline: Option<Arc<Watcher>>,
    /// The signal that was sent to end the command for good.
    ending: Option<Signal>,
    /// Whether this one run has been stopped.
    is_stopped: bool,
    /// Set at the worker's death. A large process takes seconds from there to its exit.
    has_died: Arc<AtomicBool>,
}

impl Process {
    pub fn end(&self, signal: Signal) {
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
    pub fn is_wanted_at(&self, time: Instant) -> bool {
        let mut child = self.child.lock();
        self.ended.wait_while_until(&mut child, |child| child.ending.is_none(), time);
        child.ending.is_none()
    }

    /// Kills the process, and any that starts before [`reset`](Self::reset).
    pub fn stop(&self) {
        let mut child = self.child.lock();
        child.is_stopped |= !child.has_died.load(SeqCst);
        child.pid.map(|pid| kill_process(pid, Signal::KILL));
    }

    /// Forgets the last run.
    pub fn reset(&self) {
        let mut child = self.child.lock();
        (child.is_stopped, child.lifeline, child.has_died) = Default::default();
    }

    /// What the worker has said so far.
    pub fn parting(&self) -> Option<Parting> {
        self.child.lock().lifeline.as_ref()?.parting()
    }

    /// Runs the command once, and says how it has ended.
    pub fn run(
        &self,
        config: &Config,
        notice: &DeathNotice,
        variables: &[(String, String)],
        argv: &[OsString],
        tap: &Tap,
        on_line: impl Fn(Vec<u8>) + Send + 'static,
    ) -> Result<Exit> {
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
        if STDERR.has_reader() || tap.is_in_use() {
            command.stderr(Stdio::piped());
        }
        group.adopt(&mut command);
        let mut process = command.spawn().map_err(failed)?;
        let pid = Pid::from_child(&process);
        {
            let mut child = self.child.lock();
            (child.pid, child.lifeline) = (Some(pid), Some(watcher.clone()));
            child.ending.or(child.is_stopped.then_some(Signal::KILL)).map(|signal| kill_process(pid, signal));
        }

        let (notice, lifeline, has_died) = (notice.clone(), watcher.clone(), self.child.lock().has_died.clone());
        let notify = move |dead| {
            has_died.store(true, SeqCst);
            notice.send(dead);
        };
        let (stdout, stderr) = (process.stdout.take(), process.stderr.take());
        let threads = || {
            let (mut out, mut err) = (tap.stream(on_line), tap.stream(|bytes| STDERR.pass_on(bytes)));
            let stdout = stdout.map(|stdout| Relay::lines(stdout, move |line| out.take(line))).transpose()?;
            let stderr = stderr.map(|stderr| Relay::bytes(stderr, move |bytes| err.take(bytes))).transpose()?;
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
        let status = status.map_err(failed)?;
        let was_stopped = self.child.lock().is_stopped && status.signal() == Some(libc::SIGKILL);
        Ok(Exit { status, parting: watcher.parting(), was_stopped })
    }
}
