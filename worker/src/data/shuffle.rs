//! A seeded permutation of any length, in constant memory.
//!
//! It is a Feistel network over the smallest power of four that covers the length. An index that lands outside the
//! length is sent through again, which happens fewer than three times on average. Results are part of what a job
//! computes, so they must never change.

const ROUNDS: u64 = 8;

/// Mixes `value` into `seed`, so that a change to either changes about half of the bits. The multipliers are those of
/// the SplitMix64 generator.
pub(super) fn mix(seed: u64, value: u64) -> u64 {
    let scramble = |mut x: u64| {
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    scramble(seed ^ scramble(value.wrapping_add(0x9e37_79b9_7f4a_7c15)))
}

pub(super) struct Shuffle {
    len: u64,
    half_bits: u32,
    keys: [u64; ROUNDS as usize],
}

impl Shuffle {
    pub fn new(len: u64, seed: u64) -> Shuffle {
        let bits = u64::BITS - len.saturating_sub(1).leading_zeros();
        // A network over very few bits cannot reach all permutations evenly.
        Shuffle { len, half_bits: bits.div_ceil(2).max(3), keys: std::array::from_fn(|round| mix(seed, round as u64)) }
    }

    /// The sample at `position`, which is below the length.
    pub fn at(&self, position: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let mut index = position;
        loop {
            let halves = (index >> self.half_bits, index & mask);
            let (left, right) =
                self.keys.iter().fold(halves, |(left, right), &key| (right, left ^ (mix(key, right) & mask)));
            index = left << self.half_bits | right;
            if index < self.len {
                return index;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn every_length_gives_a_permutation() {
        for len in (1..300).chain([4095, 4096, 4097]) {
            let shuffle = Shuffle::new(len, len);
            assert!((0..len).map(|position| shuffle.at(position)).collect::<BTreeSet<_>>().into_iter().eq(0..len));
        }
    }

    #[test]
    fn huge_lengths_are_spread_evenly() {
        for len in [10_000_000_000, u64::MAX] {
            let shuffle = Shuffle::new(len, 7);
            let samples: BTreeSet<_> = (len - 100_000..len).map(|position| shuffle.at(position)).collect();
            assert_eq!(samples.len(), 100_000);
            for tenth in 0..10 {
                let count = samples.range(tenth * (len / 10)..(tenth + 1) * (len / 10)).count();
                assert!((9_500..10_500).contains(&count), "{count} samples in tenth {tenth}");
            }
        }
    }

    #[test]
    fn all_orders_of_a_tiny_set_are_about_as_likely() {
        let mut counts = BTreeMap::new();
        for seed in 0..24_000 {
            let shuffle = Shuffle::new(4, seed);
            *counts.entry([0, 1, 2, 3].map(|position| shuffle.at(position))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
    }

    #[test]
    fn the_order_is_fixed() {
        let shuffle = Shuffle::new(10_000_000_000, 0);
        assert_eq!([0, 1].map(|position| shuffle.at(position)), [8_700_224_303, 6_809_120_323]);
    }
}
