//! A top-level loop that the program is in.

use std::panic::Location;
use std::sync::Arc;

use reknit_protocol::{LoopSettings, Position};

use super::job_loops::Loops;
use super::open_round::{OpenRound, Pending};
use super::progress::{Lent, Progress};
use super::state_policy::{Opening, StatePolicy};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::round::{Length, Rounds};
use crate::runtime::Runtime;
use crate::site::Site;
use crate::state::State;

/// Dropping it leaves the loop.
pub(crate) struct OpenLoop {
    loops: Loops,
    rounds: Rounds<Arc<Runtime>>,
    policy: StatePolicy,
    length: Length,
    is_open: bool,
}

impl OpenLoop {
    /// The loop is known by its `site`, or else by the call of `verb` that the program makes at `caller`.
    pub fn new(
        loops: &Loops,
        site: Option<Site>,
        (verb, caller): (&'static str, &'static Location<'static>),
        length: Length,
        settings: LoopSettings,
        progress: Option<Arc<dyn Progress>>,
    ) -> Result<OpenLoop> {
        if loops.in_loop() {
            return Err(Error::Invalid("step loops do not nest; finish or drop the open one first".into()));
        }
        let runtime = loops.runtime();
        let is_unconditional = site.as_ref().is_some_and(|site| site.is_in_branch == Some(false));
        let site = site.unwrap_or_else(|| runtime.with(|core| core.itinerary_mut().site_of(verb, caller)));
        let rounds = Rounds::open(runtime.clone(), runtime.own(), site, length)?;
        loops.set_in_loop(true);
        let has_saved = loops.saves().enter_loop();
        let follows_map =
            rounds.bookmark().trail.is_some_and(|trail| trail.before.last().is_some_and(|stop| stop.is_map));
        let is_entry_point = is_unconditional && (has_saved || !follows_map);
        let policy = StatePolicy::new(loops.clone(), length, settings, is_entry_point, progress);
        Ok(OpenLoop { loops: loops.clone(), rounds, policy, length, is_open: true })
    }

    /// The round that comes next. The loop's number may change until the first has begun.
    pub fn position(&self) -> Position {
        self.rounds.position()
    }

    /// Has the loop begin with the round `index`, unless the job is in it already or has a checkpoint.
    pub fn start_at(&mut self, index: u64) {
        self.rounds.start_at(index);
        self.policy.set_first_index(index);
    }

    /// The part of the next round for which the job has been stopped, because it has killed each worker that took it.
    pub fn poison(&self) -> Option<u64> {
        self.loops.runtime().with(|core| core.poison())
    }

    /// Before the first round: on a candidate, loads a rough copy of the state while the job goes on, and gives the cue
    /// that comes with it. That is empty if there is no copy. `None` if this worker is not to prepare here.
    pub fn prepare(&mut self, state: &mut dyn State) -> Result<Option<Vec<u8>>> {
        let (state, pending, opening) =
            (&mut self.policy.whole(Lent::Exclusive(state)), &mut Pending::default(), &mut |_: &_, _, _| Ok(()));
        let asked = self.rounds.ask_to_prepare(&mut self.policy.holding(state, pending, opening))?;
        let Some(preparation) = asked else { return Ok(None) };
        self.loops.groups().expect_view(preparation.view.clone());
        self.loops.keeper().fetch_ahead(&preparation, state).map(|cue| Some(cue.unwrap_or_default()))
    }

    pub fn loops(&self) -> &Loops {
        &self.loops
    }

    /// Begins the next round, or the same one again if it was aborted. `None` ends the loop.
    pub fn begin(&mut self, state: &mut dyn State, opening: Opening<'_>) -> Result<Option<OpenRound>> {
        self.begin_holding(&mut self.policy.whole(Lent::Exclusive(state)), opening)
    }

    fn begin_holding(&mut self, state: &mut dyn State, opening: Opening<'_>) -> Result<Option<OpenRound>> {
        if !self.is_open {
            return Ok(None);
        }
        let mut pending = Pending::default();
        let attempt = self.rounds.begin(&mut self.policy.holding(state, &mut pending, opening))?;
        let mut at = self.rounds.bookmark();
        if let Some(attempt) = attempt {
            at.position.index = at.position.index.saturating_add(1);
            return Ok(Some(OpenRound::new(attempt, self.loops.clone(), pending, self.policy.mark(&at))));
        }
        // A job that resumes after a loop which it had left early leaves it early again.
        let has_run_out = at.position.index != Position::END;
        if has_run_out {
            let is_void = || self.loops.runtime().with(|core| core.void_state().is_some());
            let was_void = is_void();
            self.policy.save_at_end(&at, state)?;
            // The job may be going back to a checkpoint.
            if !was_void && is_void() {
                return self.begin_holding(state, opening);
            }
        }
        self.close(has_run_out);
        Ok(None)
    }

    /// Audits the state in `round`, which has turned out to be the last. The program must not have begun its work on it.
    pub fn audit_last(&self, round: &mut OpenRound, state: &dyn State) -> Result<()> {
        if !round.is_audited() && self.policy.is_audit_due(round.plan(), round.position().index, false, true) {
            round.set_audit(self.loops.keeper().audit(&self.policy.whole(Lent::Shared(state)))?);
        }
        Ok(())
    }

    /// The program leaves the loop after a commit and its update. This saves if it has lost its coordinators.
    pub fn break_off(&self, state: &dyn State) {
        self.policy.break_off(&self.rounds.bookmark(), &self.policy.whole(Lent::Shared(state)));
    }

    /// Saves if this worker has lost its coordinators, and the program will not come to its next round. `is_whole` says
    /// that it has not been given a commit since the last round began.
    pub fn rescue(&self, state: &dyn State, is_whole: bool) {
        if is_whole || self.loops.runtime().with(|core| core.end().is_some()) {
            self.policy.save_as_orphan(&self.rounds.bookmark(), &self.policy.whole(Lent::Shared(state)), is_whole);
        }
    }

    fn close(&mut self, has_run_out: bool) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        self.loops.set_in_loop(false);
        if has_run_out || self.length == Length::UntilDone {
            return;
        }
        self.rounds.leave_early();
        let runtime = self.loops.runtime();
        let saved = self.loops.saves().leave_loop(self.position().loop_number, self.policy.has_begun());
        if let Some(position) = saved.filter(|_| runtime.with(|core| core.end().is_none())) {
            tracing::warn!(
                "{}: has left its loop just after save(), and a job that resumes from there trains on at {position}. \
                 If the stop is final, call save() after the loop",
                runtime.name()
            );
        }
    }
}

impl Drop for OpenLoop {
    fn drop(&mut self) {
        self.close(false);
    }
}
