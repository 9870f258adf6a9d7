//! Supervised workers, and one stream of what happens to them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use reknit_worker::Config;
use reknit_worker::launch::{Capture, Event, Supervisor, Variables, unless_set};
use reknit_worker::output::{self, STDOUT};
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

/// Events that may wait before workers are held up.
const BACKLOG: usize = 256;

/// One worker, or one replica.
struct Supervised {
    name: String,
    workers: Vec<String>,
    /// `None` once it has ended.
    supervisor: Option<Supervisor>,
}

pub struct Launcher {
    command: Vec<OsString>,
    restarts: u32,
    capture: Capture,
    /// Events name them by their positions here.
    workers: Vec<Supervised>,
    sender: SyncSender<Option<(usize, Event)>>,
    events: Receiver<Option<(usize, Event)>>,
    /// Whether the workers' lines go to stdout instead of becoming events.
    passes_output: bool,
    first_sigterm: Option<Instant>,
    lost_stdout: bool,
}

impl Launcher {
    pub fn new(command: Vec<OsString>, restarts: u32) -> Launcher {
        let (sender, events) = sync_channel(BACKLOG);
        let (capture, workers, passes_output, first_sigterm, lost_stdout) = Default::default();
        Launcher { command, restarts, capture, workers, sender, events, passes_output, first_sigterm, lost_stdout }
    }

    /// Runs the workers in the foreground. Their lines go to this process's stdout, and they are drained if that is closed.
    /// SIGTERM drains them too, and a later one kills them. Any other signal ends this process, and with it the workers.
    pub fn in_foreground(mut self, capture: Capture) -> Result<Launcher> {
        let (mut signals, sender) = (Signals::new([SIGTERM])?, self.sender.clone());
        let forward = move || {
            for _ in signals.forever() {
                output::hurry();
                let _ = sender.send(None);
            }
        };
        let thread = std::thread::Builder::new().name("reknit-signals".into()).spawn(forward);
        thread.map_err(|error| anyhow!("cannot start a thread for signals: {error}"))?;
        (self.passes_output, self.capture) = (true, capture);
        Ok(self)
    }

    pub fn start(&mut self, config: Config, variables: Variables) -> Result<()> {
        let (name, variables) = (config.name.clone(), unbuffered(variables));
        let supervisor =
            Supervisor::start(config, variables, self.command.clone(), &self.capture, self.restarts, self.reporter())?;
        self.workers.push(Supervised { workers: vec![name.clone()], name, supervisor: Some(supervisor) });
        Ok(())
    }

    pub fn start_replica(&mut self, name: String, ranks: &[(Config, Variables)]) -> Result<()> {
        let workers = ranks.iter().map(|(config, _)| config.name.clone()).collect();
        let ranks = ranks.iter().cloned().map(|(config, variables)| (config, unbuffered(variables))).collect();
        let supervisor = Supervisor::start_replica(
            &name,
            ranks,
            self.command.clone(),
            &self.capture,
            self.restarts,
            self.reporter(),
        )?;
        self.workers.push(Supervised { name, workers, supervisor: Some(supervisor) });
        Ok(())
    }

    /// Takes the events of what is started next.
    fn reporter(&self) -> impl Fn(Event) + Clone + Send + use<> {
        let (number, sender, passes_output) = (self.workers.len(), self.sender.clone(), self.passes_output);
        move |event| match event {
            Event::Line(line) if passes_output => STDOUT.pass_on(line),
            event => drop(sender.send(Some((number, event)))),
        }
    }

    /// Whether the workers have been told to end, by SIGTERM or because stdout was closed.
    pub fn is_terminated(&self) -> bool {
        self.first_sigterm.is_some() || self.lost_stdout
    }

    /// Whether the workers were drained because stdout was closed, before any SIGTERM.
    pub fn has_lost_stdout(&self) -> bool {
        self.lost_stdout
    }

    pub fn name(&self, number: usize) -> &str {
        &self.workers[number].name
    }

    /// The names of a replica's workers, or of the one worker.
    pub fn workers_of(&self, number: usize) -> &[String] {
        &self.workers[number].workers
    }

    pub fn worker(&self, number: usize) -> Option<&Supervisor> {
        self.workers[number].supervisor.as_ref()
    }

    pub fn running(&self) -> impl Iterator<Item = &Supervisor> {
        self.workers.iter().filter_map(|one| one.supervisor.as_ref())
    }

    pub fn running_names(&self) -> Vec<&str> {
        let running = self.workers.iter().filter(|one| one.supervisor.is_some());
        running.flat_map(|one| &one.workers).map(String::as_str).collect()
    }

    /// The next event and whose it is, or `None` if there is none for a moment.
    pub fn poll(&mut self) -> Option<(usize, Event)> {
        if self.passes_output && !self.is_terminated() && STDOUT.is_closed() {
            self.lost_stdout = true;
            tracing::warn!("stdout has been closed; draining {}", self.running_names().join(", "));
            self.running().for_each(Supervisor::drain);
        }
        let Some((number, event)) = self.events.recv_timeout(Duration::from_millis(100)).ok()? else {
            // A signal to a process group and one from an orchestrator may come together, and count as one.
            let again = self.first_sigterm.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(2);
            self.running().for_each(if again { Supervisor::kill } else { Supervisor::drain });
            return None;
        };
        match &event {
            Event::Line(_) | Event::Drained => {}
            Event::Restarting(status) => {
                tracing::warn!("{} {}; starting it again", self.name(number), describe(*status))
            }
            Event::Ended(_) => self.workers[number].supervisor = None,
        }
        Some((number, event))
    }

    /// Waits until all have ended. It gives the exit status of the first that has failed, or `drained_status`, or 0.
    pub fn wait(mut self, drained_status: u8) -> Result<u8> {
        let (mut drained, mut failure) = (BTreeSet::new(), None);
        let mut was_drained = false;
        while self.running().next().is_some() {
            let (number, status) = match self.poll() {
                Some((number, Event::Ended(status))) => (number, status?),
                Some((number, Event::Drained)) => {
                    drained.insert(number);
                    continue;
                }
                _ => continue,
            };
            match status.signal() {
                // It had not joined the job yet, or had left it, so there was nothing to drain.
                Some(SIGTERM) if self.is_terminated() => was_drained = true,
                None if status.success() => was_drained |= drained.contains(&number),
                signal => {
                    if signal.is_some() || self.workers.iter().map(|one| one.workers.len()).sum::<usize>() > 1 {
                        tracing::warn!("{} {}", self.name(number), describe(status));
                    }
                    failure.get_or_insert(exit_code(status));
                }
            }
        }
        let drained_status = if self.has_lost_stdout() { crate::stdout::CLOSED_STATUS } else { drained_status };
        Ok(failure.unwrap_or(if was_drained { drained_status } else { 0 }))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.running().for_each(Supervisor::kill);
        while self.running().next().is_some() {
            self.poll();
        }
    }
}

/// Python holds back what it prints to a pipe, and a kill would lose that.
fn unbuffered(mut variables: Variables) -> Variables {
    variables.extend(unless_set("PYTHONUNBUFFERED", "1"));
    variables
}

pub fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("was killed by {name}"),
            None => format!("was killed by signal {signal}"),
        },
        None => format!("exited with status {}", exit_code(status)),
    }
}

/// The status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
