//! One attempt at a round that averages gradients.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::division::{Division, Portion, Runs, append, count};
use super::feed::Feed;
use super::kept::{Kept, Remains, Shelf, Work};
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
    pool: Pool,
    /// How many micro-batches the whole round has, once it has been split.
    total: Option<u64>,
    portion: Portion,
    /// This worker's micro-batches that it has not taken yet, the last run first.
    batches: Runs,
    /// Those that it has taken, in this attempt or an earlier one, and their samples.
    taken: Runs,
    samples: u64,
    shelf: Shelf,
    kept: u64,
    /// If any member has kept work: how many collectives the program may have called for that to commit.
    most_calls: Option<u64>,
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
    pub(super) fn new(
        open: OpenRound,
        (is_exact, pool): (bool, Pool),
        cursors: Option<Arc<Committed>>,
        kept: &Kept,
        division: Option<Division>,
    ) -> Round {
        let accumulator = Accumulator::new(is_exact, pool.clone());
        Round {
            kept: 0,
            most_calls: division.as_ref().and(kept.most_calls()),
            portion: Portion { share: open.share(), division: division.map(Arc::new) },
            open,
            pool,
            total: None,
            batches: Runs::new(),
            taken: Runs::new(),
            samples: 0,
            shelf: kept.shelf(),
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
        let division = self.portion.division_of(micro_batches);
        self.open.plan_sums(|replica, share| {
            let mut runs = division.and_then(|division| division.kept.get(replica).cloned()).unwrap_or_default();
            Portion { share, ..self.portion.clone() }
                .of(micro_batches)
                .into_iter()
                .for_each(|run| append(&mut runs, run));
            runs
        });
        if let Some(work) = self.shelf.lock().take().filter(|_| division.is_some()) {
            (self.taken, self.accumulator, self.samples) = (work.runs, work.accumulator, work.samples);
            self.kept = count(&self.taken);
            self.open.count_work(0, work.samples, Duration::ZERO);
        }
        self.most_calls = division.and(self.most_calls);
        (self.total, self.batches) = (Some(micro_batches), self.portion.of(micro_batches));
        self.batches.reverse();
        Ok(())
    }

    /// Once it is split: how many micro-batches this worker keeps from aborted attempts. That is all that it has taken
    /// since this was last 0, or none.
    pub fn kept(&self) -> u64 {
        self.kept
    }

    /// The number of this worker's next micro-batch, which has the weight 1. There may be none at all, and there are no
    /// more once a member is lost. After an abort, the ones that members have finished do not come again.
    pub fn next_batch(&mut self) -> Option<u64> {
        self.has_missed_split |= self.total.is_none();
        // A rank that has missed its plan has no micro-batches, and must tell the others all the same.
        let is_over = self.batches.is_empty() && !self.is_doomed();
        let index = if !is_over && self.open.goes_on() { self.take_number() } else { None };
        self.open.enter_part(index.zip(self.total));
        let now = Instant::now();
        let since = std::mem::replace(&mut self.in_batch_since, index.map(|_| now));
        self.open.count_work(index.is_some().into(), 0, since.map_or(Duration::ZERO, |since| now - since));
        index.inspect(|&number| self.accumulator.begin_batch(number, 1.0))
    }

    fn take_number(&mut self) -> Option<u64> {
        let number = self.batches.last_mut()?.next()?;
        self.batches.pop_if(|run| run.is_empty());
        append(&mut self.taken, number..number + 1);
        Some(number)
    }

    /// Takes the round apart. The function leaves its work for the next attempt, and is told whether it had a yes vote.
    fn into_parts(self) -> (OpenRound, Accumulator, impl FnOnce(Accumulator, bool)) {
        let Round { open, accumulator, total, taken: runs, samples, shelf, in_batch_since, .. } = self;
        let is_whole = in_batch_since.is_none() && accumulator.has_results();
        let remains = if is_whole { Remains::Whole } else { Remains::Lost };
        let shelve = move |accumulator, has_voted_yes| {
            if let Some(total) = total {
                *shelf.lock() = Some(Work { total, runs, accumulator, samples, remains, has_voted_yes });
            }
        };
        (open, accumulator, shelve)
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
        self.accumulator.set_weight(self.current("weight()")?, weight).map_err(Error::Invalid)
    }

    /// Records the current micro-batch's mean of something, such as the loss, for [`Commit::metrics`].
    pub fn record(&mut self, name: &str, mean: f64) -> Result<()> {
        self.accumulator.record(self.current("record()")?, name, mean);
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
        let Round { total, spans_replica, skips, .. } = self;
        let (pool, cursors, left) = (self.pool.clone(), self.cursors.take(), count(&self.batches));
        let has_called = self.most_calls.is_some_and(|most| self.open.loops().groups().program_calls() > most);
        let unasked = self.most_calls.map(|_| (self.open.loops().groups().clone(), self.open.position()));
        let ((open, accumulator, shelve), mut has_voted_yes) = (self.into_parts(), false);
        let loops = open.loops().clone();
        let mut reduce = |group: &Group, abreast, skips| {
            let reduced = group.run("commit", |call| accumulator.reduce(call, total.unwrap_or(0), abreast, skips))?;
            has_voted_yes = reduced.is_some();
            let reduced = reduced.ok_or(Error::StepAborted)?.value;
            loops.chart(&reduced.metrics);
            Ok(reduced)
        };
        let size = open.loops().runtime().config().replica_size();
        let reduced = match (left, total) {
            (1.., _) if open.is_doomed() => open.fail(Error::StepAborted),
            (0, _) if has_called => open.fail(Error::StepAborted),
            (left @ 1.., _) => open.fail(Error::Invalid(format!(
                "commit() was called with {left} micro-batches left; call next_batch() until it gives None"
            ))),
            (0, None | Some(0)) if skips.is_none() => open.commit().map(|done| done.map(|()| Reduced::default())),
            (0, total) if size == 1 || spans_replica || total.is_none() => {
                open.commit_with(|world| reduce(world, size, skips == Some(true)))
            }
            (0, _) => {
                let counterparts = open.loops().counterparts().clone();
                open.commit_with(|world| {
                    let reduced = reduce(&counterparts, 1, false)?;
                    world.confirm_launches().map(|()| reduced)
                })
            }
        }?;
        if reduced.is_none() {
            shelve(accumulator, has_voted_yes);
        } else if let Some((groups, position)) = unasked {
            groups.note_kept_work(position);
        }
        if let Some((committed, Some(after))) = cursors.filter(|_| reduced.is_some()) {
            committed.set(after);
        }
        Ok(reduced.map(|reduced| Commit { reduced, pool }))
    }
}

