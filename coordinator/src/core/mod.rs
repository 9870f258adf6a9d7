//! The coordinator's decisions for one job, as a pure state machine.
//!
//! Events go in through `handle_*`, with the time as an argument, and actions come out of [`JobCore::poll_action`].
//!
//! Invariants:
//! - `record` is what the store holds. While a write is in flight, no view, plan or verdict goes out, unless
//!   it only adds joiners and has been left behind.
//! - A record with members has a holder of the state among them.
//! - A worker is a member from the write that admits it to the write that removes it, even if it is long dead.
//! - Work that grows with the job is done once per step, tick or view, never once per message.

mod audits;
mod checkpoints;
mod deadlock;
mod doubts;
mod founding;
mod gate;
mod handover;
mod link_faults;
mod liveness;
mod membership;
mod newcomers;
mod notes;
mod paces;
mod places;
mod poison;
mod recovery;
mod shapes;
mod slow_store;
mod status;
mod steps;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub use notes::{Cause, Note};
use reknit_protocol::{
    Attempt, Blocked, Bookmark, CallId, Dismissal, Entry, Incarnation, MAX_SHOWN_GROUPS, Memory, Policy, Position,
    Profile, Spent, Step, Term, Timeouts, ToCoordinator, ToWorker, Trail, Trouble, ViewChange, ViewId, check_name,
};

use crate::record::{Fate, Record};

/// Time since any fixed moment.
pub type Time = Duration;

/// One connection from one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// What the core asks of its driver.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(LinkId, ToWorker),
    /// Close the link after what was sent on it.
    Close(LinkId),
    /// Write this record, fenced by the term, and then call [`JobCore::handle_stored`].
    Store(Record),
    Note(Note),
}

#[derive(Debug)]
struct Worker {
    link: LinkId,
    profile: Arc<Profile>,
    role: Role,
    /// The view that has admitted it, while it is a member.
    since: ViewId,
    heard: Time,
    draining: bool,
    /// Its request for a plan.
    entry: Option<Entry>,
    /// How its program had come to the loop of its last request.
    trail: Arc<Trail>,
    /// The loop that it has been told to skip to.
    sent_to: Option<u32>,
    first_state: founding::FirstState,
    /// Whether that has been compared with the members' at a gate. A spare that does not fit is refused there, long
    /// before it is needed.
    vetted: bool,
    /// What its program waits for, and since when.
    blocked: Option<(Blocked, Time)>,
    /// What it is doing for all members, and what is wrong with its checkpoint directory.
    busy: Option<String>,
    trouble: Option<Trouble>,
    shapes: shapes::Declared,
    /// Whether it has a checkpoint directory, and whether that had checkpoints when it started.
    durable: bool,
    had_checkpoint: bool,
    /// The newest checkpoint that it has told of, and whether it has been asked for one at this gate.
    saved: Option<Bookmark>,
    asked: bool,
    task: Option<poison::Task>,
    pace: paces::Pace,
    /// How often in a row it has been dropped for broken links, and until when it must wait.
    bench: (u32, Time),
    groups: Vec<String>,
}

#[derive(Debug, PartialEq)]
enum Role {
    /// It has reported, and has not been told where it stands.
    Unplaced(Memory),
    Candidate,
    Member,
}

/// A member's removal, decided and not yet stored.
#[derive(Clone, Debug)]
struct Departure {
    cause: Cause,
    reason: String,
    /// What to tell it afterwards. Without one, it may come back as a joiner.
    farewell: Option<Dismissal>,
}

#[derive(Debug)]
enum Phase {
    /// There are no members.
    Empty,
    /// Members are asked what they remember.
    Recovering { since: Time, patience: Duration },
    /// They have answered, and the view of those who did is being stored.
    Recovered { last_commit: Option<Attempt>, begun: Option<Attempt> },
    /// Members ask for the plan as they enter the next step. Only here does the view grow or the job pause.
    Gate,
    /// A plan is out. `claim` is the position and settings of the first yes vote.
    Voting { attempt: Attempt, claim: Option<(Position, u64)>, vetoed: bool, restores: bool },
}

