//! The decisions of the control link: how a worker finds a leader, keeps in touch with it, and when it gives up.
//!
//! Events go in through `handle_*`, with the time as an argument. The driver then carries out what
//! [`Link::poll_action`] gives, and calls [`Link::handle_timeout`] at [`Link::next_timeout`].
//!
//! Invariants:
//! - A worker without a leader that it hears is searching, and has a deadline.
//! - A silent leader is left only once another connection has been welcomed.

mod action;
mod news;
mod search;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use action::{Action, DialError, DialId, Leader};
pub use news::News;
use news::Reporter;
use reknit_protocol::{Dismissal, FrameError, Incarnation, Profile, Timeouts, ToCoordinator, ToWorker, View};
use search::Search;
pub use timers::Time;
use timers::{Timer, Timers};
use tracing::Level;

use super::Core;
use crate::error::Error;

const LONGEST_POLL: Duration = Duration::from_millis(100);
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);
/// The pause between tries at one address.
pub const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// The pause just after the leader has gone, when a standby is about to take over.
const SHORT_PAUSE: Duration = Duration::from_millis(10);
/// The pause while the leader still answers, and the worker only looks out for a successor.
const LONG_PAUSE: Duration = Duration::from_millis(250);
/// Being out of touch is worth a warning after this long; a failover or a start in the wrong order is over by then.
const WARN_AFTER: Duration = Duration::from_secs(1);
/// How long a holder that is draining looks for a coordinator where none answers. SIGKILL may be seconds away.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Settings {
    /// The worker's name, for the log.
    pub name: String,
    /// The coordinators' addresses.
    pub addresses: Vec<String>,
    /// How long the first search may take.
    pub connect_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Connection {
    /// There is none. `leader_is_gone` once the last leader's address has been seen to lead to it no more.
    Closed { leader_is_gone: bool },
    /// A leader that `is_cut_off` from its store may have been replaced without knowing it.
    Open { is_cut_off: bool },
    /// The link has no more work.
    Stopped,
}

#[derive(Debug)]
pub struct Link {
    settings: Settings,
    connection: Connection,
    /// The latest leader that has welcomed this worker.
    leader: Option<Leader>,
    /// When a leader was last heard, or the connection to it was lost.
    quiet_since: Time,
    /// Whether the log says that no coordinator can be reached.
    has_warned: bool,
    /// When a leader first said that another worker has this one's name.
    name_refused_at: Option<Time>,
    /// The leader's latest reason why the job is not moving.
    waiting: Option<Arc<str>>,
    search: Search,
    reporter: Reporter,
    timers: Timers,
    actions: VecDeque<Action>,
}

impl Link {
    /// A link that begins its search at its first timeout, which is `now`.
    pub fn new(settings: Settings, now: Time) -> Link {
        let mut link = Link {
            connection: Connection::Closed { leader_is_gone: false },
            leader: None,
            quiet_since: now,
            has_warned: false,
            name_refused_at: None,
            waiting: None,
            search: Search::new(settings.addresses.len()),
            reporter: Reporter::default(),
            timers: Timers::new(settings.addresses.len(), now),
            actions: VecDeque::new(),
            settings,
        };
        link.timers.start(Timer::Poll, Duration::ZERO);
        link.start_search(Duration::ZERO);
        link
    }

    fn check_invariants(&self) {
        if !cfg!(debug_assertions) || self.connection == Connection::Stopped {
            return;
        }
        self.search.check_invariants();
        assert!(self.timers.is_running(Timer::Poll), "a freeze would go unnoticed");
        assert_eq!(self.is_open(), self.timers.is_running(Timer::Heartbeat), "heartbeats are out of step");
        assert!(self.hears_leader() || self.search.is_running(), "a worker without a leader is not searching");
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). `None` once the link has stopped.
    pub fn next_timeout(&self) -> Option<Time> {
        self.timers.next_timeout()
    }

