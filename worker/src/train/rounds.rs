//! Rounds that average gradients, for a program that has its own loop and its own data.

use std::panic::Location;
use std::sync::Arc;

use reknit_protocol::{Chore, Position};

use super::kept::{Kept, Remains};
use super::progress::Committed;
use super::round::Round;
use crate::data::{Cursors, Schedule};
use crate::error::{Error, Result};
use crate::gradients::Pool;
use crate::loops::{Loops, OpenLoop, Progress};
use crate::round::Length;
use crate::site::Site;
use crate::state::State;

/// One top-level loop of a job. Drop it to leave the loop early; all members must do so after the same commit.
pub struct Rounds {
    open: OpenLoop,
    total: u64,
    is_exact: bool,
    pool: Pool,
    cursors: Option<Arc<Committed>>,
    kept: Kept,
}

impl Rounds {
    pub(crate) fn new(
        loops: &Loops,
        schedule: &Schedule,
        site: Option<Site>,
        call: (&'static str, &'static Location<'static>),
    ) -> Result<Rounds> {
        let (total, stream) = (schedule.steps(), schedule.stream());
        let epochs = stream.and_then(|stream| stream.epochs).unwrap_or(0);
        let (length, cursors) =
            (total.map_or(Length::Epochs(epochs), Length::Fixed), stream.map(Committed::new).map(Arc::new));
        let progress = cursors.clone().map(|cursors| cursors as _);
        let open = OpenLoop::new(loops, site, call, length, schedule.settings().clone(), progress)?;
        Ok(Rounds {
            open,
            total: total.unwrap_or(u64::MAX),
            is_exact: schedule.is_exact(),
            pool: Pool::default(),
            cursors,
            kept: Kept::new(loops, schedule.keeps_work()),
        })
    }

    /// How many rounds the whole loop has.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Begins the next round, or the same one again if it was aborted. `None` ends the loop.
    ///
    /// This is where workers join, leave and pause. `state` is copied from here to those who need it, and is replaced
    /// on a worker that has just joined. So find your data by [`Round::index`], which may jump.
    pub fn begin(&mut self, state: &mut dyn State) -> Result<Option<Round>> {
        self.begin_explaining(state, |_, _| Some(String::new()))
    }

    /// If the job has been stopped for a micro-batch, `explain` gives what to add to the error, by its position and number.
    pub(super) fn begin_explaining(
        &mut self,
        state: &mut dyn State,
        explain: impl FnOnce(Position, u64) -> Option<String>,
    ) -> Result<Option<Round>> {
        let mut division = None;
        let mut divide = |plan: &_, at, fetches| self.kept.divide(plan, at, fetches).map(|made| division = made);
        match self.open.begin(state, &mut divide) {
            Ok(round) => {
                let sums = (self.is_exact, self.pool.clone());
                Ok(round.map(|round| Round::new(round, sums, self.cursors.clone(), &self.kept, division)))
            }
            Err(Error::Failed(text)) => {
                let at = self.open.position();
                let explain = |chore: Chore| match (chore.lane(), &self.cursors) {
                    (Some(lane), Some(committed)) => {
                        let cursors = committed.cursors();
                        let position = cursors.lanes.get(lane as usize)?.at.position;
                        Some(format!(". That lane stands at position {position} in epoch {}", cursors.epoch))
                    }
                    _ => explain(at, chore.number()),
                };
                Err(Error::Failed(match self.open.poison().map(Chore).and_then(explain) {
                    Some(more) => format!("{text} of step {}, so the job has been stopped{more}", at.index),
                    None => text,
                }))
            }
            Err(error) => Err(error),
        }
    }
}

/// For language bindings.
#[doc(hidden)]
impl Rounds {
    /// The loop's number in the job, once it has given a round.
    pub fn number(&self) -> u32 {
        self.open.position().loop_number
    }

    /// Before the first round: on a candidate, loads a rough copy of the state while the job goes on, and gives the cue
    /// that comes with it. That is empty if there is no copy. `None` if this worker is not to prepare here.
    pub fn prepare(&mut self, state: &mut dyn State) -> Result<Option<Vec<u8>>> {
        self.open.prepare(state)
    }

    /// Whether all ranks of this replica say yes, while it prepares.
    pub fn all_ranks_agree(&self, is_yes: bool) -> Result<bool> {
        self.open.loops().groups().siblings().agree(is_yes)
    }

    /// Where the loop's data stands.
    pub fn cursors(&self) -> Result<Cursors> {
        self.cursors.as_ref().map(|one| one.cursors()).ok_or_else(|| Error::Invalid("this loop has no cursors".into()))
    }

    /// Before the first round: has the loop begin where `cursors` stand, for a program that has loaded its state itself.
    pub fn start_at(&mut self, cursors: &Cursors) -> Result<()> {
        self.cursors()?;
        self.cursors.iter().try_for_each(|committed| committed.load(&cursors.encode()))?;
        self.open.start_at(cursors.step);
        Ok(())
    }

    /// Says what has become of the sums that the binding has made in an attempt that was aborted.
    pub fn set_remains(&mut self, remains: Remains) {
        self.kept.set_remains(remains);
    }

    /// A loop's last round has an audit. Call this when the members have agreed on the data of one that has cursors.
    pub fn audit_if_last(&self, round: &mut Round, state: &dyn State) -> Result<()> {
        round.if_last().map_or(Ok(()), |open| self.open.audit_last(open, state))
    }

    /// The program leaves the loop after a commit and its update. This saves if it has lost its coordinators.
    pub fn break_off(&self, state: &dyn State) {
        self.open.break_off(state);
    }

    /// Saves if this worker has lost its coordinators, and the program will not come to its next round. `is_whole` says
    /// that it has not been given a commit since the last round began.
    pub fn rescue(&self, state: &dyn State, is_whole: bool) {
        self.open.rescue(state, is_whole);
    }
}
