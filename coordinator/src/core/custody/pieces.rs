//! Which pieces of sharded state each holder keeps. The members place them, and say so with their votes.

use std::collections::BTreeMap;

use reknit_protocol::{Census, Incarnation, Keeping, Position, Report};

/// A job that has lost pieces this often in a row before one and the same step would only do so again.
const MOST_LOSSES: u32 = 3;

#[derive(Debug, Default)]
pub struct Pieces {
    /// Since the last commit. A job without sharded state has no entries.
    kept: BTreeMap<Incarnation, Keeping>,
    /// Once the open attempt has committed, where that differs.
    offered: BTreeMap<Incarnation, Keeping>,
    /// The rank that each connected worker has in its replica, unless that is 0. Each rank has pieces of its own.
    ranks: BTreeMap<Incarnation, u32>,
    /// Where pieces were last lost, and how often in a row.
    losses: (Position, u32),
    /// Where an audit has dropped the last keeper of a piece, until a later one has passed.
    lost_to_audit: Option<Position>,
}

impl Pieces {
    pub fn connect(&mut self, report: &Report) {
        let id = report.profile.id.incarnation;
        self.ranks.extend(Some((id, report.profile.replica_rank())).filter(|&(_, rank)| rank > 0));
        self.keep(id, report.keeping.clone());
        self.offered.extend(report.offered.clone().map(|offered| (id, offered)));
    }

    fn keep(&mut self, id: Incarnation, keeping: Keeping) {
        if keeping.is_sharded() {
            self.kept.insert(id, keeping)
        } else {
            self.kept.remove(&id)
        };
    }

    pub fn disconnect(&mut self, id: Incarnation) {
        self.ranks.remove(&id);
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.kept.remove(&id);
        self.offered.remove(&id);
    }

    pub fn begin_run(&mut self) {
        self.kept.clear();
    }

    pub fn begin_attempt(&mut self) {
        self.offered.clear();
    }

    pub fn offer(&mut self, id: Incarnation, keeping: Keeping) {
        self.offered.insert(id, keeping);
    }

    pub fn has_offers(&self) -> bool {
        !self.offered.is_empty()
    }

    /// The attempt on which these workers have made their offers has committed.
    pub fn commit(&mut self, has_committed: impl Fn(Incarnation) -> bool) {
        let offers = std::mem::take(&mut self.offered).into_iter().filter(|&(id, _)| has_committed(id));
        offers.for_each(|(id, keeping)| self.keep(id, keeping));
    }

    pub fn keeps_any(&self, id: Incarnation) -> bool {
        self.kept.get(&id).is_some_and(Keeping::has_any)
    }

    /// The pieces of the workers that `count`. Those for which `has_committed` is true have what they have offered.
    pub fn census(
        &self,
        counts: impl Fn(Incarnation) -> bool,
        has_committed: impl Fn(Incarnation) -> bool,
    ) -> Option<Census> {
        let mut each: BTreeMap<_, _> = self.kept.iter().collect();
        each.extend(self.offered.iter().filter(|(id, _)| has_committed(**id)));
        let mut by_rank = BTreeMap::<_, Vec<_>>::new();
        for (id, keeping) in each.into_iter().filter(|(id, _)| counts(**id)) {
            by_rank.entry(self.ranks.get(id)).or_default().push(keeping);
        }
        by_rank.into_values().filter_map(|keepings| Census::of(keepings.into_iter())).reduce(Census::merge)
    }

    /// Pieces have been lost before `position`. If a restore would not help, this says why.
    pub fn note_loss(&mut self, position: Position, is_by_audit: bool) -> Option<String> {
        self.losses = (position, if self.losses.0 == position { self.losses.1 + 1 } else { 1 });
        if is_by_audit && self.lost_to_audit.replace(position).is_some() {
            return Some("the members have diverged again after going back to a checkpoint for that".into());
        }
        (self.losses.1 >= MOST_LOSSES).then(|| format!("that has happened {MOST_LOSSES} times in a row at {position}"))
    }

    pub fn note_passed_audit(&mut self, position: Position) {
        self.lost_to_audit.take_if(|lost| *lost < position);
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.kept.keys().chain(self.offered.keys()).copied()
    }
}
