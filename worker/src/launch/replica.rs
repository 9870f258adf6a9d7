//! One start of a replica: a process for each rank, with a fresh store for torch, until all of them have ended.
//!
//! A rank whose sibling is gone may hang in a collective of torch's, so it is killed. A replica that spans machines would
//! need their supervisors to share this decision, and the replica's id.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::capture::{Capture, Tap};
use super::process::{Exit, Process, Variables};
use super::torch::TorchEnvironment;
use crate::lifeline::Parting;
use crate::lockstep::{self, Pipes};
use crate::random::random;
use crate::request::DeathNotice;
use crate::{Config, Error, Result};

const POLL: Duration = Duration::from_millis(25);
/// How long ranks have to report their own errors, once a sibling has exited or has left the job.
const AFTER_EXIT: Duration = Duration::from_secs(1);
const AFTER_PARTING: Duration = Duration::from_secs(5);
/// How long one has that may be saving its results, or a last checkpoint without coordinators.
const LAST_SAVE: Duration = Duration::from_secs(120);

pub(super) struct Ranks {
    name: String,
    each: Vec<(Config, Variables)>,
    command: Vec<OsString>,
    taps: Vec<Tap>,
    notice: DeathNotice,
}

fn is_sent_home(parting: Option<Parting>) -> bool {
    matches!(parting, Some(Parting::Drained | Parting::Unneeded))
}

impl Ranks {
    pub fn new(
        name: &str,
        mut each: Vec<(Config, Variables)>,
        command: Vec<OsString>,
        capture: &Capture,
    ) -> Result<Ranks> {
        let size = each.len() as u32;
        for (rank, (config, _)) in (0..).zip(&mut each) {
            config.place_in_replica(name, 0, rank, size);
            config.check()?;
        }
        let first = each.first().ok_or_else(|| Error::Invalid("a replica needs at least 1 worker".into()))?;
        let taps = each.iter().map(|(config, _)| capture.tap(&config.name)).collect::<Result<_>>()?;
        Ok(Ranks { name: name.into(), notice: DeathNotice::new(&first.0)?, each, command, taps })
    }

    /// Gives the end that stands for the whole replica.
    pub fn run(&self, processes: &[Process], on_line: impl Fn(Vec<u8>) + Clone + Send + 'static) -> Result<Exit> {
        let failed = |error| Error::system(&format!("start the replica {}", self.name), error);
        let torch = TorchEnvironment::new(self.each.len() as u32).map_err(failed)?;
        let (pipes, id) = (Pipes::new(self.each.len()).map_err(failed)?, random());
        processes.iter().for_each(Process::reset);
        let exits = thread::scope(|scope| {
            let (sender, ends) = mpsc::channel();
            for (rank, ((config, variables), process)) in self.each.iter().zip(processes).enumerate() {
                let mut config = config.clone();
                config.place_in_replica(&self.name, id, rank as u32, self.each.len() as u32);
                let lockstep = vec![(lockstep::VARIABLE.into(), pipes.paths())];
                let variables = [torch.variables(rank as u32), lockstep, variables.clone()].concat();
                let (own, tap, on_line) = (sender.clone(), &self.taps[rank], on_line.clone());
                let run = move || {
                    own.send((rank, process.run(&config, &self.notice, &variables, &self.command, tap, on_line)))
                };
                if let Err(error) = thread::Builder::new().name("reknit-rank".into()).spawn_scoped(scope, run) {
                    let _ = sender.send((rank, Err(failed(error))));
                }
            }
            drop(sender);
            watch(processes, &ends)
        });
        Ok(self.judge(&exits.into_iter().map(|(rank, exit)| Ok((rank, exit?))).collect::<Result<Vec<_>>>()?))
    }

    fn judge(&self, exits: &[(usize, Exit)]) -> Exit {
        let Some((rank, exit)) = at_fault(exits) else {
            let parting = exits.iter().find_map(|(_, exit)| exit.parting.filter(|&one| one == Parting::Drained));
            return Exit { status: ExitStatus::from_raw(0), parting, was_stopped: false };
        };
        if exit.parting == Some(Parting::Dropped) {
            tracing::warn!("{} has been dropped from the job, so its workers have been ended", self.name);
        } else {
            tracing::warn!("{} has failed, so all of {} has been ended", self.each[rank].0.name, self.name);
        }
        exit
    }
}

/// The rank whose failure stands for the replica, if that has failed. `exits` are in the order in which they came.
fn at_fault(exits: &[(usize, Exit)]) -> Option<(usize, Exit)> {
    let first_home = exits.iter().position(|(_, exit)| is_sent_home(exit.parting));
    // The job has no more use for this replica, and this rank was not yet in it, or was waiting for a sibling.
    let is_excused = |at: usize, exit: &Exit| match (first_home, exit.parting) {
        (Some(first), None) => {
            let lacks_sibling = first < at && exit.status.code().is_some();
            exit.was_stopped || lacks_sibling || exit.status.signal() == Some(libc::SIGTERM)
        }
        (_, parting) => is_sent_home(parting) && exit.was_stopped,
    };
    let failures = exits.iter().enumerate().filter(|(at, (_, exit))| !exit.status.success() && !is_excused(*at, exit));
    // Ranks that were dropped or stopped have only followed the one at fault, if there is any.
    failures.map(|(_, &failure)| failure).min_by_key(|(_, exit)| match exit.parting {
        Some(Parting::Failed) => 0,
        Some(Parting::Dropped) => 1,
        _ => 2 * u8::from(exit.was_stopped),
    })
}

