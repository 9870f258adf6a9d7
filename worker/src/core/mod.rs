//! A worker's side of the protocol, as pure state machines. They are public only so that they can be simulated.
//!
//! [`Link`] finds a leader and keeps in touch with it, and hands its messages to [`Core`]. The program calls the rest of
//! `Core`, and polls it while it waits. Messages for the leader come out of [`Core::poll_transmit`].
//!
//! Each part of `Core` keeps its own records. `Core` only says what an event means for each of them.
//!
//! Invariants:
//! - A worker votes once per attempt (rule 1), and never on one that began before it answered a leader (rule 4).
//! - Every member's program runs every attempt that any member's program began, if only as an aborted one. So all
//!   members make the same calls between steps.

mod attempts;
mod calls;
mod exit;
mod gate;
mod itinerary;
mod lanes;
pub mod link;
mod membership;
mod pieces;
mod session;
mod shapes;
#[cfg(test)]
mod transcripts;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use attempts::Attempts;
use calls::Calls;
pub use calls::{LaneTeam, Narrowed, Stop};
use exit::Exit;
pub use gate::Begin;
use gate::Gate;
use itinerary::Finding;
pub use itinerary::{Itinerary, missed_save};
use lanes::Lanes;
pub use link::Link;
use membership::{Membership, Seating};
use pieces::Pieces;
use reknit_collectives::Team;
use reknit_protocol::{
    Attempt, Ballot, Bookmark, CallId, Complaint, Descriptor, Dismissal, Entry, Holding, Incarnation, Keeping, Lane,
    Member, Memory, Plan, Policy, Profile, Ruling, RunId, Scope, Seat, ShapeKey, Term, ToCoordinator, ToWorker, View,
    ViewId, WrittenPart,
};
use session::Session;
use shapes::Shapes;
use waits::Waits;
pub use waits::{MOST_GROUPS, Wait};

use crate::error::Error;

#[derive(Debug)]
pub struct Core {
    session: Session,
    membership: Membership,
    itinerary: Itinerary,
    gate: Gate,
    attempts: Attempts,
    calls: Calls,
    lanes: Lanes,
    waits: Waits,
    shapes: Shapes,
    pieces: Pieces,
    exit: Exit,
}

impl Core {
    /// `checkpoints` is as in [`reknit_protocol::Report`].
    pub fn new(own: Incarnation, policy: Policy, checkpoints: Option<bool>) -> Core {
        Core {
            session: Session::new(policy, checkpoints),
            membership: Membership::new(own),
            itinerary: Itinerary::default(),
            gate: Gate::default(),
            attempts: Attempts::default(),
            calls: Calls::new(),
            lanes: Lanes::default(),
            waits: Waits::default(),
            shapes: Shapes::default(),
            pieces: Pieces::default(),
            exit: Exit::default(),
        }
    }

    /// Adds a digest of the state that the program has as it joins.
    pub fn with_first_state(mut self, first_state: Option<u64>) -> Core {
        self.session.set_first_state(first_state);
        self
    }

    fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        self.membership.check_invariants();
        self.attempts.check_invariants();
        self.calls.check_invariants();
        self.lanes.check_invariants();
        self.waits.check_invariants(&self.calls);
        self.shapes.check_invariants();
        let attempt = self.attempts.plan().map(|plan| plan.attempt).unwrap_or_default();
        assert_eq!(self.scope().attempt, attempt, "calls are numbered in another attempt than the program is in");
        assert!(self.in_step() || self.attempts.open_yes().is_none(), "the program has left a step without a verdict");
        let is_cut_loose = !self.session.is_open() && self.attempts.are_settled();
        assert!(!self.is_orphaned() || is_cut_loose, "an orphan depends on a leader");
    }

    // What the leader says.

    /// Whether a leader in `term` is still worth answering.
    pub fn accepts(&self, term: Term) -> bool {
        self.session.accepts(term) && self.needs_leader()
    }

    pub fn needs_leader(&self) -> bool {
        self.end().is_none() && !self.is_orphaned()
    }

    /// What to tell a standby of the leader that this worker has lost, if it has had one.
    pub fn complaint(&self, gone: bool) -> Option<Complaint> {
        Some(Complaint { worker: self.own(), term: self.session.term()?, gone })
    }

    /// Answers a leader that it [`accepts`](Self::accepts). Messages from earlier links must not be handled after this.
    pub fn handle_welcome(&mut self, term: Term, profile: Arc<Profile>) {
        self.handle_disconnect();
        if self.membership.has_diverged() {
            // This leader may take it for a holder.
            return self.fail(Error::StateLost("this worker's state has diverged; start it again".into()));
        }
        self.attempts.abandon_unvoted();
        let since = self.membership.since();
        let memory = Memory {
            run: self.membership.bound_to(),
            since,
            last_commit: self.membership.last_commit(),
            open_yes: self.attempts.open_yes(),
            begun: self.attempts.begun(self.own(), since),
        };
        self.session.open(term, profile, memory, self.is_draining(), self.pieces.report(memory.open_yes));
        self.check_invariants();
    }

    pub fn handle_disconnect(&mut self) {
        self.session.close();
        self.calls.forget_polls();
    }

    pub fn handle_message(&mut self, message: ToWorker) {
        match message {
            _ if self.is_orphaned() => {}
            ToWorker::Candidate => {
                self.attempts.abandon_all();
                self.membership.become_candidate();
                self.gate.forget_seat();
                self.pieces.lose_seat();
                self.calls.rebase(None);
                self.resume();
            }
            ToWorker::Seated { run, view, last_commit, begun, after_loss, ahead } => {
                self.membership.set_follows_loss(after_loss);
                self.take_seat(run, view, last_commit, begun, &ahead);
            }
            ToWorker::View(change) => self.membership.change_view(&change),
            ToWorker::Lost(workers) => self.membership.mark_lost(|worker| workers.contains(worker)),
            ToWorker::Skip { run, to_loop, trail } => {
                self.membership.bind_to(run);
                self.gate.close_request();
                self.itinerary.look_for(Some((to_loop, trail)));
                // A founder passes those loops without the state, as a joiner does.
                self.calls.rebase(None);
            }
            ToWorker::Plan(plan) => self.take_plan(plan),
            ToWorker::Verdict { attempt, committed, next } => {
                if committed {
                    self.settle_vote(Some(attempt));
                } else {
                    self.attempts.abort(attempt);
                }
                next.into_iter().for_each(|plan| self.take_plan(plan));
            }
            ToWorker::Poll(call) => {
                self.calls.handle_poll(call).into_iter().for_each(|answer| self.session.send(answer))
            }
            ToWorker::Ruling { call, ruling } => self.calls.handle_ruling(call, ruling),
            ToWorker::Deadlock { calls, caught, text } => {
                self.calls.handle_deadlock(&calls, caught, &text);
                if caught {
                    self.waits.mark_deadlocked(text);
                }
            }
            ToWorker::Dismiss(Dismissal::Finished) => self.exit.confirm_finish(),
            // A new leader does not know that the one before has let this rank finish.
            ToWorker::Dismiss(Dismissal::ReplicaDropped(_)) if self.exit.is_finishing() => self.exit.confirm_finish(),
            ToWorker::Dismiss(Dismissal::StateLost(text)) => self.lose_job(Error::StateLost(text)),
            ToWorker::Dismiss(dismissal) => {
                if let Dismissal::Poisoned { batch, .. } = dismissal {
                    self.exit.set_poison(batch);
                }
                self.fail(dismissal.into());
            }
            ToWorker::StartWorkers(count) => self.session.set_start_workers(count),
            ToWorker::Diverged => self.membership.mark_diverged(),
            ToWorker::Drain => _ = self.exit.drain(),
            ToWorker::Save(order) => self.gate.set_task(Begin::Save(order)),
            ToWorker::Prepare(preparation) => self.gate.set_task(Begin::Prepare(preparation)),
            ToWorker::Probe(_) | ToWorker::Status(_) | ToWorker::Itemize => {}
            ToWorker::Welcome { .. } | ToWorker::Standby | ToWorker::Done(_) | ToWorker::Heartbeat { .. } => {}
        }
        self.check_invariants();
    }

    fn take_seat(
        &mut self,
        run: RunId,
        view: Arc<View>,
        last_commit: Option<Attempt>,
        begun: Option<Attempt>,
        ahead: &[Incarnation],
    ) {
        let Some(seating) = self.membership.take_seat(run, &view, last_commit.is_some()) else { return };
        if seating != Seating::Kept {
            self.pieces.lose_seat();
            // A worker whose program may be anywhere is in no group before its first plan.
            let at_start = view.members.iter().filter(|member| !ahead.contains(&member.incarnation())).cloned();
            let base = || Arc::new(View { id: view.id, members: at_start.collect() });
            self.calls.rebase((seating == Seating::First).then(base));
            if self.membership.is_founder() {
                self.gate.become_founder(self.session.has_checkpoints());
                self.itinerary.look_for(None);
            }
        }
        self.settle_vote(last_commit);
        self.membership.recount_lost(self.calls.base().map_or(&[], |base| &base.members));
        if let Some(missed) = begun.filter(|&begun| begun > self.scope().attempt) {
            self.attempts.push_missed(missed, last_commit, view);
        }
        if !self.session.is_ready() {
            self.resume();
        }
    }

    /// A leader has given this worker a role. It knows nothing of earlier requests, so those are made again.
    fn resume(&mut self) {
        self.session.set_ready();
        self.gate.close_request();
        if self.exit.is_finishing() {
            self.finish();
        }
        if let Some(busy) = self.waits.busy() {
            self.session.send(ToCoordinator::Busy(Some(busy.clone())));
        }
        self.shapes.declare_again();
        self.calls.open_requests().for_each(|request| self.session.send(request));
        // A report that was on its way when this worker lost its seat is taken back first.
        self.review_wait();
        self.waits.forget_report();
        self.review_wait();
    }

    fn take_plan(&mut self, plan: Plan) {
        self.settle_vote(plan.last_commit);
        if self.attempts.plan().is_some_and(|current| current.view != plan.view) {
            self.shapes.retain(self.membership.latest_view());
        }
        self.shapes.add_rows(&plan.shapes);
        if plan.paths_differ {
            self.itinerary.note_that_paths_differ();
        }
        self.attempts.push(plan, self.membership.latest_view().clone());
        self.gate.close_request();
    }

    fn settle_vote(&mut self, last_commit: Option<Attempt>) {
        if let Some(attempt) = self.attempts.settle_vote(last_commit) {
            self.membership.record_commit(attempt);
            self.pieces.commit(attempt);
            self.itinerary.look_for(None);
        }
    }

    /// Queues a message that is about the link, and not about this worker's part in the job.
    fn send_for_link(&mut self, message: ToCoordinator) {
        self.session.send_in_any_phase(message);
    }

    pub fn poll_transmit(&mut self) -> Option<ToCoordinator> {
        self.session.poll_transmit()
    }

    /// The answer to a probe: the workers that this one could not open a link to, and why.
    pub fn probed(&mut self, failures: Vec<(Incarnation, String)>) {
        self.session.send(ToCoordinator::Probed(failures));
    }

    /// The answer to a request for the digest of each tensor in the last audit.
    pub fn itemized(&mut self, digests: BTreeMap<String, u64>) {
        self.session.send(ToCoordinator::Itemized(digests));
    }

    // This worker's place in the job.

    pub fn own(&self) -> Incarnation {
        self.membership.own()
    }

    /// Whether a leader has ever given this worker a role.
    pub fn is_placed(&self) -> bool {
        self.membership.is_placed()
    }

    /// How many workers the job was to begin with.
    pub fn start_workers(&self) -> u32 {
        self.session.start_workers()
    }

    pub fn run(&self) -> RunId {
        self.membership.run()
    }

    /// The view that has admitted this worker, if it is a member.
    pub fn since(&self) -> Option<ViewId> {
        self.membership.since()
    }

    /// Whether this run follows one that has lost its state.
    pub fn follows_loss(&self) -> bool {
        self.membership.follows_loss()
    }

    /// Whether this worker has had a part in a commit since it took its seat.
    pub fn has_committed(&self) -> bool {
        self.membership.last_commit().is_some()
    }

    pub fn last_commit(&self) -> Option<Attempt> {
        self.membership.last_commit()
    }

    /// The latest view, if this worker is in it.
    pub fn view(&self) -> Option<&Arc<View>> {
        self.membership.since().map(|_| self.membership.latest_view())
    }

    /// The members of the latest view that are not known to be lost; none if this worker is not one.
    pub fn live_seats(&self) -> BTreeSet<Seat> {
        self.membership.live_seats()
    }

    pub fn itinerary(&self) -> &Itinerary {
        &self.itinerary
    }

    pub fn itinerary_mut(&mut self) -> &mut Itinerary {
        &mut self.itinerary
    }

    /// The error for a program that ends now, if it has not come to the job's loop or that of its checkpoint.
    pub fn missed_loop(&self) -> Option<Error> {
        let missed = self.itinerary.error_at_end(self.membership.is_founder()).map(Error::Refused);
        missed.or_else(|| self.void_state()).filter(|_| self.end().is_none())
    }

    /// If this worker has lost its seat in a job with sharded state, and has not been given the state since: the error
    /// for a program that goes on without waiting for that.
    pub fn void_state(&self) -> Option<Error> {
        self.pieces.is_void().then(|| {
            Error::StateLost(
                "this worker has been dropped from a job with sharded state, and has left its loop before it was given \
                 the state again, so its own may be incomplete. Start it again"
                    .into(),
            )
        })
    }

    /// Whether its last commit has left it with sharded state.
    pub fn has_sharded_state(&self) -> bool {
        self.pieces.is_sharded()
    }

    // An attempt.

    /// The program enters a step, and calls this until it gets an answer. No call may be running.
    pub fn poll_begin(&mut self, entry: &Entry) -> Option<Begin> {
        if self.is_orphaned() {
            return Some(Begin::LastSave);
        }
        if let Some((plan, view)) = self.attempts.begin() {
            self.membership.forget_lost_outside(view);
            self.calls.open_scope(Scope { attempt: plan.attempt, after: false }, Some(view.clone()));
            return Some(Begin::Run(plan.clone()));
        }
        self.poll_gate(entry, false)
    }

    /// The same for a program that would rather prepare before its first step. [`Begin::Skip`] means that it cannot.
    pub fn poll_preparation(&mut self, entry: &Entry) -> Option<Begin> {
        if self.since().is_some() || self.is_orphaned() { Some(Begin::Skip) } else { self.poll_gate(entry, true) }
    }

    fn poll_gate(&mut self, entry: &Entry, prepares: bool) -> Option<Begin> {
        if let Some(task) = self.gate.take_task() {
            return Some(task);
        }
        match self.itinerary.find(self.membership.is_founder()) {
            Finding::Skip => return Some(Begin::Skip),
            Finding::Arrive(number) => return Some(Begin::Arrive(number)),
            Finding::Refuse(text) => self.fail(Error::Refused(text)),
            Finding::Stay if !self.session.is_ready() || self.gate.is_asking() => {}
            Finding::Stay if !self.gate.has_first_state() && self.compares_first_state() => return Some(Begin::Digest),
            Finding::Stay => {
                self.send_declarations();
                let request =
                    self.gate.ask(entry.clone(), self.membership.since(), self.itinerary.trail().clone(), prepares);
                self.session.send(request);
            }
        }
        None
    }

    fn compares_first_state(&self) -> bool {
        let view = self.membership.latest_view();
        let has_had_company = view.members.len() > 1 || view.id > ViewId(1);
        self.membership.is_founder() && has_had_company && !self.lacks_restored_state()
    }

    /// The outcome of [`Begin::Digest`].
    pub fn set_first_state(&mut self, digest: u64) {
        self.gate.set_first_state(digest);
    }

    /// The outcome of [`Begin::FindCheckpoint`] or [`Begin::Save`].
    pub fn set_saved(&mut self, saved: Option<Bookmark>) {
        self.gate.set_saved(saved);
    }

    /// Whether this worker is a founder whose job has a checkpoint that it has not been given.
    pub fn lacks_restored_state(&self) -> bool {
        self.membership.is_founder() && (self.gate.has_checkpoint() || self.itinerary.is_searching())
    }

    /// Says which micro-batch the program is in, and how many the step has.
    pub fn report_micro_batch(&mut self, batch: Option<(u64, u64)>) {
        self.session.send(ToCoordinator::Taking(batch));
    }

    /// Says which pieces this worker keeps if the attempt that it is in commits. Call it before the vote.
    pub fn offer_pieces(&mut self, keeping: Keeping) {
        let attempt = self.scope().attempt;
        if !self.is_aborted() && self.pieces.offer(attempt, &keeping) {
            self.session.send(ToCoordinator::Offer(attempt, keeping));
        }
    }

    /// Adds the digests of this worker's pieces to the audit of the attempt that it is in.
    pub fn audit_pieces(&mut self, digests: BTreeMap<u64, u64>) {
        self.session.send(ToCoordinator::PieceDigests(self.scope().attempt, digests));
    }

    /// Tells of its part of the checkpoint that the coordinator has asked for.
    pub fn tell_of_part(&mut self, part: WrittenPart) {
        self.session.send(ToCoordinator::Part(part));
    }

    /// Has the next vote tell the coordinator of these means, for its charts.
    pub fn set_recorded(&mut self, recorded: Vec<(String, u64)>) {
        self.session.set_recorded(recorded);
    }

    /// Casts this worker's one vote on the attempt that it is in. Later ballots are ignored.
    pub fn vote(&mut self, ballot: Ballot) {
        if self.attempts.vote(matches!(ballot, Ballot::Yes { .. })) {
            self.send_declarations();
            self.session.send_vote(self.scope().attempt, ballot);
        }
        self.check_invariants();
    }

    /// Whether the attempt that the program is in is known to be aborted.
    pub fn is_aborted(&self) -> bool {
        self.attempts.is_aborted()
    }

    /// Whether that attempt can no longer complete a collective of all members.
    pub fn is_doomed(&self) -> bool {
        self.base().is_none_or(|view| self.is_doomed_among(&view.members))
    }

    fn is_doomed_among(&self, members: &[Member]) -> bool {
        self.is_aborted() || self.end().is_some() || self.membership.has_lost_any(members)
    }

    /// Whether the attempt committed, once that is known. From then on the program is outside any step.
    pub fn poll_verdict(&mut self) -> Option<bool> {
        let committed = self.attempts.verdict()?;
        if self.in_step() {
            // A worker that has been dropped meanwhile has no part in that view, even if it has a seat again.
            let has_kept_seat =
                |view: &Arc<View>| view.member(self.own()).is_none_or(|own| self.membership.since() == Some(own.since));
            let base = self.base().and(self.attempts.view_afterwards()).filter(has_kept_seat);
            self.calls.open_scope(Scope { after: true, ..self.scope() }, base);
            self.check_invariants();
        }
        Some(committed)
    }

    // Collectives.

    /// The view that groups are drawn from: that of the last plan. `None` while this worker is not a member.
    pub fn base(&self) -> Option<&Arc<View>> {
        self.calls.base()
    }

    pub fn scope(&self) -> Scope {
        self.calls.scope()
    }

    pub fn in_step(&self) -> bool {
        !self.scope().after
    }

    /// A group's team as the program knows it: that of its lane, less those that it has been told that retries dropped.
    pub fn team(&self, lane_team: &LaneTeam) -> Arc<Team> {
        self.calls.published_team(lane_team)
    }

    /// What retries have left of a lane's team so far, if there were any.
    pub fn narrowed(&self, lane: Lane) -> Option<Narrowed> {
        self.calls.narrowed(lane)
    }

    /// The program has been given the outcome of the work that ended with `narrowed`.
    pub fn publish_team(&mut self, narrowed: Narrowed) {
        self.calls.publish_team(narrowed);
    }

    /// Takes a place in a lane's queue.
    pub fn take_turn(&mut self, lane: Lane) -> u64 {
        self.lanes.take_turn(lane)
    }

    pub fn is_turn(&self, lane: Lane, turn: u64) -> bool {
        self.lanes.is_turn(lane, turn)
    }

    pub fn end_turn(&mut self, lane: Lane) {
        self.lanes.end_turn(lane);
    }

    pub fn lanes_are_idle(&self) -> bool {
        self.lanes.in_use().next().is_none()
    }

    /// Numbers the next call of a group, whose turn it must be.
    pub fn open_call(&mut self, lane_team: &LaneTeam, verb: &'static str, within: Option<Lane>) -> (CallId, Arc<Team>) {
        self.calls.open(lane_team, verb, within)
    }

    /// Why `call` must be broken off, if it must.
    pub fn stop(&self, call: CallId) -> Option<Stop> {
        let team = self.calls.team(call)?;
        if self.end().is_some() {
            return Some(Stop::Dropped);
        }
        let is_disturbed = || !call.scope.after && self.is_aborted() || self.membership.has_lost_any(team.members());
        self.calls.stop(call).or_else(|| is_disturbed().then_some(Stop::Disturbed))
    }

    /// Whether work that `call` has put on a device must be broken off. Inside a step, that work outlives its call.
    pub fn must_abort_gpu_work(&self, call: CallId, team: &Team) -> bool {
        self.stop(call).is_some()
            || !call.scope.after && (call.scope != self.scope() || self.is_doomed_among(team.members()))
    }

    /// After a mismatch among `members`, of whom those with equal `kinds` made the same call: `Some` if only newcomers
    /// differ, who must then leave. It is true if this worker is one of them.
    pub fn blame<K: PartialEq>(&self, members: &[Member], kinds: &[K]) -> Option<bool> {
        let blamed = self.attempts.differing_newcomers(members, kinds)?;
        Some(blamed.iter().any(|member| member.incarnation() == self.own()))
    }

    /// Asks the coordinator for a ruling on a call outside a step. An orphan cannot get one, so it ends.
    pub fn ask_for_ruling(&mut self, call: CallId, holding: Holding) {
        if let Some(request) = self.calls.ask_for_ruling(call, holding) {
            self.session.send(request);
            self.exit.end_if_orphaned();
        }
    }

    /// The coordinator's ruling on `call`, and the team that it leaves.
    pub fn poll_ruling(&mut self, call: CallId) -> Option<(Ruling, Arc<Team>)> {
        self.calls.take_ruling(call, self.own())
    }

    /// The program has been given the call's outcome.
    pub fn close_call(&mut self, call: CallId) {
        self.calls.close(call).into_iter().for_each(|answer| self.session.send(answer));
        self.review_wait();
        self.check_invariants();
    }

    /// Declares a tensor of this worker. False if it has declared too many.
    pub fn declare(&mut self, key: &ShapeKey, descriptor: &Descriptor) -> bool {
        self.shapes.declare(key, descriptor)
    }

    /// What the shape table has for each of `members`.
    pub fn pushed_shapes(&self, key: &ShapeKey, members: &[Member]) -> Vec<Option<Descriptor>> {
        self.shapes.of_members(key, members)
    }

    fn send_declarations(&mut self) {
        self.shapes.take_unsent().into_iter().for_each(|declarations| self.session.send(declarations));
    }

    // Waits.

    pub fn begin_wait(&mut self, wait: Wait) {
        self.waits.begin(wait);
        self.review_wait();
    }

    pub fn end_wait(&mut self) {
        self.waits.end();
        self.review_wait();
    }

    pub fn is_waiting(&self) -> bool {
        self.waits.is_waiting()
    }

    /// The wait for the coordinator has lasted long enough to report.
    pub fn wait_has_lasted(&mut self) {
        self.waits.mark_lasted();
        self.review_wait();
    }

    /// Says whether `call` has moved nothing for long enough to report.
    pub fn set_stuck(&mut self, call: CallId, stuck: bool) {
        if self.calls.set_stuck(call, stuck) {
            self.review_wait();
        }
    }

    /// Work begins in the background on `lane` that may make calls on any lane.
    pub fn begin_open_ended(&mut self, lane: Lane) {
        self.lanes.begin_open_ended(lane);
    }

    pub fn end_open_ended(&mut self, lane: Lane) {
        self.lanes.end_open_ended(lane);
        // The last report could not promise that the program makes no more calls. The next one may.
        if self.waits.forget_report() {
            self.review_wait();
        }
    }

    pub fn note_second_thread(&mut self) {
        self.waits.mark_threaded();
    }

    /// The deadlock that a wait for the coordinator has been found to be part of.
    pub fn take_deadlock(&mut self) -> Option<Arc<str>> {
        self.waits.take_deadlock()
    }

    /// Says what this worker is doing for all members, or that it has done it.
    pub fn set_busy(&mut self, busy: Option<String>) {
        self.session.send(ToCoordinator::Busy(busy.clone()));
        self.waits.set_busy(busy);
    }

    fn review_wait(&mut self) {
        self.waits.review(&self.calls, &self.lanes).into_iter().for_each(|report| self.session.send(report));
    }

    // The end.

    /// Asks to leave at the next commit.
    pub fn drain(&mut self) {
        if !self.exit.drain() {
            return;
        }
        if self.session.is_open() {
            self.session.send_in_any_phase(ToCoordinator::Drain);
        } else if self.membership.since().is_none() {
            self.fail(Error::Released("drained".into()));
        }
    }

    pub fn is_draining(&self) -> bool {
        self.exit.is_draining()
    }

    /// The program has ended well. A member's [`end`](Self::end) comes once that is stored.
    pub fn finish(&mut self) {
        self.exit.finish();
        self.exit.end_if_orphaned();
        match self.membership.since() {
            Some(_) => self.session.send(ToCoordinator::Finish),
            None => _ = self.exit.end(Ok(())),
        }
    }

    /// Ends this worker's part in the job, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        if self.exit.end(Err(error)) && self.session.is_open() {
            self.session.send_in_any_phase(ToCoordinator::Leave);
        }
    }

    /// Ends this worker's part in the job with `error`. If it has a state to save, it becomes an orphan first.
    pub fn lose_job(&mut self, error: Error) {
        if !self.can_save() || self.exit.is_finishing() {
            return self.fail(error);
        }
        if self.is_orphaned() {
            return;
        }
        let had_leader = self.session.is_open();
        self.handle_disconnect();
        if had_leader {
            self.session.send_in_any_phase(ToCoordinator::Leave);
        }
        self.exit.orphan(error);
        // It will never answer a leader again, so it may take its open vote for lost.
        self.attempts.abandon_all();
        if self.in_step() && self.is_aborted() {
            self.calls.rebase(None);
        }
        if self.calls.open_requests().next().is_some() {
            self.exit.end_if_orphaned();
        }
        self.check_invariants();
    }

    /// Whether this worker holds the state, and has a directory for it.
    pub fn can_save(&self) -> bool {
        let holds_state = self.has_committed() && !self.membership.has_diverged();
        self.session.has_checkpoints() && holds_state && self.end().is_none()
    }

    pub fn is_orphaned(&self) -> bool {
        self.exit.is_orphaned()
    }

    /// The outcome of [`Begin::LastSave`].
    pub fn end_after_last_save(&mut self, is_saved: bool) {
        self.exit.end_after_last_save(is_saved);
    }

    /// The micro-batch that the job was stopped for.
    pub fn poison(&self) -> Option<u64> {
        self.exit.poison()
    }

    /// How this worker's part in the job ended, if it has.
    pub fn end(&self) -> Option<&Result<(), Error>> {
        self.exit.outcome()
    }
}
