//! What is wrong with workers: silence, long waits, cycles of waits, slowness, broken links, and micro-batches that kill.
//! It never knows the store.

mod cycles;
mod link_faults;
mod poison;
mod silence;
mod speeds;
mod waits;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use cycles::Deadlock;
pub use link_faults::FailedLink;
use link_faults::LinkFaults;
use poison::Poison;
use reknit_protocol::{Blocked, Effort, Incarnation, Plan, Scope, Share, Spent, Timeouts};
use silence::Silence;
use speeds::{Speeds, even_parts, shares};
use waits::Waits;

use super::actions::Actions;
use super::custody::Custody;
use super::roster::{Roster, Worker};
use super::time::Time;

#[derive(Debug)]
pub struct Health {
    silence: Silence,
    waits: Waits,
    /// Whether a wait has been reported since the last search for a cycle.
    has_new_waits: bool,
    speeds: Speeds,
    link_faults: LinkFaults,
    poison: Poison,
}

impl Health {
    pub fn new(timeouts: Timeouts) -> Health {
        Health {
            silence: Silence::new(timeouts),
            waits: Waits::new(timeouts.step),
            has_new_waits: false,
            speeds: Speeds::default(),
            link_faults: LinkFaults::new(timeouts.silence),
            poison: Poison::default(),
        }
    }

    // Following the job.

    pub fn forget(&mut self, id: Incarnation) {
        self.end_membership(id);
        self.silence.forget(id);
        self.waits.forget(id);
        self.speeds.forget(id);
        self.link_faults.forget(id);
    }

    /// Forgets what a worker was doing as a member.
    pub fn end_membership(&mut self, id: Incarnation) {
        self.waits.end(id);
        self.poison.end_task(id);
    }

    pub fn begin_run(&mut self) {
        self.poison.clear_deaths();
    }

    pub fn enter_view(&mut self) {
        self.link_faults.clear();
    }

    /// Fills in what `plan` says about shares, and returns those of `members`, each with its even share. The `fetchers`
    /// of the state get no data, so that the others compute meanwhile.
    pub fn plan(
        &mut self,
        plan: &mut Plan,
        members: &[Incarnation],
        fetchers: &BTreeSet<Incarnation>,
        roster: &Roster,
        custody: &Custody,
    ) -> Vec<(Share, Option<Share>)> {
        let spared = self.poison.choose_spared(roster, custody);
        let size = roster.replica_size();
        let replicas = Vec::from_iter(members.iter().copied().step_by(size));
        let rests = |id: &Incarnation| fetchers.contains(id) || spared.contains(id);
        let (parts, even_parts) = (self.speeds.parts(&replicas, rests), even_parts(&replicas, rests));
        let shares: Vec<_> = shares(&parts)
            .zip(shares(&even_parts))
            .flat_map(|(share, even)| std::iter::repeat_n((share, (even != share).then_some(even)), size))
            .collect();
        plan.uneven_parts = Arc::new((0..).zip(parts).filter(|&(_, parts)| parts != 1).collect());
        plan.watched = self.poison.must_watch(roster, custody);
        self.poison.assign(members.iter().copied().zip(shares.iter().map(|&(share, _)| share)), plan.watched, &spared);
        self.waits.end_those_of_members(roster);
        shares
    }

    pub fn count_yes(&mut self, id: Incarnation, effort: &Effort) {
        self.poison.end_task(id);
        self.speeds.add(id, effort);
    }

    /// A step of this many micro-batches has committed.
    pub fn commit(&mut self, batches: u64, roster: &Roster, actions: &mut Actions, now: Time) {
        self.speeds.commit(batches, roster, actions, now);
        self.link_faults.clear();
        self.poison.clear_deaths();
    }

    /// The coordinator itself was paused for `gap`, so that time does not count against any worker.
    pub fn discount_pause(&mut self, gap: Duration, now: Time) {
        self.silence.discount_pause(gap, now);
        self.waits.discount_pause(gap, now);
    }

    // Silence.

    pub fn hear(&mut self, id: Incarnation, now: Time) {
        self.silence.hear(id, now);
    }

    pub fn silent_for(&self, id: Incarnation, now: Time) -> Duration {
        self.silence.of(id, now)
    }

    pub fn silence_deadline(&self) -> Option<Time> {
        self.silence.deadline()
    }

    /// The workers to drop for their silence. It sets the next deadline.
    pub fn scan_silence(&mut self, now: Time) -> Vec<Incarnation> {
        self.silence.scan(now)
    }

    // Waits.

    pub fn set_wait(&mut self, id: Incarnation, wait: Option<Blocked>, now: Time) {
        self.has_new_waits |= wait.is_some();
        match wait {
            Some(wait) => self.waits.begin(id, wait, now),
            None => self.waits.end(id),
        }
    }

