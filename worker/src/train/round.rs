//! One attempt at a round that averages gradients.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::feed::Feed;
use super::progress::Committed;
use crate::data::Cursors;
use crate::error::{Error, Result};
use crate::gradients::{Accumulator, Pool, Reduced};
use crate::group::Group;
use crate::loops::OpenRound;

/// A round in progress. [`split`](Round::split) it, give the gradient of each micro-batch that falls to this worker, and
/// [`commit`](Round::commit).
///
/// Change the training state only after the commit: an aborted round comes again, and nothing is undone for you.
#[must_use = "every round ends with commit()"]
pub struct Round {
    open: OpenRound,
    is_exact: bool,
    pool: Pool,
    /// How many micro-batches the whole round has, once it has been split.
    total: Option<u64>,
    /// This worker's micro-batches that it has not taken yet.
    batches: Range<u64>,
    /// Whether the program has asked for a micro-batch before the round had any.
    has_missed_split: bool,
    /// When it took the one that it is in.
    in_batch_since: Option<Instant>,
    accumulator: Accumulator,
    /// Whether the ranks of a replica have different micro-batches, so that all of their weights and metrics count.
    spans_replica: bool,
    /// In a loop that has cursors: those, and the ones that a commit replaces them with.
    cursors: Option<(Arc<Committed>, Option<Cursors>)>,
    /// Whether this worker skips the update. `None` if it has not said, so that a round without micro-batches needs no call.
    skips: Option<bool>,
}

/// A step or a round that has committed on every member.
pub struct Commit {
    reduced: Reduced,
    pool: Pool,
}

impl Commit {
    /// The weighted mean gradient of the whole global batch. Empty if no micro-batch had one.
    pub fn gradient(&self) -> &[f32] {
        &self.reduced.gradient
    }

    /// The weighted mean, over the whole global batch, of each value that was [recorded](Round::record).
    pub fn metrics(&self) -> &BTreeMap<String, f64> {
        &self.reduced.metrics
    }

    /// The weights of all micro-batches together: by default a step's samples, or a round's micro-batches.
    pub fn weight(&self) -> f64 {
        self.reduced.weight
    }

    /// Whether any member has [skipped](Round::set_skips) the update.
    #[doc(hidden)]
    pub fn is_skipped(&self) -> bool {
        self.reduced.is_skipped
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        self.pool.give(std::mem::take(&mut self.reduced.gradient));
    }
}

impl Round {
    pub(super) fn new(open: OpenRound, is_exact: bool, pool: Pool, cursors: Option<Arc<Committed>>) -> Round {
        let accumulator = Accumulator::new(is_exact, 0, pool.clone());
        Round {
            open,
            is_exact,
            pool,
            total: None,
            batches: 0..0,
            has_missed_split: false,
            in_batch_since: None,
            accumulator,
            spans_replica: false,
            cursors: cursors.map(|committed| (committed, None)),
            skips: None,
        }
    }

    /// Counts from 0 in each loop. An aborted round comes again with the same index.
    pub fn index(&self) -> u64 {
        self.open.position().index
    }

    /// The number of the view that this attempt runs in.
    pub fn view(&self) -> u64 {
        self.open.plan().view.0
    }

    /// Says that the round has this many micro-batches, over all workers. Every member must give the same number.
    pub fn split(&mut self, micro_batches: u64) -> Result<()> {
        if self.total.is_some() {
            return Err(Error::Invalid("split() was called twice in one round".into()));
        }
        (self.total, self.batches) = (Some(micro_batches), self.open.split(micro_batches));
        self.accumulator = Accumulator::new(self.is_exact, self.batches.start, self.pool.clone());
        Ok(())
    }

    /// The number of this worker's next micro-batch, which has the weight 1. There may be none at all, and there are no
    /// more once a member is lost.
    pub fn next_batch(&mut self) -> Option<u64> {
        self.has_missed_split |= self.total.is_none();
        // A rank that has missed its plan has no micro-batches, and must tell the others all the same.
        let is_over = self.batches.is_empty() && !self.is_doomed();
        let index = if !is_over && self.open.goes_on() { self.batches.next() } else { None };
        self.open.enter_part(index.zip(self.total));
        let now = Instant::now();
        let since = std::mem::replace(&mut self.in_batch_since, index.map(|_| now));
        self.open.count_work(index.is_some().into(), 0, since.map_or(Duration::ZERO, |since| now - since));
        index.inspect(|_| self.accumulator.begin_batch(1.0))
    }

    /// Its attempt, if the members have agreed on its data and that ends the loop's last epoch.
    pub(super) fn if_last(&mut self) -> Option<&mut OpenRound> {
        let (committed, after) = self.cursors.as_ref()?;
        committed.is_end(after.as_ref()?).then_some(&mut self.open)
    }

    /// The position of the current micro-batch among this worker's.
    fn current(&self, verb: &str) -> Result<usize> {
        let position = self.in_batch_since.map(|_| self.accumulator.len() - 1);
        position
            .ok_or_else(|| Error::Invalid(format!("{verb} belongs inside the micro-batch loop, after next_batch()")))
    }

    /// Weights the current micro-batch by `weight`: its samples or its tokens, say.
    pub fn weight(&mut self, weight: f64) -> Result<()> {
        self.weight_at(self.current("weight()")?, weight)
    }

    /// Records the current micro-batch's mean of something, such as the loss, for [`Commit::metrics`].
    pub fn record(&mut self, name: &str, mean: f64) -> Result<()> {
        self.record_at(self.current("record()")?, name, mean);
        Ok(())
    }

