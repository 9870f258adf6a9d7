//! What each step of a loop consists of. It depends on the loop's settings and number alone, never on the workers.

use std::ops::Range;
use std::sync::Arc;

use reknit_protocol::LoopSettings;

use super::indexed::{Indexed, even_part};
use super::order::Order;
use super::shuffle::mix;
use crate::error::Error;
use crate::site::Site;

const MICRO_BATCH: u64 = 32;
/// Every member keeps a cursor for each lane, and looks at all of them in each step.
pub(crate) const MOST_LANES: u64 = 1 << 16;

/// The settings of a loop of steps. They must be the same on every worker.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loop {
    samples: Option<u64>,
    is_streamed: bool,
    lanes: Option<u64>,
    global_batch: Option<u64>,
    micro_batch: Option<u64>,
    epochs: Option<u64>,
    steps: Option<u64>,
    seed: u64,
    exact: bool,
    keep_work: Option<bool>,
    shuffle: bool,
    shards: Option<Arc<[u64]>>,
    replacement: bool,
    drop_last: bool,
    extra: LoopSettings,
    site: Option<Site>,
}

impl Loop {
    /// A loop over a data set with this many samples. It needs a global batch, and a number of epochs or steps.
    pub fn over(samples: u64) -> Loop {
        Loop { samples: Some(samples), steps: None, ..Loop::plain(0) }
    }

    /// A loop for [`Job::stream`](crate::Job::stream). It needs a global batch, and a number of epochs or steps.
    pub fn streamed() -> Loop {
        Loop { is_streamed: true, steps: None, ..Loop::plain(0) }
    }

