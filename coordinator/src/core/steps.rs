//! Plans, votes and verdicts (rules 1, 2 and 6).

use std::sync::Arc;

use reknit_protocol::{Attempt, Ballot, Incarnation, Plan, Position, Share, ToWorker, Transfer};

use super::{JobCore, Note, Phase};

impl JobCore {
    pub(super) fn vote(&mut self, id: Incarnation, voted_on: Attempt, ballot: Ballot) {
        if !self.is_active(id) || Some(voted_on) != self.last_attempt {
            return;
        }
        if let Ballot::LinkFailed { peer, error } = &ballot {
            self.link_faults.report(None, voted_on.number, id, *peer, error);
        }
        let Phase::Voting { claim, vetoed, .. } = &mut self.phase else { return };
        if !self.awaited.remove(&id) {
            return;
        }
        // Members that run different steps are sorted out at the gate, where they send their settings in full.
        *vetoed |= match ballot {
            Ballot::Yes { position, settings } => *claim.get_or_insert((position, settings)) != (position, settings),
            Ballot::No | Ballot::LinkFailed { .. } => true,
        };
        self.dirty |= *vetoed || self.awaited.is_empty();
    }

    pub(super) fn abort(&mut self, attempt: Attempt) {
        self.note(Note::Verdict { attempt, committed: false });
        self.stop_at_gate(attempt, false);
    }

    pub(super) fn commit(&mut self, attempt: Attempt, position: Position) {
        self.note(Note::Verdict { attempt, committed: true });
        self.last_commit = Some(attempt);
        self.position = Position { index: position.index.saturating_add(1), ..position };
        self.joiners.clear();
        // Whoever has finished did so before the last loop was over.
        self.complete = false;
        self.link_faults.clear();
        if self.needs_gate() {
            self.stop_at_gate(attempt, true);
        } else {
            self.push_plans(|plan| ToWorker::Verdict { attempt, committed: true, next: Some(plan) });
        }
    }

    fn stop_at_gate(&mut self, attempt: Attempt, committed: bool) {
        self.tell_members(&ToWorker::Verdict { attempt, committed, next: None });
        self.close_gate();
    }

    /// Opens the next attempt, and sends each member its plan in the message that `wrap` makes of it.
    pub(super) fn push_plans(&mut self, wrap: impl Fn(Plan) -> ToWorker) {
        let step = self.next_step();
        let number = self.last_attempt.filter(|last| last.step == step).map_or(0, |last| last.number + 1);
        let attempt = Attempt { term: self.term, step, number };
        let transfer = match self.last_commit {
            None => Transfer::Founding,
            Some(_) if self.joiners.is_empty() => Transfer::None,
            Some(_) => Transfer::To(Arc::new(self.joiners.clone())),
        };
        // A joiner gets no data, so that the others compute while it fetches the state.
        let parts = |id: &Incarnation| u32::from(!matches!(&transfer, Transfer::To(joiners) if joiners.contains(id)));
        let members: Vec<_> = self.active().map(|(id, _)| id).collect();
        let mut share = Share { start: 0, end: 0, total: members.iter().map(parts).sum() };
        let rows = self.take_rows(&members);
        for id in &members {
            share = Share { start: share.end, end: share.end + parts(id), ..share };
            let (view, last_commit, position) = (self.record.view.id, self.last_commit, self.position);
            let (transfer, shapes) = (transfer.clone(), rows.for_member(*id));
            self.tell(*id, wrap(Plan { attempt, view, last_commit, position, share, transfer, shapes }));
            if let Some(worker) = self.workers.get_mut(id) {
                (worker.entry, worker.blocked) = (None, None);
            }
        }
        self.awaited = members.into_iter().collect();
        self.doubts.clear();
        self.last_attempt = Some(attempt);
        self.phase = Phase::Voting { attempt, claim: None, vetoed: false };
    }
}
