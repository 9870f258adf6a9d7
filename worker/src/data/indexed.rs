//! A data set whose samples are known by their indices.

use std::ops::Range;

use reknit_protocol::LoopSettings;

use super::order::Order;

/// A micro-batch of more samples than this is checked against the memory that the process can have.
const LARGE: u64 = 1 << 20;
/// What a sample's index costs, in a binding's list too.
const INDEX_BYTES: u64 = 64;

/// The part `index` of `count` that are as equal as can be, so none has a single sample where that can be avoided.
pub fn even_part(samples: u64, count: u64, index: u64) -> Range<u64> {
    let bound = |index: u64| index * (samples / count.max(1)) + index.min(samples % count.max(1));
    bound(index)..bound(index + 1)
}

#[derive(Clone, Debug)]
pub(super) struct Indexed {
    samples: u64,
    global_batch: u64,
    micro_batch: u64,
    order: Order,
    drop_last: bool,
}

impl Indexed {
    pub fn new(
        samples: u64,
        global_batch: Option<u64>,
        micro_batch: u64,
        order: Order,
        drop_last: bool,
    ) -> Result<Indexed, String> {
        if samples == 0 {
            return Err("the data set is empty".into());
        }
        let global_batch = global_batch.ok_or("a loop over data needs a global batch")?;
        let drop_last = drop_last && order.has_end();
        if drop_last && samples < global_batch {
            return Err(format!("drop_last leaves nothing of {samples} samples at a global batch of {global_batch}"));
        }
        let most = micro_batch.min(global_batch).min(if order.has_end() { samples } else { u64::MAX });
        let bytes = usize::try_from(most.saturating_mul(INDEX_BYTES)).unwrap_or(usize::MAX);
        if most > LARGE && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_err() {
            return Err(format!("a micro-batch of {most} samples does not fit in memory; make it smaller"));
        }
        Ok(Indexed { samples, global_batch, micro_batch, order, drop_last })
    }

    /// What workers must agree on.
    pub fn settings(&self) -> LoopSettings {
        let settings = [
            ("number of samples", self.samples.to_string()),
            ("global batch", self.global_batch.to_string()),
            ("micro-batch", self.micro_batch.to_string()),
            ("shuffle", self.order.to_string()),
            ("drop_last", self.drop_last.to_string()),
        ];
        settings.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    pub fn steps_per_epoch(&self) -> u64 {
        if self.drop_last { self.samples / self.global_batch } else { self.samples.div_ceil(self.global_batch) }
    }

    /// The positions within its epoch that `step` covers.
    pub fn positions(&self, step: u64) -> Range<u64> {
        let start = step % self.steps_per_epoch() * self.global_batch;
        let end = start.saturating_add(self.global_batch);
        start..if self.order.has_end() { end.min(self.samples) } else { end }
    }

    pub fn samples(&self, step: u64) -> u64 {
        let positions = self.positions(step);
        positions.end - positions.start
    }

    pub fn micro_batches(&self, step: u64) -> u64 {
        self.samples(step).div_ceil(self.micro_batch)
    }

    /// A `part` of the global batch that covers these `positions` of an epoch.
    pub fn indices(&self, epoch_seed: u64, positions: Range<u64>, part: Range<u64>) -> Vec<u64> {
        self.order.indices(self.samples, epoch_seed, positions, part)
    }
}
