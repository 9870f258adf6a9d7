//! Members that are alive but cannot reach each other.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::{CallId, Dismissal, Incarnation};

use super::{Cause, JobCore, list};

/// How many tries in a row may fail on links before a member is dropped for it.
const STRIKES: usize = 3;

/// The links that failed in the tries at one step, or at one call outside a step, since the view last changed.
#[derive(Debug, Default)]
pub(super) struct LinkFaults {
    call: Option<CallId>,
    tries: BTreeSet<u32>,
    errors: BTreeMap<[Incarnation; 2], String>,
}

impl LinkFaults {
    pub fn report(&mut self, call: Option<CallId>, number: u32, from: Incarnation, peer: Incarnation, error: &str) {
        if self.call != call {
            *self = LinkFaults { call, ..LinkFaults::default() };
        }
        self.tries.insert(number);
        self.errors.entry([from.min(peer), from.max(peer)]).or_insert_with(|| error.into());
    }

    pub fn clear(&mut self) {
        *self = LinkFaults::default();
    }

    fn of(&self, id: Incarnation) -> impl Iterator<Item = &String> {
        self.errors.iter().filter(move |(ends, _)| ends.contains(&id)).map(|(_, error)| error)
    }
}

impl JobCore {
    /// Ends a run of tries that failed on links, by dropping the member with most broken ones, then the newest.
    pub(super) fn drop_worst_connected(&mut self) {
        if self.link_faults.tries.len() < STRIKES {
            return;
        }
        let holders: Vec<_> = self.active().map(|(id, _)| id).filter(|id| !self.joiners.contains(id)).collect();
        let expendable = self.active().filter(|(id, _)| holders != [*id] && self.link_faults.of(*id).next().is_some());
        let Some((id, worker)) = expendable.max_by_key(|(id, _)| self.link_faults.of(*id).count()) else { return };
        let refusal = Dismissal::Refused(format!(
            "{} was dropped because its links to other workers keep failing ({}). Check --advertise, --transport \
             and the network between the workers",
            worker.profile.id.name,
            list(self.link_faults.of(id).collect::<BTreeSet<_>>())
        ));
        self.release(id, Cause::Refusal, "cannot reach the others", refusal);
    }
}
