//! One job's core. It owns the parts, hands each event to those that it concerns, and has them decide in order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{
    Attempt, Ballot, CallId, Census, Chore, Holding, Incarnation, Plan, Position, Profile, Report, Step, Term,
    Timeouts, ToCoordinator, ToWorker, Transfer, ViewChange,
};

use super::actions::{Action, Actions, LinkId};
use super::admission;
use super::custody::{Custody, transfer_for};
use super::gate::Gate;
use super::health::{FailedLink, Health};
use super::listing::list;
use super::loss_batch::LossBatch;
use super::notes::{Cause, Note};
use super::opening::{Next, Opening};
use super::preparation;
use super::recovery::{Finding, Recovery, Settled};
use super::roster::{Change, Roster, Worker};
use super::rounds::{Outcome, Rounds, Work};
use super::shapes::Shapes;
use super::status::Snapshot;
use super::time::Time;
use super::timers::{SCAN_INTERVAL, Timer, first_after};
use super::views::{Stored, Views};
use crate::record::{Fate, Record};
use crate::status::{JobState, JobStatus};

/// A check of the invariants looks at every worker, so even a debug build leaves it out for a job with more.
const MOST_CHECKED: usize = 256;

/// The state of one job under one leader.
#[derive(Debug)]
pub struct JobCore {
    name: String,
    timeouts: Timeouts,

    roster: Roster,
    rounds: Rounds,
    custody: Custody,
    health: Health,
    gate: Gate,
    views: Views,
    recovery: Recovery,
    loss_batch: LossBatch,
    shapes: Shapes,

    actions: Actions,
    /// Whether something has happened that may allow a decision.
    must_decide: bool,
    last_tick: Time,
    next_review: Time,
    /// Why the job was not moving at the last review.
    waiting: Option<Arc<str>>,
    checks_invariants: bool,
}

// What the driver calls.
impl JobCore {
    /// The job `name` as a leader in `term` finds it in the store. A new job has the default record.
    pub fn new(name: &str, term: Term, timeouts: Timeouts, record: Record, now: Time) -> JobCore {
        let roster = Roster::new(record.policy, record.view.clone());
        let follows_loss = record.after_loss.is_some();
        let first_step = if follows_loss || roster.seats() == 0 { record.steps } else { Step(0) };
        JobCore {
            name: name.into(),
            timeouts,
            rounds: Rounds::new(term, first_step, record.fate == Fate::Unformed),
            custody: Custody::new(&record.view, record.joiners.clone(), follows_loss, timeouts),
            health: Health::new(timeouts),
            gate: Gate::default(),
            views: Views::new(term, record, timeouts.step),
            recovery: Recovery::new(timeouts, &roster, now),
            roster,
            loss_batch: LossBatch::default(),
            shapes: Shapes::default(),
            actions: Actions::default(),
            must_decide: false,
            last_tick: now,
            next_review: now + SCAN_INTERVAL,
            waiting: None,
            checks_invariants: cfg!(debug_assertions),
        }
    }

    /// Has a last holder that is draining work on for up to `patience`, in case a worker comes to take the state.
    pub fn with_handover(mut self, patience: Duration) -> JobCore {
        self.custody.set_handover_patience(patience);
        self
    }

    /// Has the invariants checked around every decision in a release build too.
    pub fn with_invariant_checks(self) -> JobCore {
        JobCore { checks_invariants: true, ..self }
    }

    /// A message from a worker that this leader has welcomed.
    pub fn handle_message(&mut self, link: LinkId, message: ToCoordinator, now: Time) {
        let may_decide = match (self.roster.by_link(link), message) {
            (Some(id), message) => self.receive(id, message, now),
            (None, ToCoordinator::Report(report)) => self.arrive(link, &report, now),
            (None, _) => false,
        };
        self.finish_event(may_decide);
    }

    /// The worker's end of `link` has closed.
    pub fn handle_close(&mut self, link: LinkId) {
        if let Some(id) = self.roster.by_link(link) {
            self.lose(id, Cause::Death, "closed its connection");
        }
    }

