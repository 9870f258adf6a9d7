//! Comparing digests of the members' states, and healing those that differ.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::Incarnation;

use super::{JobCore, Note, Time, list};

/// Audits are this many times their cost apart.
const SPACING: u32 = 200;

#[derive(Debug, Default)]
pub(super) struct Audits {
    pub due: Time,
    /// From this attempt's votes.
    pub digests: BTreeMap<Incarnation, (u64, Duration)>,
    /// Members that fetch the state again, as joiners do.
    pub healing: BTreeSet<Incarnation>,
    /// How many audits in a row have found a difference. A program that keeps making one must still get on.
    streak: u32,
}

impl JobCore {
    /// Whether the members began this attempt with the same state, as far as their votes tell.
    pub(super) fn passes_audit(&mut self, now: Time) -> bool {
        let digests = std::mem::take(&mut self.audits.digests);
        let Some(cost) = digests.values().map(|(_, cost)| *cost).max() else { return true };
        let mut camps = BTreeMap::<u64, Vec<(usize, Incarnation)>>::new();
        let mut all_have_told = true;
        for (rank, (id, _)) in self.active().enumerate() {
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
        if camps.len() <= 1 {
            return true;
        }

        let mut camps: Vec<_> = camps.into_values().collect();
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
        self.audits.healing = camps[1..].iter().flatten().map(|(_, id)| *id).collect();
        self.note(Note::Diverged(text));
        false
    }
}
