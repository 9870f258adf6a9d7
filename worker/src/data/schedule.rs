//! What each step of a loop consists of. It depends on the loop's settings and number alone, never on the workers.

use reknit_protocol::LoopSettings;

use super::indexed::Indexed;
use super::shuffle::mix;
use crate::error::Error;
use crate::site::Site;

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
    site: Option<Site>,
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

    pub(crate) fn take_site(&mut self) -> Option<Site> {
        self.site.take()
    }

    /// How many steps the loop has, or what is wrong with its settings.
    pub fn total(&self) -> Result<u64, Error> {
        Schedule::new(self.clone(), 0).map(|schedule| schedule.steps).map_err(Error::Invalid)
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

#[derive(Clone, Debug)]
pub struct Schedule {
    steps: u64,
    exact: bool,
    settings: LoopSettings,
    given_seed: u64,
    loop_number: u32,
    data: Option<Indexed>,
}

impl Schedule {
    pub fn new(given: Loop, loop_number: u32) -> Result<Schedule, String> {
        let Loop { samples, global_batch, micro_batch, epochs, steps, seed, exact, shuffle, drop_last, extra, .. } =
            given;
        let data = match samples {
            Some(samples) => Some(Indexed::new(samples, global_batch, micro_batch.unwrap_or(32), shuffle, drop_last)?),
            None if global_batch.or(micro_batch).or(epochs).is_none() => None,
            None => return Err("a loop without data has no batches or epochs; use Loop::over".into()),
        };
        let steps = match (steps, epochs.zip(data)) {
            (Some(steps), None) => steps,
            (None, Some((epochs, data))) => epochs.saturating_mul(data.steps_per_epoch()),
            _ => return Err("a loop needs a number of epochs or a number of steps, and not both".into()),
        };

        let mut settings = extra;
        let own =
            [("number of steps", steps.to_string()), ("seed", seed.to_string()), ("exact mode", exact.to_string())];
        settings.extend(own.map(|(name, value)| (name.into(), value)));
        settings.extend(data.iter().flat_map(Indexed::settings));
        Ok(Schedule { steps, exact, settings, given_seed: seed, loop_number, data })
    }

    /// The schedule that the same settings give in another of the job's loops.
    pub fn for_loop(&self, loop_number: u32) -> Schedule {
        Schedule { loop_number, ..self.clone() }
    }

    pub fn loop_number(&self) -> u32 {
        self.loop_number
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn is_exact(&self) -> bool {
        self.exact
    }

    pub fn has_data(&self) -> bool {
        self.data.is_some()
    }

    /// What workers must agree on.
    pub fn settings(&self) -> &LoopSettings {
        &self.settings
    }

    pub fn epoch(&self, step: u64) -> u64 {
        self.data.map_or(0, |data| step / data.steps_per_epoch())
    }

    pub fn ends_epoch(&self, step: u64) -> bool {
        self.epoch(step.saturating_add(1)) > self.epoch(step)
    }

    pub fn samples(&self, step: u64) -> u64 {
        self.data.map_or(0, |data| data.samples(step))
    }

    fn seed(&self, purpose: Seed, number: u64) -> u64 {
        mix(mix(mix(self.given_seed, self.loop_number.into()), purpose as u64), number)
    }

    /// For randomness in a step that is the same on every worker.
    pub fn step_seed(&self, step: u64) -> u64 {
        self.seed(Seed::Step, step)
    }

    pub fn micro_batches(&self, step: u64) -> u64 {
        self.data.map_or(0, |data| data.micro_batches(step))
    }

    pub fn micro_batch(&self, step: u64, index: u64) -> MicroBatch {
        let samples = self.data.map(|data| data.micro_batch(step, index, self.seed(Seed::Epoch, self.epoch(step))));
        MicroBatch {
            index,
            samples: samples.unwrap_or_default(),
            seed: mix(self.seed(Seed::MicroBatches, step), index),
        }
    }
}

/// What a seed is for. Resumed jobs rely on these numbers.
enum Seed {
    Epoch = 0,
    MicroBatches = 1,
    Step = 2,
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