    /// A supervisor has seen this worker die.
    pub fn handle_death(&mut self, worker: Incarnation) {
        self.lose_for_good(worker, "died");
        self.finish_event(self.roster.is_seated(worker));
    }

    /// An operator wants this worker or replica to leave. It is told too, so that a later leader learns of it.
    pub fn handle_drain(&mut self, name: &str) {
        let in_replica = || self.roster.connected().find(|one| one.profile().replica_name() == name).map(Worker::id);
        if let Some(id) = self.roster.by_name(name).or_else(in_replica) {
            self.roster.tell(id, ToWorker::Drain, &mut self.actions);
            self.drain(id);
            self.finish_event(true);
        }
    }

    /// A launcher knows that one of the workers that it started has ended for good.
    pub fn handle_excuse(&mut self, worker: String) {
        self.roster.stop_expecting(worker);
        self.finish_event(true);
    }

    /// Whether the store answers. While it does not, nobody is admitted or drained.
    pub fn handle_store_reachable(&mut self, reachable: bool) {
        self.views.set_store_reachable(reachable);
        self.finish_event(true);
    }

    /// The write that [`Action::Store`] asked for is durable. Only now does anyone hear of it.
    pub fn handle_stored(&mut self) {
        let settled = if self.views.is_writing() { self.recovery.finish() } else { None };
        let stored = self.views.finish_write(settled.is_some(), &mut self.roster, &mut self.custody, &mut self.actions);
        if let Some(stored) = stored {
            self.announce_view(stored, settled);
            self.finish_event(true);
        }
    }

    /// When [`JobCore::handle_tick`] must next be called. Any other call may bring it forward.
    pub fn next_timeout(&self) -> Time {
        Timer::ALL
            .into_iter()
            .filter_map(|timer| self.deadline(timer, self.last_tick))
            .fold(self.next_review, Time::min)
    }

    /// Fires the timers that are due. It may be called at any time.
    pub fn handle_tick(&mut self, now: Time) {
        let last_tick = std::mem::replace(&mut self.last_tick, now);
        let gap = now.saturating_sub(last_tick);
        if gap > self.timeouts.silence / 4 {
            self.health.discount_pause(gap, now);
            self.recovery.discount_pause(gap, now);
        }
        for timer in Timer::ALL {
            if self.deadline(timer, last_tick).is_some_and(|deadline| deadline <= now) {
                let may_decide = self.fire(timer, now);
                self.finish_event(may_decide);
            }
        }
    }

    /// The next thing to do. Decisions are made here, so events that were handled together are answered together.
    pub fn poll_action(&mut self, now: Time) -> Option<Action> {
        while self.actions.is_empty() && std::mem::take(&mut self.must_decide) {
            self.check_invariants();
            let may_decide = self.decide(now);
            self.finish_event(may_decide);
            self.check_invariants();
        }
        self.actions.pop()
    }

    /// Whether `worker` is in the stored view, or in the one that is being stored.
    pub fn is_seated(&self, worker: Incarnation) -> bool {
        self.roster.is_seated(worker)
    }

    /// Whether no worker is connected, and none that is about to report is expected, so that the job may be forgotten.
    pub fn is_deserted(&self) -> bool {
        self.roster.connections() == 0 && !self.views.is_writing() && !self.recovery.has_just_begun(self.last_tick)
    }

    /// Whether the job is deserted and there is nothing to remember about it either.
    pub fn is_vacant(&self) -> bool {
        self.is_deserted() && self.views.record().fate == Fate::Unformed && self.roster.ended().is_empty()
    }

    /// Whether the job is deserted and has ended.
    pub fn is_over(&self) -> bool {
        self.is_deserted() && self.roster.seats() == 0 && self.views.record().fate != Fate::Unformed
    }

    /// Whether nothing may go out before a write has landed.
    pub fn waits_for_store(&self) -> bool {
        self.views.waits_for_store(&self.roster)
    }

