//! The roster's record of one worker, and the transitions between its states.
//!
//! ```text
//!             without a seat                     with a seat
//! connect --> Arrived ------------ admit ------> Reported <-- reconnect -- Missing
//!                | make_candidate                   | confirm                 ^ disconnect, from any
//!                v                                  v
//!             Candidate <-> Spare -- admit --> Admitted -- confirm --> Member
//!                ^ make_candidate                                        | begin_leaving, from any
//!             Dropped <------------------- unseat ------------------- Leaving
//! ```

use std::sync::Arc;

use reknit_protocol::{Dismissal, Incarnation, Memory, Profile, ViewId};

use crate::core::actions::LinkId;
use crate::core::notes::Cause;

/// A member's removal, decided and not yet stored.
#[derive(Clone, Debug)]
pub struct Departure {
    pub cause: Cause,
    /// The rest of a sentence that begins with the member's name.
    pub reason: String,
    /// What to tell it afterwards. Without one, it may come back as a joiner.
    pub farewell: Option<Dismissal>,
}

/// Where a worker stands. It has a seat from the start of the write that admits it to the end of the write that
/// removes it, even if it is long dead.
#[derive(Clone, Debug)]
enum State {
    /// It has reported what it remembers, and has been told nothing.
    Arrived(Memory),
    /// It has been told that it is not in the view.
    Candidate,
    /// A candidate whose request for a plan has been checked at a gate. It needs no other gate until there is room.
    Spare,
    /// It has lost its seat, and still takes itself for a member.
    Dropped,

    /// It has a seat and no connection.
    Missing,
    /// It has a seat, has reported what it remembers, and has been told nothing.
    Reported(Memory),
    /// A candidate or a spare in the view that is being stored.
    Admitted { is_spare: bool },
    /// It has been told that it is in the view, which it has been since this one.
    Member { since: ViewId },
    /// The next write removes it. `was` is one of the four states above, and goes on following its connection.
    Leaving { departure: Departure, was: Box<State> },
}

#[derive(Debug)]
pub struct Worker {
    profile: Arc<Profile>,
    link: Option<LinkId>,
    state: State,
    is_draining: bool,
    /// Whether it is certain not to take up its seat again.
    is_written_off: bool,
    /// Whether it took itself for a holder when it last connected.
    has_returned: bool,
    /// The subgroups that it is in, for status.
    groups: Vec<String>,
}

impl Worker {
    /// A worker that has a seat, and that this leader has no connection to.
    pub(super) fn missing(profile: Arc<Profile>) -> Worker {
        let (state, groups) = (State::Missing, Vec::new());
        Worker { profile, link: None, state, is_draining: false, is_written_off: false, has_returned: false, groups }
    }

    /// A worker without a seat that has just reported.
    pub(super) fn arrived(link: LinkId, profile: Arc<Profile>, memory: Memory, is_draining: bool) -> Worker {
        let has_returned = memory.last_commit.is_some();
        Worker {
            link: Some(link),
            state: State::Arrived(memory),
            is_draining,
            has_returned,
            ..Worker::missing(profile)
        }
    }

    pub fn id(&self) -> Incarnation {
        self.profile.id.incarnation
    }

    pub fn name(&self) -> &str {
        &self.profile.id.name
    }

    pub fn profile(&self) -> &Arc<Profile> {
        &self.profile
    }

    pub fn groups(&self) -> &[String] {
        &self.groups
    }