    /// What a worker's program waits for, and for how long it has.
    pub fn wait(&self, id: Incarnation, now: Time) -> Option<(&Blocked, Duration)> {
        self.waits.of(id).map(|(wait, since)| (wait, now.saturating_sub(since)))
    }

    pub fn set_busy(&mut self, id: Incarnation, work: Option<String>, now: Time) {
        self.waits.set_busy(id, work, now);
    }

    /// What a member is doing for all members, such as a `once`.
    pub fn busy_with(&self, id: Incarnation) -> Option<&str> {
        self.waits.busy_with(id)
    }

    /// A wait that has lasted for `limit`, and the members that hold it up by being in their own code.
    pub fn late(
        &self,
        limit: Duration,
        roster: &Roster,
        custody: &Custody,
        now: Time,
    ) -> Option<(&Blocked, Vec<Incarnation>)> {
        self.waits.late(limit, roster, custody, now)
    }

    pub fn step_deadline(&self) -> Option<Time> {
        self.waits.deadline()
    }

    /// The members to drop for keeping others waiting past the step timeout. It sets the next deadline.
    pub fn scan_waits(&mut self, roster: &Roster, custody: &Custody, now: Time) -> Vec<Incarnation> {
        self.waits.scan(roster, custody, now)
    }

    pub fn has_new_waits(&self) -> bool {
        self.has_new_waits
    }

    /// Breaks one cycle of waits, if there is one. A wait in a scope that is not current ends by itself.
    pub fn break_cycle(
        &mut self,
        is_current: impl Fn(Scope) -> bool,
        roster: &mut Roster,
        actions: &mut Actions,
    ) -> Option<Deadlock> {
        let deadlock = cycles::break_one(&mut self.waits, is_current, roster, actions);
        // There may be a second cycle.
        self.has_new_waits = deadlock.is_some();
        deadlock
    }

    // Speeds.

    /// How many times the usual time a straggler takes.
    pub fn slowness(&self, id: Incarnation) -> Option<f64> {
        self.speeds.slowness(id)
    }

    /// Where a worker's time goes in a step, on average.
    pub fn spent(&self, id: Incarnation) -> Option<Spent> {
        self.speeds.spent(id)
    }

    // Links between workers.

    pub fn report_link(&mut self, link: FailedLink<'_>, roster: &Roster) {
        self.link_faults.report(link, roster);
    }

    /// Takes a member's answer to a probe, and says whether it was the last.
    pub fn add_probe_result(&mut self, id: Incarnation, failures: Vec<(Incarnation, String)>) -> bool {
        self.link_faults.add_probe_result(id, failures)
    }

    /// Drops members until no broken link is left. False while that still waits for a probe.
    pub fn resolve_link_faults(
        &mut self,
        has_committed: bool,
        roster: &mut Roster,
        custody: &Custody,
        actions: &mut Actions,
        now: Time,
    ) -> bool {
        self.link_faults.resolve(has_committed, roster, custody, actions, now)
    }

    /// Whether a worker that was dropped for its links must still wait before it joins again.
    pub fn is_backing_off(&self, worker: &Worker, now: Time) -> bool {
        self.link_faults.is_backing_off(worker, now)
    }

    pub fn backoff_deadlines(&self) -> impl Iterator<Item = Time> {
        self.link_faults.backoff_deadlines()
    }

    // Poison.

    /// A worker has died or hung, perhaps because of its micro-batch. Call it before the worker is disconnected.
    pub fn count_death(&mut self, id: Incarnation, roster: &Roster) {
        self.poison.count_death(id, roster);
    }

    /// A member has gone on to the micro-batch `next`.
    pub fn set_batch(&mut self, id: Incarnation, next: Option<(u64, u64)>, roster: &Roster) {
        self.poison.set_batch(id, next, roster);
    }

    /// The micro-batch that must not be tried again, and the names of those that it has killed.
    pub fn poisoned_batch(&self, roster: &Roster, custody: &Custody) -> Option<(u64, String)> {
        self.poison.condemned(custody.holders(roster).count() / roster.replica_size())
    }

    /// One that has killed two or more, and their names.
    pub fn suspect_batch(&self) -> Option<(u64, String)> {
        self.poison.suspect()
    }

    /// Panics if an invariant does not hold.
    pub fn check(&self, roster: &Roster) {
        assert!(self.silence.known().eq(roster.connected().map(Worker::id)), "silence is not watched on every link");
        self.silence.check();
        self.waits.check();
        let mut known = self.waits.known().chain(self.speeds.known()).chain(self.link_faults.known());
        assert_eq!(known.find(|&id| !roster.is_connected(id)), None, "a worker that has gone is remembered");
        let is_member = |id| roster.get(id).is_some_and(|worker| worker.since().is_some());
        assert!(self.poison.known().all(is_member), "a worker that is not a member has a task");
    }
}
