//! The pieces of sharded state that this worker has told its leaders it keeps.

use reknit_protocol::{Attempt, Keeping};

#[derive(Debug, Default)]
pub struct Pieces {
    /// Since its last commit.
    kept: Keeping,
    /// What it has if this attempt commits.
    offered: Option<(Attempt, Keeping)>,
    /// Whether it has lost its seat while it had sharded state, and has seen no commit since. Its last gather may have
    /// been cut short, and the job may have gone back to a checkpoint.
    is_void: bool,
}

impl Pieces {
    /// False if these are the pieces that it has anyway.
    pub fn offer(&mut self, attempt: Attempt, keeping: &Keeping) -> bool {
        self.offered = (*keeping != self.kept).then(|| (attempt, keeping.clone()));
        self.offered.is_some()
    }

    pub fn commit(&mut self, attempt: Attempt) {
        self.is_void = false;
        if let Some((_, keeping)) = self.offered.take().filter(|(offered, _)| *offered == attempt) {
            self.kept = keeping;
        }
    }

    pub fn lose_seat(&mut self) {
        self.is_void |= std::mem::take(&mut self.kept).is_sharded();
        self.offered = None;
    }

    /// What it keeps, and what it has offered with its open yes vote.
    pub fn report(&self, open_yes: Option<Attempt>) -> (Keeping, Option<Keeping>) {
        let offered = self.offered.as_ref().filter(|(attempt, _)| Some(*attempt) == open_yes);
        (self.kept.clone(), offered.map(|(_, keeping)| keeping.clone()))
    }

    pub fn is_sharded(&self) -> bool {
        self.kept.is_sharded()
    }

    pub fn is_void(&self) -> bool {
        self.is_void
    }
}
