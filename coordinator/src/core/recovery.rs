//! Finding out where a job stands, after a change of leader or the loss of every holder (rule 5).

use std::collections::BTreeSet;
use std::time::Duration;

use reknit_protocol::{Attempt, Incarnation, Member, Memory, Position};

use super::{Cause, Departure, JobCore, Phase, Role, Time, list};
use crate::record::Fate;

impl JobCore {
    /// No holder is connected. The stored view stays as it is, in case one comes back.
    pub(super) fn await_holders(&mut self, now: Time) {
        if self.complete || self.failure.is_some() || self.history_known && self.last_commit.is_none() {
            return self.give_up(now);
        }
        // A live worker whose connection closed is back at once. One that went silent may be behind a partition.
        let silent = self.leaving.values().any(|departure| departure.cause == Cause::Timeout);
        let patience = if silent { self.timeouts.step } else { self.timeouts.silence };
        self.phase = Phase::Recovering { since: now, patience };
        let missing = self.seated.iter().filter(|id| !self.workers.contains_key(id) && !self.dead.contains(id));
        self.awaited = missing.copied().collect();
        self.dirty = true;
    }

    pub(super) fn recover(&mut self, since: Time, patience: Duration, now: Time) {
        if !self.awaited.is_empty() && now < since + self.timeouts.silence {
            return;
        }
        let view = self.record.view.clone();
        let mut holders: Vec<_> = view.members.iter().filter_map(|member| self.as_holder(member)).collect();
        let last_commit = self.settle(&holders);
        holders.retain(|(_, memory)| {
            last_commit.is_none() || [memory.last_commit, memory.open_yes].contains(&last_commit)
        });
        if holders.is_empty() {
            // A member is gone if its supervisor said so, or if a later incarnation has taken its name.
            let may_return =
                |member: &Member| !self.dead.contains(&member.incarnation()) && !self.names.contains_key(member.name());
            // Going back to a checkpoint loses less than a long wait for holders that may never come.
            let can_restore = self.workers.values().any(|worker| worker.had_checkpoint);
            let patience = if can_restore { patience.min(4 * self.timeouts.silence) } else { patience };
            if now >= since + patience || !view.members.iter().any(may_return) {
                self.give_up(now);
            }
            return;
        }

        let begun = holders.iter().filter_map(|(_, memory)| memory.begun).max();
        let holders: BTreeSet<_> = holders.into_iter().map(|(id, _)| id).collect();
        self.leaving.retain(|id, _| !holders.contains(id));
        self.unseat_all_but(|id| holders.contains(&id));
        self.joiners.clear();
        // A doubt may have written off a member that is now back. All of them ask again.
        self.doubts.clear();
        self.phase = Phase::Recovered { last_commit, begun };
        self.store(self.living_fate(), Vec::new(), now);
    }

    /// What `member` remembers, if it has answered and holds the state.
    fn as_holder(&self, member: &Member) -> Option<(Incarnation, Memory)> {
        let id = member.incarnation();
        let Role::Unplaced(memory) = self.workers.get(&id)?.role else { return None };
        let knows_seat = memory.since == Some(member.since);
        let saw_commit = knows_seat && memory.last_commit.is_some();
        let memory = if knows_seat { memory } else { Memory::default() };
        let holds = saw_commit || !self.joiners.contains(&id);
        (holds && !self.dead.contains(&id)).then_some((id, memory))
    }

    /// The job's last commit: the latest that anyone saw, or a later attempt on which every holder voted yes.
    fn settle(&self, holders: &[(Incarnation, Memory)]) -> Option<Attempt> {
        let seen = holders.iter().filter_map(|(_, memory)| memory.last_commit).chain(self.last_commit);
        let seen = seen.max_by_key(|commit| commit.step);
        let open = holders.first().and_then(|(_, memory)| memory.open_yes);
        let unanimous = open.filter(|&open| holders.iter().all(|(_, memory)| memory.open_yes == Some(open)));
        unanimous.filter(|open| seen.is_none_or(|seen| open.step > seen.step)).or(seen)
    }

    fn unseat_all_but(&mut self, keep: impl Fn(Incarnation) -> bool) {
        for id in self.seated.clone().into_iter().filter(|&id| !keep(id)) {
            let reason = match (self.dead.contains(&id), self.workers.contains_key(&id)) {
                (true, _) => "died",
                (false, true) => "did not hold the state yet",
                (false, false) => "did not answer",
            };
            self.unseat(id, Departure { cause: Cause::Recovery, reason: reason.into(), farewell: None });
        }
    }

    /// Empties the view. A job that has committed nothing can form again; any other has lost its state.
    fn give_up(&mut self, now: Time) {
        self.unseat_all_but(|_| false);
        let fate = if self.complete {
            Fate::Complete
        } else if let Some(failure) = self.failure.take() {
            Fate::Failed(failure)
        } else if self.history_known && self.last_commit.is_none() {
            (self.position, self.must_restore) = (Position::default(), false);
            self.record.after_loss.clone().map_or(Fate::Unformed, Fate::Lost)
        } else {
            let members = self.record.view.members.iter();
            Fate::Lost(list(members.map(|m| format!("{} {}", m.name(), self.leaving[&m.incarnation()].reason))))
        };
        self.store(fate, Vec::new(), now);
    }
}