    /// Gives the gradient of the current micro-batch's plain mean loss. Reknit weights it.
    pub fn add_gradient(&mut self, gradient: &[f32]) -> Result<()> {
        self.current("add_gradient()")?;
        self.accumulator.add(gradient).map_err(Error::Invalid)
    }

    /// Reduces the gradients and votes. `None` means that the round was aborted on every member, and comes again.
    pub fn commit(mut self) -> Result<Option<Commit>> {
        if self.has_missed_split {
            return self.open.fail(Error::Invalid("next_batch() was called before split(), and gave nothing".into()));
        }
        if self.in_batch_since.is_some() && self.batches.is_empty() {
            self.next_batch();
        }
        let Round { open, pool, total, batches, mut accumulator, spans_replica, cursors, skips, .. } = self;
        let size = open.loops().runtime().config().replica_size();
        let reduced = match (batches.end - batches.start, total) {
            (1.., _) if open.is_doomed() => open.fail(Error::StepAborted),
            (left @ 1.., _) => open.fail(Error::Invalid(format!(
                "commit() was called with {left} micro-batches left; call next_batch() until it gives None"
            ))),
            (0, None | Some(0)) if skips.is_none() => open.commit().map(|done| done.map(|()| Reduced::default())),
            (0, total) if size == 1 || spans_replica || total.is_none() => {
                open.commit_with(|world| reduce(&mut accumulator, world, total.unwrap_or(0), size, skips == Some(true)))
            }
            (0, total) => {
                let counterparts = open.loops().counterparts().clone();
                open.commit_with(|world| {
                    let reduced = reduce(&mut accumulator, &counterparts, total.unwrap_or(0), 1, false)?;
                    world.confirm_launches().map(|()| reduced)
                })
            }
        }?;
        if let Some((committed, Some(after))) = cursors.filter(|_| reduced.is_some()) {
            committed.set(after);
        }
        Ok(reduced.map(|reduced| Commit { reduced, pool }))
    }
}

fn reduce(accumulator: &mut Accumulator, group: &Group, total: u64, abreast: usize, skips: bool) -> Result<Reduced> {
    Ok(group.run("commit", |call| accumulator.reduce(call, total, abreast, skips))?.ok_or(Error::StepAborted)?.value)
}

/// For language bindings.
#[doc(hidden)]
impl Round {
    /// This worker's part of any round in this view.
    pub fn share(&self) -> reknit_protocol::Share {
        self.open.share()
    }

    /// Its part of a stream's lanes.
    pub fn reading_share(&self) -> reknit_protocol::Share {
        self.open.reading_share()
    }

    /// Gives all replicas equal shares, and allows collectives in micro-batches. Call it before the split.
    pub fn keep_in_lockstep(&mut self) {
        self.open.keep_in_lockstep();
    }

    /// Whether an earlier attempt at this round was aborted.
    pub fn is_retry(&self) -> bool {
        self.open.plan().attempt.number > 0
    }

    /// Has the commit tell every member whether any of them skips the update. In a round without micro-batches that takes
    /// a call, so all members must say, or none.
    pub fn set_skips(&mut self, skips: bool) {
        self.skips = Some(skips);
    }

    /// The program may be leaving the micro-batch for good, so it may call collectives.
    pub fn allow_collectives(&self) {
        self.open.loops().groups().set_in_batches(false);
    }

    pub fn feed(&mut self) -> Result<Feed<'_>> {
        let (committed, staged) =
            self.cursors.as_mut().ok_or_else(|| Error::Invalid("this loop has no cursors".into()))?;
        Ok(Feed::new(&self.open, committed, staged))
    }

    /// [`split`](Self::split) into passes, in each of which every rank of a replica has a micro-batch of its own. One
    /// that only repeats another's must give it the weight 0.
    pub fn split_into_passes(&mut self, passes: u64) -> Result<()> {
        self.spans_replica = true;
        self.split(passes)
    }

    pub fn has_siblings(&self) -> bool {
        self.open.loops().runtime().config().replica_size() > 1
    }

    /// Whether all ranks of this replica go on with the attempt. Each must ask at the same point.
    pub fn goes_on(&mut self) -> bool {
        self.open.goes_on()
    }

    /// The current micro-batch has this many samples, which is its weight until it is given another.
    pub fn count_samples(&mut self, samples: u64) -> Result<()> {
        if self.spans_replica || self.open.loops().runtime().config().replica_rank() == 0 {
            self.open.count_work(0, samples, Duration::ZERO);
        }
        self.weight(samples as f64)
    }

    /// Whether this attempt is known to be lost.
    pub fn is_doomed(&self) -> bool {
        self.open.is_doomed()
    }

    /// Votes against this attempt, so that the round comes again on every member. Gives the mismatch of a call that
    /// nobody has waited for.
    pub fn abort(self) -> Option<String> {
        self.open.abort()
    }

    /// [`weight`](Self::weight) for the micro-batch that this worker took at `position`, whenever its value is known.
    pub fn weight_at(&mut self, position: usize, weight: f64) -> Result<()> {
        self.accumulator.set_weight(position, weight).map_err(Error::Invalid)
    }

    /// [`record`](Self::record) for the micro-batch that this worker took at `position`, whenever its value is known.
    pub fn record_at(&mut self, position: usize, name: &str, mean: f64) {
        self.accumulator.record(position, name, mean);
    }
}
