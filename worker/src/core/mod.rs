//! A worker's side of the protocol, as a pure state machine. It is public only so that it can be simulated.
//!
//! The control link calls `handle_*`. The program calls the rest, and polls while it waits. Messages for the
//! coordinator come out of [`Core::poll_transmit`].
//!
//! Invariants:
//! - A worker votes once per attempt (rule 1), and never on one that began before it answered a leader (rule 4).
//! - Every member's program runs every attempt that any member's program began, if only as an aborted one. So all
//!   members make the same calls between steps.

mod calls;
mod entering;
mod itinerary;
mod orphan;
mod shapes;
mod waits;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

pub use calls::{Narrowed, Roster, Stop};
pub use entering::Begin;
pub use itinerary::{Itinerary, Site, missed_save};
use reknit_protocol::{
    Attempt, Ballot, Bookmark, Complaint, Dismissal, Incarnation, Memory, Plan, Policy, Profile, Report, RunId, Scope,
    Seat, Term, ToCoordinator, ToWorker, Transfer, View, ViewId,
};
pub use waits::Wait;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    Unknown,
    Candidate,
    Member { since: ViewId },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Down,
    /// It has reported to a leader, which has not said where it stands.
    Reported,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Progress {
    Working,
    VotedYes,
    Committed,
    Aborted,
}

/// An attempt, from its plan to its end.
#[derive(Clone, Debug)]
struct Planned {
    plan: Plan,
    view: Arc<View>,
    progress: Progress,
}

#[derive(Debug)]
pub struct Core {
    own: Incarnation,
    policy: Policy,
    term: Term,
    link: Link,
    standing: Standing,
    /// The job that the view belongs to, and the one whose progress this worker's program depends on.
    run: RunId,
    bound_to: Option<RunId>,
    view: Arc<View>,
    /// Members of the view that the program sees who are gone.
    lost: BTreeSet<Seat>,
    last_commit: Option<Attempt>,
    /// A plan that the program has not taken yet, and the one that it took last.
    pushed: Option<Planned>,
    current: Option<Planned>,
    /// Whether the coordinator has a request for a plan that it has not answered.
    entered: bool,
    pub itinerary: Itinerary,
    /// Whether the job had committed nothing when this worker took its seat, and whether it follows a lost run.
    is_founder: bool,
    after_loss: bool,
    /// Digests of its own state: as it joined, and for its next request for a plan.
    state_at_join: Option<u64>,
    state_at_gate: Option<u64>,
    /// What it is doing for all members.
    busy: Option<String>,
    /// Whether an audit has found its state wrong, and it has not been dropped for that yet.
    has_diverged: bool,
    /// The error that it ends with, once it has saved.
    orphaned: Option<Error>,
    /// As in [`Report::checkpoints`].
    checkpoints: Option<bool>,
    errand: Option<Begin>,
    saved: Option<Bookmark>,
    /// The micro-batch that the job was stopped for.
    poison: Option<u64>,
    draining: bool,
    finishing: bool,
    end: Option<Result<(), Error>>,
    calls: calls::Calls,
    shapes: shapes::Shapes,
    waits: waits::Waits,
    outbox: VecDeque<ToCoordinator>,
}

impl Core {
    pub fn new(own: Incarnation, policy: Policy, checkpoints: Option<bool>) -> Core {
        Core {
            own,
            policy,
            term: Term(0),
            link: Link::Down,
            standing: Standing::Unknown,
            run: RunId(0),
            bound_to: None,
            view: Arc::default(),
            lost: BTreeSet::new(),
            last_commit: None,
            pushed: None,
            current: None,
            entered: false,
            itinerary: Itinerary::default(),
            is_founder: false,
            after_loss: false,
            state_at_join: None,
            state_at_gate: None,
            busy: None,
            has_diverged: false,
            orphaned: None,
            checkpoints,
            errand: None,
            saved: None,
            poison: None,
            draining: false,
            finishing: false,
            end: None,
            calls: calls::Calls::default(),
            shapes: shapes::Shapes::default(),
            waits: waits::Waits::default(),
            outbox: VecDeque::new(),
        }
    }

    pub fn with_first_state(self, state_at_join: Option<u64>) -> Core {
        Core { state_at_join, ..self }
    }

    /// Whether a leader in `term` is still worth answering (rule 4).
    pub fn accepts(&self, term: Term) -> bool {
        term >= self.term && self.end.is_none() && self.orphaned.is_none()
    }

