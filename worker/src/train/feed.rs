//! How the members of one attempt agree on its data, in a loop that has cursors.

use reknit_collectives::Tensor;
use reknit_protocol::Chore;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::progress::Committed;
use crate::data::{Cursors, Demand, Draft, Mark, Note, Piece, Reading};
use crate::error::{Error, Result};
use crate::group::{Group, decode_note, encode_note, gather_notes};
use crate::loops::OpenRound;

/// A round's access to its loop's cursors.
pub struct Feed<'a> {
    open: &'a OpenRound,
    committed: &'a Committed,
    /// Those with which the round commits.
    staged: &'a mut Option<Cursors>,
    group: Group,
}

impl<'a> Feed<'a> {
    pub(super) fn new(open: &'a OpenRound, committed: &'a Committed, staged: &'a mut Option<Cursors>) -> Feed<'a> {
        Feed { open, committed, staged, group: open.loops().world().usable_in_batches() }
    }

    /// Where the step begins.
    pub fn cursors(&self) -> Result<Cursors> {
        match self.committed.cursors() {
            cursors if cursors.step == self.open.position().index => Ok(cursors),
            _ if self.open.is_doomed() => Err(Error::StepAborted),
            cursors => Err(Error::Failed(format!(
                "the cursors of step {} have come to {}",
                cursors.step,
                self.open.position()
            ))),
        }
    }

    /// Says which lane this worker is reading and how many there are, so that one which kills its readers is found.
    pub fn report_reading(&self, lane: Option<(u64, u64)>) {
        self.open.report_part(lane.map(|(lane, lanes)| (Chore::reading(lane).0, lanes)));
    }

    fn gather<T: Serialize + DeserializeOwned>(&self, note: &T) -> Result<(Vec<String>, Vec<T>)> {
        Ok(gather_notes(&self.group, note)?.ok_or(Error::StepAborted)?.into_iter().unzip())
    }

    /// Fails unless all members have the same value. `describe` is given two that differ, each after its member's name.
    fn check_same<K: PartialEq>(
        &self,
        names: &[String],
        values: &[K],
        describe: impl Fn((&str, &K), (&str, &K)) -> String,
    ) -> Result<()> {
        let Some(odd) = values.iter().position(|value| *value != values[0]) else { return Ok(()) };
        let text = describe((&names[0], &values[0]), (&names[odd], &values[odd]));
        self.let_all_read();
        Err(if self.group.blames_newcomers(values, &text)? { Error::StepAborted } else { Error::Mismatch(text) })
    }

    /// The first member to act on a fault aborts the attempt, which must not keep the others from seeing it.
    fn let_all_read(&self) {
        let _ = self.group.barrier();
    }

    fn check_global_batch(&self, names: &[String], samples: &[u64]) -> Result<()> {
        self.check_same(names, samples, |(first, one), (second, other)| {
            format!(
                "the global batch of step {} is {one} on {first}, and {other} on {second}; it must depend only on the \
                 step and the job's state",
                self.open.position().index
            )
        })
    }

    pub fn draft(&self, demand: Demand, may_be_whole: bool) -> Result<Draft> {
        Ok(Draft::new(self.cursors()?, demand, may_be_whole))
    }

    /// Tells the others what this worker has read of its lanes, and what it `wants` of theirs. If the layout stands, this
    /// gives what each member wants, and the round will commit with it. Otherwise, read as the new one asks.
    pub fn share(
        &mut self,
        draft: &mut Draft,
        readings: Vec<Reading>,
        wants: Vec<Piece>,
    ) -> Result<Option<Vec<Vec<Piece>>>> {
        for reading in &readings {
            let seen = self.committed.see(reading.lane, reading.cursor.at, true);
            seen.inspect_err(|_| self.report_reading(Some((reading.lane, draft.before().lanes.len() as u64))))?;
        }
        self.report_reading(None);
        let (names, notes) = self.gather(&Note { demand: draft.demand(), readings, wants })?;
        self.check_global_batch(&names, &Vec::from_iter(notes.iter().map(|note| note.demand.samples)))?;
        let nexts = Vec::from_iter(notes.iter().map(|note| note.demand.next.unwrap_or(0)));
        self.check_global_batch(&names, &nexts)?;
        let (readings, wants): (Vec<_>, Vec<_>) = notes.into_iter().map(|note| (note.readings, note.wants)).unzip();
        readings.iter().flatten().try_for_each(|reading| self.committed.see(reading.lane, reading.cursor.at, false))?;
        if !draft.learn(readings.into_iter().flatten()).map_err(Error::Mismatch)? {
            return Ok(None);
        } else if let Some(problem) = draft.problem() {
            self.let_all_read();
            return Err(Error::Invalid(problem));
        }
        if self.committed.finds_copies(draft) && self.group.rank() == Some(0) {
            tracing::warn!(
                "lanes 0 and 1 of the stream have given the same samples so far. Each lane must read only its own part"
            );
        }
        *self.staged = Some(draft.after());
        Ok(Some(wants))
    }

    /// Sends each member its part, and gives what all have sent this one.
    pub fn deliver<T: Serialize + DeserializeOwned>(&self, parts: &[Vec<T>]) -> Result<Vec<T>> {
        let parts = Vec::from_iter(parts.iter().map(encode_note));
        let garbled = || Error::Mismatch("the samples that another member has sent cannot be read".into());
        let decode = |part: &Tensor<'_>| decode_note::<Vec<T>>(part).ok_or_else(garbled);
        let received = self.group.all_to_all(&parts)?.ok_or(Error::StepAborted)?;
        Ok(received.iter().map(decode).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// For an order of indices that every member works out for itself: a step that wants this many `samples` has come to
    /// `at` in it. The round will commit with that, if all members agree.
    pub fn share_order(&mut self, samples: u64, at: Mark, ends_epoch: bool) -> Result<()> {
        let (names, notes) = self.gather(&(samples, (at, ends_epoch)))?;
        let (samples, places): (Vec<_>, Vec<_>) = notes.into_iter().unzip();
        self.check_global_batch(&names, &samples)?;
        self.check_same(&names, &places, |(first, _), (second, _)| {
            format!(
                "the sampler gives {second} another order than {first} in step {}. Make it the same on every worker, \
                 from the epoch that set_epoch gives it and from the global random generators or one that it keeps",
                self.open.position().index
            )
        })?;
        let mut after = self.cursors()?;
        after.lanes[0].at = at;
        *self.staged = Some(after.after_step(ends_epoch));
        Ok(())
    }
}
