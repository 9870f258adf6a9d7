//! One attempt at one step, from its plan to its verdict.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use std::time::Instant;

use reknit_protocol::{Ballot, Effort, Plan, Position, Transfer};

use super::gradient::{Accumulator, Pool, Reduced, Tally};
use super::{MicroBatch, Shared};
use crate::checkpoint::{Origin, Snapshot};
use crate::{Error, Handle, Result};

/// A step in progress. Take its micro-batches, give each one's gradient, and [`commit`](Step::commit).
///
/// Change the training state only after the commit: an aborted step comes round again, and nothing is undone for you.
#[must_use = "every step ends with commit()"]
pub struct Step {
    shared: Arc<Shared>,
    index: u64,
    view: u64,
    settings: u64,
    /// This worker's micro-batches that it has not taken yet.
    batches: Range<u64>,
    share: reknit_protocol::Share,
    in_batch: bool,
    accumulator: Accumulator,
    pub(super) sending: Option<Handle<()>>,
    /// How many launches the GPU had made before this attempt.
    launches: u64,
    voted: bool,
    /// How many micro-batches the whole step has, and whether the coordinator wants to know which this worker is in.
    total: u64,
    watched: bool,
    pub(super) effort: Effort,
    computing_since: Option<Instant>,
    /// A checkpoint that is written once this attempt has shown that all members had that state.
    pub(super) snapshot: Option<Snapshot>,
    /// Where the program would resume after the commit.
    pub(super) mark: Origin,
}

/// A worker's share of the data in one view, from which a loader can tell what comes next if the view stays.
pub struct Share(Arc<Shared>, reknit_protocol::Share);

impl Share {
    /// The numbers of this worker's micro-batches in `step`; none past the loop's end.
    pub fn of(&self, step: u64) -> Range<u64> {
        let schedule = &self.0.schedule;
        self.1.of(if step < schedule.steps { schedule.micro_batches(step) } else { 0 })
    }

    /// One of the micro-batches that [`of`](Self::of) names.
    pub fn micro_batch(&self, step: u64, index: u64) -> Option<MicroBatch> {
        self.of(step).contains(&index).then(|| self.0.schedule.micro_batch(step, index))
    }
}

/// A step that has committed on every member.
pub struct Commit {
    reduced: Reduced,
    pool: Pool,
}

impl Commit {
    /// The weighted mean gradient of the whole global batch. Empty if no micro-batch had one.
    pub fn gradient(&self) -> &[f32] {
        &self.reduced.gradient
    }

    /// The weighted mean, over the whole global batch, of each value that was [recorded](Step::record).
    pub fn metrics(&self) -> &BTreeMap<String, f64> {
        &self.reduced.metrics
    }

    /// The weights of all micro-batches together: the number of samples, unless they were given others.
    pub fn weight(&self) -> f64 {
        self.reduced.weight
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        self.pool.give(std::mem::take(&mut self.reduced.gradient));
    }
}

impl Step {
    /// Blocks until the GPU has done this attempt's collectives so far, and fails if one was broken off.
    fn wait_for_gpu(&self) -> Result<()> {
        self.shared.station.wait_for_gpu(self.launches)
    }

    pub(super) fn new(shared: Arc<Shared>, plan: &Plan, settings: u64, mark: Origin) -> Step {
        let index = shared.index.load(Relaxed);
        let total =
            if matches!(plan.transfer, Transfer::Restore(_)) { 0 } else { shared.schedule.micro_batches(index) };
        let batches = plan.share.of(total);
        let accumulator = Accumulator::new(shared.schedule.exact, batches.start, shared.pool.clone());
        let members = shared.station.with(|core| core.base().map_or(0, |view| view.members.len()));
        shared.station.call_plan.lock().begin_attempt(plan, plan.shares(members).map(|one| one.of(total)).collect());
        shared.station.launched_on.lock().clear();
        shared.station.unheard.lock().clear();
        shared.station.stopwatch.lock().start(Instant::now());
        let (view, launches) = (plan.view.0, shared.station.launches());
        Step {
            shared,
            index,
            view,
            settings,
            batches,
            share: plan.share,
            in_batch: false,
            accumulator,
            sending: None,
            launches,
            voted: false,
            total,
            watched: plan.watched,
            effort: Effort::default(),
            computing_since: None,
            snapshot: None,
            mark,
        }
    }

