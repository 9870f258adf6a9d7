//! Members that have joined a running job lately. If their calls do not fit the others', they go, and the others stay.

use std::collections::VecDeque;

use reknit_protocol::{Step, ViewId};

/// For how many steps a member is a newcomer.
const PROBATION: u64 = 100;

/// The views that have admitted newcomers, each with the step at which it did.
#[derive(Debug, Default)]
pub struct Newcomers(VecDeque<(ViewId, Step)>);

impl Newcomers {
    pub fn admit(&mut self, view: ViewId, step: Step) {
        self.0.push_back((view, step));
    }

    /// Forgets the views whose joiners are no longer newcomers at `step`.
    pub fn expire(&mut self, step: Step) {
        self.0.retain(|(_, admitted)| step.0 < admitted.0 + PROBATION);
    }

    /// The oldest view whose joiners are still newcomers.
    pub fn since(&self) -> Option<ViewId> {
        self.0.front().map(|(view, _)| *view)
    }
}
