//! Comparing digests of the holders' states, and healing those that differ.
//!
//! A member that differs is dropped, and comes back as a joiner. That is stored, so no leader takes it for a holder.
//! A replica's state is that of all of its ranks, and its first rank stands for it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::{Incarnation, Step, ToWorker};

use super::piece_audit::{PieceDigests, culprits};
use crate::core::actions::Actions;
use crate::core::listing::list;
use crate::core::notes::{Cause, Note};
use crate::core::roster::Roster;
use crate::core::time::Time;

/// Audits are this many times their cost apart.
const SPACING: u32 = 200;

/// The digest of each tensor of a state, by name.
pub type TensorDigests = BTreeMap<String, u64>;

/// The digest of each rank of a replica.
type State = Vec<u64>;

/// The ranks and ids of the holders that have one and the same state.
type Camp = Vec<(usize, Incarnation)>;

#[derive(Debug, Default)]
pub struct Audits {
    due: Time,
    /// The time between two, once one has passed.
    spacing: Duration,
    /// From this attempt's votes: each member's digest, and how long that took to make.
    digests: BTreeMap<Incarnation, (u64, Duration)>,
    piece_digests: BTreeMap<Incarnation, PieceDigests>,
    /// The members that the last audit with a difference has dropped, and when.
    healing: Option<(BTreeSet<Incarnation>, Time)>,
    /// One member that is right and one that is wrong, with their tensors' digests once they have sent them.
    compared: Vec<(Incarnation, Option<TensorDigests>)>,
    /// The name of the second, which may be gone when the first answers.
    odd_one: String,
    /// How many audits in a row have found a difference. They grow rarer, so that a program that keeps making one
    /// still gets on.
    streak: u32,
}

impl Audits {
    /// Begins an attempt, and says whether an audit is due in it.
    pub fn begin_attempt(&mut self, now: Time) -> bool {
        self.digests.clear();
        self.piece_digests.clear();
        now >= self.due
    }

    /// All others are about to get their state from one holder, so there is nothing to compare yet.
    pub fn note_single_source(&mut self, now: Time) {
        self.due = self.due.max(now + self.spacing);
    }

    pub fn add_digest(&mut self, id: Incarnation, digest: (u64, Duration)) {
        self.digests.insert(id, digest);
    }

    pub fn add_piece_digests(&mut self, id: Incarnation, digests: PieceDigests) {
        self.piece_digests.insert(id, digests);
    }

    pub fn has_digests(&self) -> bool {
        !self.digests.is_empty()
    }

    /// Whether `holders` began this attempt at `step` with the same state, as far as their votes tell.
    pub fn compare(
        &mut self,
        holders: &[Incarnation],
        step: Step,
        roster: &mut Roster,
        actions: &mut Actions,
        now: Time,
    ) -> bool {
        let digests = std::mem::take(&mut self.digests);
        let Some(cost) = digests.values().map(|(_, cost)| *cost).max() else { return true };
        let state_of = |id| roster.replica_of(id).map(|rank| Some(digests.get(&rank)?.0)).collect::<Option<State>>();
        let holders = Vec::from_iter(holders.iter().copied().filter(|&id| roster.stands_for_replica(id)));
        let mut camps = BTreeMap::<State, Camp>::new();
        let mut all_have_told = true;
        for (rank, &id) in holders.iter().enumerate() {
            match state_of(id) {
                Some(state) => camps.entry(state).or_default().push((rank, id)),
                None => all_have_told = false,
            }
        }
        let mut camps: Vec<_> = camps.into_values().collect();
        let by_size = |camp: &Camp| (std::cmp::Reverse(camp.len()), camp[0].0);
        camps.sort_by_key(by_size);
        let pieces_of = |id| roster.replica_of(id).filter_map(|rank| self.piece_digests.get(&rank)).flatten();
        let pieces = |&id: &Incarnation| (id, pieces_of(id).map(|(&keepers, &digest)| (keepers, digest)).collect());
        let keepers: Vec<(_, PieceDigests)> = holders.iter().map(pieces).collect();
        let keepers = Vec::from_iter(keepers.iter().map(|(id, digests)| (*id, digests)));
        let culprits = culprits(&keepers, |id| camps.iter().skip(1).flatten().any(|&(_, odd)| odd == id));
        let differ = camps.len() > 1 || !culprits.members.is_empty();
        if differ && !all_have_told {
            self.due = Time::ZERO;
            return false;
        }
        self.streak = if differ { self.streak + 1 } else { 0 };
        let spacing = cost.min(Duration::from_secs(60)) * SPACING * (1 << self.streak.saturating_sub(1).min(8));
        (self.due, self.spacing) = (now + spacing, if differ { Duration::ZERO } else { spacing });
        if !differ {
            return true;
        }
        let mut dropped = culprits.members;
        if !dropped.is_empty() {
            actions.note(Note::Diverged(format!(
                "the sharded state of {} has diverged from that of its other keepers before step {step}{}",
                list(dropped.iter().map(|&id| roster.replica_name(id))),
                if culprits.is_guess { ". There is no majority, so theirs may be the wrong one" } else { "" }
            )));
        }
        // Weights that a culprit has sent set its pieces' other keepers apart too. Only members that all agree stay, even
        // if they then lack pieces.
        camps.iter_mut().for_each(|camp| camp.retain(|(_, id)| !dropped.contains(id)));
        camps.retain(|camp| !camp.is_empty());
        camps.sort_by_key(by_size);
        if camps.len() > 1 {
            dropped.extend(self.compare_camps(&camps, &digests, step, roster, actions));
        }
        for &id in &dropped {
            roster.replica_of(id).for_each(|rank| roster.tell(rank, ToWorker::Diverged, actions));
            roster.expel(id, Cause::Refusal, "has diverged");
            roster.write_off(id);
        }
        self.healing = Some((dropped, now));
        false
    }

