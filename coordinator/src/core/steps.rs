//! Plans, votes and verdicts (rules 1, 2 and 6).

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Attempt, Ballot, Incarnation, Plan, Position, Step, ToWorker, Transfer};

use super::paces::shares;
use super::poison::Task;
use super::{JobCore, Note, Phase, Time};

impl JobCore {
    pub(super) fn vote(&mut self, id: Incarnation, voted_on: Attempt, ballot: Ballot) {
        if !self.is_active(id) || Some(voted_on) != self.last_attempt {
            return;
        }
        if let Ballot::LinkFailed { peer, error } = &ballot {
            self.report_link(None, voted_on.number, [id, *peer], error);
        }
        let Phase::Voting { claim, vetoed, .. } = &mut self.phase else { return };
        if !self.awaited.remove(&id) {
            return;
        }
        if let (Ballot::Yes { effort, .. }, Some(worker)) = (&ballot, self.workers.get_mut(&id)) {
            worker.task = None;
            worker.pace.add(effort);
            self.sites.add(voted_on, effort.site);
            let (samples, spent) = self.work;
            self.work = (samples.saturating_add(effort.samples), spent.merge(effort.spent, Duration::saturating_add));
            self.paces.batches = self.paces.batches.saturating_add(effort.batches);
            self.audits.digests.extend(effort.audit.map(|audit| (id, audit)));
        }
        // Members that run different steps are sorted out at the gate, where they send their settings in full.
        *vetoed |= match ballot {
            Ballot::Yes { position, settings, .. } => {
                *claim.get_or_insert((position, settings)) != (position, settings)
            }
            Ballot::No | Ballot::LinkFailed { .. } => true,
        };
        self.dirty |= *vetoed || self.awaited.is_empty();
    }

    pub(super) fn abort(&mut self, attempt: Attempt) {
        self.note(Note::Aborted(attempt));
        self.stop_at_gate(attempt, false);
    }

    pub(super) fn commit(&mut self, attempt: Attempt, next: Position, now: Time) {
        self.note(Note::Committed { attempt, samples: self.work.0, spent: self.work.1 });
        self.last_commit = Some(attempt);
        self.position = next;
        self.review_paces(now);
        self.joiners.clear();
        // Whoever has finished did so before the last loop was over.
        self.complete = false;
        (self.link_faults, self.casualties) = Default::default();
        if self.needs_gate() {
            self.stop_at_gate(attempt, true);
        } else {
            self.push_plans(Transfer::None, |plan| ToWorker::Verdict { attempt, committed: true, next: Some(plan) });
        }
    }

    fn stop_at_gate(&mut self, attempt: Attempt, committed: bool) {
        self.tell_members(&ToWorker::Verdict { attempt, committed, next: None });
        self.close_gate();
    }

    /// Opens the next attempt, and sends each member its plan in the message that `wrap` makes of it. `founding`
    /// is how the founders get their state, if this is the run's first step.
    pub(super) fn push_plans(&mut self, founding: Transfer, wrap: impl Fn(Plan) -> ToWorker) {
        let restores = matches!(founding, Transfer::Restore(_));
        if restores && (1..Position::END).contains(&self.position.index) {
            // So that status counts the steps of a job with one loop as its program does.
            self.first_step = self.first_step.max(Step(self.position.index - 1));
        }
        let step = self.next_step();
        let number = self.last_attempt.filter(|last| last.step == step).map_or(0, |last| last.number + 1);
        let attempt = Attempt { term: self.term, step, number };
        self.newcomers.begin(step);
        let (fetching, spared) = (self.joiners.clone(), self.spare());
        let members: Vec<_> = self.active().map(|(id, _)| id).collect();
        // One that fetches the state gets no data, so that the others compute meanwhile.
        let parts =
            self.parts(&members, |id| self.last_commit.is_some() && fetching.contains(id) || spared.contains(id));
        let can_write = |id: &Incarnation| self.workers[id].durable && !fetching.contains(id);
        let scribe = self.is_durable().then(|| members.iter().copied().find(can_write)).flatten();
        let transfer = match founding {
            Transfer::None if members.iter().any(|id| fetching.contains(id)) => Transfer::To(Arc::new(fetching)),
            other => other,
        };
        let (view, last_commit, position) = (self.record.view.id, self.last_commit, self.position);
        let (audit, watched) = (last_commit.is_some() && self.last_tick >= self.audits.due, self.is_watched());
        let rows = self.take_rows(&members);
        let uneven_parts = Arc::new((0..).zip(parts.iter().copied()).filter(|&(_, parts)| parts != 1).collect());
        let common = Plan {
            attempt,
            view,
            last_commit,
            position,
            uneven_parts,
            transfer,
            audit,
            watched,
            scribe,
            newcomers_since: self.newcomers.since(),
            paths_differ: self.sites.differ,
            ..Plan::default()
        };
        for (id, share) in members.iter().zip(shares(&parts)) {
            self.tell(*id, wrap(Plan { share, shapes: rows.for_member(*id), ..common.clone() }));
            if let Some(worker) = self.workers.get_mut(id) {
                (worker.entry, worker.blocked, worker.asked) = (None, None, false);
                worker.task = Some(match watched {
                    true if spared.contains(id) => Task::Spared,
                    true => Task::Watched(None),
                    false => Task::Unwatched(share),
                });
            }
        }
        self.awaited = members.into_iter().collect();
        self.doubts.clear();
        self.audits.digests.clear();
        (self.last_attempt, self.paces.batches, self.work) = (Some(attempt), 0, Default::default());
        self.note(Note::Planned);
        self.phase = Phase::Voting { attempt, claim: None, vetoed: false, restores };
    }
}
