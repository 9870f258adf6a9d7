//! The default memory pool's accounts: what is in use, what is mapped, and what is given back at a wait.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::memory::Block;
use crate::report::{count, update};
use crate::{setting, violation};

pub struct Pool {
    /// The length of each allocation, by address.
    lengths: BTreeMap<u64, u64>,
    used: u64,
    mapped: u64,
    /// The most that has ever been mapped.
    peak: u64,
    release_threshold: u64,
}

pub static POOL: Mutex<Pool> =
    Mutex::new(Pool { lengths: BTreeMap::new(), used: 0, mapped: 0, peak: 0, release_threshold: 0 });

pub fn capacity() -> u64 {
    setting("DOUBLE_MEMORY").unwrap_or(4 << 30)
}

impl Pool {
    /// `None` if the GPU has no room.
    pub fn allocate(&mut self, len: usize) -> Option<Block> {
        let used = self.used.saturating_add(len as u64);
        if used > capacity() {
            count("allocations_refused");
            return None;
        }
        if used > self.mapped && self.mapped < self.peak {
            count("pool_remaps");
        }
        (self.used, self.mapped, self.peak) = (used, self.mapped.max(used), self.peak.max(used));
        update("bytes_allocated", |_| used);
        update("peak_bytes", |_| self.peak);
        let block = Block::new(len);
        self.lengths.insert(block.address(), len as u64);
        Some(block)
    }

    pub fn free(&mut self, address: u64) {
        let len = self.lengths.remove(&address);
        self.used -= len.unwrap_or_else(|| violation(&format!("{address:#x} is freed, but is not allocated")));
        update("bytes_allocated", |_| self.used);
    }

    pub fn set_release_threshold(&mut self, bytes: u64) {
        self.release_threshold = bytes;
    }

    /// Unmaps the unused memory above the release threshold.
    pub fn trim(&mut self) {
        self.mapped = self.mapped.min(self.release_threshold).max(self.used);
    }
}
