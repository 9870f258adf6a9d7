//! The work that a member keeps from one attempt at a step to the next.

use std::sync::Arc;

use parking_lot::Mutex;
use reknit_protocol::{Plan, Position, RunId, Transfer, ViewId};

use super::division::{Claim, Division, Note, Runs};
use crate::error::{Error, Result};
use crate::gradients::Accumulator;
use crate::loops::Loops;

/// What has become of the sums of an aborted attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remains {
    /// They are those of the micro-batches that the member took.
    Whole,
    /// Parts of them have been replaced by the sums over the whole step.
    Mixed,
    Lost,
    /// They were wrong, so those that other members have made of them are too.
    Wrong,
}

/// The micro-batches that a member has finished in a step.
pub(super) struct Work {
    /// How many the whole step has.
    pub total: u64,
    pub runs: Runs,
    pub accumulator: Accumulator,
    pub samples: u64,
    pub remains: Remains,
    pub has_voted_yes: bool,
}

/// Where a round's work is left if the attempt is aborted.
pub(super) type Shelf = Arc<Mutex<Option<Work>>>;

/// What work depends on. A founding names the member whose state all have.
type Basis = (Position, RunId, Option<ViewId>, Option<Transfer>);

/// One loop's kept work.
///
/// A program may gather results of its own from an attempt's micro-batches, and reduce them itself. Those would lack
/// the kept ones. So unless it has said otherwise, nothing is kept once it has called a collective in the loop.
pub(super) struct Kept {
    loops: Loops,
    shelf: Shelf,
    basis: Option<Basis>,
    /// What the program has asked for.
    wanted: Option<bool>,
    /// How many collectives it had called before the loop.
    calls_before: u64,
    has_explained: bool,
}

impl Kept {
    pub fn new(loops: &Loops, wanted: Option<bool>) -> Kept {
        let calls_before = loops.groups().program_calls();
        let (shelf, basis, has_explained) = Default::default();
        Kept { loops: loops.clone(), shelf, basis, wanted, calls_before, has_explained }
    }

    pub fn shelf(&self) -> Shelf {
        self.shelf.clone()
    }

    /// The count of the program's collectives beyond which kept work must not commit, if there is one.
    pub fn most_calls(&self) -> Option<u64> {
        self.wanted.is_none().then_some(self.calls_before)
    }

    fn has_called(&self) -> bool {
        self.most_calls().is_some_and(|most| self.loops.groups().program_calls() > most)
    }

    pub fn set_remains(&mut self, remains: Remains) {
        self.shelf.lock().iter_mut().for_each(|work| work.remains = remains);
    }

    /// The attempt of `plan` begins at `position`. After an abort, the members tell each other what they have.
    pub fn divide(&mut self, plan: &Plan, position: Position, fetches: bool) -> Result<Option<Division>> {
        let founding = matches!(plan.transfer, Transfer::Founding(_)).then(|| plan.transfer.clone());
        let (run, since) = self.loops.seat();
        let basis = Some((position, run, since, founding));
        let is_new_term = plan.last_commit.is_some_and(|commit| commit.term != plan.attempt.term);
        let follows_abort = plan.attempt.number > 0 || is_new_term;
        if std::mem::replace(&mut self.basis, basis.clone()) != basis || fetches || !follows_abort {
            *self.shelf.lock() = None;
        }
        if !follows_abort {
            return Ok(None);
        }
        let (note, world) = (self.note(), self.loops.world());
        let (size, rank) = (self.loops.runtime().config().replica_size(), world.rank().unwrap_or(0));
        let (division, own) = match world.run("kept work", |call| call.share("kept_work()", Ok(note.clone()))) {
            Ok(Some(notes)) => (Division::of(&notes.value, size), rank / size),
            // This attempt is lost too, and the work waits for the next. An objection to mixed sums may be lost with it.
            Ok(None) | Err(Error::StepAborted) => (Division::of(&[note], 1).filter(|own| !own.is_mixed), 0),
            Err(error) => return Err(error),
        };
        if division.as_ref().is_none_or(|division| division.kept[own].is_empty()) {
            *self.shelf.lock() = None;
        }
        Ok(division)
    }

    fn note(&mut self) -> Note {
        let (has_called, shelf) = (self.has_called(), self.shelf.lock());
        let work = shelf.as_ref().filter(|work| matches!(work.remains, Remains::Whole | Remains::Mixed));
        let claim = work.map(|work| Claim {
            total: work.total,
            runs: work.runs.clone(),
            is_mixed: work.remains == Remains::Mixed,
            has_voted_yes: work.has_voted_yes,
        });
        let claim = claim.filter(|claim| !claim.runs.is_empty());
        if claim.is_some() && has_called && !std::mem::replace(&mut self.has_explained, true) {
            tracing::info!(
                "{}: computes an aborted step's micro-batches again, since the program calls collectives in this loop. \
                 If those need nothing that it gathers from micro-batches, set keep_work to true",
                self.loops.runtime().name()
            );
        }
        let is_wrong = shelf.as_ref().is_some_and(|work| work.remains == Remains::Wrong);
        Note { claim, objects: has_called || is_wrong || self.wanted == Some(false) }
    }
}
