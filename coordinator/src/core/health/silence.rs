//! When each worker was last heard from, and which have been silent for too long.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::{Incarnation, Timeouts};

use crate::core::time::Time;
use crate::core::timers::SCAN_INTERVAL;

#[derive(Debug)]
pub struct Silence {
    timeouts: Timeouts,
    heard: BTreeMap<Incarnation, Time>,
    /// When to scan next. A message only ever puts its sender's limit off, so it leaves this as it is.
    deadline: Option<Time>,
}

impl Silence {
    pub fn new(timeouts: Timeouts) -> Silence {
        Silence { timeouts, heard: BTreeMap::new(), deadline: None }
    }

    pub fn hear(&mut self, id: Incarnation, now: Time) {
        self.heard.insert(id, now);
        self.deadline.get_or_insert(now + self.timeouts.silence);
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.heard.remove(&id);
    }

    /// How long a worker has been silent.
    pub fn of(&self, id: Incarnation, now: Time) -> Duration {
        self.heard.get(&id).map_or(Duration::ZERO, |&heard| now.saturating_sub(heard))
    }

    pub fn discount_pause(&mut self, gap: Duration, now: Time) {
        self.heard.values_mut().for_each(|heard| *heard = now.min(*heard + gap));
    }

    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    /// The workers to drop. Those that fell silent together were last heard up to a heartbeat apart, so the first waits
    /// for the rest, and one view removes them all.
    pub fn scan(&mut self, now: Time) -> Vec<Incarnation> {
        let (limit, beat) = (self.timeouts.silence, self.timeouts.heartbeat());
        self.deadline = self.heard.values().min().map(|&heard| (heard + limit).max(now + SCAN_INTERVAL));
        let quiet = self.heard.iter().map(|(&id, &heard)| (id, now.saturating_sub(heard)));
        let quiet: Vec<_> = quiet.filter(|&(_, silence)| silence + beat > limit).collect();
        let all_due = quiet.iter().all(|&(_, silence)| silence >= limit);
        let overdue = quiet.iter().any(|&(_, silence)| silence >= limit + beat);
        quiet.into_iter().filter(|&(_, silence)| silence >= limit && (all_due || overdue)).map(|(id, _)| id).collect()
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.heard.keys().copied()
    }

    pub fn check(&self) {
        assert!(self.heard.is_empty() || self.deadline.is_some(), "silence has no deadline");
    }
}
