//! A holder that has lost its coordinators for good, or its own means to take part. It must save before it ends.
//!
//! Its program goes on to the start of its next step, where the state is whole. Calls outside a step need no
//! coordinator unless they are disturbed.

use reknit_protocol::ToCoordinator;

use super::{Core, Link, Progress};
use crate::Error;

impl Core {
    /// Ends this worker's part in the job with `error`, after a checkpoint if it has a state to save.
    pub fn lose_job(&mut self, error: Error) {
        if !self.can_save() || self.finishing {
            return self.fail(error);
        }
        if self.orphaned.is_some() {
            return;
        }
        let was_linked = self.link != Link::Down;
        self.handle_disconnect();
        self.outbox.extend(was_linked.then_some(ToCoordinator::Leave));
        self.orphaned = Some(error);
        self.pushed = None;
        // It will never answer a leader again, so it may take its open vote for lost.
        self.settle_if(Progress::Working, Progress::Aborted);
        self.settle_if(Progress::VotedYes, Progress::Aborted);
        if self.in_step() && self.is_aborted() {
            self.calls.rebase(None);
        }
        if self.calls.has_doubts() {
            self.end_as_orphan();
        }
    }

    /// Whether this worker holds the state, and has a directory for it.
    pub fn can_save(&self) -> bool {
        self.checkpoints.is_some() && self.last_commit.is_some() && self.end.is_none() && !self.has_diverged
    }

    pub fn is_orphaned(&self) -> bool {
        self.orphaned.is_some()
    }

    pub(super) fn end_as_orphan(&mut self) {
        self.orphaned.clone().into_iter().for_each(|error| self.fail(error));
    }

    /// The orphan has tried to save. One that was draining has done all that it was asked to, if it has succeeded.
    pub fn end_after_last_save(&mut self, is_saved: bool) {
        if is_saved && self.draining {
            self.end = Some(Err(Error::Released("drained".into())));
        }
        self.end_as_orphan();
        self.orphaned = None;
    }
}