    /// Whether the job had a reason for not moving at the last tick.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Whether any worker has a directory for checkpoints.
    pub fn is_durable(&self) -> bool {
        self.custody.is_durable()
    }

    /// How many workers the job was to begin with.
    pub fn start_workers(&self) -> u32 {
        self.roster.policy().start
    }

    pub fn state(&self) -> JobState {
        self.snapshot(self.last_tick).state()
    }

    /// What the core knows. Rates, events and the summary are the history's to add.
    pub fn status(&self, now: Time) -> JobStatus {
        self.snapshot(now).status(&self.name)
    }

    /// Who holds up a running job, long before that is a reason to log or to drop anyone.
    pub fn holdup(&self, now: Time) -> Option<String> {
        self.snapshot(now).holdup()
    }
}

// Events. A handler that returns a `bool` says whether a decision may have become possible. A decision can take work
// that grows with the job, so that is true of the last vote or request, and not of each.
impl JobCore {
    fn receive(&mut self, id: Incarnation, message: ToCoordinator, now: Time) -> bool {
        self.health.hear(id, now);
        match message {
            ToCoordinator::Vote { attempt, ballot } => return self.vote(id, attempt, &ballot),
            ToCoordinator::Enter { entry, since, saved, trail, first_state, prepares } => {
                if self.roster.get(id).is_some_and(|worker| worker.may_enter(since, self.rounds.has_committed())) {
                    self.roster.recall_spare(id);
                    self.gate.enter(id, entry, trail, prepares);
                    self.custody.enter(id, saved, first_state, &self.roster);
                    self.rounds.entered(id);
                    return self.rounds.have_all_entered();
                }
            }
            ToCoordinator::UnresolvedCall { call, members, holding } => {
                return self.report_call(id, call, members, &holding);
            }
            ToCoordinator::Probed(failures) => return self.health.add_probe_result(id, failures),
            ToCoordinator::Drain => {
                self.drain(id);
                return true;
            }
            ToCoordinator::Finish => self.finish(id),
            ToCoordinator::Leave => self.lose_for_good(id, "left without finishing"),
            ToCoordinator::Heartbeat => {
                let (waiting, cut_off) = (self.waiting.clone(), !self.views.is_store_reachable());
                let stalled = self.views.stalled_view(&self.roster, now).is_some();
                self.roster.tell(id, ToWorker::Heartbeat { waiting, cut_off, stalled }, &mut self.actions);
            }
            ToCoordinator::Blocked(wait) => self.health.set_wait(id, wait, now),
            ToCoordinator::Busy(work) => self.health.set_busy(id, work, now),
            ToCoordinator::Taking(batch) => self.health.set_batch(id, batch, &self.roster),
            ToCoordinator::Offer(attempt, keeping) if self.is_voting(id, attempt) => self.custody.offer(id, keeping),
            ToCoordinator::PieceDigests(attempt, digests) if self.is_voting(id, attempt) => {
                self.custody.add_piece_digests(id, digests);
            }
            ToCoordinator::Recorded(attempt, means) if self.is_voting(id, attempt) => {
                let means = means.into_iter().map(|(name, bits)| (name, f64::from_bits(bits)));
                self.actions.note(Note::Recorded(attempt, means.collect()));
            }
            ToCoordinator::Offer(..) | ToCoordinator::PieceDigests(..) | ToCoordinator::Recorded(..) => {}
            ToCoordinator::Part(part) => self.custody.note_part(id, part),
            ToCoordinator::Itemized(own) => {
                self.custody.add_tensor_digests(id, own, &mut self.actions);
                self.answer_unseated(id);
            }
            ToCoordinator::News { groups, checkpoint_age, trouble } => {
                self.roster.set_groups(id, groups);
                self.custody.set_trouble(id, trouble, &self.roster, &mut self.actions);
                checkpoint_age.into_iter().for_each(|age| self.actions.note(Note::Checkpoint { age }));
            }
            ToCoordinator::Declare(declarations) => {
                if !self.shapes.declare(id, declarations) {
                    self.lose(id, Cause::Refusal, "declared a tensor that is over the limits");
                }
            }
            ToCoordinator::Hello(_) | ToCoordinator::Report(_) => self.lose(id, Cause::Refusal, "broke the protocol"),
        }
        false
    }

