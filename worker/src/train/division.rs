//! Which micro-batches members keep from a step's aborted attempts, and who computes the others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use reknit_protocol::Share;
use serde::{Deserialize, Serialize};

/// Micro-batches by their numbers, in the order in which one member takes them.
pub type Runs = Vec<Range<u64>>;

/// Adds `run` at the end of `runs`.
pub(super) fn append(runs: &mut Runs, run: Range<u64>) {
    match runs.last_mut() {
        _ if run.is_empty() => {}
        Some(last) if last.end == run.start => last.end = run.end,
        _ => runs.push(run),
    }
}

pub(super) fn count(runs: &[Range<u64>]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}

/// What a member has left of the earlier attempts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Claim {
    /// How many micro-batches the step had.
    pub total: u64,
    pub runs: Runs,
    /// Whether its sums have parts that were already reduced over all members.
    pub is_mixed: bool,
    pub has_voted_yes: bool,
}

/// What a member says as an attempt after the first begins.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Note {
    pub claim: Option<Claim>,
    /// Whether nobody may keep anything.
    pub objects: bool,
}

/// What all members make of their notes.
#[derive(Debug, PartialEq)]
pub(super) struct Division {
    pub total: u64,
    /// For each replica.
    pub kept: Vec<Runs>,
    pub is_mixed: bool,
    missing: Runs,
}

impl Division {
    /// `None` if nothing is kept. The notes are in rank order, and the ranks of a replica keep the same or nothing.
    pub fn of(notes: &[Note], replica_size: usize) -> Option<Division> {
        let claims = || notes.iter().filter_map(|note| note.claim.as_ref());
        let total = claims().next().filter(|_| !notes.iter().any(|note| note.objects))?.total;
        // An attempt with no vote against it may have failed an audit, and reduced sums have the wrong member's terms.
        let trusts_mixed = !claims().all(|claim| claim.has_voted_yes);
        let (mut taken, mut kept, mut is_mixed) = (BTreeMap::new(), Vec::new(), false);
        for ranks in notes.chunks(replica_size) {
            let claims = ranks.iter().map(|note| note.claim.as_ref()).collect::<Option<Vec<_>>>().unwrap_or_default();
            let is_sound = |claim: &&Claim| {
                claim.total == total && claim.runs == claims[0].runs && (trusts_mixed || !claim.is_mixed)
            };
            let is_free =
                |run: &Range<u64>| taken.range(..run.end).next_back().is_none_or(|(_, &end)| end <= run.start);
            let keeps = |first: &&&Claim| claims.iter().all(is_sound) && first.runs.iter().all(is_free);
            let runs = claims.first().filter(keeps).map(|first| first.runs.clone()).unwrap_or_default();
            is_mixed |= !runs.is_empty() && claims.iter().any(|claim| claim.is_mixed);
            taken.extend(runs.iter().map(|run| (run.start, run.end)));
            kept.push(runs);
        }
        let (mut missing, mut at) = (Runs::new(), 0);
        for (&start, &end) in taken.iter().chain([(&total, &total)]) {
            append(&mut missing, std::mem::replace(&mut at, end)..start);
        }
        (!taken.is_empty()).then_some(Division { total, kept, is_mixed, missing })
    }

    /// That share of the micro-batches that nobody has.
    pub fn rest(&self, share: Share) -> Runs {
        let (wanted, mut rest, mut before) = (share.of(count(&self.missing)), Runs::new(), 0);
        for run in &self.missing {
            let within = |position: u64| run.start + position.saturating_sub(before).min(run.end - run.start);
            append(&mut rest, within(wanted.start)..within(wanted.end));
            before += run.end - run.start;
        }
        rest
    }
}

/// A worker's part of one attempt's work.
#[derive(Clone, Debug)]
pub struct Portion {
    pub(super) share: Share,
    pub(super) division: Option<Arc<Division>>,
}

impl Portion {
    /// Its part of a step of which nothing is kept.
    pub fn share(&self) -> Share {
        self.share
    }

    pub(super) fn division_of(&self, total: u64) -> Option<&Division> {
        self.division.as_deref().filter(|division| division.total == total)
    }

    /// The micro-batches that it computes, if the step has `total`.
    pub fn of(&self, total: u64) -> Runs {
        match self.division_of(total) {
            Some(division) => division.rest(self.share),
            None => Vec::from_iter(Some(self.share.of(total)).filter(|run| !run.is_empty())),
        }
    }
}

#[cfg(test)]
#[allow(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;

    fn has(runs: &[Range<u64>]) -> Note {
        Note {
            claim: Some(Claim { total: 16, runs: runs.into(), is_mixed: false, has_voted_yes: false }),
            objects: false,
        }
    }

    fn reduced(runs: &[Range<u64>], has_voted_yes: bool) -> Note {
        Note { claim: has(runs).claim.map(|claim| Claim { is_mixed: true, has_voted_yes, ..claim }), objects: false }
    }

    fn rests(division: &Division, parts: &[u32]) -> Vec<Runs> {
        Share::adjacent(parts.iter().copied(), parts.iter().sum()).map(|share| division.rest(share)).collect()
    }

    #[test]
    fn what_nobody_has_is_shared_out_as_the_plan_says() {
        let division = Division::of(&[has(&[0..2]), has(&[4..6]), has(&[12..14]), Note::default()], 1).unwrap();
        assert_eq!(rests(&division, &[1, 1, 1, 0]), [vec![2..4, 6..8], vec![8..11], vec![11..12, 14..16], vec![]]);
        assert_eq!(rests(&division, &[0, 1, 0, 0])[1], [2..4, 6..12, 14..16]);
    }

    #[test]
    fn no_micro_batch_is_kept_twice() {
        let division = Division::of(&[has(&[8..10, 2..4]), has(&[5..6, 3..4]), has(&[4..8])], 1).unwrap();
        assert_eq!(division.kept, [vec![8..10, 2..4], vec![], vec![4..8]]);
        assert_eq!(rests(&division, &[1]), [vec![0..2, 10..16]]);
    }

    #[test]
    fn a_replica_keeps_only_what_all_of_its_ranks_have() {
        let notes = [has(&[0..2]), has(&[0..2]), has(&[4..6]), has(&[4..5]), has(&[8..9]), Note::default()];
        assert_eq!(Division::of(&notes, 2).unwrap().kept, [vec![0..2], vec![], vec![]]);
    }

    #[test]
    fn one_objection_drops_everything() {
        assert_eq!(Division::of(&[has(&[0..2]), Note { claim: None, objects: true }], 1), None);
    }

    #[test]
    fn reduced_sums_are_not_kept_from_an_attempt_that_all_have_voted_for() {
        assert_eq!(Division::of(&[reduced(&[0..4], true), reduced(&[4..8], true)], 1), None);
        assert!(Division::of(&[reduced(&[0..4], true), reduced(&[4..8], false)], 1).unwrap().is_mixed);
    }
}
