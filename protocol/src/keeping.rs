//! Which pieces of sharded state a worker keeps, and how many copies that makes over all workers.

use minicbor::{Decode, Encode};

/// The most pieces that a job's sharded states may have together. A list of their keepers fits a call's header.
pub const MAX_PIECES: usize = 1 << 18;

/// A worker's pieces of one sharded state.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Kept {
    /// How many keepers each piece should have.
    #[n(0)]
    copies: u32,
    #[n(1)]
    pieces: u32,
    /// A bit for each piece, the lowest first.
    #[cbor(n(2), with = "minicbor::bytes")]
    own: Vec<u8>,
}

impl Kept {
    /// `own` says for each piece whether the worker keeps it.
    pub fn new(copies: u32, own: &[bool]) -> Kept {
        let byte = |eight: &[bool]| eight.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
        Kept { copies, pieces: own.len() as u32, own: own.chunks(8).map(byte).collect() }
    }

    fn own(&self) -> impl Iterator<Item = usize> {
        let bytes = self.own.iter().enumerate().filter(|(_, byte)| **byte != 0);
        bytes.flat_map(|(at, byte)| (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| 8 * at + bit))
    }
}

/// A worker's pieces of each of the job's sharded states. Holders of one commit list the same states in the same order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Keeping(pub Vec<Kept>);

impl Keeping {
    pub fn is_sharded(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn has_any(&self) -> bool {
        self.0.iter().any(|kept| kept.own().next().is_some())
    }
}

/// How well some workers cover the sharded state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    pub pieces: usize,
    /// How many have fewer keepers than they should, and how many of those have none.
    pub short: usize,
    pub lost: usize,
    /// The most keepers that a piece should have, and the fewest that one has.
    pub copies: u32,
    pub fewest: u32,
}

impl Census {
    /// `None` if there are no workers, or no pieces.
    pub fn of<'a>(workers: impl Iterator<Item = &'a Keeping> + Clone) -> Option<Census> {
        let mut census = Census { pieces: 0, short: 0, lost: 0, copies: 0, fewest: u32::MAX };
        for (number, state) in workers.clone().next()?.0.iter().enumerate() {
            let mut counts = vec![0_u32; (state.pieces as usize).min(8 * state.own.len())];
            for piece in workers.clone().filter_map(|keeping| keeping.0.get(number)).flat_map(Kept::own) {
                counts.get_mut(piece).into_iter().for_each(|count| *count += 1);
            }
            census.pieces += counts.len();
            census.short += counts.iter().filter(|&&count| count < state.copies).count();
            census.lost += counts.iter().filter(|&&count| count == 0).count();
            census.copies = census.copies.max(state.copies);
            census.fewest = counts.into_iter().fold(census.fewest, u32::min);
        }
        (census.pieces > 0).then_some(census)
    }

    /// The census of two sets of pieces together.
    pub fn merge(self, other: Census) -> Census {
        Census {
            pieces: self.pieces + other.pieces,
            short: self.short + other.short,
            lost: self.lost + other.lost,
            copies: self.copies.max(other.copies),
            fewest: self.fewest.min(other.fewest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keeping(own: &str) -> Keeping {
        Keeping(vec![Kept::new(2, &own.chars().map(|mark| mark == 'x').collect::<Vec<_>>())])
    }

    #[test]
    fn a_census_counts_the_pieces_that_are_short_and_lost() {
        let workers = [keeping("xx......x."), keeping("xxxxxxxx.."), keeping("..........")];
        assert_eq!(Census::of(workers.iter()), Some(Census { pieces: 10, short: 8, lost: 1, copies: 2, fewest: 0 }));
        assert!(workers[0].has_any() && !workers[2].has_any());
        assert_eq!(Census::of([Keeping::default()].iter()), None);
    }
}
