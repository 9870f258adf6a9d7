//! Random numbers that are the same on every worker and in every release.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A stream of hashes of a counter.
pub(super) struct Random {
    seed: u64,
    counter: u64,
}

impl Random {
    pub fn new(seed: u64) -> Random {
        Random { seed, counter: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.counter += 1;
        xxh3_64_with_seed(&self.counter.to_le_bytes(), self.seed)
    }

    /// Uniform between -1 and 1.
    pub fn signed(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
