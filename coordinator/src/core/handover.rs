//! The wait of a last holder that is draining, for a worker to take the state.

use std::time::Duration;

use super::Time;

/// How far apart its checkpoints are meanwhile.
const SAVE_EVERY: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Handover {
    pub patience: Duration,
    pub saved: Option<Time>,
    since: Option<Time>,
    told: bool,
}

impl Handover {
    pub fn new(patience: Duration) -> Handover {
        Handover { patience, ..Handover::default() }
    }

    /// Whether there is time left. The wait begins, or ends, with whether all holders are draining.
    pub fn may_wait(&mut self, all_drain: bool, now: Time) -> bool {
        if !all_drain {
            *self = Handover::new(self.patience);
        }
        all_drain && now < *self.since.get_or_insert(now) + self.patience
    }

    /// True once in each wait.
    pub fn is_news(&mut self) -> bool {
        !std::mem::replace(&mut self.told, true)
    }

    pub fn is_save_due(&self, now: Time) -> bool {
        self.saved.is_none_or(|saved| now >= saved + SAVE_EVERY)
    }
}
