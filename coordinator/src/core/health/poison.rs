//! A micro-batch that kills whoever takes it.
//!
//! After a death, the step's further attempts are watched: members say which micro-batch they are working on. A dead
//! member's micro-batches pass to the next rank, and so does a rolling shutdown. So in the attempt that could condemn a
//! micro-batch, the last victim's neighbours get no data. A replica counts as one member, and its pass as one micro-batch.
//! Reading a lane of a stream counts as one too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Chore, Incarnation, Member, Share, View};

use crate::core::custody::Custody;
use crate::core::listing::list;
use crate::core::roster::{Roster, Worker};

/// What a member has to do in an attempt, until it has voted yes.
#[derive(Clone, Copy, Debug)]
enum Task {
    Unwatched(Share),
    /// The micro-batch that it is in, and how many the step has.
    Watched(Option<(u64, u64)>),
    /// It has been given no data, to see whether it dies all the same.
    Spared,
}

/// The deaths in one step.
#[derive(Debug, Default)]
struct Deaths {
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
    suspects: BTreeSet<u64>,
}

#[derive(Debug, Default)]
pub struct Poison {
    tasks: BTreeMap<Incarnation, Task>,
    deaths: Deaths,
}

/// How many victims condemn a micro-batch when this many holders are left.
fn enough(holders: usize) -> usize {
    if holders == 1 { 2 } else { 3 }
}

impl Deaths {
    fn add(&mut self, name: &str, task: Task) {
        match task {
            Task::Unwatched(share) => self.unwatched.push((name.into(), share)),
            Task::Watched(Some((batch, count))) if !self.harmless.contains(&batch) => {
                let first = self.unwatched.iter().find(|(_, share)| share.of(count).contains(&Chore(batch).number()));
                let first = || first.map(|(name, _)| name.clone()).into_iter().collect();
                self.by_batch.entry(batch).or_insert_with(first).push(name.into());
                self.suspects.extend(self.is_decisive.then_some(batch));
            }
            Task::Watched(_) => {}
            Task::Spared => *self = Deaths::default(),
        }
        self.any = true;
    }
}

impl Poison {
    pub fn clear_deaths(&mut self) {
        self.deaths = Deaths::default();
    }

    /// Gives the members of a new attempt their tasks.
    pub fn assign(
        &mut self,
        shares: impl Iterator<Item = (Incarnation, Share)>,
        is_watched: bool,
        spared: &BTreeSet<Incarnation>,
    ) {
        let task = |id, share| match is_watched {
            true if spared.contains(&id) => Task::Spared,
            true => Task::Watched(None),
            false => Task::Unwatched(share),
        };
        self.tasks = shares.map(|(id, share)| (id, task(id, share))).collect();
    }

    pub fn end_task(&mut self, id: Incarnation) {
        self.tasks.remove(&id);
    }

    /// A worker has died, or has hung. That does not count if it had been told to leave.
    pub fn count_death(&mut self, id: Incarnation, roster: &Roster) {
        let Some(worker) = roster.get(id).filter(|worker| !worker.is_draining()) else { return };
        let Some(&task) = self.tasks.get(&id) else { return };
        self.deaths.add(worker.name(), task);
        roster.replica_of(id).for_each(|other| self.end_task(other));
        self.deaths.last = (roster.view().clone(), roster.view().rank_of(id).unwrap_or(0));
    }

    /// A member goes on to `next`, so it has got through the micro-batch before.
    pub fn set_batch(&mut self, id: Incarnation, next: Option<(u64, u64)>, roster: &Roster) {
        let Some(Task::Watched(current)) = self.tasks.get_mut(&id) else { return };
        let last = std::mem::replace(current, next);
        let is_in_it = |other| matches!(self.tasks.get(&other), Some(Task::Watched(own)) if *own == last);
        // A lane may be read further in the same step.
        if let Some((done, _)) =
            last.filter(|&(done, _)| Chore(done).lane().is_none() && !roster.replica_of(id).any(is_in_it))
        {
            self.deaths.by_batch.remove(&done);
            self.deaths.harmless.insert(done);
        }
    }

    /// Whether members are to say which micro-batch they are in. With three holders, two deaths stop the job, so
    /// they report even before the first.
    pub fn must_watch(&self, roster: &Roster, custody: &Custody) -> bool {
        let size = roster.replica_size();
        self.deaths.any || custody.holders(roster).take(4 * size).count() == 3 * size
    }

    /// Chooses the members that get no data in the next attempt.
    pub fn choose_spared(&mut self, roster: &Roster, custody: &Custody) -> BTreeSet<Incarnation> {
        let Deaths { unwatched, by_batch, last: (view, rank), .. } = &self.deaths;
        let holders = || custody.holders(roster).map(Worker::id);
        let victims = by_batch.values().map(Vec::len).max().unwrap_or(unwatched.len().min(1));
        let is_decisive =
            victims > 0 && victims + 1 >= enough((holders().count() / roster.replica_size()).saturating_sub(1));
        let ids = || view.members.iter().map(Member::incarnation);
        let works = |&id: &Incarnation| {
            roster.get(id).is_some_and(|worker| worker.is_active() && !worker.is_draining()) && !custody.is_joiner(id)
        };
        let [lower, higher] = [ids().take(*rank).rfind(works), ids().skip(*rank).find(works)];
        // If sparing both would leave nobody to work, the higher rank is spared, since most shutdowns go up the ranks.
        let replicas = |ids: [Option<_>; 2]| ids.into_iter().flatten().flat_map(|id| roster.replica_of(id)).collect();
        let choices: [BTreeSet<_>; 2] = [[lower, higher], [None, higher]].map(replicas);
        let leaves_a_worker = |spared: &BTreeSet<_>| is_decisive && holders().any(|id| !spared.contains(&id));
        let spared = choices.into_iter().find(leaves_a_worker).unwrap_or_default();
        (self.deaths.is_decisive, self.deaths.suspects) = (is_decisive, BTreeSet::new());
        spared
    }

    /// The micro-batch that must not be tried again with this many holders left, and its victims.
    pub fn condemned(&self, holders: usize) -> Option<(u64, String)> {
        let mut batches = self.deaths.by_batch.iter().filter(|(batch, _)| self.deaths.suspects.contains(batch));
        batches.find(|(_, victims)| victims.len() >= enough(holders)).map(|(&batch, victims)| (batch, list(victims)))
    }

    pub fn suspect(&self) -> Option<(u64, String)> {
        self.deaths
            .by_batch
            .iter()
            .find(|(_, victims)| victims.len() > 1)
            .map(|(&batch, victims)| (batch, list(victims)))
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.tasks.keys().copied()
    }
}
