//! Heartbeats and deadlines.

use std::collections::BTreeSet;
use std::sync::Arc;

use reknit_protocol::{Blocked, Incarnation};

use super::{Cause, JobCore, Note, Phase, Time};

impl JobCore {
    /// Checks the deadlines. Call it many times within the silence timeout.
    pub fn handle_tick(&mut self, now: Time) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        if gap > self.timeouts.silence / 4 {
            self.forgive(gap, now);
        }

        let silence = self.timeouts.silence;
        let silent = self.workers.iter().filter(|(_, worker)| now.saturating_sub(worker.heard) >= silence);
        for id in silent.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.lose(id, Cause::Timeout, &format!("was silent for {silence:?}"));
        }
        let step = self.timeouts.step;
        for id in self.stragglers(step, now).map(|(_, late)| late).unwrap_or_default() {
            self.count_casualty(id);
            self.lose(id, Cause::Timeout, &format!("kept the others waiting for {step:?}"));
        }
        self.leave_slow_write_behind(now);
        // A paused job may be waiting for a candidate whose time on the bench has run out.
        self.dirty |= matches!(self.phase, Phase::Recovering { .. } | Phase::Gate);
        if std::mem::take(&mut self.new_waits) {
            self.break_deadlock();
        }

        let waiting = self.why_waiting(now).map(Arc::from);
        if let Some(reason) = waiting.as_ref().filter(|_| waiting != self.waiting) {
            self.note(Note::Waiting(Arc::clone(reason)));
        }
        self.waiting = waiting;
    }

    /// The coordinator itself was paused for `gap`, so nobody is to blame for that time.
    fn forgive(&mut self, gap: Time, now: Time) {
        let shift = |time: &mut Time| *time = now.min(*time + gap);
        for worker in self.workers.values_mut() {
            shift(&mut worker.heard);
            worker.blocked.iter_mut().for_each(|(_, since)| shift(since));
        }
        if let Phase::Recovering { since, .. } = &mut self.phase {
            shift(since);
        }
    }

    /// A wait that has lasted for `limit`, and the members that hold it up by being busy with their own code.
    pub(super) fn stragglers(&self, limit: Time, now: Time) -> Option<(&Blocked, Vec<Incarnation>)> {
        // A joiner's wait does not count: nobody who holds the state is dropped for the sake of one who does not.
        let holders = self.holders().filter(|_| !self.waits_for_store());
        let waits = holders.filter_map(|(_, worker)| worker.blocked.as_ref());
        let mut seen = BTreeSet::new();
        let overdue = waits.filter(|(wait, since)| now.saturating_sub(*since) >= limit && seen.insert(wait.awaited));
        let mut held_up = overdue.map(|(wait, _)| {
            let busy = self.active().filter(|(id, worker)| worker.blocked.is_none() && wait.needs(*id));
            (wait, busy.map(|(id, _)| id).collect::<Vec<_>>())
        });
        held_up.find(|(_, late)| !late.is_empty())
    }
}
