//! What a program has to do as it enters a step, before it may ask for a plan.

use reknit_protocol::{Bookmark, Entry, Plan, Scope, ToCoordinator, ViewId};

use super::itinerary::Finding;
use super::{Core, Link};
use crate::Error;

/// What a program that enters a step is to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Begin {
    Run(Plan),
    /// The job is in a later loop.
    Skip,
    /// This is the job's loop. Give it this number, and ask again.
    Arrive(u32),
    /// It is one of several founders: call [`Core::set_first_state`], and ask again.
    Digest,
    /// It has lost its coordinators: write a checkpoint, and call [`Core::end_after_last_save`].
    LastSave,
    /// It is a founder: look for the newest checkpoint, call [`Core::set_saved`], and ask again.
    Survey,
    /// Write a checkpoint, call [`Core::set_saved`], and ask again.
    Save,
}

impl Core {
    /// The program enters a step, and calls this until it gets an answer. No call may be running.
    pub fn poll_begin(&mut self, entry: &Entry) -> Option<Begin> {
        if self.orphaned.is_some() {
            return Some(Begin::LastSave);
        }
        if let Some(planned) = self.pushed.take() {
            self.lost.retain(|&lost| planned.view.member(lost.incarnation).is_some_and(|member| member.seat() == lost));
            self.calls.open_scope(Scope { attempt: planned.plan.attempt, after: false }, Some(planned.view.clone()));
            return Some(Begin::Run(self.current.insert(planned).plan.clone()));
        }
        if let Some(errand) = self.errand.take() {
            return Some(errand);
        }
        match self.itinerary.find(self.is_founder) {
            Finding::Skip => return Some(Begin::Skip),
            Finding::Arrive(number) => return Some(Begin::Arrive(number)),
            Finding::Refuse(text) => self.fail(Error::Refused(text)),
            Finding::Stay if self.link != Link::Up || self.entered => {}
            Finding::Stay if self.state_at_gate.is_none() && self.compares_first_state() => return Some(Begin::Digest),
            Finding::Stay => {
                self.entered = true;
                self.send_declarations();
                let (since, saved, trail) = (self.since(), self.saved.clone(), self.itinerary.trail().clone());
                let first_state = self.state_at_gate.take();
                self.send(ToCoordinator::Enter { entry: entry.clone(), since, saved, trail, first_state });
            }
        }
        None
    }

    fn compares_first_state(&self) -> bool {
        let has_company = self.view.members.len() > 1 || self.view.id > ViewId(1);
        self.is_founder && has_company && !self.lacks_restored_state()
    }

    /// The outcome of [`Begin::Digest`].
    pub fn set_first_state(&mut self, digest: u64) {
        self.state_at_gate = Some(digest);
    }

    /// The outcome of [`Begin::Survey`] or [`Begin::Save`].
    pub fn set_saved(&mut self, saved: Option<Bookmark>) {
        self.saved = saved;
    }

    /// Whether this worker is a founder whose job has a checkpoint that it has not been given.
    pub fn lacks_restored_state(&self) -> bool {
        self.is_founder && (self.saved.is_some() || self.itinerary.is_searching())
    }

    /// The error for a program that ends now, if it has not come to the job's loop or that of its checkpoint.
    pub fn astray(&self) -> Option<Error> {
        self.itinerary.astray(self.is_founder).filter(|_| self.end.is_none()).map(Error::Refused)
    }

    /// Whether this run follows one that has lost its state.
    pub fn is_heir(&self) -> bool {
        self.after_loss
    }
}