    pub fn handle_timeout(&mut self, core: &mut Core, now: Time) {
        self.timers.advance(now);
        self.set_deadlines(core);
        while let Some(timer) = self.timers.take_due() {
            match timer {
                Timer::Poll => self.start_poll(),
                Timer::Heartbeat => {
                    self.start_heartbeat();
                    core.send_for_link(ToCoordinator::Heartbeat);
                    self.actions.push_back(Action::GatherNews);
                }
                Timer::Silence => {
                    // A search for a successor has left out the leader's own address, so it starts over.
                    self.restart_search(Duration::ZERO);
                    self.set_deadlines(core);
                }
                Timer::Warning => {
                    self.has_warned = true;
                    self.log(Level::WARN, format!("{}; trying for up to {:?}", self.problem(), self.patience(core)));
                }
                Timer::GiveUp => {
                    let (problem, patience) = (self.problem(), self.patience(core));
                    let text =
                        format!("{problem}; gave up after {patience:?}. Check --coordinator, and that it is running");
                    self.give_up(core, Error::Unreachable(text));
                }
                Timer::Dial(address) => self.dial(core, address),
            }
        }
        self.check_invariants();
    }

    /// The outcome of an [`Action::Dial`]. If this gives a leader, the driver must make that connection the link's and
    /// call [`attach`](Self::attach), or else call [`give_up`](Self::give_up). Otherwise it drops the connection.
    pub fn handle_dial(
        &mut self,
        core: &mut Core,
        id: DialId,
        outcome: Result<ToWorker, DialError>,
        now: Time,
    ) -> Option<Leader> {
        self.timers.advance(now);
        if !self.search.end_dial(id) {
            return None;
        }
        let address = id.address;
        if self.finds_leader_gone(address, &outcome) {
            // The standbys take over on a complaint, so they are told at once.
            self.restart_search(Duration::ZERO);
            return None;
        }
        self.search.record(address, &outcome);
        match outcome {
            // The leader that it has is only cut off from its store, and has no successor yet.
            Ok(ToWorker::Welcome { term, .. }) if self.hears_leader() && self.leader?.term == term => return None,
            Ok(ToWorker::Welcome { term, timeouts }) if core.accepts(term) => {
                return Some(Leader { address, term, timeouts });
            }
            Ok(ToWorker::Dismiss(dismissal)) => {
                self.give_up(core, dismissal.into());
                return None;
            }
            Ok(ToWorker::Welcome { .. }) => {
                self.search.set_last_error("it leads in an earlier term than this worker has seen")
            }
            Ok(_) => {
                self.search.set_last_error("it is a standby, and the leader is not among the addresses given or not up")
            }
            Err(error) => match self.wrong_setting(address, &error).filter(|_| !core.is_placed()) {
                Some(error) => {
                    self.give_up(core, error);
                    return None;
                }
                None => self.search.set_last_error(error.to_string()),
            },
        }
        self.timers.start(Timer::Dial(address), self.redial_pause());
        self.check_invariants();
        None
    }

    /// Whether this outcome is the first to show that the lost leader is no longer at its address.
    fn finds_leader_gone(&mut self, address: usize, outcome: &Result<ToWorker, DialError>) -> bool {
        let is_leaders = self.leader.is_some_and(|leader| leader.address == address);
        match &mut self.connection {
            Connection::Closed { leader_is_gone } if is_leaders => {
                let is_gone = matches!(outcome, Ok(ToWorker::Standby) | Err(DialError::Refused(_)));
                !std::mem::replace(leader_is_gone, is_gone) && is_gone
            }
            _ => false,
        }
    }

    /// The error for a worker that has never had a leader, if `error` shows that more tries are of no use.
    fn wrong_setting(&self, address: usize, error: &DialError) -> Option<Error> {
        let text = || format!("cannot use the coordinator at {}: {error}", self.settings.addresses[address]);
        match error {
            DialError::Frame(_) if self.search.are_all_foreign() => Some(Error::Unreachable(text())),
            DialError::Frame(FrameError::TokenNeeded | FrameError::PeerHasNoToken | FrameError::WrongToken) => {
                Some(Error::Refused(text()))
            }
            _ => None,
        }
    }

    /// Turns to the leader that [`handle_dial`](Self::handle_dial) has given. Nothing more from an earlier connection
    /// may be handled after this.
    pub fn attach(&mut self, core: &mut Core, leader: Leader, profile: Arc<Profile>) {
        // Another thread may have ended this worker's part since the dial was handled.
        if !core.needs_leader() {
            self.actions.push_back(Action::Close);
            return self.stop();
        }
        (self.leader, self.connection) = (Some(leader), Connection::Open { is_cut_off: false });
        core.handle_welcome(leader.term, profile);
        self.reporter.start_over();
        self.start_poll();
        self.start_heartbeat();
        self.hear_leader();
        self.check_invariants();
    }

