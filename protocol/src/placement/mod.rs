//! Which workers keep which piece of a job's state, and what must be copied when that changes. It knows no tensors.
//!
//! [`Placement::over`] is the one place that says that every holder has all of the replicated state. [`Keepers`] lays
//! out the pieces of sharded state.

mod balance;
mod keepers;

use std::collections::BTreeSet;

pub use self::keepers::{Handoff, Keepers, Taker};
use crate::ids::Incarnation;
use crate::steps::Transfer;

/// A part of the state that is kept and copied whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Piece {
    /// Everything of which each holder has a full copy.
    Replicated,
}

/// The pieces of a job's state, each with the workers that keep it, in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pieces: Vec<(Piece, Vec<Incarnation>)>,
}

/// The copying of one piece. Both lists are in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub piece: Piece,
    /// The workers that have it. Each sends one stripe. If there are none, the piece is lost.
    pub sources: Vec<Incarnation>,
    /// The workers that need it. There is at least one.
    pub fetchers: Vec<Incarnation>,
}

impl Placement {
    /// The state as it is laid out over `holders`, which are in rank order: each of them keeps all of it.
    /// With replicas that is its rank's part. They come and go whole, so where one rank is left, the others are too.
    pub fn over(holders: impl IntoIterator<Item = Incarnation>) -> Placement {
        Placement { pieces: vec![(Piece::Replicated, holders.into_iter().collect())] }
    }

    /// Whether every piece has a keeper that is `alive`.
    pub fn covers(&self, alive: impl Fn(Incarnation) -> bool) -> bool {
        self.pieces.iter().all(|(_, keepers)| keepers.iter().any(|&keeper| alive(keeper)))
    }

    /// What must be copied to get from `old` to `new`. It is empty if every keeper in `new` has its pieces already.
    pub fn moves(old: &Placement, new: &Placement) -> Vec<Move> {
        let to_move = |(piece, keepers): &(Piece, Vec<Incarnation>)| {
            let sources = old.keepers(*piece);
            let has_it: BTreeSet<_> = sources.iter().collect();
            let fetchers: Vec<_> = keepers.iter().filter(|keeper| !has_it.contains(keeper)).copied().collect();
            (!fetchers.is_empty()).then(|| Move { piece: *piece, sources: sources.to_vec(), fetchers })
        };
        new.pieces.iter().filter_map(to_move).collect()
    }

    fn keepers(&self, piece: Piece) -> &[Incarnation] {
        self.pieces.iter().find(|(other, _)| *other == piece).map_or(&[], |(_, keepers)| keepers)
    }
}

/// The moves that a plan's `transfer` asks of `members`, which are those of the plan's view in rank order.
pub fn planned_moves(transfer: &Transfer, members: &[Incarnation]) -> Vec<Move> {
    let all = || members.iter().copied();
    let old = match transfer {
        Transfer::None => return Vec::new(),
        Transfer::Founding(source) | Transfer::Restore(source) => Placement::over(all().filter(|id| id == source)),
        Transfer::To(joiners) => Placement::over(all().filter(|id| !joiners.contains(id))),
    };
    Placement::moves(&old, &Placement::over(all()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn ids(numbers: &[u64]) -> Vec<Incarnation> {
        numbers.iter().copied().map(Incarnation).collect()
    }

    fn copy(sources: &[u64], fetchers: &[u64]) -> Vec<Move> {
        vec![Move { piece: Piece::Replicated, sources: ids(sources), fetchers: ids(fetchers) }]
    }

    #[test]
    fn one_live_holder_covers_the_state() {
        let placement = Placement::over(ids(&[1, 2]));
        assert!(placement.covers(|id| id == Incarnation(2)));
        assert!(!placement.covers(|id| id == Incarnation(3)));
        assert!(!Placement::over([]).covers(|_| true));
    }

    #[test]
    fn only_new_keepers_fetch() {
        let old = Placement::over(ids(&[9, 2]));
        assert_eq!(Placement::moves(&old, &Placement::over(ids(&[9, 2, 7, 3]))), copy(&[9, 2], &[7, 3]));
        assert_eq!(Placement::moves(&old, &Placement::over(ids(&[2]))), []);
    }

    #[test]
    fn each_kind_of_transfer_is_a_move() {
        let members = ids(&[9, 2, 7]);
        let joiners = Transfer::To(Arc::new(ids(&[7, 5]).into_iter().collect()));
        assert_eq!(planned_moves(&Transfer::None, &members), []);
        assert_eq!(planned_moves(&joiners, &members), copy(&[9, 2], &[7]));
        assert_eq!(planned_moves(&Transfer::Founding(Incarnation(2)), &members), copy(&[2], &[9, 7]));
        assert_eq!(planned_moves(&Transfer::Restore(Incarnation(9)), &members), copy(&[9], &[2, 7]));
        assert_eq!(planned_moves(&Transfer::Founding(Incarnation(9)), &members[..1]), []);
    }

    #[test]
    fn a_source_that_is_not_a_member_sends_nothing() {
        assert_eq!(planned_moves(&Transfer::Founding(Incarnation(5)), &ids(&[1, 2])), copy(&[], &[1, 2]));
    }
}
