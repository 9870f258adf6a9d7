//! When this worker last took a digest of its state for the coordinator to compare, and whether it owes one.

use std::time::{Duration, Instant};

/// An audit is cheap if the time since the last one is at least this many times its cost.
const CHEAP: u32 = 20;

#[derive(Default)]
pub(super) struct Audits {
    /// When the last one ended, and what it cost.
    last: Option<(Instant, Duration)>,
    is_owed: bool,
}

impl Audits {
    /// The members have been seen to differ.
    pub fn owe(&mut self) {
        self.is_owed = true;
    }

    pub fn is_owed(&self) -> bool {
        self.is_owed
    }

    pub fn is_cheap(&self) -> bool {
        self.last.is_none_or(|(end, cost)| end.elapsed() > cost * CHEAP)
    }

    pub fn note_done(&mut self, cost: Duration) {
        *self = Audits { last: Some((Instant::now(), cost)), is_owed: false };
    }
}