    /// A message on the connection to the leader.
    pub fn handle_message(&mut self, core: &mut Core, message: ToWorker, now: Time) {
        if !self.is_open() {
            return;
        }
        self.timers.advance(now);
        match message {
            ToWorker::Dismiss(Dismissal::NameInUse(reason)) => return self.wait_for_name(core, reason),
            ToWorker::Heartbeat { cut_off, .. } => {
                self.connection = Connection::Open { is_cut_off: cut_off && self.settings.addresses.len() > 1 };
            }
            _ => {}
        }
        self.hear_leader();
        match message {
            ToWorker::Heartbeat { stalled: true, .. } if core.is_draining() && core.can_save() => {
                self.give_up(core, Error::Unreachable("the coordinator cannot reach its store".into()));
            }
            ToWorker::Heartbeat { waiting, .. } => {
                if let Some(reason) = waiting.as_ref().filter(|_| waiting != self.waiting) {
                    self.log(Level::INFO, reason.to_string());
                }
                self.waiting = waiting;
            }
            ToWorker::Probe(suspects) => self.probe(core, &suspects),
            ToWorker::Itemize => self.actions.push_back(Action::Itemize),
            ToWorker::Candidate => {
                let seat = core.view().map(|view| view.id);
                core.handle_message(message);
                self.actions.push_back(Action::AbortWorkWithLost);
                if let Some(id) = seat {
                    self.log(Level::WARN, "was dropped from the job, and will join it again".into());
                    self.actions.push_back(Action::KeepLinks(Arc::new(View { id, members: Vec::new() })));
                }
            }
            ToWorker::View(_) | ToWorker::Seated { .. } => {
                core.handle_message(message);
                self.actions.push_back(Action::AbortWorkWithLost);
                self.actions.extend(core.view().cloned().map(Action::KeepLinks));
            }
            ToWorker::Lost(_) => {
                core.handle_message(message);
                self.actions.push_back(Action::AbortWorkWithLost);
            }
            _ => core.handle_message(message),
        }
        self.check_invariants();
    }

    fn probe(&mut self, core: &Core, suspects: &[Incarnation]) {
        let peers = suspects.iter().filter(|&&id| id != core.own()).filter_map(|&id| core.view()?.member(id));
        self.actions.push_back(Action::Probe(peers.cloned().collect()));
    }

    /// The name's owner may be a dead process that the leader is about to drop, so the worker tries until after that.
    fn wait_for_name(&mut self, core: &mut Core, reason: String) {
        let now = self.timers.now();
        if now - *self.name_refused_at.get_or_insert(now) > self.timeouts().silence * 6 / 5 {
            return self.give_up(core, Error::Refused(reason));
        }
        self.close(core, reason);
    }

    /// The connection to the leader has ended.
    pub fn handle_closed(&mut self, core: &mut Core, why: String, now: Time) {
        if self.is_open() {
            self.timers.advance(now);
            self.close(core, why);
        }
    }

    fn close(&mut self, core: &mut Core, why: String) {
        core.handle_disconnect();
        self.actions.push_back(Action::Close);
        if !core.needs_leader() {
            return self.stop();
        }
        (self.connection, self.quiet_since) = (Connection::Closed { leader_is_gone: false }, self.timers.now());
        self.search.set_last_error(why);
        self.timers.stop(Timer::Heartbeat);
        self.timers.stop(Timer::Silence);
        self.restart_search(SHORT_PAUSE);
        self.set_deadlines(core);
        self.check_invariants();
    }

    /// The answer to [`Action::GatherNews`].
    pub fn handle_news(&mut self, core: &mut Core, news: News, now: Time) {
        self.reporter.report(news, now).into_iter().for_each(|news| core.send_for_link(news));
    }

    /// Says whether the checkpoint directory hangs, with the error for that. Call it before each timeout.
    pub fn handle_checkpoint_hang(&mut self, hang: Option<String>) {
        if let Some(text) =
            self.reporter.set_hang(hang).map(|hang| format!("{hang}; training goes on without checkpoints"))
        {
            self.log(Level::ERROR, text);
        }
    }

    /// Ends this worker's part in the job with `error`, and the link with it.
    pub fn give_up(&mut self, core: &mut Core, error: Error) {
        let warning = format!("saves its state at the next step, and ends: {error}");
        core.lose_job(error);
        if core.is_orphaned() {
            self.log(Level::WARN, warning);
        }
        self.stop();
    }

