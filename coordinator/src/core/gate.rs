//! The gate: the start of a step at which members ask for the plan. It is where joiners are checked and admitted,
//! drained members leave, and a job below its minimum pauses.

use std::collections::BTreeSet;
use std::sync::Arc;

use reknit_protocol::{Dismissal, Entry, Incarnation, LoopSettings, Profile, ToWorker, Transfer, ViewId};

use super::{Cause, JobCore, Note, Phase, Role, Time, Worker, list};

impl Worker {
    /// Whether a request for a plan counts. `since` is the view that had admitted the worker when it asked.
    pub(super) fn may_enter(&self, since: Option<ViewId>, job_has_committed: bool) -> bool {
        match (&self.role, since) {
            // An entry from an earlier seat was sent before the worker forgot its past (rule 7). It will ask again.
            (Role::Member, Some(since)) => since == self.since,
            // A founder looks for checkpoints first, and so asks again once it knows that it is one.
            (Role::Member, None) => job_has_committed,
            (Role::Candidate, None) => true,
            _ => false,
        }
    }
}

impl JobCore {
    pub(super) fn enter(&mut self, id: Incarnation, entry: Entry) {
        self.workers.entry(id).and_modify(|worker| (worker.entry, worker.vetted) = (Some(entry), false));
        self.note_first_state(id);
        if matches!(self.phase, Phase::Gate) {
            self.awaited.remove(&id);
            self.dirty |= self.awaited.is_empty();
        }
    }

    pub(super) fn close_gate(&mut self) {
        self.phase = Phase::Gate;
        self.awaited = self.active().filter(|(_, worker)| worker.entry.is_none()).map(|(id, _)| id).collect();
        self.dirty = true;
    }

    /// Whether the step after a commit has to start at the gate.
    pub(super) fn needs_gate(&self) -> bool {
        let members = self.seated.len();
        let has_room = |candidate: &Worker| members < self.policy.max as usize || !candidate.vetted;
        let may_change =
            || self.workers.values().any(|worker| worker.draining || self.is_ready(worker) && has_room(worker));
        // The last holders need no store to write their checkpoint.
        let is_the_end = || self.holders().all(|(_, worker)| worker.draining);
        members < self.policy.min as usize || self.can_store() && may_change() || is_the_end()
    }

    /// Candidates that have asked for a plan, by name.
    fn ready_candidates(&self) -> impl Iterator<Item = (Incarnation, &Worker)> {
        let workers = self.names.values().map(|id| (*id, &self.workers[id]));
        workers.filter(|(_, worker)| self.is_ready(worker))
    }

    fn is_ready(&self, worker: &Worker) -> bool {
        matches!(worker.role, Role::Candidate) && worker.entry.is_some() && worker.bench.1 <= self.last_tick
    }

    /// Every member has entered: changes the view if it is to change, and otherwise pushes the plan.
    pub(super) fn open_gate(&mut self, now: Time) {
        if self.last_commit.is_none() && !self.gather_founders() || self.awaits_healing(now) {
            return;
        }
        let Some(reference) = self.prevailing_entry() else { return };
        self.position = reference.position;
        self.refuse_dissenters(&reference);
        if !self.mend_links() || self.stops_for_poison() {
            return;
        }
        let Some(handing_over) = self.release_drained(now) else { return };

        let room = (self.policy.max as usize + usize::from(handing_over)).saturating_sub(self.active().count());
        let ready = self.ready_candidates().filter(|(_, worker)| self.is_in_this_loop(worker));
        let admitted: Vec<Arc<Profile>> = ready.take(room).map(|(_, worker)| worker.profile.clone()).collect();

        if !admitted.is_empty() && self.can_store() && self.holders().next().is_some() {
            self.store(self.living_fate(), admitted, now);
        } else if !self.leaving.is_empty() {
            self.dirty = true;
        } else if !self.is_below_minimum() || handing_over && !self.joiners.is_empty() {
            self.founding_transfer(now).into_iter().for_each(|first| self.push_plans(first, ToWorker::Plan));
        }
    }

    pub(super) fn is_below_minimum(&self) -> bool {
        let missing = (self.policy.min as usize).saturating_sub(self.seated.len());
        missing > 0 && self.waiting_ahead() < missing
    }

    /// How a run that has committed nothing gets its state. `None` if it cannot yet.
    fn founding_transfer(&mut self, now: Time) -> Option<Transfer> {
        match (self.last_commit, self.best_checkpoint()) {
            (Some(_), _) => Some(Transfer::None),
            (None, Some((_, source))) => Some(Transfer::Restore(source)),
            (None, None) => self.founding_source(now).map(Transfer::Founding),
        }
    }

