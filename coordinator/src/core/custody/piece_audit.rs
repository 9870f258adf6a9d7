//! Finding the members whose pieces of sharded state differ from those of the pieces' other keepers.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::Incarnation;

/// For each set of keepers that a member is in, a digest of the pieces that they have in common.
pub type PieceDigests = BTreeMap<u64, u64>;

/// The members without which all keepers agree.
#[derive(Debug, Default, PartialEq)]
pub struct Culprits {
    pub members: BTreeSet<Incarnation>,
    /// Whether one of them was no more suspect than the keeper that it differed from.
    pub is_guess: bool,
}

/// `members` are in rank order. Two keepers make no majority, but a member at fault tends to differ from several
/// others. So the one in the most disputes goes first; on a tie, one that `is_odd` otherwise, and then the higher rank.
pub fn culprits(members: &[(Incarnation, &PieceDigests)], is_odd: impl Fn(Incarnation) -> bool) -> Culprits {
    let mut claims = BTreeMap::<u64, Vec<(usize, u64)>>::new();
    for (rank, (_, digests)) in members.iter().enumerate() {
        digests.iter().for_each(|(&keepers, &digest)| claims.entry(keepers).or_default().push((rank, digest)));
    }
    let mut found = Culprits::default();
    loop {
        claims.retain(|_, claims| claims.iter().any(|claim| claim.1 != claims[0].1));
        let mut disputes = BTreeMap::<usize, usize>::new();
        for claims in claims.values() {
            let is_outvoted = |own: u64| 2 * claims.iter().filter(|other| other.1 == own).count() <= claims.len();
            claims
                .iter()
                .filter(|claim| is_outvoted(claim.1))
                .for_each(|claim| *disputes.entry(claim.0).or_default() += 1);
        }
        let worst = disputes.iter().max_by_key(|&(&rank, &count)| (count, is_odd(members[rank].0)));
        let Some((&worst, most)) = worst else { return found };
        found.is_guess |= disputes.values().filter(|&count| count == most).count() > 1;
        found.members.insert(members[worst].0);
        claims.values_mut().for_each(|claims| claims.retain(|&(rank, _)| rank != worst));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(digests: &[&[(u64, u64)]]) -> (Vec<u64>, bool) {
        let digests: Vec<PieceDigests> = digests.iter().map(|own| own.iter().copied().collect()).collect();
        let found = culprits(&(0..).map(Incarnation).zip(&digests).collect::<Vec<_>>(), |_| false);
        (found.members.iter().map(|id| id.0).collect(), found.is_guess)
    }

    #[test]
    fn the_member_that_differs_from_several_others_is_at_fault() {
        assert_eq!(find(&[&[(1, 9), (2, 9)], &[(1, 5), (3, 7)], &[(2, 6), (3, 7)]]), (vec![0], false));
    }

    #[test]
    fn three_keepers_have_a_majority_and_two_have_none() {
        assert_eq!(find(&[&[(1, 9)], &[(1, 5)], &[(1, 5)]]), (vec![0], false));
        assert_eq!(find(&[&[(1, 9)], &[(1, 5)], &[(2, 5)]]), (vec![1], true));
        assert_eq!(find(&[&[(1, 5)], &[(1, 5)]]), (vec![], false));
    }
}