/// Waits for all ranks, and kills those that are of no more use without a sibling.
fn watch(processes: &[Process], ends: &Receiver<(usize, Result<Exit>)>) -> Vec<(usize, Result<Exit>)> {
    let (mut exits, mut failed_at, mut left_at, mut home_at) = (Vec::new(), None, None, None);
    let mut last_exit = Instant::now();
    loop {
        match ends.recv_timeout(POLL) {
            Ok(end) => {
                exits.push(end);
                last_exit = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return exits,
        }
        let partings = Vec::from_iter(processes.iter().map(Process::parting));
        let since = |moment: &mut Option<Instant>, has_come: bool| {
            *moment = moment.or(has_come.then(Instant::now));
            moment.map_or(Duration::ZERO, |moment| moment.elapsed())
        };
        let failed =
            since(&mut failed_at, exits.iter().any(|(_, exit)| !exit.as_ref().is_ok_and(|one| one.status.success())));
        let left =
            since(&mut left_at, partings.iter().any(|one| matches!(one, Some(Parting::Dropped | Parting::Failed))));
        let home = since(&mut home_at, partings.iter().copied().any(is_sent_home));
        let running = || (0..processes.len()).filter(|rank| exits.iter().all(|(ended, _)| ended != rank));
        let are_all_dropped = running().all(|rank| partings[rank] == Some(Parting::Dropped));
        let is_due = |&rank: &usize| match partings[rank] {
            // Orphans write in turn, so each has its time from the exit of the one before.
            Some(Parting::Finished | Parting::Orphaned) => failed.max(left).min(last_exit.elapsed()) > LAST_SAVE,
            Some(Parting::Drained | Parting::Unneeded) => !exits.is_empty() && last_exit.elapsed() > LAST_SAVE,
            None if home > AFTER_PARTING => true,
            _ => are_all_dropped || failed > AFTER_EXIT || left > AFTER_PARTING,
        };
        running().filter(is_due).for_each(|rank| processes[rank].stop());
    }
}

#[cfg(test)]
mod tests {
    use Parting::*;

    use super::*;

    const KILLED: i32 = libc::SIGKILL;
    const RAISED: i32 = 1 << 8;

    /// Each rank's raw status and parting, in the order of their exits. A status of `None` was stopped.
    fn blamed(ends: &[(Option<i32>, Option<Parting>)]) -> Option<usize> {
        let exit = |&(status, parting): &(Option<i32>, _)| Exit {
            status: ExitStatus::from_raw(status.unwrap_or(KILLED)),
            parting,
            was_stopped: status.is_none(),
        };
        at_fault(&Vec::from_iter(ends.iter().map(exit).enumerate())).map(|(rank, _)| rank)
    }

    #[test]
    fn a_rank_that_is_sent_home_hides_no_failure_of_a_sibling() {
        for home in [Drained, Unneeded] {
            let home = (Some(0), Some(home));
            assert_eq!(blamed(&[(Some(KILLED), None), home]), Some(0));
            assert_eq!(blamed(&[home, (Some(KILLED), None)]), Some(1));
            assert_eq!(blamed(&[(Some(RAISED), None), home]), Some(0));
            assert_eq!(blamed(&[home, (Some(RAISED), Some(Failed))]), Some(1));
            assert_eq!(blamed(&[home, (Some(RAISED), home.1)]), Some(1));
            assert_eq!(blamed(&[home, (None, Some(Orphaned))]), Some(1));
        }
    }

    #[test]
    fn a_rank_that_had_not_joined_when_its_replica_was_sent_home_has_not_failed() {
        let home = (Some(0), Some(Drained));
        assert_eq!(blamed(&[(Some(libc::SIGTERM), None), home]), None);
        for status in [None, Some(RAISED)] {
            assert_eq!(blamed(&[home, (status, None)]), None);
        }
        assert_eq!(blamed(&[home, (None, Some(Drained))]), None);
    }

    #[test]
    fn ranks_that_have_only_followed_are_not_blamed() {
        let dropped = (Some(RAISED), Some(Dropped));
        assert_eq!(blamed(&[dropped, (Some(KILLED), None)]), Some(1));
        assert_eq!(blamed(&[dropped, (None, Some(Failed))]), Some(1));
        assert_eq!(blamed(&[(None, None), dropped]), Some(1));
        assert_eq!(blamed(&[(Some(0), Some(Finished)), (None, None)]), Some(1));
    }
}