/// For language bindings.
#[doc(hidden)]
impl Round {
    pub fn portion(&self) -> &Portion {
        &self.portion
    }

    /// Once it is split, and if any member keeps work from an earlier attempt: whether any sums are
    /// [mixed](Remains::Mixed).
    pub fn resumes(&self) -> Option<bool> {
        self.portion.division_of(self.total?).map(|division| division.is_mixed)
    }

    /// Whether this worker has taken micro-batches of the round, in any attempt.
    pub fn has_work(&self) -> bool {
        !self.taken.is_empty()
    }

    /// Its part of a stream's lanes.
    pub fn reading_share(&self) -> reknit_protocol::Share {
        self.open.reading_share()
    }

    /// Gives all replicas equal shares, and allows collectives in micro-batches. Call it before the split.
    pub fn keep_in_lockstep(&mut self) {
        self.open.keep_in_lockstep();
        self.portion = Portion { share: self.open.share(), division: None };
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
            self.samples += samples;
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
        let (open, accumulator, shelve) = self.into_parts();
        shelve(accumulator, false);
        open.abort()
    }

    /// Gives all micro-batches that this worker has taken their weights, and their metrics by position and name.
    pub fn set_results(&mut self, weights: &[f64], metrics: &[(usize, String, f64)]) -> Result<()> {
        self.accumulator.forget_metrics();
        metrics.iter().for_each(|(position, name, mean)| self.accumulator.record(*position, name, *mean));
        let mut each = weights.iter().enumerate();
        each.try_for_each(|(position, &weight)| self.accumulator.set_weight(position, weight)).map_err(Error::Invalid)
    }
}
