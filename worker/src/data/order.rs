//! The orders in which an epoch can take an indexed data set. None has a table of the samples. Results are part of what
//! a job computes, so they must never change.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::shuffle::{Shuffle, mix};
use crate::digest::digest;

#[derive(Clone, Debug)]
pub(super) enum Order {
    AsStored,
    Shuffled,
    WithReplacement,
    ByShard(Arc<ByShard>),
}

/// The shards are laid end to end in a shuffled order, each shuffled within itself, and that row is cut into `lanes`
/// stretches. A global batch has equally many samples of each stretch, in the order of the stretches.
#[derive(Debug)]
pub(super) struct ByShard {
    sizes: Arc<[u64]>,
    /// The index of each shard's first sample.
    starts: Vec<u64>,
    lanes: u64,
    /// For the latest two epochs, since loaders work ahead: the seed, and where each place in the row ends.
    rows: Mutex<Vec<(u64, Arc<[u64]>)>>,
}

fn ends(sizes: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    sizes.scan(0, |end, size| {
        *end += size;
        Some(*end)
    })
}

impl ByShard {
    fn row(&self, order: &Shuffle, seed: u64) -> Arc<[u64]> {
        let mut rows = self.rows.lock();
        if let Some((_, row)) = rows.iter().find(|(known, _)| *known == seed) {
            return row.clone();
        }
        let row = Arc::from_iter(ends((0..self.sizes.len() as u64).map(|place| self.sizes[order.at(place) as usize])));
        rows.insert(0, (seed, row.clone()));
        rows.truncate(2);
        row
    }

    fn indices(&self, samples: u64, seed: u64, positions: Range<u64>, part: Range<u64>) -> Vec<u64> {
        let (order, lanes) = (Shuffle::new(self.sizes.len() as u64, seed), self.lanes);
        let row = self.row(&order, seed);
        // The position p belongs to the stretch p mod lanes.
        let before = |position: u64, lane: u64| position.saturating_sub(lane).div_ceil(lanes);
        let in_row = (0..lanes).flat_map(|lane| {
            let start = lane * (samples / lanes) + lane.min(samples % lanes);
            start + before(positions.start, lane)..start + before(positions.end, lane)
        });
        let index = |at: u64| {
            let place = row.partition_point(|&end| end <= at);
            let shard = order.at(place as u64) as usize;
            let size = self.sizes[shard];
            self.starts[shard] + Shuffle::new(size, mix(!seed, shard as u64)).at(at - (row[place] - size))
        };
        in_row.take(part.end as usize).skip(part.start as usize).map(index).collect()
    }
}

impl Order {
    pub fn by_shard(sizes: Arc<[u64]>, samples: u64, lanes: u64) -> Result<Order, String> {
        let total: u128 = sizes.iter().map(|&size| u128::from(size)).sum();
        if total != samples.into() {
            return Err(format!("the shards have {total} samples together, and the data set has {samples}"));
        }
        let starts = [0].into_iter().chain(ends(sizes.iter().copied())).collect();
        Ok(Order::ByShard(Arc::new(ByShard { sizes, starts, lanes, rows: Mutex::default() })))
    }

    /// Whether an epoch's last step is cut short at the end of the data.
    pub fn has_end(&self) -> bool {
        !matches!(self, Order::WithReplacement)
    }

    /// A `part` of the global batch that covers these `positions` of an epoch over this many `samples`.
    pub fn indices(&self, samples: u64, seed: u64, positions: Range<u64>, part: Range<u64>) -> Vec<u64> {
        let own = positions.start + part.start..positions.start + part.end;
        match self {
            Order::AsStored => own.collect(),
            Order::Shuffled => {
                let order = Shuffle::new(samples, seed);
                own.map(|position| order.at(position)).collect()
            }
            Order::WithReplacement => {
                own.map(|position| ((u128::from(mix(seed, position)) * u128::from(samples)) >> 64) as u64).collect()
            }
            Order::ByShard(shards) => shards.indices(samples, seed, positions, part),
        }
    }
}

/// The value of the setting "shuffle", which checkpoints keep.
impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Order::AsStored => write!(f, "false"),
            Order::Shuffled => write!(f, "true"),
            Order::WithReplacement => write!(f, "with replacement"),
            Order::ByShard(shards) => {
                let ByShard { sizes, lanes, .. } = &**shards;
                write!(f, "by {} shards (sizes {:08x}) in {lanes} lanes", sizes.len(), digest(sizes) as u32)
            }
        }
    }
}
