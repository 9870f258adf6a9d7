//! Members that are alive but cannot reach each other.
//!
//! Once a link has failed, every member probes both of its ends. That shows whose fault it is, and each answer shows
//! that its sender is alive, so no live holder is dropped for the sake of a lost one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{CallId, Dismissal, Incarnation, ToWorker};

use crate::core::actions::Actions;
use crate::core::custody::Custody;
use crate::core::listing::list;
use crate::core::notes::Cause;
use crate::core::roster::{Roster, Worker};
use crate::core::time::Time;

/// How many tries in a row may fail on links that probes get through, before a member is dropped for it.
const STRIKES: usize = 3;
/// How often a holder that was dropped may try to come back. Each wait is twice the one before.
const RETURNS: u32 = 5;
/// How long after its backoff a replica is remembered.
const LATEST_RETURN: Duration = Duration::from_secs(3600);
const MOST_SUSPECTS: usize = 64;

/// Each broken link by its ends, with an error.
type Broken = BTreeMap<[Incarnation; 2], String>;

/// A member's report that a try has failed on its link to `peer`.
pub struct FailedLink<'a> {
    /// The call outside a step that was tried, or `None` for a step.
    pub call: Option<CallId>,
    pub try_number: u32,
    pub reporter: Incarnation,
    pub peer: Incarnation,
    pub error: &'a str,
}

#[derive(Debug)]
struct Probe {
    /// The members that have yet to answer.
    awaited: BTreeSet<Incarnation>,
    broken: Broken,
}

/// The links that failed in the tries at one step, or at one call outside a step, since the view last changed.
#[derive(Debug, Default)]
struct Failures {
    call: Option<CallId>,
    tries: BTreeSet<u32>,
    reported: Broken,
    /// Whether a try has failed since the last probe.
    needs_probe: bool,
    probe: Option<Probe>,
}

/// How often in a row a worker has been dropped for its links, and until when it may not join again.
#[derive(Clone, Copy, Debug)]
struct Backoff {
    drops: u32,
    until: Time,
}

/// Who comes back after a backoff. A replica does so with new workers, so it is known by its name.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Returner {
    Worker(Incarnation),
    Replica(String),
}

impl Returner {
    fn of(worker: &Worker) -> Returner {
        worker
            .profile()
            .replica
            .as_ref()
            .map_or(Returner::Worker(worker.id()), |one| Returner::Replica(one.name.clone()))
    }
}

#[derive(Debug)]
pub struct LinkFaults {
    /// Half of the first backoff.
    backoff_unit: Duration,
    failures: Failures,
    backoffs: BTreeMap<Returner, Backoff>,
}

fn ends(a: Incarnation, b: Incarnation) -> [Incarnation; 2] {
    [a.min(b), a.max(b)]
}

/// The end of a broken link to drop. It is a joiner if it can be, and no piece's last keeper; then the member with most
/// broken links, then the newest.
fn worst_connected(broken: &Broken, roster: &Roster, custody: &Custody) -> Option<Incarnation> {
    let mut counts = BTreeMap::<Incarnation, usize>::new();
    broken.keys().flatten().for_each(|&end| *counts.entry(end).or_default() += 1);
    let ends = roster.active().map(Worker::id).filter(|id| counts.contains_key(id));
    let fitness = |&id: &Incarnation| (custody.is_joiner(id), custody.has_all_pieces(Some(id), roster), counts[&id]);
    ends.filter(|&id| custody.is_safe_without(id, roster)).max_by_key(fitness)
}

impl LinkFaults {
    pub fn new(backoff_unit: Duration) -> LinkFaults {
        LinkFaults { backoff_unit, failures: Failures::default(), backoffs: BTreeMap::new() }
    }

    /// Forgets the failures so far, because a step has committed or the view has changed.
    pub fn clear(&mut self) {
        self.failures = Failures::default();
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.backoffs.remove(&Returner::Worker(id));
    }

    pub fn report(&mut self, link: FailedLink<'_>, roster: &Roster) {
        if !roster.is_active(link.peer) {
            return;
        }
        let failures = &mut self.failures;
        if failures.call != link.call {
            (failures.call, failures.tries, failures.reported) = (link.call, BTreeSet::new(), Broken::new());
        }
        failures.needs_probe |= failures.tries.insert(link.try_number);
        failures.reported.entry(ends(link.reporter, link.peer)).or_insert_with(|| link.error.into());
    }