    /// Counts from 0 in each loop. An aborted step comes round again with the same index.
    pub fn index(&self) -> u64 {
        self.index
    }

    pub fn epoch(&self) -> u64 {
        self.shared.schedule.epoch(self.index)
    }

    /// Whether this is the last step of an epoch, after which a program may validate.
    pub fn ends_epoch(&self) -> bool {
        self.shared.schedule.ends_epoch(self.index)
    }

    /// The number of the view that this attempt runs in.
    pub fn view(&self) -> u64 {
        self.view
    }

    /// How many samples the whole step has.
    pub fn samples(&self) -> u64 {
        self.shared.schedule.samples(self.index)
    }

    /// For randomness outside the micro-batches that must be the same on every worker, and in every attempt.
    pub fn seed(&self) -> u64 {
        self.shared.schedule.step_seed(self.index)
    }

    #[doc(hidden)]
    pub fn share(&self) -> Share {
        Share(self.shared.clone(), self.share)
    }

    /// Whether this attempt is known to be lost.
    #[doc(hidden)]
    pub fn is_doomed(&self) -> bool {
        self.shared.station.with(|core| core.is_doomed())
    }

    /// Votes against this attempt, so that the step comes round again on every member. Gives the mismatch of a call that
    /// nobody has waited for.
    #[doc(hidden)]
    pub fn abort(mut self) -> Option<String> {
        self.give_up();
        self.unheard_mismatch()
    }

    fn unheard_mismatch(&self) -> Option<String> {
        self.shared.station.unheard.lock().first().cloned()
    }

    fn unless_mismatched<T>(&self, value: T) -> Result<T> {
        self.unheard_mismatch().map_or(Ok(value), |text| Err(Error::Mismatch(text)))
    }

    pub(super) fn give_up(&mut self) {
        self.shared.station.in_batches.store(false, Relaxed);
        self.vote(Ballot::No);
        self.shared.station.with(|core| core.poll_verdict());
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.voted
    }

    /// This worker's next micro-batch. There may be none at all, and there are no more once a member is lost.
    pub fn next_batch(&mut self) -> Option<MicroBatch> {
        let station = &self.shared.station;
        let index = if station.with(|core| core.is_doomed()) { None } else { self.batches.next() };
        self.in_batch = index.is_some();
        station.in_batches.store(self.in_batch, Relaxed);
        if self.watched {
            station.with(|core| core.take(index.map(|index| (index, self.total))));
        }
        let now = Instant::now();
        self.effort.compute += std::mem::replace(&mut self.computing_since, index.map(|_| now))
            .map(|since| now - since)
            .unwrap_or_default();
        let batch = self.shared.schedule.micro_batch(self.index, index?);
        (self.effort.batches, self.effort.samples) =
            (self.effort.batches + 1, self.effort.samples + batch.samples.len() as u64);
        self.accumulator.tallies.push(Tally {
            weight: batch.samples.len() as f64,
            gradient: None,
            metrics: BTreeMap::new(),
        });
        Some(batch)
    }

    fn tally(&mut self, verb: &str) -> Result<&mut Tally> {
        let tally = self.accumulator.tallies.last_mut().filter(|_| self.in_batch);
        tally.ok_or_else(|| Error::Invalid(format!("{verb} belongs inside the micro-batch loop, after next_batch()")))
    }

    /// Weights the current micro-batch by `weight` (its tokens, say) instead of by its number of samples.
    pub fn weight(&mut self, weight: f64) -> Result<()> {
        self.tally("weight()")?;
        self.weight_at(self.accumulator.tallies.len() - 1, weight)
    }

    /// [`weight`](Self::weight) for the micro-batch that this worker took at `position`, whenever its value is known.
    #[doc(hidden)]
    pub fn weight_at(&mut self, position: usize, weight: f64) -> Result<()> {
        let tally = self.accumulator.tallies.get_mut(position);
        let tally = tally.ok_or_else(|| Error::Invalid(format!("no micro-batch was taken at position {position}")))?;
        if tally.gradient.is_some() || !(0.0..=f64::from(f32::MAX)).contains(&weight) {
            return Err(Error::Invalid(format!(
                "weight({weight}) must be finite, at least 0, and before add_gradient()"
            )));
        }
        tally.weight = weight;
        Ok(())
    }

