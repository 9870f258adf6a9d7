//! A data set whose samples are known by their indices.

use std::ops::Range;

use reknit_protocol::LoopSettings;

use super::shuffle::Shuffle;

/// A micro-batch of more samples than this is checked against the memory that the process can have.
const LARGE: u64 = 1 << 20;
/// What a sample's index costs, in a binding's list too.
const INDEX_BYTES: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Indexed {
    samples: u64,
    global_batch: u64,
    micro_batch: u64,
    shuffle: bool,
    drop_last: bool,
}

impl Indexed {
    pub fn new(
        samples: u64,
        global_batch: Option<u64>,
        micro_batch: u64,
        shuffle: bool,
        drop_last: bool,
    ) -> Result<Indexed, String> {
        let global_batch = match (samples, global_batch, micro_batch) {
            (0, ..) => return Err("the data set is empty".into()),
            (_, None, _) => return Err("a loop over data needs a global batch".into()),
            (_, Some(0), _) | (_, _, 0) => return Err("the global batch and the micro-batch must be at least 1".into()),
            (_, Some(global_batch), _) => global_batch,
        };
        if drop_last && samples < global_batch {
            return Err(format!("drop_last leaves nothing of {samples} samples at a global batch of {global_batch}"));
        }
        let most = micro_batch.min(global_batch).min(samples);
        let bytes = usize::try_from(most.saturating_mul(INDEX_BYTES)).unwrap_or(usize::MAX);
        if most > LARGE && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_err() {
            return Err(format!("a micro-batch of {most} samples does not fit in memory; make it smaller"));
        }
        Ok(Indexed { samples, global_batch, micro_batch, shuffle, drop_last })
    }

    /// What workers must agree on.
    pub fn settings(&self) -> LoopSettings {
        let settings = [
            ("number of samples", self.samples.to_string()),
            ("global batch", self.global_batch.to_string()),
            ("micro-batch", self.micro_batch.to_string()),
            ("shuffle", self.shuffle.to_string()),
            ("drop_last", self.drop_last.to_string()),
        ];
        settings.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    pub fn steps_per_epoch(&self) -> u64 {
        if self.drop_last { self.samples / self.global_batch } else { self.samples.div_ceil(self.global_batch) }
    }

    /// The positions within its epoch that `step` covers.
    fn positions(&self, step: u64) -> Range<u64> {
        let start = step % self.steps_per_epoch() * self.global_batch;
        start..self.samples.min(start.saturating_add(self.global_batch))
    }

    pub fn samples(&self, step: u64) -> u64 {
        let positions = self.positions(step);
        positions.end - positions.start
    }

    pub fn micro_batches(&self, step: u64) -> u64 {
        self.samples(step).div_ceil(self.micro_batch)
    }

    /// A batch is spread evenly over its micro-batches, so none has a single sample where that can be avoided.
    pub fn micro_batch(&self, step: u64, index: u64, epoch_seed: u64) -> Vec<u64> {
        let (Range { start, end }, count) = (self.positions(step), self.micro_batches(step));
        let bound = |index: u64| start + index * ((end - start) / count) + index.min((end - start) % count);
        let order = self.shuffle.then(|| Shuffle::new(self.samples, epoch_seed));
        (bound(index)..bound(index + 1))
            .map(|position| order.as_ref().map_or(position, |order| order.at(position)))
            .collect()
    }
}