    /// Takes a member's answer to the probe, and says whether it was the last.
    pub fn add_probe_result(&mut self, id: Incarnation, failures: Vec<(Incarnation, String)>) -> bool {
        let Some(probe) = self.failures.probe.as_mut().filter(|probe| probe.awaited.contains(&id)) else {
            return false;
        };
        probe.awaited.remove(&id);
        probe.broken.extend(failures.into_iter().take(MOST_SUSPECTS).map(|(peer, error)| (ends(id, peer), error)));
        probe.awaited.is_empty()
    }

    /// Drops members until no broken link is left. False while that still waits for a probe.
    pub fn resolve(
        &mut self,
        has_committed: bool,
        roster: &mut Roster,
        custody: &Custody,
        actions: &mut Actions,
        now: Time,
    ) -> bool {
        let failures = &mut self.failures;
        if failures.probe.is_none() && std::mem::take(&mut failures.needs_probe) {
            let suspects: BTreeSet<_> = failures.reported.keys().flatten().copied().collect();
            roster.tell_active(&ToWorker::Probe(Arc::new(suspects.into_iter().take(MOST_SUSPECTS).collect())), actions);
            failures.probe = Some(Probe { awaited: roster.active().map(Worker::id).collect(), broken: Broken::new() });
        }
        if failures.probe.as_ref().is_some_and(|probe| probe.awaited.iter().any(|&id| roster.is_active(id))) {
            return false;
        }
        let Some(Probe { mut broken, .. }) = failures.probe.take() else { return true };
        if broken.is_empty() && failures.tries.len() >= STRIKES {
            broken = failures.reported.clone();
        }
        loop {
            broken.retain(|ends, _| ends.iter().all(|&end| roster.is_active(end)));
            // The last replica cannot go on with a link that stays broken between two of its own ranks.
            let is_stuck = roster.replica_size() > 1 && self.failures.tries.len() >= STRIKES;
            let any = broken.keys().next().map(|ends| ends[0]).filter(|_| is_stuck);
            let Some(id) = worst_connected(&broken, roster, custody).or(any) else { return true };
            let errors = broken.iter().filter(|(ends, _)| ends.contains(&id)).map(|(_, error)| error);
            let errors = list(errors.collect::<BTreeSet<_>>());
            self.drop_member(id, has_committed && !custody.is_joiner(id), &errors, roster, now);
        }
    }

    /// A member that `has_worked` in the job may come back a few times. One whose links never worked is refused.
    fn drop_member(&mut self, id: Incarnation, has_worked: bool, errors: &str, roster: &mut Roster, now: Time) {
        let Some(worker) = roster.get(id) else { return };
        // After a partition, the coordinator may be in reach again before the other workers are.
        let (returner, least_drops) = (Returner::of(worker), u32::from(!worker.has_returned()));
        let drops = self.backoffs.remove(&returner).filter(|_| !has_worked).map_or(0, |backoff| backoff.drops);
        self.backoffs.retain(|one, backoff| matches!(one, Returner::Worker(_)) || now < backoff.until + LATEST_RETURN);
        if has_worked || (least_drops..RETURNS).contains(&drops) {
            self.backoffs.insert(returner, Backoff { drops: drops + 1, until: now + self.backoff_unit * (2 << drops) });
            roster.expel(id, Cause::Refusal, &format!("cannot reach the others ({errors})"));
        } else {
            let refusal = Dismissal::Refused(format!(
                "{} was dropped because its links to other workers keep failing ({errors}). Check --advertise, \
                 --transport and the network between the workers",
                roster.name(id)
            ));
            roster.release(id, Cause::Refusal, "cannot reach the others", refusal);
        }
    }

    pub fn is_backing_off(&self, worker: &Worker, now: Time) -> bool {
        self.backoffs.get(&Returner::of(worker)).is_some_and(|backoff| now < backoff.until)
    }

    pub fn backoff_deadlines(&self) -> impl Iterator<Item = Time> {
        self.backoffs.values().map(|backoff| backoff.until)
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.backoffs.keys().filter_map(|one| if let Returner::Worker(id) = one { Some(*id) } else { None })
    }
}
