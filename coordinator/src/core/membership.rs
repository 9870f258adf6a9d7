//! Arrivals, departures, and the writes that turn them into views (rules 3 and 7).

use std::collections::BTreeSet;
use std::sync::Arc;

use reknit_protocol::{Attempt, Dismissal, Incarnation, Policy, Profile, Report, RunId, ToWorker, ViewChange, ViewId};

use super::founding::{FirstState, Source};
use super::{Action, Cause, Departure, JobCore, LinkId, Note, Phase, Role, Time, Worker, Write, list};
use crate::record::{Fate, Record};

const MOST_WORKERS: usize = 16_384;
/// What a job's names, labels and addresses may take together, so that its record fits one request to etcd.
const MOST_PROFILE_BYTES: usize = 1 << 20;

fn stored_size(profile: &Profile) -> usize {
    postcard::experimental::serialized_size(profile).unwrap_or(0)
}

impl JobCore {
    pub(super) fn arrive(&mut self, link: LinkId, report: Report, now: Time) {
        let Report { profile, policy, memory, draining, checkpoints, first_state } = report;
        let (id, name) = (profile.id.incarnation, profile.id.name.clone());
        let refusal = match profile.check().and(policy.check()) {
            Err(problem) => Some(Dismissal::Refused(problem)),
            Ok(()) if self.names.get(&name).is_some_and(|&owner| owner != id) => Some(Dismissal::NameInUse(format!(
                "job {:?} already has a live worker named {name:?}; give this one another --name",
                self.name
            ))),
            Ok(())
                if self.workers.len() >= MOST_WORKERS
                    || self.profile_bytes + stored_size(&profile) > MOST_PROFILE_BYTES =>
            {
                let limits = format!("{MOST_WORKERS} workers, or {MOST_PROFILE_BYTES} bytes of their names and labels");
                Some(Dismissal::Refused(format!("job {:?} has its limit of {limits}", self.name)))
            }
            Ok(()) => None,
        };
        if let Some(refusal) = refusal {
            self.actions.extend([Action::Send(link, ToWorker::Dismiss(refusal)), Action::Close(link)]);
            return;
        }
        // Messages on its old link may be lost, so a member cannot simply carry on.
        self.lose(id, Cause::Death, "lost its connection");
        self.profile_bytes += stored_size(&profile);
        if self.is_deserted() && matches!(self.record.fate, Fate::Unformed | Fate::Lost(_)) {
            self.policy = policy;
        } else if policy != Policy::default() && (policy.min, policy.max) != (self.policy.min, self.policy.max) {
            let ignored = "the job keeps the --min-workers and --max-workers of its first worker";
            self.note(Note::Warning(format!("{name} asks for other limits, but {ignored}")));
        }
        let role = Role::Unplaced(memory);
        let worker = Worker {
            link,
            profile,
            role,
            since: ViewId::default(),
            heard: now,
            draining,
            entry: None,
            trail: Arc::default(),
            sent_to: None,
            first_state: FirstState { at_join: first_state, at_gate: None },
            busy: None,
            trouble: None,
            vetted: false,
            blocked: None,
            shapes: Default::default(),
            durable: checkpoints.is_some(),
            had_checkpoint: checkpoints == Some(true),
            saved: None,
            asked: false,
            task: None,
            pace: Default::default(),
            bench: Default::default(),
            groups: Vec::new(),
        };
        self.workers.insert(id, worker);
        self.links.insert(link, id);
        self.names.insert(name, id);
        self.note_first_state(id);
        if matches!(self.phase, Phase::Recovering { .. }) {
            self.awaited.remove(&id);
        }
        self.place(id);
        self.dirty = true;
    }