    fn stop(&mut self) {
        self.stop_search();
        self.timers.stop_all();
        self.connection = Connection::Stopped;
        self.actions.push_back(Action::Stop);
    }

    fn hear_leader(&mut self) {
        self.quiet_since = self.timers.now();
        self.search.forget_standby();
        self.timers.start(Timer::Silence, self.timeouts().silence);
        self.timers.stop(Timer::Warning);
        self.timers.stop(Timer::GiveUp);
        if self.connection == (Connection::Open { is_cut_off: true }) {
            self.start_search(Duration::ZERO);
        } else {
            self.stop_search();
        }
        if std::mem::take(&mut self.has_warned) {
            self.log(Level::INFO, "reached the coordinator".into());
        }
    }

    /// Has every address dialled after `pause`, unless a search is running.
    fn start_search(&mut self, pause: Duration) {
        if self.search.start() {
            (0..self.settings.addresses.len()).for_each(|address| self.timers.start(Timer::Dial(address), pause));
        }
    }

    fn stop_search(&mut self) {
        if self.search.stop() {
            (0..self.settings.addresses.len()).for_each(|address| self.timers.stop(Timer::Dial(address)));
            self.actions.push_back(Action::CancelDials);
        }
    }

    fn restart_search(&mut self, pause: Duration) {
        self.stop_search();
        self.start_search(pause);
    }

    fn dial(&mut self, core: &Core, address: usize) {
        let (is_gone, silence) = (self.leader_is_gone(), self.timeouts().silence);
        let complaint = core.complaint(is_gone).filter(|_| is_gone || self.quiet_for() >= silence);
        let (id, patience) = (self.search.begin_dial(address), silence.max(Duration::from_secs(1)));
        self.actions.push_back(Action::Dial { id, complaint, patience });
    }

    fn redial_pause(&self) -> Duration {
        match self.quiet_for() < WARN_AFTER {
            true if self.hears_leader() => LONG_PAUSE,
            true if self.leader_is_gone() => SHORT_PAUSE,
            _ => REDIAL_PAUSE,
        }
    }

    /// Sets the timers of a worker that hears no leader. They depend on the core, which other threads change too.
    fn set_deadlines(&mut self, core: &Core) {
        if self.hears_leader() || self.connection == Connection::Stopped {
            return;
        }
        let patience = self.patience(core);
        self.timers.set(Timer::GiveUp, self.quiet_since.saturating_add(patience));
        if self.has_warned || patience <= 2 * WARN_AFTER {
            self.timers.stop(Timer::Warning);
        } else {
            self.timers.set(Timer::Warning, self.quiet_since + WARN_AFTER);
        }
    }

    /// How long this worker goes on without hearing a leader.
    fn patience(&self, core: &Core) -> Duration {
        let Timeouts { silence, step } = self.timeouts();
        if !core.is_placed() {
            self.settings.connect_timeout
        } else if !core.is_draining() {
            step
        } else if core.can_save() && !self.search.has_standby() {
            if self.is_open() { silence + DRAIN_PATIENCE } else { DRAIN_PATIENCE }
        } else {
            // Whoever sent SIGTERM will not wait long. This is time enough for a standby to take over.
            step.min(3 * silence)
        }
    }

    fn start_poll(&mut self) {
        self.timers.start(Timer::Poll, self.timeouts().heartbeat().clamp(SHORTEST_PERIOD, LONGEST_POLL));
    }

    fn start_heartbeat(&mut self) {
        self.timers.start(Timer::Heartbeat, self.timeouts().heartbeat().max(SHORTEST_PERIOD));
    }

    fn timeouts(&self) -> Timeouts {
        self.leader.map(|leader| leader.timeouts).unwrap_or_default()
    }

    fn quiet_for(&self) -> Duration {
        self.timers.now() - self.quiet_since
    }

    fn is_open(&self) -> bool {
        matches!(self.connection, Connection::Open { .. })
    }

    /// Whether there is a connection to a leader that has not been found silent.
    fn hears_leader(&self) -> bool {
        self.timers.is_running(Timer::Silence)
    }

    fn leader_is_gone(&self) -> bool {
        self.connection == Connection::Closed { leader_is_gone: true }
    }

    fn problem(&self) -> String {
        format!("cannot reach a coordinator at {}: {}", self.settings.addresses.join(","), self.search.last_error())
    }

    fn log(&mut self, level: Level, text: String) {
        self.actions.push_back(Action::Log(level, format!("{}: {text}", self.settings.name)));
    }
}
