//! How a worker's part in the job comes to its end.
//!
//! An orphan is a holder that has lost its coordinators for good, or its own means to take part. It must save before it
//! ends, so its program goes on to the start of the next step, where the state is whole. Calls outside a step need no
//! coordinator unless they are disturbed.

use crate::error::Error;

#[derive(Debug, Default)]
pub struct Exit {
    /// Whether it is to leave at the next commit.
    is_draining: bool,
    /// Whether its program has ended well.
    is_finishing: bool,
    /// The error that an orphan ends with, until it has tried to save.
    orphaned_by: Option<Error>,
    /// The micro-batch that the job was stopped for.
    poison: Option<u64>,
    outcome: Option<Result<(), Error>>,
}

impl Exit {
    /// Says whether it was not draining before.
    pub fn drain(&mut self) -> bool {
        !std::mem::replace(&mut self.is_draining, true)
    }

    pub fn finish(&mut self) {
        self.is_finishing = true;
    }

    pub fn orphan(&mut self, error: Error) {
        debug_assert!(self.outcome.is_none() && self.orphaned_by.is_none(), "a worker is orphaned after its end");
        self.orphaned_by = Some(error);
    }

    /// The orphan has tried to save. If it was draining and has succeeded, it has done all that it was asked to.
    pub fn end_after_last_save(&mut self, is_saved: bool) {
        let error = self.orphaned_by.take();
        if is_saved && self.is_draining {
            self.outcome = Some(Err(Error::Released("drained".into())));
        } else if let Some(error) = error {
            self.end(Err(error));
        }
    }

    /// Ends an orphan that cannot come to its next step. It may still save. This does nothing on any other worker.
    pub fn end_if_orphaned(&mut self) {
        if let Some(error) = self.orphaned_by.clone() {
            self.end(Err(error));
        }
    }

    /// Records the outcome unless there is one already, and says whether it did.
    pub fn end(&mut self, outcome: Result<(), Error>) -> bool {
        let is_first = self.outcome.is_none();
        self.outcome.get_or_insert(outcome);
        is_first
    }

    /// The leader has stored that this worker has finished, which overrides any other outcome.
    pub fn confirm_finish(&mut self) {
        self.outcome = Some(Ok(()));
    }

    pub fn set_poison(&mut self, batch: u64) {
        self.poison = Some(batch);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn is_finishing(&self) -> bool {
        self.is_finishing
    }

    pub fn is_orphaned(&self) -> bool {
        self.orphaned_by.is_some()
    }

    pub fn poison(&self) -> Option<u64> {
        self.poison
    }

    pub fn outcome(&self) -> Option<&Result<(), Error>> {
        self.outcome.as_ref()
    }
}