    /// What to tell a standby of the leader that this worker has lost, if it has had one.
    pub fn complaint(&self, gone: bool) -> Option<Complaint> {
        (self.term > Term(0)).then_some(Complaint { worker: self.own, term: self.term, gone })
    }

    /// Answers a leader that it [`accepts`](Self::accepts). Messages from earlier links must not be handled after this.
    pub fn handle_welcome(&mut self, term: Term, profile: Arc<Profile>) {
        self.handle_disconnect();
        if self.has_diverged {
            // This leader may take it for a holder.
            return self.fail(Error::StateLost("this worker's state has diverged; start it again".into()));
        }
        (self.term, self.link, self.pushed) = (term, Link::Reported, None);
        self.settle_if(Progress::Working, Progress::Aborted);
        let attempt = self.current.as_ref().map(|current| current.plan.attempt);
        let since = self.since();
        let planned_since = self.current.as_ref().and_then(|current| Some(current.view.member(self.own)?.since));
        let restores =
            self.current.as_ref().is_some_and(|current| matches!(current.plan.transfer, Transfer::Restore(_)));
        let memory = Memory {
            run: self.bound_to,
            since,
            last_commit: self.last_commit,
            open_yes: attempt.filter(|_| self.progress() == Some(Progress::VotedYes)),
            begun: attempt.filter(|_| planned_since == since && !restores),
        };
        self.outbox.push_back(ToCoordinator::Report(Report {
            profile,
            policy: self.policy,
            memory,
            draining: self.draining,
            checkpoints: self.checkpoints,
            first_state: self.state_at_join,
        }));
    }

    pub fn handle_disconnect(&mut self) {
        self.link = Link::Down;
        self.outbox.clear();
        self.calls.forget_polls();
    }

    pub fn handle_message(&mut self, message: ToWorker) {
        match message {
            _ if self.orphaned.is_some() => {}
            ToWorker::Candidate => {
                self.settle_if(Progress::Working, Progress::Aborted);
                self.settle_if(Progress::VotedYes, Progress::Aborted);
                (self.standing, self.last_commit, self.pushed) = (Standing::Candidate, None, None);
                (self.errand, self.saved, self.is_founder, self.has_diverged) = (None, None, false, false);
                self.calls.rebase(None);
                self.resume();
            }
            ToWorker::Seated { run, view, last_commit, begun, after_loss, ahead } => {
                self.after_loss = after_loss;
                self.seat(run, view, last_commit, begun, &ahead);
            }
            ToWorker::View(change) => {
                self.note_lost(|worker| change.removed.contains(worker));
                self.view = Arc::new(self.view.apply(&change));
            }
            ToWorker::Lost(workers) => self.note_lost(|worker| workers.contains(worker)),
            ToWorker::Skip { run, to_loop, trail } => {
                (self.bound_to, self.entered) = (Some(run), false);
                self.itinerary.look_for(Some((to_loop, trail)));
                // A founder passes those loops without the state, as a joiner does.
                self.calls.rebase(None);
            }
            ToWorker::Plan(plan) => self.take_plan(plan),
            ToWorker::Verdict { attempt, committed, next } => {
                if committed {
                    self.settle_vote(Some(attempt));
                }
                for planned in self.pushed.iter_mut().chain(&mut self.current) {
                    if planned.plan.attempt == attempt && !committed {
                        planned.progress = Progress::Aborted;
                    }
                }
                next.into_iter().for_each(|plan| self.take_plan(plan));
            }
            ToWorker::Poll(call) => self.handle_poll(call),
            ToWorker::Ruling { call, ruling } => self.calls.rule(call, ruling),
            ToWorker::Deadlock { calls, caught, text } => self.handle_deadlock(&calls, caught, &text),
            ToWorker::Dismiss(Dismissal::Finished) => self.end = Some(Ok(())),
            ToWorker::Dismiss(Dismissal::StateLost(text)) => self.lose_job(Error::StateLost(text)),
            ToWorker::Dismiss(dismissal) => {
                if let Dismissal::Poisoned { batch, .. } = dismissal {
                    self.poison = Some(batch);
                }
                self.fail(dismissal.into());
            }
            ToWorker::Diverged => self.has_diverged = true,
            ToWorker::Drain => self.draining = true,
            ToWorker::Save => (self.errand, self.entered) = (Some(Begin::Save), false),
            ToWorker::Probe(_) | ToWorker::Status(_) | ToWorker::Itemize => {}
            ToWorker::Welcome { .. } | ToWorker::Standby | ToWorker::Done(_) | ToWorker::Heartbeat { .. } => {}
        }
    }

