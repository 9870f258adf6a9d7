//! What workers' programs wait for, and who keeps them waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::{Blocked, Incarnation};

use crate::core::custody::Custody;
use crate::core::roster::{Roster, Worker};
use crate::core::time::Time;
use crate::core::timers::SCAN_INTERVAL;

#[derive(Debug)]
pub struct Waits {
    /// How long a member may keep others waiting.
    step_timeout: Duration,
    /// What each program waits for, and since when.
    waits: BTreeMap<Incarnation, (Blocked, Time)>,
    /// What members are doing for all members.
    busy: BTreeMap<Incarnation, String>,
    /// When to scan next. No wait reaches the step timeout before.
    deadline: Option<Time>,
}

impl Waits {
    pub fn new(step_timeout: Duration) -> Waits {
        Waits { step_timeout, waits: BTreeMap::new(), busy: BTreeMap::new(), deadline: None }
    }

    pub fn begin(&mut self, id: Incarnation, wait: Blocked, now: Time) {
        self.waits.insert(id, (wait, now));
        self.deadline.get_or_insert(now.saturating_add(self.step_timeout));
    }

    pub fn end(&mut self, id: Incarnation) {
        self.waits.remove(&id);
    }

    pub fn end_those_of_members(&mut self, roster: &Roster) {
        self.waits.retain(|&id, _| !roster.is_active(id));
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.waits.remove(&id);
        self.busy.remove(&id);
    }

    pub fn of(&self, id: Incarnation) -> Option<(&Blocked, Time)> {
        self.waits.get(&id).map(|(wait, since)| (wait, *since))
    }

    /// A member begins or ends work for all members. When it ends, every wait is counted from now.
    pub fn set_busy(&mut self, id: Incarnation, work: Option<String>, now: Time) {
        if let Some(work) = work {
            self.busy.insert(id, work);
        } else {
            self.busy.remove(&id);
            self.waits.values_mut().for_each(|(_, since)| *since = now);
        }
    }

    pub fn busy_with(&self, id: Incarnation) -> Option<&str> {
        self.busy.get(&id).map(String::as_str)
    }

    pub fn discount_pause(&mut self, gap: Duration, now: Time) {
        self.waits.values_mut().for_each(|(_, since)| *since = now.min(*since + gap));
    }

    /// A wait that has lasted for `limit`, and the members that hold it up by being in their own code.
    pub fn late(
        &self,
        limit: Duration,
        roster: &Roster,
        custody: &Custody,
        now: Time,
    ) -> Option<(&Blocked, Vec<Incarnation>)> {
        let is_overdue = |since: Time| now.saturating_sub(since) >= limit;
        // This runs at every tick, and the walk in the order of ranks below is many times slower.
        self.waits.values().find(|(_, since)| is_overdue(*since))?;
        // A joiner's wait does not count: nobody who holds the state is dropped for the sake of one who does not.
        let waits = custody.holders(roster).filter_map(|holder| self.of(holder.id()));
        let mut seen = BTreeSet::new();
        let overdue = waits.filter(|&(wait, since)| is_overdue(since) && seen.insert(wait.awaited));
        let mut held_up = overdue.map(|(wait, _)| {
            let late = roster.active().map(Worker::id).filter(|id| !self.waits.contains_key(id) && wait.needs(*id));
            (wait, late.collect::<Vec<_>>())
        });
        held_up.find(|(_, late)| !late.is_empty())
    }

    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    /// The members to drop. One that works for all members is left alone: a second would do that work beside it.
    pub fn scan(&mut self, roster: &Roster, custody: &Custody, now: Time) -> Vec<Incarnation> {
        let oldest = self.waits.values().map(|(_, since)| *since).min();
        self.deadline = oldest.map(|since| since.saturating_add(self.step_timeout).max(now + SCAN_INTERVAL));
        let late = self.late(self.step_timeout, roster, custody, now).map(|(_, late)| late).unwrap_or_default();
        late.into_iter().filter(|id| !self.busy.contains_key(id)).collect()
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.waits.keys().chain(self.busy.keys()).copied()
    }

    pub fn check(&self) {
        assert!(self.waits.is_empty() || self.deadline.is_some(), "a wait has no deadline");
    }
}
