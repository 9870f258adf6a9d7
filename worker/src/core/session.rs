//! This worker's conversation with one leader, and the messages that wait to be sent in it.

use std::collections::VecDeque;
use std::sync::Arc;

use reknit_protocol::{Attempt, Ballot, Keeping, Memory, Policy, Profile, Report, Term, ToCoordinator};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Closed,
    /// The worker has reported to the leader, which has not given it a role yet.
    Reported,
    Ready,
}

#[derive(Debug, Default)]
pub struct Session {
    /// The latest term that this worker has answered.
    term: Term,
    phase: Phase,
    outbox: VecDeque<ToCoordinator>,
    // These three are the same in every `Report`, which describes them.
    policy: Policy,
    checkpoints: Option<bool>,
    first_state: Option<u64>,
    /// The job's `--start-workers`, once a leader has said. It may differ from this worker's.
    start_workers: Option<u32>,
    /// What the program has recorded, until the next vote.
    recorded: Vec<(String, u64)>,
}

impl Session {
    pub fn new(policy: Policy, checkpoints: Option<bool>) -> Session {
        Session { policy, checkpoints, ..Session::default() }
    }

    pub fn set_first_state(&mut self, first_state: Option<u64>) {
        self.first_state = first_state;
    }

    pub fn set_start_workers(&mut self, count: u32) {
        self.start_workers = Some(count);
    }

    pub fn start_workers(&self) -> u32 {
        self.start_workers.unwrap_or(self.policy.start)
    }

    pub fn set_recorded(&mut self, recorded: Vec<(String, u64)>) {
        self.recorded = recorded;
    }

    /// Queues a vote, after what the program has recorded in its attempt.
    pub fn send_vote(&mut self, attempt: Attempt, ballot: Ballot) {
        if !self.recorded.is_empty() {
            let recorded = std::mem::take(&mut self.recorded);
            self.send(ToCoordinator::Recorded(attempt, recorded));
        }
        self.send(ToCoordinator::Vote { attempt, ballot });
    }

    /// Rule 4: a worker ignores terms below the latest that it has answered.
    pub fn accepts(&self, term: Term) -> bool {
        term >= self.term
    }

    /// Reports to the leader of `term`.
    pub fn open(
        &mut self,
        term: Term,
        profile: Arc<Profile>,
        memory: Memory,
        draining: bool,
        (keeping, offered): (Keeping, Option<Keeping>),
    ) {
        debug_assert!(self.phase == Phase::Closed && self.outbox.is_empty(), "a leader gets another's messages");
        (self.term, self.phase) = (term, Phase::Reported);
        let Session { policy, checkpoints, first_state, .. } = *self;
        let report = Report { profile, policy, memory, draining, checkpoints, first_state, keeping, offered };
        self.outbox.push_back(ToCoordinator::Report(report));
    }

    /// The leader has given this worker a role.
    pub fn set_ready(&mut self) {
        self.phase = Phase::Ready;
    }

    pub fn close(&mut self) {
        self.phase = Phase::Closed;
        self.outbox.clear();
    }

    /// Queues a message, unless no leader is ready for it. The caller sends again what still matters once one is.
    pub fn send(&mut self, message: ToCoordinator) {
        if self.is_ready() {
            self.outbox.push_back(message);
        }
    }

    /// Queues a message that a leader takes from a worker without a role too.
    pub fn send_in_any_phase(&mut self, message: ToCoordinator) {
        self.outbox.push_back(message);
    }

    pub fn poll_transmit(&mut self) -> Option<ToCoordinator> {
        self.outbox.pop_front()
    }

    /// `None` before this worker has answered any leader.
    pub fn term(&self) -> Option<Term> {
        (self.term > Term(0)).then_some(self.term)
    }

    pub fn is_open(&self) -> bool {
        self.phase != Phase::Closed
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    /// Whether this worker has a checkpoint directory.
    pub fn has_checkpoints(&self) -> bool {
        self.checkpoints.is_some()
    }
}
