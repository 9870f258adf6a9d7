//! A program's request for a plan, and what it has to do before it may make one.

use std::sync::Arc;

use reknit_protocol::{Bookmark, Entry, Plan, Preparation, SaveOrder, ToCoordinator, Trail, ViewId};

/// What a program that enters a step is to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Begin {
    Run(Plan),
    /// The job is in a later loop.
    Skip,
    /// This is the job's loop. Give it this number, and ask again.
    Arrive(u32),
    /// It is one of several founders: call `Core::set_first_state`, and ask again.
    Digest,
    /// It has lost its coordinators: write a checkpoint, and call `Core::end_after_last_save`.
    LastSave,
    /// It is a founder: look for the newest checkpoint, call `Core::set_saved`, and ask again.
    FindCheckpoint,
    /// Write a part of a checkpoint, call `Core::set_saved`, and ask again.
    Save(SaveOrder),
    /// It is a candidate that has asked for this: prepare, and ask again.
    Prepare(Preparation),
}

#[derive(Debug, Default)]
pub struct Gate {
    /// Whether the leader has a request for a plan that it has not answered.
    is_asking: bool,
    /// What the program must do before its next request.
    task: Option<Begin>,
    /// The newest checkpoint that the program has found, or has written on request.
    saved: Option<Bookmark>,
    /// A digest of a founder's state, for its next request.
    first_state: Option<u64>,
}

impl Gate {
    /// The leader has answered the request, or a new leader does not know of it.
    pub fn close_request(&mut self) {
        self.is_asking = false;
    }

    /// Forgets what belonged to a seat that this worker no longer has.
    pub fn forget_seat(&mut self) {
        (self.task, self.saved) = (None, None);
    }

    /// This worker has become a founder. If it has a checkpoint directory, it must look there first.
    pub fn become_founder(&mut self, has_checkpoints: bool) {
        (self.is_asking, self.saved, self.task) = (false, None, has_checkpoints.then_some(Begin::FindCheckpoint));
    }

    /// The leader has answered the request with something to do first.
    pub fn set_task(&mut self, task: Begin) {
        (self.is_asking, self.task) = (false, Some(task));
    }

    pub fn take_task(&mut self) -> Option<Begin> {
        self.task.take()
    }

    pub fn set_saved(&mut self, saved: Option<Bookmark>) {
        self.saved = saved;
    }

    pub fn set_first_state(&mut self, digest: u64) {
        self.first_state = Some(digest);
    }

    /// Makes a request for a plan, as the member that `since` has admitted or as a candidate.
    pub fn ask(&mut self, entry: Entry, since: Option<ViewId>, trail: Arc<Trail>, prepares: bool) -> ToCoordinator {
        debug_assert!(!self.is_asking && self.task.is_none(), "a request for a plan is out of turn");
        self.is_asking = true;
        ToCoordinator::Enter {
            entry,
            since,
            saved: self.saved.clone(),
            trail,
            first_state: self.first_state.take(),
            prepares,
        }
    }

    pub fn is_asking(&self) -> bool {
        self.is_asking
    }

    pub fn has_checkpoint(&self) -> bool {
        self.saved.is_some()
    }

    pub fn has_first_state(&self) -> bool {
        self.first_state.is_some()
    }
}
