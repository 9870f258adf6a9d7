//! A rank's waits for the other ranks of its replica. A worker that has none never waits.

use std::time::{Duration, Instant};

use reknit_protocol::Scope;

use super::core_lock::INTERRUPT_POLL;
use super::process::Runtime;
use crate::error::{Error, Result};
use crate::host::{Host, ending};
use crate::lockstep::Count;

const ADVICE: &str = "Either of them may have left out a collective of torch's. No rank may skip a forward or a \
                      backward pass; give that micro-batch step.weight(0) instead";

pub(crate) struct Siblings<'a>(pub &'a Runtime);

impl Siblings<'_> {
    /// Whether all ranks say yes. One that says no does not wait for the others.
    pub fn agree(&self, is_yes: bool) -> Result<bool> {
        let limit = self.0.timeouts().step;
        let count = self.vote(is_yes, limit, |count| !is_yes || count.is_refused || count.awaited.is_empty())?;
        match count.awaited.first().filter(|_| is_yes && !count.is_refused) {
            Some(&rank) => {
                let text = format!("{}. {ADVICE}", self.describe(rank, limit));
                // The program may hang in a collective of its own before it comes to see the error.
                tracing::error!("{text}");
                Err(self.0.fail(Error::Mismatch(text)))
            }
            None => Ok(is_yes && !count.is_refused),
        }
    }

    /// Says that this rank has come through some of the program's code.
    pub fn pass(&self) -> Result<()> {
        self.vote(true, Duration::ZERO, |_| true).map(drop)
    }

    /// Says that the program's code has failed here. False if another rank does not come out of it soon, because it
    /// waits there for this one. The replica is then of no more use.
    pub fn meet_after_failure(&self) -> Result<bool> {
        Ok(self.vote(false, self.0.timeouts().silence, |count| count.awaited.is_empty())?.awaited.is_empty())
    }

    /// The same, where this worker fails with `text` if its replica is of no more use.
    pub fn meet_or_fail(&self, text: &str) -> Result<()> {
        if self.meet_after_failure()? { Ok(()) } else { Err(self.0.fail(Error::Failed(text.into()))) }
    }

    /// Refuses every further turn in `scope`.
    pub fn leave(&self, scope: Scope) {
        if let Some(Err(error)) = self.0.lockstep().map(|lockstep| lockstep.lock().leave(scope)) {
            self.broken(error);
        }
    }

    fn broken(&self, error: std::io::Error) -> Error {
        self.0.fail(Error::system("reach the rest of this worker's replica", error))
    }

    fn describe(&self, rank: usize, waited: Duration) -> String {
        format!("{} has waited {waited:.0?} for rank {rank} of its replica", self.0.name())
    }

    /// Gives the count once it `is_settled`, or as it stands after `limit`.
    fn vote(&self, is_yes: bool, limit: Duration, is_settled: impl Fn(&Count) -> bool) -> Result<Count> {
        let Some(lockstep) = self.0.lockstep() else { return Ok(Count { awaited: Vec::new(), is_refused: false }) };
        let (scope, mut warning) = (self.0.with(|core| core.scope()), Some(4 * self.0.timeouts().silence));
        let (turn, mut waited) = (lockstep.lock().vote(scope, is_yes), Duration::ZERO);
        let turn = turn.map_err(|error| self.broken(error))?;
        loop {
            let count = lockstep.lock().count(turn);
            if is_settled(&count) || waited >= limit {
                return Ok(count);
            }
            if let Some((_, &rank)) = warning.take_if(|after| waited > *after).zip(count.awaited.first()) {
                tracing::warn!("{}. {ADVICE}", self.describe(rank, waited));
            }
            if waited >= INTERRUPT_POLL {
                self.0.check_interrupt();
            }
            self.0.with(|core| ending(core)).map_or(Ok(()), Err)?;
            let (start, outcome) = (Instant::now(), lockstep.lock().wait(turn, INTERRUPT_POLL));
            outcome.map_err(|error| self.broken(error))?;
            // The time for which this process was paused does not count.
            waited += start.elapsed().min(2 * INTERRUPT_POLL);
        }
    }
}