    /// Reports all but the first and largest camp, and returns their members.
    fn compare_camps(
        &mut self,
        camps: &[Camp],
        digests: &BTreeMap<Incarnation, (u64, Duration)>,
        step: Step,
        roster: &Roster,
        actions: &mut Actions,
    ) -> BTreeSet<Incarnation> {
        let names = |camps: &[Camp]| list(camps.iter().flatten().map(|&(_, id)| roster.replica_name(id)));
        let (right, wrong) = (names(&camps[..1]), names(&camps[1..]));
        let tie =
            if camps[0].len() > camps[1].len() { "" } else { ". There is no majority, so the lower rank prevails" };
        actions.note(Note::Diverged(format!(
            "the state of {wrong} has diverged before step {step}, and is healed from that of {right}{tie}"
        )));
        let mut pairs = roster.replica_of(camps[0][0].1).zip(roster.replica_of(camps[1][0].1));
        let differing = pairs.find(|(right, wrong)| digests[right].0 != digests[wrong].0);
        self.odd_one = differing.map(|(_, wrong)| roster.name(wrong).into()).unwrap_or_default();
        self.compared = differing.into_iter().flat_map(|(right, wrong)| [(right, None), (wrong, None)]).collect();
        self.compared.iter().for_each(|&(id, _)| roster.tell(id, ToWorker::Itemize, actions));
        camps[1..].iter().flatten().map(|&(_, id)| id).collect()
    }

    /// The members that were last dropped in order to be healed, and when.
    pub fn healing(&self) -> Option<(&BTreeSet<Incarnation>, Time)> {
        self.healing.as_ref().map(|(dropped, since)| (dropped, *since))
    }

    pub fn awaits_tensor_digests(&self, id: Incarnation) -> bool {
        self.compared.iter().any(|(asked, answer)| *asked == id && answer.is_none())
    }

    /// Names the tensors that differ, once both members that were asked have listed theirs.
    pub fn add_tensor_digests(&mut self, id: Incarnation, own: TensorDigests, actions: &mut Actions) {
        if let Some((_, slot)) = self.compared.iter_mut().find(|(asked, _)| *asked == id) {
            *slot = Some(own);
        }
        let [(_, Some(right)), (_, Some(wrong))] = &self.compared[..] else { return };
        let names: BTreeSet<_> = right.keys().chain(wrong.keys()).collect();
        let differing = list(names.into_iter().filter(|&name| right.get(name) != wrong.get(name)));
        let worker = &self.odd_one;
        self.compared.clear();
        if !differing.is_empty() {
            actions.warn(format!(
                "{worker} has differed from the others in {differing}. Steps since then have used its gradients. \
                 Unless its hardware is faulty, the program writes that from one worker's data: change the state only \
                 after a commit, and alike on all members"
            ));
        }
    }
}