#[derive(Debug)]
struct Write {
    record: Record,
    change: Arc<ViewChange>,
    since: Time,
    left_behind: bool,
}

/// The state of one job under one leader.
#[derive(Debug)]
pub struct JobCore {
    name: String,
    term: Term,
    timeouts: Timeouts,
    policy: Policy,
    /// The workers that were started for the job, and have ended for good.
    excused: BTreeSet<String>,
    record: Record,
    write: Option<Write>,
    store_reachable: bool,
    join_patience: Duration,
    phase: Phase,

    workers: BTreeMap<Incarnation, Worker>,
    links: BTreeMap<LinkId, Incarnation>,
    names: BTreeMap<String, Incarnation>,
    /// The members of the stored view and of the one being stored.
    seated: BTreeSet<Incarnation>,
    /// Members that do not hold the state yet.
    joiners: BTreeSet<Incarnation>,
    leaving: BTreeMap<Incarnation, Departure>,
    /// Members that are certain not to come back.
    dead: BTreeSet<Incarnation>,
    /// Losses that the other members have not been told of.
    unannounced: Vec<Incarnation>,
    /// While losses are gathered for one view: when the first came, how many there are, and since when none has.
    gathering: Option<(Time, usize, Option<Time>)>,
    /// Members whose vote, entry or report the phase still needs.
    awaited: BTreeSet<Incarnation>,
    complete: bool,
    /// Why the job is being stopped.
    failure: Option<String>,
    /// The stored size of the workers' profiles.
    profile_bytes: usize,

    /// The number of this run's first step.
    first_step: Step,
    must_restore: bool,
    source: founding::Source,
    sites: places::Sites,
    newcomers: newcomers::Newcomers,
    last_commit: Option<Attempt>,
    /// False from a change of leader until a holder has said what the last commit was.
    history_known: bool,
    last_attempt: Option<Attempt>,
    /// The position of the step that comes next, as far as is known.
    position: Position,
    link_faults: link_faults::LinkFaults,
    audits: audits::Audits,
    paces: paces::Paces,
    casualties: poison::Casualties,
    /// The samples and the time in this attempt's votes so far.
    work: (u64, Spent),
    handover: handover::Handover,
    /// Whether the last holders are leaving with a checkpoint of the last commit.
    suspending: bool,
    doubts: BTreeMap<CallId, doubts::Doubt>,
    /// Whether a worker has reported a new wait since the last search for a deadlock.
    new_waits: bool,

    last_tick: Time,
    waiting: Option<Arc<str>>,
    dirty: bool,
    actions: VecDeque<Action>,
}

impl JobCore {
    /// The job `name` as a leader in `term` finds it in the store. A new job has the default record.
    pub fn new(name: &str, term: Term, timeouts: Timeouts, record: Record, now: Time) -> JobCore {
        let seated: BTreeSet<_> = record.view.members.iter().map(|member| member.incarnation()).collect();
        JobCore {
            name: name.into(),
            term,
            timeouts,
            policy: record.policy,
            excused: BTreeSet::new(),
            write: None,
            store_reachable: true,
            join_patience: slow_store::PATIENCE,
            failure: None,
            profile_bytes: 0,
            first_step: if record.after_loss.is_some() || seated.is_empty() { record.steps } else { Step(0) },
            must_restore: record.after_loss.is_some(),
            source: founding::Source::named(record.view.members.first().map_or("", |member| member.name())),
            sites: Default::default(),
            newcomers: Default::default(),
            audits: Default::default(),
            paces: Default::default(),
            casualties: Default::default(),
            work: Default::default(),
            handover: Default::default(),
            suspending: false,
            phase: if seated.is_empty() {
                Phase::Empty
            } else {
                Phase::Recovering { since: now, patience: timeouts.step }
            },
            workers: BTreeMap::new(),
            links: BTreeMap::new(),
            names: BTreeMap::new(),
            awaited: seated.clone(),
            seated,
            joiners: record.joiners.clone(),
            leaving: BTreeMap::new(),
            dead: BTreeSet::new(),
            unannounced: Vec::new(),
            gathering: None,
            complete: record.fate == Fate::Complete,
            last_commit: None,
            history_known: record.fate == Fate::Unformed,
            last_attempt: None,
            position: Position::default(),
            link_faults: link_faults::LinkFaults::default(),
            doubts: BTreeMap::new(),
            new_waits: false,
            last_tick: now,
            waiting: None,
            dirty: false,
            actions: VecDeque::new(),
            record,
        }
    }

