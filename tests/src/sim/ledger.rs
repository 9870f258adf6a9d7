//! What every simulated worker has seen, the frames between them, and the checks on both.

use std::collections::{BTreeMap, BTreeSet};

use reknit_collectives::Team;
use reknit_coordinator::{Fate, Record};
use reknit_protocol::{Attempt, CallId, Incarnation, Retry, ToWorker, View, ViewId};

/// A frame's name: the try at a call, the team that the sender takes it for, and the exchange within it.
pub(super) type Label = (CallId, Retry, u64, u8);

pub struct Ledger {
    pub steps: u64,
    /// Each committed step's attempt, and the state after it.
    pub history: BTreeMap<u64, (Attempt, u64)>,
    /// The contributors of each collective outside a step that has returned anywhere.
    pub outcomes: BTreeMap<CallId, Vec<Incarnation>>,
    views: BTreeMap<ViewId, View>,
    frames: BTreeMap<Label, BTreeMap<Incarnation, u64>>,
    fate: Fate,
}

impl Ledger {
    pub(super) fn new(steps: u64) -> Ledger {
        let (history, outcomes, views, frames) = Default::default();
        Ledger { steps, history, outcomes, views, frames, fate: Fate::Unformed }
    }

    /// Sends `value` to the team, and returns everyone's once all have sent theirs.
    pub(super) fn gather(&mut self, label: Label, team: &Team, value: u64) -> Option<Vec<u64>> {
        let frames = self.frames.entry(label).or_default();
        frames.entry(team.members()[team.rank()].incarnation()).or_insert(value);
        team.members().iter().map(|member| frames.get(&member.incarnation()).copied()).collect()
    }

    /// Promise 1: one history.
    pub(super) fn check_commit(&mut self, worker: &str, index: u64, attempt: Attempt, state: u64) {
        assert_eq!(attempt.step.0, index, "{worker} has lost its place in the job");
        let first = *self.history.entry(index).or_insert((attempt, state));
        assert_eq!(first, (attempt, state), "{worker} holds another step {index}");
    }

    /// Promise 7: a step is computed from the state that the step before it left, never from fresh weights.
    pub(super) fn check_start(&self, worker: &str, index: u64, state: u64) {
        if let Some(before) = index.checked_sub(1) {
            let committed = self.history.get(&before).map(|&(_, state)| state);
            assert_eq!(committed, Some(state), "{worker} computes step {index} from a state that was not committed");
        }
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
        assert!(record.fate != Fate::Running || !members.is_empty(), "a running job has no members");
        assert!(
            !matches!(self.fate, Fate::Complete | Fate::Lost(_)) || record.fate == self.fate,
            "an ended job came back"
        );
        assert!(self.views.insert(record.view.id, (*record.view).clone()).is_none(), "a view's number was used twice");
        self.fate = record.fate.clone();
    }

    /// Rule 3: nobody hears of a view before it is stored.
    pub(super) fn check_message(&self, message: &ToWorker) {
        match message {
            ToWorker::Seated { view, .. } => assert_eq!(self.views.get(&view.id), Some(&**view)),
            ToWorker::View(change) => assert!(self.views.contains_key(&change.id), "{change:?} is not stored"),
            _ => {}
        }
    }
}