    /// Tells the parts of the roster's transitions, any of which may allow a decision.
    fn finish_event(&mut self, may_decide: bool) {
        self.must_decide |= may_decide;
        while let Some((id, change)) = self.roster.next_change() {
            self.must_decide = true;
            match change {
                Change::BeganLeaving => self.rounds.stop_waiting_for(id),
                Change::BecameCandidate => {
                    self.gate.start_over(id);
                    self.health.end_membership(id);
                    self.custody.end_membership(id);
                }
                Change::Disconnected => {
                    self.gate.forget(id);
                    self.health.forget(id);
                    self.custody.forget(id);
                    self.shapes.forget(id);
                }
            }
        }
    }

    fn arrive(&mut self, link: LinkId, report: &Report, now: Time) -> bool {
        if let Some(refusal) = self.roster.refusal(&self.name, report) {
            self.actions.push(Action::Send(link, ToWorker::Dismiss(refusal)));
            self.actions.push(Action::Close(link));
            return false;
        }
        let id = report.profile.id.incarnation;
        // Messages on its old link may be lost, so a member cannot simply carry on.
        self.lose(id, Cause::Death, "lost its connection");
        let is_first = self.is_deserted() && self.views.may_begin_run();
        self.roster.consider_policy(report, is_first, &mut self.actions);
        self.roster.connect(link, report);
        self.custody.connect(report, &self.roster);
        self.health.hear(id, now);
        self.gate.connect(id);
        self.recovery.stop_waiting_for(id);
        let is_draining = |&other: &Incarnation| self.roster.get(other).is_some_and(Worker::is_draining);
        let draining = self.roster.replica_of(id).find(is_draining);
        draining.into_iter().for_each(|draining| self.drain(draining));
        self.answer_unseated(id);
        true
    }

    fn answer_unseated(&mut self, id: Incarnation) {
        admission::answer(id, &self.name, self.views.record(), &mut self.roster, &self.custody, &mut self.actions);
    }

    /// Disconnects a worker that may yet come back. A member is removed, unless a recovery is to decide on that.
    fn lose(&mut self, id: Incarnation, cause: Cause, reason: &str) {
        if cause == Cause::Death {
            self.health.count_death(id, &self.roster);
        }
        self.roster.disconnect(id, &mut self.actions);
        if !self.recovery.is_asking() || self.views.is_writing() {
            self.roster.lose(id, cause, reason);
        }
        self.finish_event(false);
    }

    fn lose_for_good(&mut self, id: Incarnation, reason: &str) {
        self.lose(id, Cause::Death, reason);
        self.roster.write_off(id);
        self.roster.replica_of(id).for_each(|other| self.recovery.stop_waiting_for(other));
    }

    fn drain(&mut self, id: Incarnation) {
        self.roster.drain(id, &mut self.actions).into_iter().for_each(|id| self.answer_unseated(id));
    }

    fn finish(&mut self, id: Incarnation) {
        if self.roster.is_active(id) {
            self.roster.release_finished(id);
            let is_last = !self.roster.replica_of(id).any(|other| self.roster.is_active(other));
            if is_last && self.custody.has_job_state(id, self.rounds.has_committed()) {
                self.views.set_complete(true);
            }
        }
    }

    fn is_voting(&self, id: Incarnation, attempt: Attempt) -> bool {
        self.roster.is_active(id) && self.rounds.is_latest(attempt)
    }

    fn vote(&mut self, id: Incarnation, attempt: Attempt, ballot: &Ballot) -> bool {
        if !self.is_voting(id, attempt) {
            return false;
        }
        if let Ballot::LinkFailed { peer, error } = ballot {
            let link = FailedLink { call: None, try_number: attempt.number, reporter: id, peer: *peer, error };
            self.health.report_link(link, &self.roster);
        }
        if let (true, Ballot::Yes { effort, .. }) = (self.rounds.count(id, ballot), ballot) {
            self.health.count_yes(id, effort);
            self.custody.count_yes(id, effort);
        }
        self.rounds.outcome().is_some()
    }

