//! What each step of a loop consists of. It depends on the loop's settings and number alone, never on the workers.

use std::ops::Range;

use reknit_protocol::LoopSettings;

use super::shuffle::{Shuffle, mix};
use crate::core::Site;

/// A micro-batch of more samples than this is checked against the memory that the process can have.
const LARGE: u64 = 1 << 20;
/// What a sample's index costs, in a binding's list too.
const INDEX_BYTES: u64 = 64;

/// The settings of a loop of steps. They must be the same on every worker.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loop {
    samples: Option<u64>,
    global_batch: Option<u64>,
    micro_batch: Option<u64>,
    epochs: Option<u64>,
    steps: Option<u64>,
    seed: u64,
    exact: bool,
    shuffle: bool,
    drop_last: bool,
    extra: LoopSettings,
    pub(super) site: Option<Site>,
}

impl Loop {
    /// A loop over a data set with this many samples. It needs a global batch, and a number of epochs or steps.
    pub fn over(samples: u64) -> Loop {
        Loop { samples: Some(samples), steps: None, ..Loop::plain(0) }
    }

    /// This many agreed steps, without data.
    pub fn plain(steps: u64) -> Loop {
        Loop {
            samples: None,
            global_batch: None,
            micro_batch: None,
            epochs: None,
            steps: Some(steps),
            seed: 0,
            exact: false,
            shuffle: true,
            drop_last: false,
            extra: LoopSettings::new(),
            site: None,
        }
    }

    /// Samples per step, over all workers.
    pub fn global_batch(self, samples: u64) -> Loop {
        Loop { global_batch: Some(samples), ..self }
    }

    /// The most samples that a worker takes at a time; 32 by default. Workers share out a step's micro-batches, so
    /// there should be at least as many of them as workers.
    pub fn micro_batch(self, samples: u64) -> Loop {
        Loop { micro_batch: Some(samples), ..self }
    }

    pub fn epochs(self, epochs: u64) -> Loop {
        Loop { epochs: Some(epochs), ..self }
    }

    /// Ends the loop after this many steps, through as many epochs as that takes.
    pub fn steps(self, steps: u64) -> Loop {
        Loop { steps: Some(steps), ..self }
    }

    pub fn seed(self, seed: u64) -> Loop {
        Loop { seed, ..self }
    }

    /// Sums gradients in an order that does not depend on who computed them, so that the result is the same, bit for
    /// bit, with any workers.
    pub fn exact(self, exact: bool) -> Loop {
        Loop { exact, ..self }
    }

    /// Whether each epoch is a fresh permutation, as it is by default.
    pub fn shuffle(self, shuffle: bool) -> Loop {
        Loop { shuffle, ..self }
    }

    /// Leaves out an epoch's last batch if it is short.
    pub fn drop_last(self, drop_last: bool) -> Loop {
        Loop { drop_last, ..self }
    }

    /// What a joiner or a resumed job knows the loop by, in place of where it is called from.
    pub fn name(self, name: &str) -> Loop {
        self.at(Site::named(name))
    }

    #[doc(hidden)]
    pub fn at(self, site: Site) -> Loop {
        Loop { site: Some(site), ..self }
    }

    /// How many steps the loop has, or what is wrong with its settings.
    pub fn total(&self) -> crate::Result<u64> {
        Schedule::new(self.clone(), 0).map(|schedule| schedule.steps).map_err(crate::Error::Invalid)
    }

    /// Something else that workers must agree on, such as a digest of the data. One that differs is refused.
    pub fn require(mut self, name: &str, value: impl ToString) -> Loop {
        self.extra.insert(name.into(), value.to_string());
        self
    }
}

/// One micro-batch of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MicroBatch {
    /// Its position among all of the step's micro-batches.
    pub index: u64,
    /// Indices into the data set.
    pub samples: Vec<u64>,
    /// For dropout and other randomness. It depends on the loop's seed and number, the step and `index` alone.
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
struct Data {
    samples: u64,
    global_batch: u64,
    micro_batch: u64,
    steps_per_epoch: u64,
    shuffle: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Schedule {
    pub steps: u64,
    pub exact: bool,
    pub settings: LoopSettings,
    seed: u64,
    data: Option<Data>,
}

impl Schedule {
    pub fn new(given: Loop, loop_number: u32) -> Result<Schedule, String> {
        let Loop { samples, global_batch, micro_batch, epochs, steps, seed, exact, shuffle, drop_last, extra, .. } =
            given;
        let data = match (samples, global_batch, micro_batch.unwrap_or(32)) {
            (None, None, _) if epochs.is_none() && micro_batch.is_none() => None,
            (None, ..) => return Err("a loop without data has no batches or epochs; use Loop::over".into()),
            (Some(0), ..) => return Err("the data set is empty".into()),
            (_, None, _) => return Err("a loop over data needs a global batch".into()),
            (_, Some(0), _) | (_, _, 0) => return Err("the global batch and the micro-batch must be at least 1".into()),
            (Some(samples), Some(global_batch), _) if drop_last && samples < global_batch => {
                return Err(format!(
                    "drop_last leaves nothing of {samples} samples at a global batch of {global_batch}"
                ));
            }
            (Some(samples), Some(global_batch), micro_batch) => {
                let most = micro_batch.min(global_batch).min(samples);
                let bytes = usize::try_from(most.saturating_mul(INDEX_BYTES)).unwrap_or(usize::MAX);
                if most > LARGE && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_err() {
                    return Err(format!("a micro-batch of {most} samples does not fit in memory; make it smaller"));
                }
                let steps_per_epoch = if drop_last { samples / global_batch } else { samples.div_ceil(global_batch) };
                Some(Data { samples, global_batch, micro_batch, steps_per_epoch, shuffle })
            }
        };
        let steps = match (steps, epochs.zip(data)) {
            (Some(steps), None) => steps,
            (None, Some((epochs, data))) => epochs.saturating_mul(data.steps_per_epoch),
            _ => return Err("a loop needs a number of epochs or a number of steps, and not both".into()),
        };

        let mut settings = extra;
        let mut set = |name: &str, value: &dyn ToString| settings.insert(name.into(), value.to_string());
        set("number of steps", &steps);
        set("seed", &seed);
        set("exact mode", &exact);
        if let Some(data) = data {
            set("number of samples", &data.samples);
            set("global batch", &data.global_batch);
            set("micro-batch", &data.micro_batch);
            set("shuffle", &shuffle);
            set("drop_last", &drop_last);
        }
        Ok(Schedule { steps, exact, settings, seed: mix(seed, loop_number.into()), data })
    }