    pub(super) fn link(&self) -> Option<LinkId> {
        self.link
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn is_written_off(&self) -> bool {
        self.is_written_off
    }

    pub fn has_returned(&self) -> bool {
        self.has_returned
    }

    pub fn is_seated(&self) -> bool {
        !matches!(self.state, State::Arrived(_) | State::Candidate | State::Spare | State::Dropped)
    }

    /// Whether it is a member that has been told so, is connected, and is not leaving.
    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Member { .. })
    }

    /// Whether the last thing that it was told is that it is not in the view.
    pub fn is_candidate(&self) -> bool {
        matches!(self.presence(), State::Candidate | State::Spare | State::Admitted { .. })
    }

    pub fn is_spare(&self) -> bool {
        matches!(self.state, State::Spare)
    }

    pub fn is_dropped(&self) -> bool {
        matches!(self.state, State::Dropped)
    }

    /// Whether it has had a seat in a replica, and has lost it. Its processes may then stand at different points.
    pub fn has_lost_replica(&self) -> bool {
        let has_had_seat = self.is_dropped() || self.memory().is_some_and(|memory| memory.since.is_some());
        self.profile.replica_size() > 1 && has_had_seat && !self.is_seated()
    }

    /// The view that admitted it, if the last thing that it was told is that it is a member.
    pub fn since(&self) -> Option<ViewId> {
        if let State::Member { since } = self.presence() { Some(*since) } else { None }
    }

    /// What it has reported, if it has been told nothing since.
    pub fn memory(&self) -> Option<Memory> {
        if let State::Arrived(memory) | State::Reported(memory) = self.presence() { Some(*memory) } else { None }
    }

    /// Whether its request for a plan counts. `since` is the view that had admitted it when it asked.
    pub fn may_enter(&self, since: Option<ViewId>, job_has_committed: bool) -> bool {
        match (self.since(), since) {
            // A request from an earlier seat was sent before the worker forgot its past (rule 7). It will ask again.
            (Some(own), Some(since)) => own == since,
            // A founder looks for checkpoints first, and so asks again once it knows that it is one.
            (Some(_), None) => job_has_committed,
            (None, None) => self.is_candidate(),
            (None, Some(_)) => false,
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.departure().is_some()
    }

    pub fn cause_of_leaving(&self) -> Option<Cause> {
        self.departure().map(|departure| departure.cause)
    }

    /// Its name and why it is leaving, as a sentence.
    pub fn describe_departure(&self) -> Option<String> {
        self.departure().map(|departure| format!("{} {}", self.name(), departure.reason))
    }

    pub(super) fn departure(&self) -> Option<&Departure> {
        if let State::Leaving { departure, .. } = &self.state { Some(departure) } else { None }
    }

    /// Its state, apart from whether it is leaving.
    fn presence(&self) -> &State {
        if let State::Leaving { was, .. } = &self.state { was } else { &self.state }
    }

    fn presence_mut(&mut self) -> &mut State {
        match &mut self.state {
            State::Leaving { was, .. } => was,
            state => state,
        }
    }

    pub(super) fn reconnect(&mut self, link: LinkId, profile: Arc<Profile>, memory: Memory, is_draining: bool) {
        debug_assert!(matches!(self.presence(), State::Missing), "{self:?} reconnects");
        (self.link, self.profile, self.is_draining) = (Some(link), profile, is_draining);
        self.has_returned = memory.last_commit.is_some();
        *self.presence_mut() = State::Reported(memory);
    }

    /// For a worker with a seat. One without is forgotten instead.
    pub(super) fn disconnect(&mut self) {
        debug_assert!(self.is_seated(), "{self:?} is kept without a connection");
        (self.link, self.is_draining, self.groups) = (None, false, Vec::new());
        *self.presence_mut() = State::Missing;
    }

    pub(super) fn make_candidate(&mut self) {
        debug_assert!(matches!(self.state, State::Arrived(_) | State::Dropped), "{self:?} becomes a candidate");
        self.state = State::Candidate;
    }

    /// Turns a candidate into a spare, or back. It does nothing to other workers.
    pub(super) fn set_spare(&mut self, spare: bool) {
        match self.presence_mut() {
            state @ (State::Candidate | State::Spare) => *state = if spare { State::Spare } else { State::Candidate },
            State::Admitted { is_spare } => *is_spare = spare,
            _ => {}
        }
    }

    pub(super) fn admit(&mut self) {
        self.state = match self.state {
            State::Arrived(memory) => State::Reported(memory),
            State::Candidate | State::Spare => State::Admitted { is_spare: self.is_spare() },
            _ => unreachable!("{self:?} is admitted"),
        };
    }

    /// The view with its seat is stored, and it is being told so.
    pub(super) fn confirm(&mut self, since: ViewId) {
        debug_assert!(matches!(self.state, State::Reported(_) | State::Admitted { .. }), "{self:?} is confirmed");
        self.state = State::Member { since };
    }

    pub(super) fn begin_leaving(&mut self, departure: Departure) {
        debug_assert!(self.is_seated() && !self.is_leaving(), "{self:?} begins to leave");
        self.state = State::Leaving { departure, was: Box::new(self.state.clone()) };
    }

    pub(super) fn stop_leaving(&mut self) {
        self.state = self.presence().clone();
    }

    /// Takes the seat of a connected worker. One that is not connected is forgotten instead.
    pub(super) fn unseat(&mut self) {
        self.is_written_off = false;
        self.state = match *self.presence() {
            State::Reported(memory) => State::Arrived(memory),
            State::Admitted { is_spare: true } => State::Spare,
            State::Admitted { is_spare: false } => State::Candidate,
            State::Member { .. } => State::Dropped,
            _ => unreachable!("{self:?} is unseated"),
        };
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    pub(super) fn write_off(&mut self) {
        self.is_written_off = true;
    }

    pub(super) fn set_groups(&mut self, groups: Vec<String>) {
        self.groups = groups;
    }

    pub(super) fn check(&self) {
        assert_eq!(matches!(self.presence(), State::Missing), self.link.is_none(), "{self:?}");
        assert!(self.is_seated() || !self.is_written_off, "{self:?} is written off without a seat");
        // One that has lost its replica is told once it has named its diverged tensors.
        assert!(!self.is_dropped() || self.has_lost_replica(), "{self:?} has not been told that it was dropped");
    }
}