    /// Has a last holder that is draining work on for up to `patience`, in case a worker comes to take the state.
    pub fn with_handover(self, patience: Duration) -> JobCore {
        JobCore { handover: handover::Handover::new(patience), ..self }
    }

    /// A message from a worker that this leader has welcomed.
    pub fn handle_message(&mut self, link: LinkId, message: ToCoordinator, now: Time) {
        let Some(&id) = self.links.get(&link) else {
            if let ToCoordinator::Report(report) = message {
                self.arrive(link, report, now);
            }
            return;
        };
        let worker = self.workers.get_mut(&id).expect("every link belongs to a worker");
        worker.heard = now;
        match message {
            ToCoordinator::Heartbeat => {
                let (waiting, stalled) = (self.waiting.clone(), self.stalled_write(now).is_some());
                self.tell(id, ToWorker::Heartbeat { waiting, cut_off: !self.store_reachable, stalled })
            }
            ToCoordinator::Taking(batch) => self.taking(id, batch),
            ToCoordinator::Busy(busy) => self.set_busy(id, busy, now),
            ToCoordinator::Itemized(items) => self.itemized(id, items),
            ToCoordinator::Probed(failures) => self.probed(id, failures),
            ToCoordinator::News { groups, checkpoint_age, trouble } => {
                let sound = groups.into_iter().filter(|name| check_name("", name).is_ok());
                worker.groups = sound.take(MAX_SHOWN_GROUPS).collect();
                let is_news = std::mem::replace(&mut worker.trouble, trouble) != worker.trouble;
                if let Some(trouble) = worker.trouble.clone().filter(|_| is_news).map(Trouble::into_text) {
                    let text = format!("{}: {trouble}", worker.profile.id.name);
                    self.note(Note::Warning(text));
                }
                checkpoint_age.into_iter().for_each(|age| self.note(Note::Checkpoint { age }));
            }
            ToCoordinator::Blocked(blocked) => {
                self.new_waits |= blocked.is_some();
                worker.blocked = blocked.map(|blocked| (blocked, now));
            }
            ToCoordinator::Doubt { call, members, holding } => self.doubt(id, call, members, holding),
            ToCoordinator::Enter { entry, since, saved, trail, first_state } => {
                if worker.may_enter(since, self.last_commit.is_some()) {
                    (worker.saved, worker.trail, worker.first_state.at_gate) = (saved, trail, first_state);
                    self.enter(id, entry);
                }
            }
            ToCoordinator::Vote { attempt, ballot } => self.vote(id, attempt, ballot),
            ToCoordinator::Declare(declarations) => self.declare(id, declarations),
            ToCoordinator::Drain => self.drain(id),
            ToCoordinator::Finish => self.finish(id),
            ToCoordinator::Leave => self.bury(id, "left without finishing"),
            ToCoordinator::Hello(_) | ToCoordinator::Report(_) => self.lose(id, Cause::Refusal, "broke the protocol"),
        }
    }

    /// The worker's end of `link` has closed.
    pub fn handle_close(&mut self, link: LinkId) {
        if let Some(&id) = self.links.get(&link) {
            self.lose(id, Cause::Death, "closed its connection");
        }
    }

    /// A supervisor has seen this worker die.
    pub fn handle_death(&mut self, worker: Incarnation) {
        self.bury(worker, "died");
    }

    /// An operator wants this worker to leave. It is told too, so that a later leader learns of it.
    pub fn handle_drain(&mut self, name: &str) {
        if let Some(&id) = self.names.get(name) {
            self.tell(id, ToWorker::Drain);
            self.drain(id);
        }
    }

    /// A launcher knows that one of the workers that it started has ended for good.
    pub fn handle_excuse(&mut self, worker: String) {
        self.excused.insert(worker);
        self.dirty = true;
    }

