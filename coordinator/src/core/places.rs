//! Bringing workers that run the program from the top to the job's loop. They find it themselves, by its trail.

use std::sync::Arc;

use reknit_protocol::{Attempt, Incarnation, ToWorker, Trail};

use super::{JobCore, Role, Worker};

/// Where members call their loops from, as their votes tell.
#[derive(Debug, Default)]
pub(super) struct Sites {
    last: Option<(Attempt, u64)>,
    pub differ: bool,
}

impl Sites {
    pub fn add(&mut self, attempt: Attempt, site: u64) {
        self.differ |= self.last.replace((attempt, site)).is_some_and(|last| last.0 == attempt && last.1 != site);
    }
}

impl JobCore {
    /// Whether a candidate has asked for a plan in the loop in which all holders have.
    pub(super) fn is_in_this_loop(&self, worker: &Worker) -> bool {
        let number = self.position.loop_number;
        // One that has been sent here may have found that this is its loop, although it has another place.
        let has_counted = |trail: &Trail| {
            let is_first = number == 0 && trail.round.is_empty();
            worker.sent_to == Some(number) && (is_first || trail.paths_differ && worker.trail.paths_differ)
        };
        let is_with = |holder: &Worker| {
            let (own, other) = (&worker.trail, &holder.trail);
            own.saved_at == other.saved_at && (own.stop == other.stop || has_counted(other))
        };
        worker.entry.as_ref().is_some_and(|entry| entry.position.loop_number == number)
            && self.holders().any(|(_, holder)| is_with(holder))
    }

    /// Sends a candidate that waits in another loop on to the job's, once. One that has passed that loop waits on.
    pub(super) fn skip_ahead(&mut self, id: Incarnation) {
        let to_loop = self.position.loop_number;
        let Some(worker) = self.workers.get(&id).filter(|worker| worker.role == Role::Candidate) else { return };
        if worker.entry.is_none() || worker.sent_to == Some(to_loop) || self.is_in_this_loop(worker) {
            return;
        }
        // Members may run different code. The one that has been where the candidate is runs the candidate's.
        let has_been_there = |trail: &&Arc<Trail>| {
            trail.before.iter().chain([&trail.stop]).any(|stop| stop.place.site == worker.trail.stop.place.site)
        };
        let trails = || self.holders().map(|(_, holder)| &holder.trail);
        let trail = trails().find(has_been_there).or(trails().next()).cloned();
        self.send_to(id, to_loop, trail);
    }

    pub(super) fn send_to(&mut self, id: Incarnation, to_loop: u32, trail: Option<Arc<Trail>>) {
        self.workers.entry(id).and_modify(|worker| (worker.entry, worker.sent_to) = (None, Some(to_loop)));
        self.tell(id, ToWorker::Skip { run: self.record.run, to_loop, trail });
    }

    /// How many candidates wait further on in the program. A job that paused for them would never come there.
    pub(super) fn waiting_ahead(&self) -> usize {
        let is_ahead = |worker: &&Worker| {
            let is_placed = worker.role == Role::Candidate && worker.sent_to == Some(self.position.loop_number);
            is_placed && worker.entry.is_some() && !self.is_in_this_loop(worker)
        };
        self.workers.values().filter(is_ahead).count()
    }
}