    fn note_lost(&mut self, is_lost: impl Fn(&Incarnation) -> bool) {
        self.lost
            .extend(self.view.members.iter().map(|member| member.seat()).filter(|seat| is_lost(&seat.incarnation)));
    }

    fn seat(
        &mut self,
        run: RunId,
        view: Arc<View>,
        last_commit: Option<Attempt>,
        begun: Option<Attempt>,
        ahead: &[Incarnation],
    ) {
        let Some(own) = view.member(self.own) else { return };
        let standing = Standing::Member { since: own.since };
        if self.standing != standing || self.run != run {
            // One that has been a candidate is anywhere in its program, so it is in no group before its first plan.
            let at_start = view.members.iter().filter(|member| !ahead.contains(&member.incarnation())).cloned();
            let base = || Arc::new(View { id: view.id, members: at_start.collect() });
            self.calls.rebase((self.standing == Standing::Unknown).then(base));
            (self.last_commit, self.is_founder) = (None, last_commit.is_none());
            if self.is_founder {
                (self.entered, self.saved) = (false, None);
                self.itinerary.look_for(None);
                self.errand = self.checkpoints.map(|_| Begin::Survey);
            }
        }
        (self.run, self.standing) = (run, standing);
        self.settle_vote(last_commit);
        let seats: BTreeSet<_> = view.members.iter().map(|member| member.seat()).collect();
        let known = self.calls.base().into_iter().flat_map(|base| &base.members);
        self.lost = known.map(|member| member.seat()).filter(|seat| !seats.contains(seat)).collect();
        if let Some(attempt) = begun.filter(|&begun| begun > self.calls.scope().attempt) {
            let plan = Plan { attempt, view: view.id, last_commit, ..Plan::default() };
            self.pushed = Some(Planned { plan, view: view.clone(), progress: Progress::Aborted });
        }
        self.view = view;
        if self.link != Link::Up {
            self.resume();
        }
    }

    /// A leader has placed this worker, and knows nothing of what it asked before.
    fn resume(&mut self) {
        (self.link, self.entered) = (Link::Up, false);
        if self.finishing {
            self.finish();
        }
        self.busy.is_some().then(|| self.set_busy(self.busy.clone()));
        self.shapes.declare_again();
        self.repeat_doubts();
        self.repeat_wait();
    }

    fn take_plan(&mut self, plan: Plan) {
        self.settle_vote(plan.last_commit);
        if self.current.as_ref().is_some_and(|current| current.plan.view != plan.view) {
            self.shapes.retain(&self.view);
        }
        self.shapes.take_rows(&plan.shapes);
        plan.paths_differ.then(|| self.itinerary.note_that_paths_differ());
        self.pushed = Some(Planned { plan, view: self.view.clone(), progress: Progress::Working });
        self.entered = false;
    }

    /// Rule 6: an open yes vote has committed if it is the last commit, and has been aborted if not.
    fn settle_vote(&mut self, last_commit: Option<Attempt>) {
        let attempt = self.current.as_ref().map(|current| current.plan.attempt);
        if attempt == last_commit && self.settle_if(Progress::VotedYes, Progress::Committed) {
            (self.last_commit, self.bound_to, self.is_founder) = (last_commit, Some(self.run), false);
            self.itinerary.look_for(None);
        }
        self.settle_if(Progress::VotedYes, Progress::Aborted);
    }

    fn settle_if(&mut self, from: Progress, to: Progress) -> bool {
        self.current.as_mut().filter(|current| current.progress == from).map(|current| current.progress = to).is_some()
    }

    /// The view that has admitted this worker, if it is a member.
    fn since(&self) -> Option<ViewId> {
        if let Standing::Member { since } = self.standing { Some(since) } else { None }
    }

    fn progress(&self) -> Option<Progress> {
        self.current.as_ref().map(|current| current.progress)
    }

    /// Queues a message, unless no leader is ready for it. What still matters then is sent again by `resume`.
    fn send(&mut self, message: ToCoordinator) {
        if self.link == Link::Up {
            self.outbox.push_back(message);
        }
    }

    pub fn poll_transmit(&mut self) -> Option<ToCoordinator> {
        self.outbox.pop_front()
    }

    /// Says what this worker is doing for all members, or that it has done it.
    pub fn set_busy(&mut self, busy: Option<String>) {
        self.send(ToCoordinator::Busy(busy.clone()));
        self.busy = busy;
    }

