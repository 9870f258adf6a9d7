//! Comparing digests of the holders' states, and healing those that differ.
//!
//! A member that differs is dropped, and comes back as a joiner. That is stored, so no leader takes it for a holder.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::{Incarnation, ToWorker};

use super::{Cause, Departure, JobCore, Note, Role, Time, list};

/// Audits are this many times their cost apart.
const SPACING: u32 = 200;

type Items = BTreeMap<String, u64>;

#[derive(Debug, Default)]
pub(super) struct Audits {
    pub due: Time,
    /// From this attempt's votes.
    pub digests: BTreeMap<Incarnation, (u64, Duration)>,
    /// The members that the last audit has dropped, and when.
    healing: (BTreeSet<Incarnation>, Time),
    /// One member that is right and one that is wrong, with their tensors' digests once they have sent them.
    compared: Vec<(Incarnation, Option<Items>)>,
    /// How many audits in a row have found a difference. A program that keeps making one must still get on.
    streak: u32,
}

impl JobCore {
    /// Whether the holders began this attempt with the same state, as far as their votes tell.
    pub(super) fn passes_audit(&mut self, now: Time) -> bool {
        let digests = std::mem::take(&mut self.audits.digests);
        let Some(cost) = digests.values().map(|(_, cost)| *cost).max() else { return true };
        let mut camps = BTreeMap::<u64, Vec<(usize, Incarnation)>>::new();
        let mut all_have_told = true;
        for (rank, (id, _)) in self.holders().enumerate() {
            match digests.get(&id) {
                Some((digest, _)) => camps.entry(*digest).or_default().push((rank, id)),
                None => all_have_told = false,
            }
        }
        if camps.len() > 1 && !all_have_told {
            self.audits.due = Time::ZERO;
            return false;
        }
        self.audits.streak = if camps.len() > 1 { self.audits.streak + 1 } else { 0 };
        let pause = cost.min(Duration::from_secs(60)) * SPACING * (1 << self.audits.streak.saturating_sub(1).min(8));
        self.audits.due = now + pause;
        if camps.len() > 1 {
            self.heal(camps.into_values().collect(), now);
            return false;
        }
        true
    }

    /// Each camp has the ranks and ids of the holders with one state.
    fn heal(&mut self, mut camps: Vec<Vec<(usize, Incarnation)>>, now: Time) {
        camps.sort_by_key(|camp| (std::cmp::Reverse(camp.len()), camp[0].0));
        let names = |camps: &[Vec<(usize, Incarnation)>]| {
            list(camps.iter().flatten().map(|(_, id)| &self.workers[id].profile.id.name))
        };
        let (right, wrong) = (names(&camps[..1]), names(&camps[1..]));
        let doubt =
            if camps[0].len() > camps[1].len() { "" } else { ". There is no majority, so the lower rank prevails" };
        let text = format!(
            "the state of {wrong} has diverged before step {}, and is healed from that of {right}{doubt}",
            self.next_step()
        );
        self.note(Note::Diverged(text));
        self.audits.compared = camps[..2].iter().map(|camp| (camp[0].1, None)).collect();
        camps[..2].iter().for_each(|camp| self.tell(camp[0].1, ToWorker::Itemize));
        self.audits.healing = (camps[1..].iter().flatten().map(|(_, id)| *id).collect(), now);
        for id in self.audits.healing.0.clone() {
            self.tell(id, ToWorker::Diverged);
            self.dead.insert(id);
            self.unseat(id, Departure { cause: Cause::Refusal, reason: "has diverged".into(), farewell: None });
        }
    }

    /// Whether the gate waits for a member that was dropped in order to be healed, so that it misses no step.
    pub(super) fn awaits_healing(&self, now: Time) -> bool {
        let (healing, since) = &self.audits.healing;
        let is_coming = |id| self.workers.get(id).is_some_and(|one| one.role == Role::Candidate && one.entry.is_none());
        now < *since + self.timeouts.silence && healing.iter().any(is_coming)
    }

    /// Names the tensors that differ, once both members have listed theirs.
    pub(super) fn itemized(&mut self, id: Incarnation, items: Items) {
        let compared = &mut self.audits.compared;
        compared.iter_mut().find(|(asked, _)| *asked == id).map(|(_, slot)| slot.insert(items));
        let [(_, Some(right)), (id, Some(wrong))] = &compared[..] else { return };
        let names: BTreeSet<_> = right.keys().chain(wrong.keys()).collect();
        let differing = list(names.into_iter().filter(|&name| right.get(name) != wrong.get(name)));
        let worker = self.workers.get(id).map_or("a member", |worker| &worker.profile.id.name);
        let text = format!(
            "{worker} has differed from the others in {differing}. Steps since then have used its gradients. Unless \
             its hardware is faulty, the program writes that from one worker's data: change the state only after a \
             commit, and alike on all members"
        );
        compared.clear();
        if !differing.is_empty() {
            self.note(Note::Warning(text));
        }
    }
}
