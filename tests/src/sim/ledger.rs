//! What every simulated worker has seen, and the checks on it.

use std::collections::{BTreeMap, BTreeSet};

use reknit_collectives::Team;
use reknit_coordinator::{Fate, Record};
use reknit_protocol::{Attempt, Ballot, CallId, Incarnation, RunId, Term, ToCoordinator, ToWorker, View, ViewId};

use super::pieces::Shelf;

type History = BTreeMap<u64, (Attempt, u64)>;

/// The workers that have voted yes on an attempt, each with the digest of its audit if it made one.
type YesVotes = BTreeMap<Incarnation, Option<u64>>;

#[derive(Default)]
pub struct Ledger {
    pub steps: u64,
    /// Each committed step's attempt, and the state after it.
    pub history: History,
    /// The run that `history` is of, and the histories of those that have lost their state.
    run: RunId,
    earlier: BTreeMap<RunId, History>,
    /// By the index of the step that comes next: the history that has led there.
    pub checkpoints: BTreeMap<u64, History>,
    pub restores: usize,
    /// How often a member has been told to probe others, and that its state has diverged.
    pub probes: usize,
    pub divergences: usize,
    /// The contributors of each collective outside a step that has returned anywhere.
    pub outcomes: BTreeMap<CallId, Vec<Incarnation>>,
    pub(super) shelf: Shelf,
    views: BTreeMap<ViewId, View>,
    fate: Fate,
    /// Each attempt's view and votes.
    votes: BTreeMap<Attempt, (ViewId, YesVotes)>,
    /// The latest term that each worker has answered.
    terms: BTreeMap<Incarnation, Term>,
}

impl Ledger {
    pub(super) fn new(steps: u64) -> Ledger {
        Ledger { steps, ..Ledger::default() }
    }

    fn history_of(&mut self, run: RunId) -> &mut History {
        if run == self.run { &mut self.history } else { self.earlier.entry(run).or_default() }
    }

    /// Promise 1: one history.
    pub(super) fn check_commit(&mut self, worker: &str, run: RunId, index: u64, attempt: Attempt, state: u64) {
        assert!(attempt.step.0 == index || !self.checkpoints.is_empty(), "{worker} has lost its place in the job");
        let first = *self.history_of(run).entry(index).or_insert((attempt, state));
        assert_eq!(first, (attempt, state), "{worker} holds another step {index}");
    }

    /// Promise 7: a step is computed from the state that the step before it left, never from fresh weights.
    pub(super) fn check_start(&mut self, worker: &str, run: RunId, index: u64, state: u64) {
        let committed =
            self.history_of(run).range(..index).next_back().map(|(&before, &(_, state))| (before + 1, state));
        assert!(
            index == 0 || committed == Some((index, state)),
            "{worker} computes step {index} from a state that was not committed"
        );
        assert!(
            index > 0 || self.earlier.keys().all(|earlier| run != self.run || self.earlier[earlier].is_empty()),
            "{worker} starts afresh"
        );
    }

    /// A run that has been replaced is fenced.
    pub(super) fn save(&mut self, run: RunId, index: u64) {
        if run != self.run {
            return;
        }
        let history = self.history_of(run).range(..index).map(|(&index, &commit)| (index, commit)).collect();
        self.checkpoints.entry(index).or_insert(history);
    }

    /// The state in a checkpoint.
    pub(super) fn saved_state(&self, index: u64) -> u64 {
        self.checkpoints[&index][&(index - 1)].1
    }

    /// A restored run goes on from its checkpoint's history, and is restored once.
    pub(super) fn check_restore(&mut self, worker: &str, run: RunId, index: u64, state: u64) {
        if self.history_of(run).is_empty() {
            (*self.history_of(run), self.restores) = (self.checkpoints[&index].clone(), self.restores + 1);
        }
        self.check_start(worker, run, index, state);
    }

    /// Promise 5: the same contributors everywhere.
    pub(super) fn check_outcome(&mut self, worker: &str, call: CallId, team: &Team) {
        let members: Vec<_> = team.members().iter().map(|member| member.incarnation()).collect();
        assert_eq!(*self.outcomes.entry(call).or_insert(members.clone()), members, "{worker} differs on {call:?}");
    }

    /// Rule 3, and promise 7: a stored view has a holder, and a job that has committed never starts afresh.
    pub(super) fn check_record(&mut self, record: &Record) {
        let members: BTreeSet<_> = record.view.members.iter().map(|member| member.incarnation()).collect();
        assert!(members.is_empty() || !members.is_subset(&record.joiners), "a view without a holder: {record:?}");
        assert!(record.fate != Fate::Unformed || self.history.is_empty(), "committed steps were silently dropped");
        let restores = matches!(self.fate, Fate::Lost(_)) && record.after_loss.is_some() && record.run != self.run;
        assert!(record.fate != Fate::Running || !members.is_empty(), "a running job has no members");
        assert!(
            !matches!(self.fate, Fate::Complete | Fate::Lost(_)) || record.fate == self.fate || restores,
            "an ended job came back"
        );
        assert!(self.views.insert(record.view.id, (*record.view).clone()).is_none(), "a view's number was used twice");
        self.fate = record.fate.clone();
        if record.run != self.run {
            self.earlier.insert(std::mem::replace(&mut self.run, record.run), std::mem::take(&mut self.history));
        }
    }

    /// Rule 4: a worker never goes back to an earlier term.
    pub(super) fn check_answer(&mut self, worker: Incarnation, term: Term) {
        assert!(self.terms.insert(worker, term) <= Some(term), "{worker:?} answers the earlier {term:?}");
    }

    pub(super) fn note_vote(&mut self, worker: Incarnation, message: &ToCoordinator) {
        if let ToCoordinator::Vote { attempt, ballot: Ballot::Yes { effort, .. }, .. } = message {
            let (_, yes) = self.votes.get_mut(attempt).expect("a vote is on a plan");
            yes.insert(worker, effort.audit.map(|(digest, _)| digest));
        }
    }

    /// Rules 1 to 3: each of the attempt's members has voted yes, or a stored view has dropped it. The audits
    /// of those that remain agree.
    fn check_verdict(&self, attempt: Attempt) {
        let (planned, yes) = &self.votes[&attempt];
        let is_dropped = |id| self.views.range(planned..).any(|(_, view)| view.member(id).is_none());
        let mut members = self.views[planned].members.iter().map(|member| member.incarnation());
        assert!(
            members.all(|id| yes.contains_key(&id) || is_dropped(id)),
            "{attempt:?} commits without a member's yes"
        );
        let digests: BTreeSet<_> = yes.iter().filter_map(|(&id, digest)| digest.filter(|_| !is_dropped(id))).collect();
        assert!(digests.len() <= 1, "{attempt:?} commits although its audit has found a difference");
    }

    /// Checks what a leader sends. Rule 3: nobody hears of a view before it is stored.
    pub(super) fn check_message(&mut self, message: &ToWorker) {
        if let ToWorker::Plan(plan) | ToWorker::Verdict { next: Some(plan), .. } = message {
            self.votes.entry(plan.attempt).or_insert((plan.view, YesVotes::new()));
        }
        match message {
            ToWorker::Verdict { attempt, committed: true, .. } => self.check_verdict(*attempt),
            ToWorker::Seated { view, .. } => assert_eq!(self.views.get(&view.id), Some(&**view)),
            ToWorker::View(change) => assert!(self.views.contains_key(&change.id), "{change:?} is not stored"),
            ToWorker::Probe(_) => self.probes += 1,
            ToWorker::Diverged => self.divergences += 1,
            _ => {}
        }
    }
}
