//! Attempts, votes and verdicts (rules 1, 2 and 6), and rulings on calls outside a step. It never knows why a member
//! left.

mod calls;
mod tally;

use std::collections::BTreeSet;

use calls::UnresolvedCalls;
use reknit_protocol::{Attempt, Ballot, CallId, Holding, Incarnation, Memory, Plan, Position, Scope, Step, Term};
use tally::Tally;
pub use tally::{Outcome, Work};

use super::actions::Actions;
use super::notes::Note;
use super::roster::Roster;

#[derive(Debug)]
enum Stage {
    /// The job has no members, or is finding out where it stands.
    Idle,
    /// Members ask for the plan as they enter the next step. These have yet to.
    Gate(BTreeSet<Incarnation>),
    /// A plan is out.
    Voting(Tally),
}

#[derive(Debug)]
pub struct Rounds {
    term: Term,
    stage: Stage,
    /// The number of this run's first step.
    first_step: Step,
    last_commit: Option<Attempt>,
    /// False from a change of leader until a holder has said what the last commit was.
    is_history_known: bool,
    last_attempt: Option<Attempt>,
    /// The position of the step that comes next, as far as is known.
    position: Position,
    /// The last yes vote's attempt, and its digest of where the loop was called from.
    last_site: Option<(Attempt, u64)>,
    /// Whether two votes on one attempt have had different sites.
    paths_differ: bool,
    last_of_earlier_run: Option<Attempt>,
    calls: UnresolvedCalls,
}

impl Rounds {
    pub fn new(term: Term, first_step: Step, is_history_known: bool) -> Rounds {
        Rounds {
            term,
            stage: Stage::Idle,
            first_step,
            last_commit: None,
            is_history_known,
            last_attempt: None,
            position: Position::default(),
            last_site: None,
            paths_differ: false,
            last_of_earlier_run: None,
            calls: UnresolvedCalls::default(),
        }
    }

    pub fn last_commit(&self) -> Option<Attempt> {
        self.last_commit
    }

    pub fn has_committed(&self) -> bool {
        self.last_commit.is_some()
    }

    /// Whether this run is known to have committed nothing. A new leader does not know that until it has recovered.
    pub fn has_certainly_not_committed(&self) -> bool {
        self.is_history_known && self.last_commit.is_none()
    }