    /// Says which micro-batch the program is in, and how many the step has.
    pub fn take(&mut self, batch: Option<(u64, u64)>) {
        self.send(ToCoordinator::Taking(batch));
    }

    pub fn probed(&mut self, failures: Vec<(Incarnation, String)>) {
        self.send(ToCoordinator::Probed(failures));
    }

    pub fn poison(&self) -> Option<u64> {
        self.poison
    }

    pub fn run(&self) -> RunId {
        self.run
    }

    /// Casts this worker's one vote on the attempt that it is in. Later ballots are ignored.
    pub fn vote(&mut self, ballot: Ballot) {
        let yes = matches!(ballot, Ballot::Yes { .. });
        if self.settle_if(Progress::Working, if yes { Progress::VotedYes } else { Progress::Aborted }) {
            self.send_declarations();
            self.send(ToCoordinator::Vote { attempt: self.calls.scope().attempt, ballot });
        }
    }

    /// Whether the attempt that the program is in is known to be aborted.
    pub fn is_aborted(&self) -> bool {
        self.progress() == Some(Progress::Aborted)
    }

    /// Whether that attempt can no longer complete a collective of all members.
    pub fn is_doomed(&self) -> bool {
        self.is_aborted() || self.end.is_some() || self.calls.base().is_none_or(|view| self.misses_any(&view.members))
    }

    fn misses_any(&self, members: &[reknit_protocol::Member]) -> bool {
        !self.lost.is_empty() && members.iter().any(|member| self.lost.contains(&member.seat()))
    }

    /// Whether the attempt committed, once that is known. From then on the program is outside any step.
    pub fn poll_verdict(&mut self) -> Option<bool> {
        let Planned { plan, view, progress } = self.current.as_ref()?;
        let view = match (progress, &plan.transfer) {
            (Progress::Working | Progress::VotedYes, _) => return None,
            // They may not have the state, so they sit out the calls before the next attempt.
            (Progress::Aborted, Transfer::To(joiners)) => {
                let holders = view.members.iter().filter(|member| !joiners.contains(&member.incarnation()));
                Arc::new(View { id: view.id, members: holders.cloned().collect() })
            }
            _ => view.clone(),
        };
        if !self.calls.scope().after {
            // A worker that has been dropped meanwhile has no part in that view, even if it has a seat again.
            let since = view.member(self.own).map(|own| own.since);
            let seated = since.is_none_or(|since| self.standing == Standing::Member { since });
            let base = self.calls.base().and(Some(view)).filter(|_| seated);
            self.calls.open_scope(Scope { attempt: plan.attempt, after: true }, base);
        }
        Some(*progress == Progress::Committed)
    }

    /// Asks to leave at the next commit.
    pub fn drain(&mut self) {
        if std::mem::replace(&mut self.draining, true) {
            return;
        }
        match (self.link, self.standing) {
            (Link::Down, Standing::Member { .. }) => {}
            (Link::Down, _) => self.fail(Error::Released("drained".into())),
            _ => self.outbox.push_back(ToCoordinator::Drain),
        }
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// The program has ended well. A member's [`end`](Self::end) comes once that is stored.
    pub fn finish(&mut self) {
        self.finishing = true;
        self.end_as_orphan();
        match self.standing {
            Standing::Member { .. } => self.send(ToCoordinator::Finish),
            _ => _ = self.end.get_or_insert(Ok(())),
        }
    }

    /// Ends this worker's part in the job, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        if self.end.is_none() {
            self.end = Some(Err(error));
            self.outbox.extend((self.link != Link::Down).then_some(ToCoordinator::Leave));
        }
    }

    /// How this worker's part in the job ended, if it has.
    pub fn end(&self) -> Option<&Result<(), Error>> {
        self.end.as_ref()
    }

    /// Whether a leader has ever said where this worker stands.
    pub fn is_placed(&self) -> bool {
        self.standing != Standing::Unknown
    }

    /// Whether this worker has had a part in a commit since it took its seat.
    pub fn has_committed(&self) -> bool {
        self.last_commit.is_some()
    }

    /// The members of the latest view that are not known to be lost; none if this worker is not one.
    pub fn live_seats(&self) -> BTreeSet<Seat> {
        let members = self.view().into_iter().flat_map(|view| &view.members);
        members.map(|member| member.seat()).filter(|seat| !self.lost.contains(seat)).collect()
    }

    /// The latest view, if this worker is in it.
    pub fn view(&self) -> Option<&Arc<View>> {
        matches!(self.standing, Standing::Member { .. }).then_some(&self.view)
    }
}
