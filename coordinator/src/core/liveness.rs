//! Heartbeats and deadlines.

use std::collections::BTreeSet;
use std::sync::Arc;

use reknit_protocol::{Blocked, Incarnation};

use super::{Cause, JobCore, Note, Phase, Time};

const LARGE: usize = 32;
/// For each member.
const QUIET: Time = Time::from_micros(10);
const LONGEST_GATHERING: Time = Time::from_millis(300);

impl JobCore {
    /// Checks the deadlines. Call it many times within the silence timeout.
    pub fn handle_tick(&mut self, now: Time) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        if gap > self.timeouts.silence / 4 {
            self.forgive(gap, now);
        }

        let silence = self.timeouts.silence;
        for id in self.silent(now) {
            self.lose(id, Cause::Timeout, &format!("was silent for {silence:?}"));
        }
        let step = self.timeouts.step;
        let mut late = self.stragglers(step, now).map(|(_, late)| late).unwrap_or_default();
        late.retain(|id| self.workers[id].busy.is_none());
        for id in late {
            self.count_casualty(id);
            self.lose(id, Cause::Timeout, &format!("kept the others waiting for {step:?}"));
        }
        self.leave_slow_write_behind(now);
        // A paused job may be waiting for a candidate whose time on the bench has run out.
        self.dirty |= matches!(self.phase, Phase::Recovering { .. } | Phase::Gate) || self.gathering.is_some();
        if std::mem::take(&mut self.new_waits) {
            self.break_deadlock();
        }

        let waiting = self.why_waiting(now).map(Arc::from);
        if let Some(reason) = waiting.as_ref().filter(|_| waiting != self.waiting) {
            self.note(Note::Waiting(Arc::clone(reason)));
        }
        self.waiting = waiting;
    }

    /// The workers to drop for their silence. Those that fell silent together were last heard up to a heartbeat apart, so
    /// the first waits for the rest, and one view does for all.
    fn silent(&self, now: Time) -> Vec<Incarnation> {
        let (limit, beat) = (self.timeouts.silence, self.timeouts.heartbeat());
        let quiet = self.workers.iter().map(|(id, worker)| (*id, now.saturating_sub(worker.heard)));
        let quiet: Vec<_> = quiet.filter(|&(_, silence)| silence + beat > limit).collect();
        let all_due = quiet.iter().all(|&(_, silence)| silence >= limit);
        let overdue = quiet.iter().any(|&(_, silence)| silence >= limit + beat);
        quiet.into_iter().filter(|&(_, silence)| silence >= limit && (all_due || overdue)).map(|(id, _)| id).collect()
    }

    /// Whether more losses may be on their way. In a large job they come by the rack, and a view takes a message to every
    /// member, so it waits until there has been none for about that long.
    pub(super) fn gathers_losses(&mut self, now: Time) -> bool {
        let count = self.leaving.len();
        let (first, counted, quiet_since) = self.gathering.get_or_insert((now, 0, None));
        // The quiet counts from the call after a loss, when the members have been told of it.
        *quiet_since = (std::mem::replace(counted, count) == count).then(|| quiet_since.unwrap_or(now));
        let is_over = quiet_since.is_some_and(|since| now >= since + QUIET * self.seated.len() as u32);
        if self.seated.len() < LARGE || is_over || now >= *first + LONGEST_GATHERING {
            self.gathering = None;
        }
        self.gathering.is_some()
    }

    /// A member begins or ends work for all members. Dropping it would have a second one do that work beside it.
    pub(super) fn set_busy(&mut self, id: Incarnation, busy: Option<String>, now: Time) {
        if busy.is_none() {
            self.workers.values_mut().flat_map(|worker| &mut worker.blocked).for_each(|(_, since)| *since = now);
        }
        self.workers.entry(id).and_modify(|worker| worker.busy = busy);
    }

    /// Whether the core wants a tick within a millisecond or so.
    pub fn is_impatient(&self) -> bool {
        self.gathering.is_some()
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
        // This runs at every tick, and a walk in the order of ranks is many times slower.
        self.workers.values().find(|worker| worker.blocked.is_some())?;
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