    pub fn next_step(&self) -> Step {
        self.last_commit.map_or(self.first_step, |commit| Step(commit.step.0 + 1))
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn set_position(&mut self, position: Position) {
        self.position = position;
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    pub fn is_at_gate(&self) -> bool {
        matches!(self.stage, Stage::Gate(_))
    }

    /// Whether every member has asked for the plan.
    pub fn have_all_entered(&self) -> bool {
        matches!(&self.stage, Stage::Gate(awaited) if awaited.is_empty())
    }

    /// Begins a run, which counts its steps on from those of the run before.
    pub fn begin_run(&mut self) {
        // The survivors of lost pieces found this run, and their calls from the last are over.
        self.calls.clear();
        (self.first_step, self.last_of_earlier_run) = (self.next_step(), self.last_attempt);
        (self.last_commit, self.is_history_known, self.position) = (None, true, Position::default());
    }

    /// The job has no member left that holds the state, so no attempt goes on.
    pub fn halt(&mut self) {
        self.stage = Stage::Idle;
    }

    /// The job's last commit, given what its members remember: the latest that anyone saw, or a later attempt on which
    /// all of them voted yes (rule 5).
    pub fn settle(&self, memories: &[Memory]) -> Option<Attempt> {
        let seen = memories.iter().filter_map(|memory| memory.last_commit).chain(self.last_commit);
        let seen = seen.max_by_key(|commit| commit.step);
        let open = memories.first().and_then(|memory| memory.open_yes);
        let unanimous = open.filter(|&open| memories.iter().all(|memory| memory.open_yes == Some(open)));
        unanimous.filter(|open| seen.is_none_or(|seen| open.step > seen.step)).or(seen)
    }

    /// Takes up the last commit that a recovery has settled on, once its view is stored.
    pub fn resume(&mut self, last_commit: Option<Attempt>) {
        (self.last_commit, self.is_history_known) = (last_commit, true);
        // A call may have stopped waiting for a member that is now back. All members ask again.
        self.calls.clear();
    }

    /// Has the next step start at the gate, once these members have asked for its plan.
    pub fn stop_at_gate(&mut self, awaited: BTreeSet<Incarnation>) {
        self.stage = Stage::Gate(awaited);
    }

    pub fn entered(&mut self, id: Incarnation) {
        if let Stage::Gate(awaited) = &mut self.stage {
            awaited.remove(&id);
        }
    }

    /// A member at the gate has been given something to do first, and will ask for the plan again.
    pub fn await_entry(&mut self, id: Incarnation) {
        if let Stage::Gate(awaited) = &mut self.stage {
            awaited.insert(id);
        }
    }

    /// A member is leaving, so nothing waits for its entry, its vote or its answer about a call.
    pub fn stop_waiting_for(&mut self, id: Incarnation) {
        match &mut self.stage {
            Stage::Idle => {}
            Stage::Gate(awaited) => _ = awaited.remove(&id),
            Stage::Voting(tally) => tally.stop_waiting_for(id),
        }
        self.calls.stop_waiting_for(id);
    }

    /// Opens the next attempt, and returns a plan with the fields that name it.
    pub fn open_attempt(&mut self, voters: &[Incarnation], restores: bool) -> Plan {
        if restores && (1..Position::END).contains(&self.position.index) {
            // So that status counts the steps of a job with one loop as its program does.
            self.first_step = self.first_step.max(Step(self.position.index - 1));
        }
        let step = self.next_step();
        let number = self.last_attempt.filter(|last| last.step == step).map_or(0, |last| last.number + 1);
        let attempt = Attempt { term: self.term, step, number };
        self.last_attempt = Some(attempt);
        self.stage = Stage::Voting(Tally::new(attempt, restores, voters.iter().copied().collect()));
        self.calls.clear();
        let (last_commit, position, paths_differ) = (self.last_commit, self.position, self.paths_differ);
        Plan { attempt, last_commit, position, paths_differ, ..Plan::default() }
    }

    /// Whether `scope` is an attempt that may still commit, or follows one that is not of an earlier run.
    pub fn is_current(&self, Scope { attempt, after }: Scope) -> bool {
        let is_of_earlier_run = attempt != Attempt::default() && Some(attempt) <= self.last_of_earlier_run;
        if after { !is_of_earlier_run } else { Some(attempt) == self.live_attempt() }
    }

    /// The attempt that is being voted on, unless it is certain to be aborted.
    fn live_attempt(&self) -> Option<Attempt> {
        let Stage::Voting(tally) = &self.stage else { return None };
        (!matches!(tally.outcome(), Some(Outcome::Vetoed(_)))).then(|| tally.attempt())
    }

    /// Whether `attempt` is the last that was opened, with or without a verdict.
    pub fn is_latest(&self, attempt: Attempt) -> bool {
        self.last_attempt == Some(attempt)
    }

    /// Counts a vote on the latest attempt. False if it has had its verdict, or expects no vote of this worker.
    pub fn count(&mut self, voter: Incarnation, ballot: &Ballot) -> bool {
        let Stage::Voting(tally) = &mut self.stage else { return false };
        let is_counted = tally.count(voter, ballot);
        if let (Ballot::Yes { effort, .. }, true) = (ballot, is_counted) {
            let last = self.last_site.replace((tally.attempt(), effort.site));
            self.paths_differ |= last.is_some_and(|(attempt, site)| attempt == tally.attempt() && site != effort.site);
        }
        is_counted
    }

    /// Has the open attempt, if there is one, aborted whatever the votes.
    pub fn veto(&mut self) {
        if let Stage::Voting(tally) = &mut self.stage {
            tally.veto();
        }
    }

    /// What the open attempt has come to, once its votes allow a verdict.
    pub fn outcome(&self) -> Option<Outcome> {
        if let Stage::Voting(tally) = &self.stage { tally.outcome() } else { None }
    }

    pub fn commit(&mut self, attempt: Attempt, next: Position, work: Work, actions: &mut Actions) {
        actions.note(Note::Committed { attempt, samples: work.samples, spent: work.spent });
        (self.last_commit, self.position) = (Some(attempt), next);
    }

    pub fn has_too_many_calls(&self) -> bool {
        self.calls.is_full()
    }

    /// Member `id` says what it has of a call among `members` that may not have completed everywhere. True if
    /// all of them have answered now.
    pub fn report_call(
        &mut self,
        id: Incarnation,
        call: CallId,
        members: Vec<Incarnation>,
        holding: &Holding,
        roster: &Roster,
        actions: &mut Actions,
    ) -> bool {
        self.calls.report(id, call, members, holding, roster, actions)
    }

    /// A call that can be ruled on, because every remaining member has answered for it.
    pub fn answered_call(&self) -> Option<CallId> {
        self.calls.answered()
    }

    /// Rules on an answered call. The view must be stored (rule 3).
    pub fn rule(&mut self, call: CallId, roster: &Roster, actions: &mut Actions) {
        self.calls.rule(call, self.term, roster, actions);
    }

    /// The members of this call have been told that it can never run, so it needs no ruling.
    pub fn forget_call(&mut self, call: CallId) {
        self.calls.forget(call);
    }

    /// Panics if an invariant does not hold.
    pub fn check(&self, roster: &Roster) {
        let awaited = match &self.stage {
            Stage::Idle => return,
            Stage::Gate(awaited) => awaited,
            Stage::Voting(tally) => {
                assert!(self.is_latest(tally.attempt()), "{:?} is open, and is not the latest", tally.attempt());
                assert_eq!(tally.attempt().step, self.next_step(), "the open attempt does not follow the last commit");
                tally.awaited()
            }
        };
        assert!(self.is_history_known, "steps go on before the last commit is known");
        let mut awaited = awaited.iter().copied().chain(self.calls.awaited());
        assert_eq!(awaited.find(|&id| !roster.is_active(id)), None, "a worker is awaited that will not answer");
    }
}