    /// The entry that most holders made; on a tie, the one with the lowest rank behind it.
    fn prevailing_entry(&self) -> Option<Entry> {
        let mut tally: Vec<(&Entry, usize)> = Vec::new();
        for entry in self.holders().filter_map(|(_, worker)| worker.entry.as_ref()) {
            match tally.iter_mut().find(|(seen, _)| *seen == entry) {
                Some((_, count)) => *count += 1,
                None => tally.push((entry, 1)),
            }
        }
        tally.into_iter().rev().max_by_key(|&(_, count)| count).map(|(entry, _)| entry.clone())
    }

    fn refuse_dissenters(&mut self, reference: &Entry) {
        for id in self.workers.keys().copied().collect::<Vec<_>>() {
            self.skip_ahead(id);
            let Some(worker) = self.workers.get_mut(&id) else { continue };
            worker.vetted = true;
            let worker = &self.workers[&id];
            let Some(entry) = &worker.entry else { continue };
            let holder = worker.role == Role::Member && !self.joiners.contains(&id);
            let problem = if holder && entry.position != reference.position {
                format!("it is at {} and the job is at {}", entry.position, reference.position)
            } else if entry.settings != reference.settings
                && (worker.role == Role::Member || self.is_in_this_loop(worker))
            {
                differences(&entry.settings, &reference.settings)
            } else {
                continue;
            };
            let refusal = Dismissal::Refused(format!(
                "{} does not match job {:?}: {problem}. Start it with the same program and settings as the others",
                worker.profile.id.name, self.name
            ));
            if self.seated.contains(&id) {
                self.release(id, Cause::Refusal, "does not match the job", refusal);
                self.pass_over_source(id);
            } else {
                self.dismiss(id, refusal);
            }
        }
    }

    /// Ends the job if a micro-batch has killed too many, and says whether one has.
    fn stops_for_poison(&mut self) -> bool {
        let Some((batch, victims)) = self.casualties.poison(self.holders().count()) else { return false };
        if self.save_before_the_end().is_some() {
            self.failure =
                Some(format!("{victims} died, one after another, with micro-batch {batch} of {}", self.position));
            for id in self.active().map(|(id, _)| id).collect::<Vec<_>>() {
                self.release(
                    id,
                    Cause::Refusal,
                    "was stopped",
                    Dismissal::Poisoned { batch, victims: victims.clone() },
                );
            }
        }
        true
    }

    /// Lets draining members go. True if the last holder stays, to hand the state to a worker that is not draining.
    /// `None` while the last holder writes a checkpoint.
    fn release_drained(&mut self, now: Time) -> Option<bool> {
        let last_of_all = self.holders().all(|(_, worker)| worker.draining);
        if !last_of_all && !self.can_store() {
            return Some(false);
        }
        let successor = self.workers.iter().any(|(id, worker)| !worker.draining && !self.leaving.contains_key(id));
        let is_the_end = last_of_all && self.last_commit.is_some() && !self.complete;
        let may_wait = self.handover.may_wait(is_the_end, now);
        let stays = self.holders().next().map(|(id, _)| id).filter(|_| last_of_all && (successor || may_wait));
        if let Some(id) = stays.filter(|_| !successor && self.handover.is_news()) {
            let (name, patience) = (&self.workers[&id].profile.id.name, self.handover.patience);
            let text = format!("{name} is the last holder, and waits up to {patience:?} for a worker to take over");
            self.note(Note::Warning(text));
        }
        // A successor may be slow to come, or may never get there, so the checkpoint is written either way.
        let mut is_saved = false;
        if is_the_end && (!may_wait || self.handover.is_save_due(now)) {
            is_saved = self.save_before_the_end()?;
            self.handover.saved = Some(now);
        }
        self.suspending |= is_saved && stays.is_none();
        let farewell = match is_the_end && !is_saved && stays.is_none() {
            true => "drained with no worker left to take over and no checkpoint, so the job has lost its state",
            false => "drained",
        };
        let drained = self.active().filter(|(id, worker)| worker.draining && Some(*id) != stays);
        for id in drained.map(|(id, _)| id).collect::<Vec<_>>() {
            self.release(id, Cause::Drain, "was drained", Dismissal::Released(farewell.into()));
        }
        Some(stays.is_some())
    }
}

fn differences(own: &LoopSettings, job: &LoopSettings) -> String {
    let keys: BTreeSet<&String> = own.keys().chain(job.keys()).collect();
    let differing = keys.into_iter().filter(|&key| own.get(key) != job.get(key));
    list(differing.map(|key| {
        let [own, job] = [own, job].map(|settings| settings.get(key).map_or("unset", String::as_str));
        format!("its {key} is {own} and the job's is {job}")
    }))
}