    /// Records the current micro-batch's mean of something, such as the loss, for [`Commit::metrics`].
    pub fn record(&mut self, name: &str, mean: f64) -> Result<()> {
        self.tally("record()")?.metrics.insert(name.into(), mean);
        Ok(())
    }

    /// [`record`](Self::record) for the micro-batch that this worker took at `position`, whenever its value is known.
    #[doc(hidden)]
    pub fn record_at(&mut self, position: usize, name: &str, mean: f64) {
        self.accumulator.tallies.get_mut(position).map(|tally| tally.metrics.insert(name.into(), mean));
    }

    /// Gives the gradient of the current micro-batch's plain mean loss. Reknit weights it.
    pub fn add_gradient(&mut self, gradient: &[f32]) -> Result<()> {
        self.tally("add_gradient()")?;
        self.accumulator.add(gradient).map_err(Error::Invalid)
    }

    /// Reduces the gradients and votes. `None` means that the step was aborted on every member, and comes round again.
    pub fn commit(mut self) -> Result<Option<Commit>> {
        let shared = self.shared.clone();
        let station = &shared.station;
        station.in_batches.store(false, Relaxed);
        if self.in_batch && self.batches.is_empty() {
            self.next_batch();
        }
        let reduced = self.reduce().and_then(|reduced| {
            station.join_lanes();
            self.unless_mismatched(reduced)
        });
        let position = Position { loop_number: shared.loop_number, index: self.index };
        let ballot = if reduced.is_ok() {
            self.effort.spent = station.stopwatch.lock().lap(Instant::now());
            Ballot::Yes { position, settings: self.settings, effort: self.effort }
        } else {
            Ballot::No
        };
        self.vote(ballot);
        let (committed, deadlock) = station.ask(|core| Some(Ok((core.poll_verdict()?, core.take_deadlock()))))?;
        station.metrics.iter().for_each(|metrics| metrics.count_attempt(committed, &self.effort));
        match (reduced, deadlock) {
            (Ok(reduced), _) if committed => {
                shared.index.store(self.index.saturating_add(1), Relaxed);
                let mut upkeep = station.upkeep.lock();
                (upkeep.mark, upkeep.last_save) = (std::mem::take(&mut self.mark), None);
                drop(upkeep);
                if let Some((checkpoints, snapshot)) = station.checkpoints.as_ref().zip(self.snapshot.take()) {
                    checkpoints.start_write(snapshot);
                }
                Ok(Some(Commit { reduced, pool: shared.pool.clone() }))
            }
            (_, Some(text)) => Err(Error::Mismatch(text.to_string())),
            (Ok(_) | Err(Error::StepAborted), _) => self.unless_mismatched(None),
            (Err(error), _) => Err(error),
        }
    }

    fn reduce(&mut self) -> Result<Reduced> {
        let Shared { station, world, .. } = &*self.shared;
        if !self.batches.is_empty() {
            return Err(match station.with(|core| core.is_doomed()) {
                true => Error::StepAborted,
                false => Error::Invalid(format!(
                    "commit() was called with {} micro-batches left; call next_batch() until it gives None",
                    self.batches.end - self.batches.start
                )),
            });
        }
        self.sending.take().map(Handle::wait).transpose()?;
        // A member comes to the round below only once its kernels have ended well, so that round confirms them all.
        if station.gpu.is_some() {
            station.join_lanes();
            self.wait_for_gpu()?;
        }
        match self.total {
            0 => world.confirm_launches().map(|()| Reduced::default()),
            total => Ok(world
                .run("commit", |call, _| self.accumulator.reduce(call, total))?
                .ok_or(Error::StepAborted)?
                .value),
        }
    }

    /// Votes once the work in the background has ended, which a no vote hurries along.
    fn vote(&mut self, ballot: Ballot) {
        let station = &self.shared.station;
        if ballot == Ballot::No {
            station.update(|state| state.core.vote(Ballot::No));
        }
        station.join_lanes();
        station.with(|core| core.vote(ballot));
        // Kernels that are being broken off may still write their outputs, which the next attempt will use.
        let _ = self.wait_for_gpu();
        self.voted = true;
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if !self.voted {
            self.shared.abandoned.store(!self.is_doomed(), Relaxed);
            self.give_up();
        }
    }
}
