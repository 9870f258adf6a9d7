//! A loop of steps: rounds, each with its part of a data set.

use std::panic::Location;
use std::sync::Arc;

use reknit_protocol::Position;

use super::round::Round;
use super::rounds::Rounds;
use super::step::{Outline, Step};
use crate::data::{Loop, Schedule};
use crate::error::{Error, Result};
use crate::loops::Loops;
use crate::state::State;

/// One top-level loop of a job. Drop it to leave the loop early; all members must do so after the same commit.
pub struct Steps {
    rounds: Rounds,
    schedule: Arc<Schedule>,
}

impl Steps {
    pub(crate) fn new(loops: &Loops, mut settings: Loop, caller: &'static Location<'static>) -> Result<Steps> {
        let (site, schedule) = (settings.take_site(), Schedule::new(settings, 0).map_err(Error::Invalid)?);
        Ok(Steps { rounds: Rounds::new(loops, &schedule, site, ("steps", caller))?, schedule: Arc::new(schedule) })
    }

    /// How many steps the whole loop has.
    pub fn total(&self) -> u64 {
        self.rounds.total()
    }

    /// Begins the next step, or the same one again if it was aborted. `None` ends the loop.
    ///
    /// This is where workers join, leave and pause. `state` is copied from here to those who need it, and is replaced
    /// on a worker that has just joined.
    pub fn next(&mut self, state: &mut dyn State) -> Result<Option<Step>> {
        if self.schedule.stream().is_some() {
            return Err(Error::Invalid("steps() has no stream to read; use Loop::over, or call stream()".into()));
        }
        let Some(round) = self.begin_round(state, 1)? else { return Ok(None) };
        let (schedule, index) = (self.schedule.clone(), round.index());
        let outline = Outline {
            epoch: schedule.epoch(index),
            ends_epoch: schedule.ends_epoch(index),
            samples: schedule.samples(index),
            micro_batches: schedule.micro_batches(index),
            seed: schedule.step_seed(index),
        };
        Step::new(round, outline, move |number| schedule.micro_batch(index, number)).map(Some)
    }

    /// Its loop's number is the job's once a round has begun.
    pub(super) fn schedule(&self) -> &Schedule {
        &self.schedule
    }
}

/// For language bindings.
#[doc(hidden)]
impl Steps {
    /// [`next`](Self::next) for a caller that splits the round itself, and looks its samples up in the [`Schedule`].
    /// A pass of a replica has `width` micro-batches.
    pub fn begin_round(&mut self, state: &mut dyn State, width: u64) -> Result<Option<Round>> {
        let round = self.begin_explaining(state, width)?;
        // A joiner learns the loop's number with its first round.
        if self.schedule.loop_number() != self.rounds.number() {
            self.schedule = Arc::new(self.schedule.for_loop(self.rounds.number()));
        }
        Ok(round)
    }

    fn begin_explaining(&mut self, state: &mut dyn State, width: u64) -> Result<Option<Round>> {
        if !self.schedule.has_data() || self.schedule.stream().is_some() {
            return self.rounds.begin(state);
        }
        self.rounds.begin_explaining(state, |Position { loop_number, index }, pass| {
            let schedule = self.schedule.for_loop(loop_number);
            let batches =
                pass.saturating_mul(width)..schedule.micro_batches(index).min((pass + 1).saturating_mul(width));
            let samples = Vec::from_iter(batches.clone().flat_map(|batch| schedule.micro_batch(index, batch).samples));
            let note = if width > 1 { format!(". That counts passes of {width} micro-batches") } else { String::new() };
            (!batches.is_empty()).then(|| format!("{note}. Its samples are {samples:?}"))
        })
    }

    pub fn rounds(&self) -> &Rounds {
        &self.rounds
    }

    pub fn rounds_mut(&mut self) -> &mut Rounds {
        &mut self.rounds
    }
}
