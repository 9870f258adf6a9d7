//! Keeping a healthy job going while its store is away.
//!
//! A write that only adds joiners can be left behind. A new leader drops joiners that have seen no commit, so steps in
//! the old view are safe whether or not it lands. If it does land, they are removed again before anyone gets a plan.

use std::time::Duration;

use super::{Cause, Departure, JobCore, Phase, Time, Write};
use crate::record::Fate;

/// How long a job waits to grow. It doubles with each write that is left behind, so a slow store still lets joiners in.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);

impl JobCore {
    /// Whether the store answers. While it does not, nobody is admitted or drained.
    pub fn handle_store_reachable(&mut self, reachable: bool) {
        (self.store_reachable, self.dirty) = (reachable, true);
    }

    pub(super) fn can_store(&self) -> bool {
        self.store_reachable && self.write.is_none()
    }

    /// Whether nothing may go out before a write has landed.
    pub fn waits_for_store(&self) -> bool {
        self.write.as_ref().is_some_and(|write| !write.left_behind || !self.leaving.is_empty())
    }

    /// The write that has held the job up for a second or more.
    pub(super) fn stalled_write(&self, now: Time) -> Option<&Write> {
        self.write.as_ref().filter(|write| self.waits_for_store() && now >= write.since + Duration::from_secs(1))
    }

    pub(super) fn leave_slow_write_behind(&mut self, now: Time) {
        let can_go_on = matches!(self.phase, Phase::Gate)
            && self.record.fate == Fate::Running
            && self.leaving.is_empty()
            && self.record.view.members.len() >= self.policy.min as usize;
        let Some(write) = self.write.as_mut().filter(|write| can_go_on && !write.left_behind) else { return };
        if write.change.added.is_empty() || now < write.since + self.join_patience {
            return;
        }
        (write.left_behind, self.dirty) = (true, true);
        self.join_patience = self.join_patience.saturating_mul(2).min(self.timeouts.step);
        for joiner in write.change.added.iter().map(|profile| profile.id.incarnation) {
            self.seated.remove(&joiner);
            self.joiners.remove(&joiner);
        }
    }

    /// A write that was left behind has landed with this joiner.
    pub(super) fn undo_admission(&mut self, joiner: reknit_protocol::Incarnation) {
        self.seated.insert(joiner);
        self.joiners.insert(joiner);
        self.unseat(
            joiner,
            Departure { cause: Cause::Join, reason: "was stored too late, and waits again".into(), farewell: None },
        );
    }
}