    fn report_call(&mut self, id: Incarnation, call: CallId, members: Vec<Incarnation>, holding: &Holding) -> bool {
        if !self.roster.is_active(id) {
            return false;
        }
        if self.rounds.has_too_many_calls() {
            self.lose(id, Cause::Refusal, "has too many collectives that wait for a ruling");
            return true;
        }
        if let Holding::Nothing { retry, failed_link: Some((peer, error)) } = holding {
            let link = FailedLink { call: Some(call), try_number: retry.number, reporter: id, peer: *peer, error };
            self.health.report_link(link, &self.roster);
        }
        self.rounds.report_call(id, call, members, holding, &self.roster, &mut self.actions)
    }

    /// Tells every worker what a stored view means for it. `settled` is what the recovery found, if the view ends one.
    fn announce_view(&mut self, Stored { change, admits }: Stored, settled: Option<Settled>) {
        self.health.enter_view();
        if let Some(commit) = self.rounds.last_commit().filter(|_| admits) {
            self.roster.add_newcomers(change.id, commit.step);
        }
        if self.roster.seats() == 0 {
            self.rounds.halt();
        } else if let Some(Settled { last_commit, begun }) = settled {
            self.rounds.resume(last_commit);
            self.confirm_members(&change, begun);
            self.close_gate();
        } else {
            self.roster.tell_active(&ToWorker::View(change.clone()), &mut self.actions);
            if admits {
                self.confirm_members(&change, None);
                self.close_gate();
            }
        }
        let unseated = self.roster.connected().filter(|worker| !worker.is_seated());
        unseated.map(Worker::id).collect::<Vec<_>>().into_iter().for_each(|id| self.answer_unseated(id));
    }

    /// Tells the members of the stored view that do not know it yet (rule 6).
    fn confirm_members(&mut self, change: &ViewChange, begun: Option<Attempt>) {
        let (record, last_commit) = (self.views.record(), self.rounds.last_commit());
        let founders = change.added.iter().map(|profile| profile.id.incarnation).filter(|_| last_commit.is_none());
        let ahead: BTreeSet<_> = founders.filter(|&id| self.roster.is_candidate(id)).collect();
        let (run, view, after_loss) = (record.run, record.view.clone(), record.after_loss.is_some());
        let ahead = Arc::new(Vec::from_iter(ahead));
        let seated = ToWorker::Seated { run, view, ahead, last_commit, begun, after_loss };
        for id in self.roster.confirm_members() {
            if last_commit.is_none() {
                self.gate.start_over(id);
            }
            self.shapes.add_member(id);
            self.roster.tell(id, seated.clone(), &mut self.actions);
        }
    }
}

// Timers.
impl JobCore {
    /// When `timer` fires. Those that only call for a decision do so once, at the first tick that passes them.
    fn deadline(&self, timer: Timer, last_tick: Time) -> Option<Time> {
        match timer {
            Timer::Silence => self.health.silence_deadline(),
            Timer::StepTimeout => self.health.step_deadline(),
            Timer::SlowWrite => self.views.slow_write_deadline(&self.roster),
            // The search waits for the next review, so that it sees the reports that were sent together.
            Timer::CycleSearch => self.health.has_new_waits().then_some(self.next_review),
            Timer::LossBatch => self.loss_batch.deadline(),
            Timer::Recovery => first_after(last_tick, self.recovery.deadlines()?),
            Timer::Review => Some(self.next_review),
            _ if !self.rounds.have_all_entered() => None,
            Timer::Backoff => first_after(last_tick, self.health.backoff_deadlines()),
            Timer::Healing => first_after(last_tick, self.custody.healing().map(|(_, until)| until)),
            Timer::FoundingSource => first_after(last_tick, self.custody.awaited_source().map(|(_, until)| until)),
            Timer::Handover => first_after(last_tick, self.custody.handover_deadlines()),
        }
    }

