//! One attempt at a step: a round whose micro-batches come from the loop's data.

use std::ops::Range;

use super::round::{Commit, Round};
use crate::data::MicroBatch;
use crate::error::Result;

/// A step in progress. Take its micro-batches, give each one's gradient, and [`commit`](Step::commit).
///
/// Change the training state only after the commit: an aborted step comes round again, and nothing is undone for you.
#[must_use = "every step ends with commit()"]
pub struct Step<T = u64> {
    round: Round,
    outline: Outline,
    /// Gives the micro-batch with a number.
    batch: Box<dyn FnMut(u64) -> MicroBatch<T> + Send + Sync>,
}

/// What all members know of a step.
pub(super) struct Outline {
    pub epoch: u64,
    pub ends_epoch: bool,
    pub samples: u64,
    pub micro_batches: u64,
    pub seed: u64,
}

impl<T> Step<T> {
    pub(super) fn new(
        mut round: Round,
        outline: Outline,
        batch: impl FnMut(u64) -> MicroBatch<T> + Send + Sync + 'static,
    ) -> Result<Step<T>> {
        round.split(outline.micro_batches)?;
        Ok(Step { round, outline, batch: Box::new(batch) })
    }

    /// Counts from 0 in each loop. An aborted step comes round again with the same index.
    pub fn index(&self) -> u64 {
        self.round.index()
    }

    pub fn epoch(&self) -> u64 {
        self.outline.epoch
    }

    /// Whether this is the last step of an epoch, after which a program may validate.
    pub fn ends_epoch(&self) -> bool {
        self.outline.ends_epoch
    }

    /// The number of the view that this attempt runs in.
    pub fn view(&self) -> u64 {
        self.round.view()
    }

    /// How many samples the whole step has.
    pub fn samples(&self) -> u64 {
        self.outline.samples
    }

    /// For randomness outside the micro-batches that must be the same on every worker, and in every attempt.
    pub fn seed(&self) -> u64 {
        self.outline.seed
    }

    /// How many micro-batches this worker keeps from aborted attempts. Start lists of your own afresh if it is 0.
    pub fn kept(&self) -> u64 {
        self.round.kept()
    }

    /// The numbers of this worker's micro-batches, if no work is kept from an earlier attempt.
    #[doc(hidden)]
    pub fn own_batches(&self) -> Range<u64> {
        self.round.portion().share().of(self.outline.micro_batches)
    }

    /// This worker's next micro-batch. There may be none at all, and there are no more once a member is lost.
    /// After an abort, the ones that members have finished do not come again.
    pub fn next_batch(&mut self) -> Option<MicroBatch<T>> {
        let batch = (self.batch)(self.round.next_batch()?);
        self.round.count_samples(batch.samples.len() as u64).expect("a micro-batch has just been taken");
        Some(batch)
    }

    /// Weights the current micro-batch by `weight` (its tokens, say) instead of by its number of samples.
    pub fn weight(&mut self, weight: f64) -> Result<()> {
        self.round.weight(weight)
    }

    /// Records the current micro-batch's mean of something, such as the loss, for [`Commit::metrics`].
    pub fn record(&mut self, name: &str, mean: f64) -> Result<()> {
        self.round.record(name, mean)
    }

    /// Gives the gradient of the current micro-batch's plain mean loss. Reknit weights it.
    pub fn add_gradient(&mut self, gradient: &[f32]) -> Result<()> {
        self.round.add_gradient(gradient)
    }

    /// Reduces the gradients and votes. `None` means that the step was aborted on every member, and comes round again.
    pub fn commit(self) -> Result<Option<Commit>> {
        self.round.commit()
    }
}
