//! The wait of a last holder that is draining, or of draining keepers, for workers to take the state.

use std::time::Duration;

use crate::core::time::Time;

/// How far apart its checkpoints are meanwhile.
const SAVE_EVERY: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Handover {
    patience: Duration,
    since: Option<Time>,
    saved: Option<Time>,
    is_announced: bool,
}

impl Handover {
    pub fn new(patience: Duration) -> Handover {
        Handover { patience, ..Handover::default() }
    }

    /// Begins the wait unless it has begun, and says whether there is time left.
    pub fn wait(&mut self, now: Time) -> bool {
        now < *self.since.get_or_insert(now) + self.patience
    }

    pub fn end(&mut self) {
        *self = Handover::new(self.patience);
    }

    /// What to log about the wait of the holder `name`. It is given once in each wait.
    pub fn announce(&mut self, name: &str) -> Option<String> {
        let (is_new, patience) = (!std::mem::replace(&mut self.is_announced, true), self.patience);
        is_new.then(|| format!("{name} is the last holder, and waits up to {patience:?} for a worker to take over"))
    }

    /// The same for the keepers `names`.
    pub fn announce_for_pieces(&mut self, names: &str) -> Option<String> {
        let (is_new, patience) = (!std::mem::replace(&mut self.is_announced, true), self.patience);
        is_new.then(|| format!("too few members stay for the pieces of {names}, so the drain waits up to {patience:?}"))
    }

    pub fn is_save_due(&self, now: Time) -> bool {
        self.saved.is_none_or(|saved| now >= saved + SAVE_EVERY)
    }

    pub fn note_save(&mut self, now: Time) {
        self.saved = Some(now);
    }

    /// When the wait ends, and when its next checkpoint is due.
    pub fn deadlines(&self) -> impl Iterator<Item = Time> {
        self.since.map(|since| since + self.patience).into_iter().chain(self.saved.map(|saved| saved + SAVE_EVERY))
    }
}
