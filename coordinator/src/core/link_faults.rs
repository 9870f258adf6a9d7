//! Members that are alive but cannot reach each other.
//!
//! Once a link has failed, every member probes both of its ends. That shows whose fault it is, and each answer shows
//! that its sender is alive, so no live holder is dropped for the sake of a lost one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{CallId, Dismissal, Incarnation, ToWorker};

use super::{Cause, Departure, JobCore, list};

/// How many tries in a row may fail on links that probes get through, before a member is dropped for it.
const STRIKES: usize = 3;
/// How often a holder that was dropped may try to come back. Each wait is twice the one before.
const RETURNS: u32 = 4;
const MOST_SUSPECTS: usize = 64;

/// Each broken link by its ends, with an error.
type Broken = BTreeMap<[Incarnation; 2], String>;

/// The links that failed in the tries at one step, or at one call outside a step, since the view last changed.
#[derive(Debug, Default)]
pub(super) struct LinkFaults {
    call: Option<CallId>,
    tries: BTreeSet<u32>,
    reported: Broken,
    /// Whether a try has failed since the last probe.
    is_news: bool,
    /// The members that have yet to answer a probe, and what the others have found.
    probe: Option<(BTreeSet<Incarnation>, Broken)>,
}

fn ends(a: Incarnation, b: Incarnation) -> [Incarnation; 2] {
    [a.min(b), a.max(b)]
}

impl JobCore {
    pub(super) fn report_link(&mut self, call: Option<CallId>, number: u32, link: [Incarnation; 2], error: &str) {
        if !self.is_active(link[1]) {
            return;
        }
        let faults = &mut self.link_faults;
        if faults.call != call {
            (faults.call, faults.tries, faults.reported) = (call, BTreeSet::new(), Broken::new());
        }
        faults.is_news |= faults.tries.insert(number);
        faults.reported.entry(ends(link[0], link[1])).or_insert_with(|| error.into());
    }

    pub(super) fn probed(&mut self, id: Incarnation, failures: Vec<(Incarnation, String)>) {
        if let Some((silent, broken)) = self.link_faults.probe.as_mut().filter(|(silent, _)| silent.contains(&id)) {
            silent.remove(&id);
            broken.extend(failures.into_iter().take(MOST_SUSPECTS).map(|(peer, error)| (ends(id, peer), error)));
            self.dirty |= silent.is_empty();
        }
    }

    pub(super) fn is_probing(&self) -> bool {
        self.link_faults.probe.is_some()
    }

    /// Drops members until no broken link is left. False while that still waits for a probe.
    pub(super) fn mend_links(&mut self) -> bool {
        if !self.is_probing() && std::mem::take(&mut self.link_faults.is_news) {
            let suspects: BTreeSet<_> = self.link_faults.reported.keys().flatten().copied().collect();
            self.tell_members(&ToWorker::Probe(Arc::new(suspects.into_iter().take(MOST_SUSPECTS).collect())));
            self.link_faults.probe = Some((self.active().map(|(id, _)| id).collect(), Broken::new()));
        }
        if self.link_faults.probe.as_ref().is_some_and(|(silent, _)| silent.iter().any(|&id| self.is_active(id))) {
            return false;
        }
        let Some((_, mut broken)) = self.link_faults.probe.take() else { return true };
        if broken.is_empty() && self.link_faults.tries.len() >= STRIKES {
            broken = self.link_faults.reported.clone();
        }
        while self.drop_worst_connected(&mut broken) {}
        true
    }

    /// Drops one end of a broken link, and says whether there was one. It is a joiner if it can be, then the member
    /// with most broken links, then the newest.
    fn drop_worst_connected(&mut self, broken: &mut Broken) -> bool {
        broken.retain(|ends, _| ends.iter().all(|&end| self.is_active(end)));
        let mut counts = BTreeMap::<Incarnation, usize>::new();
        broken.keys().flatten().for_each(|&end| *counts.entry(end).or_default() += 1);
        let holders: Vec<_> = self.holders().map(|(id, _)| id).collect();
        let expendable = self.active().map(|(id, _)| id).filter(|id| holders != [*id] && counts.contains_key(id));
        let Some(id) = expendable.max_by_key(|id| (self.joiners.contains(id), counts[id])) else { return false };
        let errors =
            list(broken.iter().filter(|(ends, _)| ends.contains(&id)).map(|(_, error)| error).collect::<BTreeSet<_>>());

        let (has_worked, now) = (holders.contains(&id) && self.last_commit.is_some(), self.last_tick);
        let worker = self.workers.get_mut(&id).expect("it is active");
        if has_worked || (1..=RETURNS).contains(&worker.bench.0) {
            let drops = if has_worked { 0 } else { worker.bench.0 };
            worker.bench = (drops + 1, now + self.timeouts.silence * (2 << drops));
            let reason = format!("cannot reach the others ({errors})");
            self.unseat(id, Departure { cause: Cause::Refusal, reason, farewell: None });
        } else {
            let refusal = Dismissal::Refused(format!(
                "{} was dropped because its links to other workers keep failing ({errors}). Check --advertise, \
                 --transport and the network between the workers",
                worker.profile.id.name
            ));
            self.release(id, Cause::Refusal, "cannot reach the others", refusal);
        }
        true
    }
}