    /// Says whether a decision may have become possible.
    fn fire(&mut self, timer: Timer, now: Time) -> bool {
        let Timeouts { silence, step } = self.timeouts;
        match timer {
            Timer::Silence => {
                for id in self.health.scan_silence(now) {
                    self.lose(id, Cause::Timeout, &format!("was silent for {silence:?}"));
                }
                false
            }
            Timer::StepTimeout => {
                let late = self.health.scan_waits(&self.roster, &self.custody, now);
                // Nobody is late while the job waits for the store.
                for id in if self.waits_for_store() { Vec::new() } else { late } {
                    self.health.count_death(id, &self.roster);
                    self.lose(id, Cause::Timeout, &format!("kept the others waiting for {step:?}"));
                }
                false
            }
            Timer::SlowWrite => {
                self.views.leave_write_behind(&mut self.roster, &mut self.custody);
                true
            }
            Timer::CycleSearch => {
                let is_current = |scope| self.rounds.is_current(scope);
                let Some(deadlock) = self.health.break_cycle(is_current, &mut self.roster, &mut self.actions) else {
                    return false;
                };
                deadlock.calls.into_iter().for_each(|call| self.rounds.forget_call(call));
                if deadlock.needs_verdict {
                    self.rounds.veto();
                }
                true
            }
            Timer::Review => {
                let waiting = self.snapshot(now).why_waiting().map(Arc::from);
                if let Some(reason) = waiting.as_ref().filter(|_| waiting != self.waiting) {
                    self.actions.note(Note::Waiting(Arc::clone(reason)));
                }
                (self.waiting, self.next_review) = (waiting, now + SCAN_INTERVAL);
                false
            }
            Timer::LossBatch
            | Timer::Recovery
            | Timer::Backoff
            | Timer::Healing
            | Timer::FoundingSource
            | Timer::Handover => true,
        }
    }
}

// Decisions.
impl JobCore {
    /// Makes the first decision that is possible, and says whether another may follow at once.
    fn decide(&mut self, now: Time) -> bool {
        self.roster.announce_losses(&mut self.actions);
        if self.waits_for_store() {
            return false;
        }
        if self.recovery.is_asking() {
            let is_complete = self.views.is_complete();
            match self.recovery.decide(&mut self.roster, &self.rounds, &mut self.custody, is_complete, now) {
                Finding::Undecided => {}
                Finding::Recovered => self.store(self.views.fate_with_members(), Vec::new(), now),
                Finding::StateLost(None) => self.store_empty_view(now),
                Finding::StateLost(Some((holders, census))) => self.store_loss_of_pieces(&holders, census, now),
            }
        } else if self.rounds.is_idle() {
            self.begin_run(now);
        } else if self.roster.has_leavers() {
            return !self.loss_batch.waits_for_more(&self.roster, now) && self.remove_leavers(now);
        } else if let Some(call) = self.rounds.answered_call() {
            let may_rule = self.opening().resolve_link_faults() && !self.roster.has_leavers();
            if may_rule {
                self.rounds.rule(call, &self.roster, &mut self.actions);
            }
            return may_rule;
        } else if self.views.record().fate != self.views.fate_with_members() && !self.views.is_writing() {
            self.store(self.views.fate_with_members(), Vec::new(), now);
        } else if self.rounds.have_all_entered() {
            self.open_gate(now);
        } else if let Some(outcome) = self.rounds.outcome() {
            self.give_verdict(outcome, now);
            return self.rounds.is_at_gate();
        }
        false
    }

    fn store(&mut self, fate: Fate, admitted: Vec<Arc<Profile>>, now: Time) {
        let next_step = self.rounds.next_step();
        let record = self.views.start_write(fate, admitted, next_step, &mut self.roster, &mut self.custody, now);
        self.actions.push(Action::Store(record));
    }