    /// Tells a worker that is in no view, stored or being stored, what becomes of it.
    fn place(&mut self, id: Incarnation) {
        let Some(worker) = self.workers.get_mut(&id).filter(|_| !self.seated.contains(&id)) else { return };
        let job = &self.name;
        let afresh = format!("To start afresh under that name, run `reknit forget {job} --coordinator ADDR`");
        let stray = match worker.role {
            Role::Unplaced(memory) => {
                memory.run.is_some_and(|run| run != self.record.run || self.record.fate == Fate::Unformed)
            }
            _ => false,
        };
        let may_restore =
            worker.durable && (matches!(self.record.fate, Fate::Lost(_)) || self.record.after_loss.is_some());
        let dismissal = match &self.record.fate {
            _ if stray && self.record.after_loss.is_none() => Dismissal::StateLost(format!(
                "the coordinator has no record of the job {job:?} that this worker was part of: it has been \
                 restarted without --etcd, or the job has been forgotten"
            )),
            _ if stray && !may_restore => {
                Dismissal::StateLost(format!("job {job:?} has gone back to a checkpoint; start this worker again"))
            }
            Fate::Failed(reason) => {
                Dismissal::StateLost(format!("job {job:?} has failed: {reason}. {afresh}, which keeps its checkpoints"))
            }
            Fate::Lost(reason) if !may_restore => {
                Dismissal::StateLost(format!("job {job:?} has lost its state: {reason}. {afresh}"))
            }
            Fate::Complete => Dismissal::Released(format!("job {job:?} is already complete. {afresh}")),
            _ if worker.draining => Dismissal::Released("drained".into()),
            Fate::Unformed if worker.role != Role::Member => return,
            _ if worker.role == Role::Candidate => return,
            _ => {
                (worker.role, worker.entry, worker.blocked, worker.task) = (Role::Candidate, None, None, None);
                worker.sent_to = None;
                return self.tell(id, ToWorker::Candidate);
            }
        };
        self.dismiss(id, dismissal);
    }

    /// Sends a worker that is in no view away for good.
    pub(super) fn dismiss(&mut self, id: Incarnation, dismissal: Dismissal) {
        if let (Dismissal::Refused(reason), true) = (&dismissal, self.workers.contains_key(&id)) {
            self.note(Note::Refused(reason.clone()));
        }
        self.tell(id, ToWorker::Dismiss(dismissal));
        self.disconnect(id);
    }

    fn disconnect(&mut self, id: Incarnation) {
        if let Some(worker) = self.workers.remove(&id) {
            self.profile_bytes -= stored_size(&worker.profile);
            self.links.remove(&worker.link);
            self.names.remove(&worker.profile.id.name);
            self.actions.push_back(Action::Close(worker.link));
            self.dirty = true;
        }
    }

    /// Gives up on a worker that may yet come back.
    pub(super) fn lose(&mut self, id: Incarnation, cause: Cause, reason: &str) {
        if cause == Cause::Death {
            self.count_casualty(id);
        }
        self.disconnect(id);
        if matches!(self.phase, Phase::Recovering { .. }) && self.write.is_none() {
            return;
        }
        if self.unseat(id, Departure { cause, reason: reason.into(), farewell: None }) {
            self.unannounced.push(id);
        }
    }

    /// Gives up on a worker that is certain not to come back.
    pub(super) fn bury(&mut self, id: Incarnation, reason: &str) {
        self.lose(id, Cause::Death, reason);
        if self.seated.contains(&id) {
            self.dead.insert(id);
            self.awaited.remove(&id);
            self.dirty = true;
        }
    }

    /// Has a member removed by the next write, and dismissed after it.
    pub(super) fn release(&mut self, id: Incarnation, cause: Cause, reason: &str, farewell: Dismissal) {
        self.unseat(id, Departure { cause, reason: reason.into(), farewell: Some(farewell) });
        self.dead.insert(id);
    }

    /// Marks a member for removal. False if it is not one, or is already marked.
    pub(super) fn unseat(&mut self, id: Incarnation, departure: Departure) -> bool {
        if !self.seated.contains(&id) || self.leaving.contains_key(&id) {
            return false;
        }
        self.leaving.insert(id, departure);
        self.awaited.remove(&id);
        self.excuse_from_doubts(id);
        self.dirty = true;
        true
    }

    pub(super) fn drain(&mut self, id: Incarnation) {
        if let Some(worker) = self.workers.get_mut(&id) {
            worker.draining = true;
        }
        self.place(id);
        self.dirty = true;
    }