    pub fn epoch(&self, step: u64) -> u64 {
        self.data.map_or(0, |data| step / data.steps_per_epoch)
    }

    pub fn ends_epoch(&self, step: u64) -> bool {
        self.epoch(step.saturating_add(1)) > self.epoch(step)
    }

    /// The positions within its epoch that `step` covers.
    fn positions(&self, step: u64) -> Range<u64> {
        self.data.map_or(0..0, |data| {
            let start = step % data.steps_per_epoch * data.global_batch;
            start..data.samples.min(start.saturating_add(data.global_batch))
        })
    }

    pub fn samples(&self, step: u64) -> u64 {
        let positions = self.positions(step);
        positions.end - positions.start
    }

    /// For randomness in a step that is the same on every worker.
    pub fn step_seed(&self, step: u64) -> u64 {
        mix(mix(self.seed, 2), step)
    }

    pub fn micro_batches(&self, step: u64) -> u64 {
        self.data.map_or(0, |data| self.samples(step).div_ceil(data.micro_batch))
    }

    /// A batch is spread evenly over its micro-batches, so none has a single sample where that can be avoided.
    pub fn micro_batch(&self, step: u64, index: u64) -> MicroBatch {
        let (Range { start, end }, count) = (self.positions(step), self.micro_batches(step));
        let bound = |index: u64| start + index * ((end - start) / count) + index.min((end - start) % count);
        let order = self.data.filter(|data| data.shuffle);
        let order = order.map(|data| Shuffle::new(data.samples, mix(mix(self.seed, 0), self.epoch(step))));
        let samples = (bound(index)..bound(index + 1))
            .map(|position| order.as_ref().map_or(position, |order| order.at(position)));
        MicroBatch { index, samples: samples.collect(), seed: mix(mix(mix(self.seed, 1), step), index) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(schedule: &Schedule, step: u64) -> Vec<Vec<u64>> {
        (0..schedule.micro_batches(step)).map(|index| schedule.micro_batch(step, index).samples).collect()
    }

    fn epoch(schedule: &Schedule, epoch: u64) -> Vec<u64> {
        let steps = (0..schedule.steps).filter(|&step| schedule.epoch(step) == epoch);
        steps.flat_map(|step| batches(schedule, step).concat()).collect()
    }

    #[test]
    fn each_epoch_and_loop_is_a_fresh_permutation_with_no_padding() {
        let settings = Loop::over(101).global_batch(16).micro_batch(5).epochs(2);
        let [first, second] = [0, 1].map(|number| Schedule::new(settings.clone(), number).unwrap());
        let orders = [epoch(&first, 0), epoch(&first, 1), epoch(&second, 0)];
        assert!(orders[0] != orders[1] && orders[0] != orders[2] && orders[1] != orders[2]);
        for mut order in orders {
            order.sort_unstable();
            assert!(order.into_iter().eq(0..101));
        }
    }

    #[test]
    fn a_short_tail_is_spread_or_dropped() {
        let settings = Loop::over(17).global_batch(12).micro_batch(4).epochs(1).shuffle(false);
        let schedule = Schedule::new(settings.clone(), 0).unwrap();
        assert_eq!(batches(&schedule, 1), [vec![12, 13, 14], vec![15, 16]]);
        assert_eq!(Schedule::new(settings.drop_last(true), 0).unwrap().steps, 1);
    }

    #[test]
    fn ten_billion_samples_need_no_table() {
        let schedule = Schedule::new(Loop::over(10_000_000_000).global_batch(4096).epochs(3), 0).unwrap();
        let last = batches(&schedule, schedule.steps - 1).concat();
        assert_eq!(last.len() as u64, 10_000_000_000 % 4096);
        assert!(last.iter().any(|&sample| sample > u32::MAX.into()));
    }

    #[test]
    fn unusable_settings_are_named() {
        let problem = |settings| Schedule::new(settings, 0).unwrap_err();
        assert!(problem(Loop::over(0).global_batch(1).epochs(1)).contains("empty"));
        assert!(problem(Loop::over(5).epochs(1)).contains("global batch"));
        assert!(problem(Loop::over(5).global_batch(2).micro_batch(0).epochs(1)).contains("at least 1"));
        assert!(problem(Loop::over(5).global_batch(2)).contains("epochs"));
        assert!(problem(Loop::over(5).global_batch(8).drop_last(true).steps(1)).contains("drop_last"));
        assert!(problem(Loop::plain(5).epochs(1)).contains("without data"));
    }
}