    /// Stores a run's first view, once enough workers are present. After a loss, that fences the run before.
    fn begin_run(&mut self, now: Time) {
        let is_first_run = self.views.record().fate == Fate::Unformed;
        let needed = self.roster.needed_to_start(is_first_run);
        let are_there = || self.roster.connections() >= needed && self.roster.in_whole_replicas().count() >= needed;
        if self.views.may_begin_run() && are_there() {
            self.rounds.begin_run();
            self.custody.begin_run(!is_first_run, &self.roster);
            self.health.begin_run();
            let founders = self.roster.begin_run();
            self.store(Fate::Running, founders, now);
        }
    }

    /// Stores the view without those who are leaving, if the state is safe without them. True if a recovery has begun
    /// instead.
    fn remove_leavers(&mut self, now: Time) -> bool {
        if self.opening().is_safe_without_leavers() {
            self.store(self.views.fate_with_members(), Vec::new(), now);
        } else if self.views.is_ending() || self.rounds.has_certainly_not_committed() {
            self.store_empty_view(now);
        } else {
            self.rounds.halt();
            // A recovery goes by what members report as they connect, so the holders that are left connect again.
            // So does the rest of a replica whose lost worker may come back.
            let is_with_lost = |one: &&Worker| one.profile().replica_size() > 1 && !one.is_written_off();
            let holders = self.custody.holders(&self.roster).chain(self.roster.members().filter(is_with_lost));
            let holders: Vec<_> = holders.map(Worker::id).collect();
            holders.into_iter().for_each(|id| self.roster.disconnect(id, &mut self.actions));
            self.recovery.begin(&self.roster, now);
        }
        self.recovery.is_asking()
    }

    fn store_empty_view(&mut self, now: Time) {
        self.roster.keep_only(&BTreeSet::new());
        let fate = self.views.take_fate_without_members(self.rounds.has_certainly_not_committed(), &self.roster);
        self.store(fate, Vec::new(), now);
    }

    /// Ends the run, because `holders` are all that is left, and lack pieces.
    fn store_loss_of_pieces(
        &mut self,
        holders: &BTreeSet<Incarnation>,
        Census { lost, pieces, .. }: Census,
        now: Time,
    ) {
        self.roster.keep_only(holders);
        let departures = list(self.roster.members().filter_map(Worker::describe_departure));
        let mut reason =
            format!("{departures}, and {lost} of the {pieces} pieces of sharded state have no other keeper");
        if let Some((batch, victims)) = self.health.suspect_batch() {
            reason +=
                &format!(" ({victims} died, one after another, with {} of {})", Chore(batch), self.rounds.position());
        }
        let fate = match self.custody.note_lost_pieces(self.rounds.position(), &self.roster) {
            Some(relapse) => Fate::Failed(format!("{reason}; {relapse}")),
            None => Fate::Lost(reason),
        };
        holders.iter().for_each(|&id| self.roster.expel(id, Cause::Finish, "cannot go on without the lost pieces"));
        self.store(fate, Vec::new(), now);
    }

    fn give_verdict(&mut self, outcome: Outcome, now: Time) {
        let (attempt, committed) = match outcome {
            Outcome::Unanimous { attempt, next, work }
                if self.custody.passes_audit(
                    (attempt.step, self.rounds.position()),
                    &mut self.roster,
                    &mut self.actions,
                    now,
                ) && self.custody.has_all_pieces_after_commit(&self.roster) =>
            {
                self.commit(attempt, next, work, now);
                (attempt, true)
            }
            Outcome::Unanimous { attempt, .. } | Outcome::Vetoed(attempt) => {
                self.actions.note(Note::Aborted(attempt));
                (attempt, false)
            }
        };
        if committed && !self.opening().is_needed() {
            self.push_plans(None, BTreeMap::new(), |plan| ToWorker::Verdict { attempt, committed, next: Some(plan) });
        } else {
            self.roster.tell_active(&ToWorker::Verdict { attempt, committed, next: None }, &mut self.actions);
            self.close_gate();
        }
    }