    pub(super) fn finish(&mut self, id: Incarnation) {
        if self.is_active(id) {
            self.complete |= !self.joiners.contains(&id) && (self.last_commit.is_some() || !self.must_restore);
            self.release(id, Cause::Finish, "finished", Dismissal::Finished);
        }
    }

    /// Stores a run's first view, once enough workers are present. After a loss, that fences the run before.
    pub(super) fn found(&mut self, now: Time) {
        if !matches!(self.record.fate, Fate::Unformed | Fate::Lost(_)) || self.workers.len() < self.needed_to_start() {
            return;
        }
        self.first_step = self.next_step();
        (self.last_commit, self.history_known, self.must_restore) = (None, true, self.record.fate != Fate::Unformed);
        (self.position, self.casualties, self.audits, self.newcomers) = Default::default();
        self.handover.may_wait(false, now);
        // One that has ended before it could join would still have been rank 0.
        let first = self.names.keys().next().into_iter().chain(self.excused.first()).min();
        self.source = Source::named(first.map_or("", String::as_str));
        self.names.values().next().copied().into_iter().for_each(|id| self.note_first_state(id));
        let by_name = self.names.values().map(|id| self.workers[id].profile.clone());
        let founders = by_name.take(self.policy.max as usize).collect();
        self.store(Fate::Running, founders, now);
    }

    pub(super) fn needed_to_start(&self) -> usize {
        let start = if self.record.fate == Fate::Unformed { self.policy.start } else { 0 };
        start.saturating_sub(self.excused.len() as u32).max(self.policy.min) as usize
    }

    /// Stores the view without those who are leaving, unless that would leave no holder.
    pub(super) fn shrink(&mut self, now: Time) {
        if self.seated.iter().any(|id| !self.leaving.contains_key(id) && !self.joiners.contains(id)) {
            self.store(self.living_fate(), Vec::new(), now);
        } else {
            self.await_holders(now);
        }
    }

    pub(super) fn living_fate(&self) -> Fate {
        if self.complete { Fate::Complete } else { Fate::Running }
    }

    /// Starts the write of the next view: without those who are leaving, and with `added`.
    pub(super) fn store(&mut self, fate: Fate, added: Vec<Arc<Profile>>, now: Time) {
        let id = ViewId(self.record.view.id.0 + 1);
        let change = ViewChange { id, removed: self.leaving.keys().copied().collect(), added };
        let newcomers = change.added.iter().map(|profile| profile.id.incarnation);
        self.seated.extend(newcomers.clone());
        let (mut run, mut after_loss) = (self.record.run, self.record.after_loss.clone());
        if let Fate::Lost(reason) = &self.record.fate {
            after_loss = Some(reason.clone());
        }
        if self.record.view.members.is_empty() {
            run = RunId(newcomers.fold(self.term.0 ^ id.0.rotate_right(24), |run, founder| run ^ founder.0));
        } else {
            self.joiners.extend(newcomers);
        }
        let record = Record {
            run,
            policy: self.policy,
            suspended: std::mem::take(&mut self.suspending) && matches!(fate, Fate::Lost(_)),
            fate,
            view: Arc::new(self.record.view.apply(&change)),
            joiners: self.joiners.difference(&change.removed).copied().collect(),
            steps: self.next_step().max(self.record.steps),
            after_loss,
        };
        self.actions.push_back(Action::Store(record.clone()));
        self.write = Some(Write { record, change: Arc::new(change), since: now, left_behind: false });
    }

