//! A micro-batch that kills whoever takes it.
//!
//! After a death, the step's further attempts are watched: members say which micro-batch they are working on. A dead
//! member's micro-batches pass to the next rank, and so does a rolling shutdown. So in the attempt that could condemn a
//! micro-batch, the last victim's neighbours get no data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Incarnation, Share, View};

use super::{JobCore, list};

/// What a member has to do in an attempt, until it has voted yes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Task {
    Unwatched(Share),
    /// The micro-batch that it is in, and how many the step has.
    Watched(Option<(u64, u64)>),
    /// It has been given no data, to see whether it dies all the same.
    Spared,
}

/// The deaths in one step.
#[derive(Debug, Default)]
pub(super) struct Casualties {
    any: bool,
    unwatched: Vec<(String, Share)>,
    by_batch: BTreeMap<u64, Vec<String>>,
    /// The micro-batches that a member has got through.
    harmless: BTreeSet<u64>,
    /// The last victim's view, and its rank there.
    last: (Arc<View>, usize),
    /// Whether the last attempt was planned as one that could condemn a micro-batch.
    is_decisive: bool,
    /// The micro-batches that members have died with in that attempt.
    on_trial: BTreeSet<u64>,
}

/// How many victims condemn a micro-batch when this many holders are left.
fn enough(holders: usize) -> usize {
    if holders == 1 { 2 } else { 3 }
}

impl Casualties {
    fn add(&mut self, name: &str, task: Task) {
        match task {
            Task::Unwatched(share) => self.unwatched.push((name.into(), share)),
            Task::Watched(Some((batch, count))) if !self.harmless.contains(&batch) => {
                let first = self.unwatched.iter().find(|(_, share)| share.of(count).contains(&batch));
                let first = || first.map(|(name, _)| name.clone()).into_iter().collect();
                self.by_batch.entry(batch).or_insert_with(first).push(name.into());
                self.on_trial.extend(self.is_decisive.then_some(batch));
            }
            Task::Watched(_) => {}
            Task::Spared => *self = Casualties::default(),
        }
        self.any = true;
    }

    /// The micro-batch that must not be tried again with this many holders left, and its victims.
    pub fn poison(&self, holders: usize) -> Option<(u64, String)> {
        let mut batches = self.by_batch.iter().filter(|(batch, _)| self.on_trial.contains(batch));
        batches.find(|(_, victims)| victims.len() >= enough(holders)).map(|(&batch, victims)| (batch, list(victims)))
    }
}

impl JobCore {
    /// A member has died, or has hung. One that had been told to leave proves nothing.
    pub(super) fn count_casualty(&mut self, id: Incarnation) {
        let Some(worker) = self.workers.get(&id).filter(|worker| !worker.draining) else { return };
        let Some(task) = worker.task else { return };
        self.casualties.add(&worker.profile.id.name, task);
        self.casualties.last = (self.record.view.clone(), self.record.view.rank_of(id).unwrap_or(0));
    }

    /// A member goes on to `next`, so it has got through the micro-batch before.
    pub(super) fn taking(&mut self, id: Incarnation, next: Option<(u64, u64)>) {
        let task = self.workers.get_mut(&id).and_then(|worker| worker.task.as_mut());
        let Some(Task::Watched(current)) = task else { return };
        if let Some((done, _)) = std::mem::replace(current, next) {
            self.casualties.by_batch.remove(&done);
            self.casualties.harmless.insert(done);
        }
    }

    /// Whether members are to say which micro-batch they are in. Of three holders, two deaths condemn a micro-batch, so
    /// the first must not be a guess.
    pub(super) fn is_watched(&self) -> bool {
        self.casualties.any || self.holders().take(4).count() == 3
    }

    /// Chooses the members that get no data in the next attempt.
    pub(super) fn spare(&mut self) -> BTreeSet<Incarnation> {
        let Casualties { unwatched, by_batch, last: (view, rank), .. } = &self.casualties;
        let victims = by_batch.values().map(Vec::len).max().unwrap_or(unwatched.len().min(1));
        let is_decisive = victims > 0 && victims + 1 >= enough(self.holders().count().saturating_sub(1));
        let ids = || view.members.iter().map(|member| member.incarnation());
        let works = |id: &Incarnation| self.is_active(*id) && !self.joiners.contains(id) && !self.workers[id].draining;
        let [lower, higher] = [ids().take(*rank).rfind(works), ids().skip(*rank).find(works)];
        // Someone has to work. Shutdowns mostly go upwards.
        let choices = [[lower, higher], [None, higher]].map(|ids| ids.into_iter().flatten().collect::<BTreeSet<_>>());
        let leaves_a_worker = |spared: &BTreeSet<_>| is_decisive && self.holders().any(|(id, _)| !spared.contains(&id));
        let spared = choices.into_iter().find(leaves_a_worker).unwrap_or_default();
        (self.casualties.is_decisive, self.casualties.on_trial) = (is_decisive, BTreeSet::new());
        spared
    }
}