    /// The next thing to do. Decisions are made here, so events that were handled together are answered together.
    pub fn poll_action(&mut self, now: Time) -> Option<Action> {
        while self.actions.is_empty() && std::mem::take(&mut self.dirty) {
            self.advance(now);
        }
        self.actions.pop_front()
    }

    /// Whether `worker` is in the stored view, or in the one that is being stored.
    pub fn is_seated(&self, worker: Incarnation) -> bool {
        self.seated.contains(&worker)
    }

    /// Whether no worker is connected, and none that is about to report is expected, so that the job may be forgotten.
    pub fn is_deserted(&self) -> bool {
        let just_looking = matches!(self.phase, Phase::Recovering { since, .. }
            if self.last_tick < since + self.timeouts.silence);
        self.workers.is_empty() && self.write.is_none() && !just_looking
    }

    /// Whether the job is deserted and there is nothing to remember about it either.
    pub fn is_vacant(&self) -> bool {
        self.is_deserted() && self.record.fate == Fate::Unformed && self.excused.is_empty()
    }

    /// Whether the job is deserted and has ended.
    pub fn is_over(&self) -> bool {
        self.is_deserted() && self.seated.is_empty() && self.record.fate != Fate::Unformed
    }

    fn advance(&mut self, now: Time) {
        if !self.unannounced.is_empty() {
            let lost = ToWorker::Lost(Arc::new(std::mem::take(&mut self.unannounced)));
            self.tell_members(&lost);
        }
        if self.waits_for_store() {
            return;
        }
        match self.phase {
            Phase::Empty => self.found(now),
            Phase::Recovering { since, patience } => self.recover(since, patience, now),
            _ if !self.leaving.is_empty() => {
                if !self.gathers_losses(now) {
                    self.shrink(now);
                }
            }
            _ => self.advance_in_stored_view(now),
        }
    }

    fn advance_in_stored_view(&mut self, now: Time) {
        if self.rule_on_doubts() {
            self.dirty |= !self.is_probing();
            return;
        }
        match self.phase {
            _ if self.record.fate != self.living_fate() && self.write.is_none() => {
                self.store(self.living_fate(), Vec::new(), now)
            }
            Phase::Gate if self.awaited.is_empty() => self.open_gate(now),
            Phase::Voting { attempt, vetoed: true, .. } => self.abort(attempt),
            Phase::Voting { attempt, claim: Some((position, _)), restores, .. } if self.awaited.is_empty() => {
                let next = Position { index: position.index.saturating_add((!restores).into()), ..position };
                if self.passes_audit(now) { self.commit(attempt, next, now) } else { self.abort(attempt) }
            }
            _ => {}
        }
    }

    fn next_step(&self) -> Step {
        self.last_commit.map_or(self.first_step, |commit| Step(commit.step.0 + 1))
    }

    /// Whether `id` is a member that has been told so, is connected, and is not on its way out.
    fn is_active(&self, id: Incarnation) -> bool {
        self.workers.get(&id).is_some_and(|worker| worker.role == Role::Member) && !self.leaving.contains_key(&id)
    }

    /// The active members, in rank order.
    fn active(&self) -> impl Iterator<Item = (Incarnation, &Worker)> {
        let members = self.record.view.members.iter().map(|member| member.incarnation());
        members.filter(|&id| self.is_active(id)).map(|id| (id, &self.workers[&id]))
    }

    /// The active members that hold the state, in rank order.
    fn holders(&self) -> impl Iterator<Item = (Incarnation, &Worker)> {
        self.active().filter(|(id, _)| !self.joiners.contains(id))
    }

    fn tell(&mut self, id: Incarnation, message: ToWorker) {
        if let Some(worker) = self.workers.get(&id) {
            self.actions.push_back(Action::Send(worker.link, message));
        }
    }

    fn tell_members(&mut self, message: &ToWorker) {
        let sends: Vec<_> = self.active().map(|(_, worker)| Action::Send(worker.link, message.clone())).collect();
        self.actions.extend(sends);
    }

    fn note(&mut self, note: Note) {
        self.actions.push_back(Action::Note(note));
    }
}

/// Names in a sentence; a long list is cut short.
fn list<S: AsRef<str>>(items: impl IntoIterator<Item = S>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