    fn commit(&mut self, attempt: Attempt, next: Position, work: Work, now: Time) {
        self.rounds.commit(attempt, next, work, &mut self.actions);
        self.health.commit(work.batches / self.roster.replica_size() as u64, &self.roster, &mut self.actions, now);
        self.custody.promote(&self.roster, |_| true);
        // A commit shows that the job is not complete, even if a member has finished.
        self.views.set_complete(false);
    }

    /// Opens the next attempt, and sends each member its plan in the message that `wrap` makes of it. `founding` is how
    /// the founders get their state, if this is the run's first step. `loans` are the candidates of each holder.
    fn push_plans(
        &mut self,
        founding: Option<Transfer>,
        mut loans: BTreeMap<Incarnation, Vec<Arc<Profile>>>,
        wrap: impl Fn(Plan) -> ToWorker,
    ) {
        let JobCore { roster, rounds, custody, health, gate, shapes, actions, .. } = self;
        let members = roster.active_ids();
        let mut plan = rounds.open_attempt(&members, matches!(founding, Some(Transfer::Restore(_))));
        roster.begin_step(plan.attempt.step);
        (plan.view, plan.newcomers_since) = (roster.view().id, roster.newcomers_since());
        let fetchers = custody.plan(&mut plan, &members, founding, roster, self.last_tick);
        let shares = health.plan(&mut plan, &members, &fetchers, roster, custody);
        let rows = shapes.take_rows(&members, roster, actions);
        gate.clear_members(roster);
        for (id, (share, even_share)) in members.into_iter().zip(shares) {
            let transfer = transfer_for(id, &plan.transfer, roster);
            let lends_to = loans.remove(&id).unwrap_or_default();
            let own = Plan { share, even_share, transfer, lends_to, shapes: rows.for_member(id), ..plan.clone() };
            roster.tell(id, wrap(own), actions);
        }
        actions.note(Note::Planned);
    }
}

// The gate.
impl JobCore {
    fn opening(&mut self) -> Opening<'_> {
        let JobCore { name, roster, rounds, custody, health, gate, views, actions, .. } = self;
        Opening { name, last_tick: self.last_tick, roster, rounds, custody, health, gate, views, actions }
    }

    fn close_gate(&mut self) {
        let awaited = self.roster.active().map(Worker::id).filter(|&id| !self.gate.has_entered(id));
        self.rounds.stop_at_gate(awaited.collect());
    }

    fn open_gate(&mut self, now: Time) {
        match self.opening().decide(now) {
            Next::Wait => {}
            Next::Admit(joiners) => self.store(self.views.fate_with_members(), joiners, now),
            Next::Step(None) => {
                let JobCore { rounds, gate, roster, custody, actions, .. } = self;
                let loans = preparation::begin(rounds.position(), gate, roster, custody, actions);
                self.push_plans(None, loans, ToWorker::Plan);
            }
            Next::Step(founding) => self.push_plans(founding, BTreeMap::new(), ToWorker::Plan),
        }
    }
}

// Reading the parts.
impl JobCore {
    fn snapshot(&self, now: Time) -> Snapshot<'_> {
        let JobCore { roster, rounds, custody, health, gate, views, recovery, shapes, .. } = self;
        Snapshot { now, timeouts: self.timeouts, roster, rounds, custody, health, gate, views, recovery, shapes }
    }

    fn check_invariants(&self) {
        let JobCore { roster, rounds, recovery, views, .. } = self;
        if !self.checks_invariants || roster.seats().max(roster.connections()) > MOST_CHECKED {
            return;
        }
        roster.check();
        rounds.check(roster);
        self.custody.check(roster);
        self.health.check(roster);
        self.gate.check(roster, rounds);
        views.check(roster);
        let has_steps = !roster.view().members.is_empty() && !recovery.is_active();
        assert_eq!(rounds.is_idle(), !has_steps, "steps go on exactly while there are members and no recovery");
        let is_accounted_for = |member: &Worker| member.is_active() || member.is_leaving();
        assert!(!has_steps || roster.members().all(is_accounted_for), "a member is neither active nor leaving");
    }
}