    /// The write that [`Action::Store`] asked for is durable. Only now does anyone hear of it.
    pub fn handle_stored(&mut self) {
        let Some(Write { record, change, left_behind, .. }) = self.write.take() else { return };
        self.note_view(&record, &change);
        self.record = record;
        self.dirty = true;
        self.link_faults = Default::default();
        if left_behind {
            change.added.iter().for_each(|profile| self.undo_admission(profile.id.incarnation));
        } else if !change.added.is_empty() {
            self.join_patience = super::slow_store::PATIENCE;
            self.last_commit.into_iter().for_each(|commit| self.newcomers.admit(change.id, commit.step));
        }

        for id in &change.removed {
            self.seated.remove(id);
            self.joiners.remove(id);
            self.dead.remove(id);
            if let Some(Departure { farewell: Some(farewell), .. }) = self.leaving.remove(id) {
                self.dismiss(*id, farewell);
            }
        }
        match self.phase {
            _ if self.seated.is_empty() => self.phase = Phase::Empty,
            Phase::Recovered { last_commit, begun } => {
                (self.last_commit, self.history_known) = (last_commit, true);
                self.seat(self.seated.clone(), begun);
                self.close_gate();
            }
            _ => {
                self.tell_members(&ToWorker::View(change.clone()));
                self.seat(change.added.iter().map(|profile| profile.id.incarnation).collect(), None);
                if !change.added.is_empty() && !left_behind {
                    self.close_gate();
                }
            }
        }
        for id in self.workers.keys().copied().collect::<Vec<_>>() {
            self.place(id);
        }
    }

    fn seat(&mut self, members: BTreeSet<Incarnation>, begun: Option<Attempt>) {
        let Record { run, view, after_loss, .. } = self.record.clone();
        let (last_commit, after_loss) = (self.last_commit, after_loss.is_some());
        let was_candidate = |id: &&Incarnation| self.workers.get(id).is_some_and(|one| one.role == Role::Candidate);
        let ahead = Arc::new(
            members.iter().filter(|_| last_commit.is_none()).filter(was_candidate).copied().collect::<Vec<_>>(),
        );
        for member in view.members.iter().filter(|member| members.contains(&member.incarnation())) {
            let id = member.incarnation();
            if let Some(worker) = self.workers.get_mut(&id).filter(|_| !self.leaving.contains_key(&id)) {
                (worker.role, worker.since) = (Role::Member, member.since);
                if last_commit.is_none() {
                    (worker.entry, worker.sent_to) = (None, None);
                }
                worker.shapes.start_over();
                let (view, ahead) = (view.clone(), ahead.clone());
                self.tell(id, ToWorker::Seated { run, view, ahead, last_commit, begun, after_loss });
            }
        }
    }

    fn note_view(&mut self, record: &Record, change: &ViewChange) {
        let gone = self.record.view.members.iter().filter(|member| change.removed.contains(&member.incarnation()));
        let gone: Vec<_> = gone.map(|member| (member.name(), &self.leaving[&member.incarnation()])).collect();
        let otherwise = match self.phase {
            Phase::Empty => Cause::Start,
            Phase::Recovered { .. } => Cause::Recovery,
            _ if change.added.is_empty() => Cause::Finish,
            _ => Cause::Join,
        };
        let cause = gone.iter().map(|(_, departure)| departure.cause).max().unwrap_or(otherwise);
        let left = gone.iter().map(|(name, departure)| format!("{name} {}", departure.reason));
        let joined = change.added.iter().map(|profile| format!("{} joined", profile.id.name));
        let events = Some(list(left.chain(joined))).filter(|events| !events.is_empty());
        let (members, plural) = (record.view.members.len(), if record.view.members.len() == 1 { "" } else { "s" });
        let unchanged = if cause == Cause::Recovery {
            "recovered, with every member"
        } else {
            "the job goes on after a member's exit"
        };
        let text =
            format!("view {} has {members} member{plural}: {}", change.id, events.as_deref().unwrap_or(unchanged));
        let lost = gone.iter().filter(|(_, departure)| departure.cause >= Cause::Recovery);
        self.note(Note::View { cause, lost: lost.map(|(name, _)| name.to_string()).collect(), text });
        match &record.fate {
            Fate::Lost(_) if record.suspended => {}
            Fate::Lost(_) => self.note(Note::Ended(
                "every holder is gone, so the job has lost its state. Workers that have a checkpoint can resume it"
                    .into(),
            )),
            Fate::Failed(reason) => self.note(Note::Ended(format!("the job has failed: {reason}"))),
            _ => {}
        }
    }
}
