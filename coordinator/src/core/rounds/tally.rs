//! The votes on one attempt (rules 1 and 2).

use std::collections::BTreeSet;
use std::time::Duration;

use reknit_protocol::{Attempt, Ballot, Incarnation, Position, Spent};

/// What the yes votes of an attempt add up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub batches: u64,
    pub samples: u64,
    pub spent: Spent,
}

/// What the votes on an attempt have come to.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Vetoed(Attempt),
    /// Every member that is left has voted yes. `next` is the position of the step after this one.
    Unanimous {
        attempt: Attempt,
        next: Position,
        work: Work,
    },
}

#[derive(Debug)]
pub struct Tally {
    attempt: Attempt,
    /// Whether the attempt only restores a checkpoint, and so leaves the position as it is.
    restores: bool,
    /// The members that have yet to vote.
    awaited: BTreeSet<Incarnation>,
    /// The position and the settings of the first yes vote.
    claim: Option<(Position, u64)>,
    is_vetoed: bool,
    work: Work,
}

impl Tally {
    pub fn new(attempt: Attempt, restores: bool, voters: BTreeSet<Incarnation>) -> Tally {
        Tally { attempt, restores, awaited: voters, claim: None, is_vetoed: false, work: Work::default() }
    }

    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    pub fn awaited(&self) -> &BTreeSet<Incarnation> {
        &self.awaited
    }

    /// Counts a vote. False if none was expected of this worker.
    pub fn count(&mut self, voter: Incarnation, ballot: &Ballot) -> bool {
        if !self.awaited.remove(&voter) {
            return false;
        }
        // Members that run different steps are sorted out at the gate, where they send their settings in full.
        self.is_vetoed |= match *ballot {
            Ballot::Yes { position, settings, effort, .. } => {
                self.work = Work {
                    batches: self.work.batches.saturating_add(effort.batches),
                    samples: self.work.samples.saturating_add(effort.samples),
                    spent: self.work.spent.merge(effort.spent, Duration::saturating_add),
                };
                *self.claim.get_or_insert((position, settings)) != (position, settings)
            }
            Ballot::No | Ballot::LinkFailed { .. } => true,
        };
        true
    }

    pub fn stop_waiting_for(&mut self, voter: Incarnation) {
        self.awaited.remove(&voter);
    }

    pub fn veto(&mut self) {
        self.is_vetoed = true;
    }

    /// `None` while more votes are needed.
    pub fn outcome(&self) -> Option<Outcome> {
        if self.is_vetoed {
            return Some(Outcome::Vetoed(self.attempt));
        }
        let (position, _) = self.claim.filter(|_| self.awaited.is_empty())?;
        let next = Position { index: position.index.saturating_add((!self.restores).into()), ..position };
        Some(Outcome::Unanimous { attempt: self.attempt, next, work: self.work })
    }
}