    /// This many agreed steps, without data.
    pub fn plain(steps: u64) -> Loop {
        Loop {
            samples: None,
            is_streamed: false,
            lanes: None,
            global_batch: None,
            micro_batch: None,
            epochs: None,
            steps: Some(steps),
            seed: 0,
            exact: false,
            keep_work: None,
            shuffle: true,
            shards: None,
            replacement: false,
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

    /// Whether members keep the micro-batches that they have finished when a step is aborted. By default they do until
    /// the program calls a collective in the loop, since that may need results which it has gathered from all of them.
    pub fn keep_work(self, keep_work: bool) -> Loop {
        Loop { keep_work: Some(keep_work), ..self }
    }

    /// Whether each epoch is a fresh permutation, as it is by default.
    pub fn shuffle(self, shuffle: bool) -> Loop {
        Loop { shuffle, ..self }
    }

    /// Shuffles a data set that is stored in shards of these sizes, so that one worker reads each, in one stretch.
    pub fn shuffle_by_shard(self, sizes: impl IntoIterator<Item = u64>) -> Loop {
        Loop { shards: Some(sizes.into_iter().collect()), ..self }
    }

    /// Draws each sample at random, with replacement. Every step then has a whole global batch.
    pub fn replacement(self, replacement: bool) -> Loop {
        Loop { replacement, ..self }
    }

    /// How many lanes a stream has, or how many shards are read at a time. By default it is one for each micro-batch of
    /// a step.
    pub fn lanes(self, lanes: u64) -> Loop {
        Loop { lanes: Some(lanes), ..self }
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

    /// How many steps the loop has, or what is wrong with its settings. Those of a stream's epochs are not known.
    pub fn total(&self) -> Result<u64, Error> {
        let steps = Schedule::new(self.clone(), 0).map_err(Error::Invalid)?.steps;
        steps.ok_or_else(|| Error::Invalid("a stream's epochs have no known number of steps".into()))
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
pub struct MicroBatch<T = u64> {
    /// Its position among all of the step's micro-batches.
    pub index: u64,
    /// Indices into the data set, or a stream's samples.
    pub samples: Vec<T>,
    /// For dropout and other randomness. It depends on the loop's seed and number, the step and `index` alone.
    pub seed: u64,
}

/// The settings of a loop whose place in the data is kept in cursors.
#[derive(Clone, Copy, Debug)]
pub struct Streamed {
    pub lanes: u64,
    /// A binding may leave it out, and choose one for each step.
    pub global_batch: Option<u64>,
    pub micro_batch: u64,
    pub drop_last: bool,
    pub epochs: Option<u64>,
}

impl Streamed {
    /// What workers must agree on. The micro-batch has a name of its own, because here it changes the data's order.
    fn settings(&self) -> impl Iterator<Item = (String, String)> {
        let numbers = [
            ("number of lanes", Some(self.lanes)),
            ("global batch", self.global_batch),
            ("stream's micro-batch", Some(self.micro_batch)),
            ("number of epochs", self.epochs),
        ];
        let numbers = numbers.into_iter().filter_map(|(name, number)| Some((name.into(), number?.to_string())));
        numbers.chain([("drop_last".into(), self.drop_last.to_string())])
    }
}

#[derive(Clone, Debug)]
pub struct Schedule {
    /// `None` for the epochs of a stream.
    steps: Option<u64>,
    keep_work: Option<bool>,
    exact: bool,
    settings: LoopSettings,
    given_seed: u64,
    loop_number: u32,
    data: Option<Indexed>,
    stream: Option<Streamed>,
}

impl Loop {
    /// The lanes, and the micro-batch.
    fn checked_sizes(&self) -> Result<(u64, u64), String> {
        let micro_batch = self.micro_batch.unwrap_or(MICRO_BATCH);
        if self.global_batch == Some(0) || micro_batch == 0 {
            return Err("the global batch and the micro-batch must be at least 1".into());
        }
        match self.lanes {
            None => Ok((self.global_batch.unwrap_or(1).div_ceil(micro_batch).min(MOST_LANES), micro_batch)),
            Some(_) if !self.is_streamed && self.shards.is_none() => {
                Err("only a stream, or a shuffle by shard, has lanes".into())
            }
            Some(lanes @ 1..=MOST_LANES) => Ok((lanes, micro_batch)),
            Some(lanes) => Err(format!("there must be from 1 to {MOST_LANES} lanes, not {lanes}")),
        }
    }

    fn order(&self, samples: u64, lanes: u64) -> Result<Order, String> {
        match (&self.shards, self.replacement, self.shuffle) {
            (None, false, false) => Ok(Order::AsStored),
            (None, false, true) => Ok(Order::Shuffled),
            (None, true, true) => Ok(Order::WithReplacement),
            (Some(sizes), false, true) => Order::by_shard(sizes.clone(), samples, lanes),
            _ => Err("choose one of: no shuffle, a shuffle by shard, and draws with replacement".into()),
        }
    }
}

impl Schedule {
    pub fn new(given: Loop, loop_number: u32) -> Result<Schedule, String> {
        let Loop { global_batch, epochs, seed, exact, keep_work, drop_last, .. } = given;
        let (lanes, micro_batch) = given.checked_sizes()?;
        let indexed =
            |samples| Indexed::new(samples, global_batch, micro_batch, given.order(samples, lanes)?, drop_last);
        let data = given.samples.map(indexed).transpose()?;
        let stream = given.is_streamed.then_some(Streamed { lanes, global_batch, micro_batch, drop_last, epochs });
        if data.is_none() && (given.replacement || given.shards.is_some()) {
            return Err("only an indexed data set can be shuffled by shard, or drawn from with replacement".into());
        } else if data.is_none() && stream.is_none() && global_batch.or(given.micro_batch).or(epochs).is_some() {
            return Err("a loop without data has no batches or epochs; use Loop::over".into());
        }
        let steps = match (given.steps, epochs) {
            (Some(steps), None) => Some(steps),
            (None, Some(epochs)) => data.as_ref().map(|data| epochs.saturating_mul(data.steps_per_epoch())),
            _ => return Err("a loop needs a number of epochs or a number of steps, and not both".into()),
        };

        let mut settings = given.extra;
        settings.extend([("seed".into(), seed.to_string()), ("exact mode".into(), exact.to_string())]);
        settings.extend(steps.map(|steps| ("number of steps".into(), steps.to_string())));
        settings.extend(data.iter().flat_map(Indexed::settings).chain(stream.iter().flat_map(Streamed::settings)));
        Ok(Schedule { steps, exact, keep_work, settings, given_seed: seed, loop_number, data, stream })
    }

    /// The schedule that the same settings give in another of the job's loops.
    pub fn for_loop(&self, loop_number: u32) -> Schedule {
        Schedule { loop_number, ..self.clone() }
    }

    pub fn loop_number(&self) -> u32 {
        self.loop_number
    }

    pub fn steps(&self) -> Option<u64> {
        self.steps
    }

    pub fn stream(&self) -> Option<Streamed> {
        self.stream
    }

    pub fn is_exact(&self) -> bool {
        self.exact
    }

    pub(crate) fn keeps_work(&self) -> Option<bool> {
        self.keep_work
    }

    pub fn has_data(&self) -> bool {
        self.data.is_some() || self.stream.is_some()
    }

    /// What workers must agree on.
    pub fn settings(&self) -> &LoopSettings {
        &self.settings
    }

    pub fn epoch(&self, step: u64) -> u64 {
        self.data.as_ref().map_or(0, |data| step / data.steps_per_epoch())
    }

    pub fn ends_epoch(&self, step: u64) -> bool {
        self.epoch(step.saturating_add(1)) > self.epoch(step)
    }

    pub fn samples(&self, step: u64) -> u64 {
        self.data.as_ref().map_or(0, |data| data.samples(step))
    }

    fn seed(&self, purpose: Seed, number: u64) -> u64 {
        mix(mix(mix(self.given_seed, self.loop_number.into()), purpose as u64), number)
    }

    /// For randomness in a step that is the same on every worker.
    pub fn step_seed(&self, step: u64) -> u64 {
        self.seed(Seed::Step, step)
    }

    pub fn micro_batches(&self, step: u64) -> u64 {
        self.data.as_ref().map_or(0, |data| data.micro_batches(step))
    }

    /// For whatever reads a lane in an epoch.
    pub fn lane_seed(&self, epoch: u64, lane: u64) -> u64 {
        mix(self.seed(Seed::Epoch, epoch), lane)
    }

    pub fn micro_batch_seed(&self, step: u64, index: u64) -> u64 {
        mix(self.seed(Seed::MicroBatches, step), index)
    }

    /// The positions within its epoch that `step` covers.
    pub fn positions(&self, step: u64) -> Range<u64> {
        self.data.as_ref().map_or(0..0, |data| data.positions(step))
    }

    /// A `part` of the global batch that covers these `positions` of an epoch.
    pub fn indices(&self, epoch: u64, positions: Range<u64>, part: Range<u64>) -> Vec<u64> {
        self.data.as_ref().map(|data| data.indices(self.seed(Seed::Epoch, epoch), positions, part)).unwrap_or_default()
    }

    pub fn micro_batch(&self, step: u64, index: u64) -> MicroBatch {
        let part = even_part(self.samples(step), self.micro_batches(step), index);
        let samples = self.indices(self.epoch(step), self.positions(step), part);
        MicroBatch { index, samples, seed: self.micro_batch_seed(step, index) }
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
        let steps = (0..schedule.steps.unwrap()).filter(|&step| schedule.epoch(step) == epoch);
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
        assert_eq!(Schedule::new(settings.drop_last(true), 0).unwrap().steps, Some(1));
    }

    #[test]
    fn ten_billion_samples_need_no_table() {
        let schedule = Schedule::new(Loop::over(10_000_000_000).global_batch(4096).epochs(3), 0).unwrap();
        let last = batches(&schedule, schedule.steps.unwrap() - 1).concat();
        assert_eq!(last.len() as u64, 10_000_000_000 % 4096);
        assert!(last.iter().any(|&sample| sample > u32::MAX.into()));
    }

    #[test]
    fn a_shuffle_by_shard_gives_each_sample_once_and_each_shard_to_few_micro_batches() {
        let sizes = [40, 0, 33, 40, 7, 40, 40, 1, 40, 40, 25, 40];
        let ends = Vec::from_iter(sizes.iter().scan(0, |end, size| Some(*end + size).inspect(|new| *end = *new)));
        let shard_of = |sample: &u64| ends.partition_point(|end| end <= sample);
        for (global_batch, lanes) in [(12, 3), (10, 3), (12, 5), (4, 400)] {
            let settings = Loop::over(346).global_batch(global_batch).micro_batch(4).epochs(2).shuffle_by_shard(sizes);
            let schedule = Schedule::new(settings.lanes(lanes), 0).unwrap();
            let [mut first, second] = [0, 1].map(|number| epoch(&schedule, number));
            assert_ne!(first, second);
            first.sort_unstable();
            assert!(first.into_iter().eq(0..346));
            if (global_batch, lanes) == (12, 3) {
                let mut visits = 0;
                for slot in 0..3 {
                    let mut shards =
                        Vec::from_iter((0..28).flat_map(|step| batches(&schedule, step).swap_remove(slot)));
                    shards.dedup_by_key(|sample| shard_of(sample));
                    visits += shards.len();
                }
                assert!(visits <= 11 + 2, "{visits} visits to 11 shards");
            }
        }
    }

    #[test]
    fn draws_with_replacement_fill_every_step_and_need_no_table() {
        let schedule = Schedule::new(Loop::over(10).global_batch(64).replacement(true).steps(200), 0).unwrap();
        let drawn = Vec::from_iter((0..200).flat_map(|step| batches(&schedule, step).concat()));
        assert_eq!(drawn.len(), 12_800);
        assert!((0..10).all(|sample| (1150..1410).contains(&drawn.iter().filter(|&&one| one == sample).count())));
        let huge = Schedule::new(Loop::over(1 << 50).global_batch(8).replacement(true).steps(1), 0).unwrap();
        assert!(batches(&huge, 0)[0].iter().all(|sample| (1 << 32..1 << 50).contains(sample)));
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
        assert!(problem(Loop::over(5).global_batch(2).epochs(1).shuffle_by_shard([2, 2])).contains("4 samples"));
        assert!(problem(Loop::over(5).global_batch(2).epochs(1).lanes(2)).contains("only a stream"));
        assert!(problem(Loop::streamed().global_batch(2).epochs(1).lanes(0)).contains("lanes"));
    }
}
