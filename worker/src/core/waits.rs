//! What the program is waiting for or busy with, and what the leader has been told of that.

use std::sync::Arc;

use reknit_protocol::{Awaited, Blocked, Lane, ToCoordinator};

use super::calls::Calls;
use super::lanes::Lanes;

/// How many groups a worker may have at once. With more, the report of a wait would not fit a frame.
pub const MOST_GROUPS: u32 = 16_384;

/// What the program's thread can wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    /// The calls on this lane.
    Lane(Lane),
    /// The calls on every lane.
    AllLanes,
    /// A verdict or a plan.
    Coordinator,
}

#[derive(Debug, Default)]
pub struct Waits {
    current: Option<Wait>,
    /// Whether a wait for the coordinator has lasted long enough to report.
    has_lasted: bool,
    /// Whether the program makes calls from more than one thread.
    is_threaded: bool,
    reported: Option<Awaited>,
    /// The error for a wait for the coordinator that is part of a deadlock.
    deadlock: Option<Arc<str>>,
    /// The work that this worker is doing for all members.
    busy: Option<String>,
}

impl Waits {
    pub fn check_invariants(&self, calls: &Calls) {
        if let Some(Awaited::Call(call)) = self.reported {
            assert!(calls.team(call).is_some(), "the leader was told of a wait for a call that has ended");
        }
    }

    pub fn begin(&mut self, wait: Wait) {
        self.current = Some(wait);
    }

    pub fn end(&mut self) {
        (self.current, self.has_lasted) = (None, false);
    }

    pub fn is_waiting(&self) -> bool {
        self.current.is_some()
    }

    pub fn mark_lasted(&mut self) {
        self.has_lasted = true;
    }

    pub fn mark_threaded(&mut self) {
        self.is_threaded = true;
    }

    /// The program's wait is part of a deadlock. A wait for a call gets its error from that call instead.
    pub fn mark_deadlocked(&mut self, text: Arc<str>) {
        if self.current == Some(Wait::Coordinator) {
            self.deadlock = Some(text);
        }
    }

    pub fn take_deadlock(&mut self) -> Option<Arc<str>> {
        self.deadlock.take()
    }

    pub fn set_busy(&mut self, busy: Option<String>) {
        self.busy = busy;
    }

    pub fn busy(&self) -> Option<&String> {
        self.busy.as_ref()
    }

    /// Has the next [`review`](Self::review) report the wait again. Says whether one had been reported.
    pub fn forget_report(&mut self) -> bool {
        self.reported.take().is_some()
    }

    /// The report for the leader, if the wait that has lasted is no longer the one that it knows of.
    pub fn review(&mut self, calls: &Calls, lanes: &Lanes) -> Option<ToCoordinator> {
        let awaited = match self.current {
            Some(Wait::Lane(lane)) => calls.stuck().find(|&call| calls.holds_up(call, lane)).map(Awaited::Call),
            Some(Wait::AllLanes) => calls.stuck().next().map(Awaited::Call),
            Some(Wait::Coordinator) if self.has_lasted => Some(Awaited::End(calls.scope())),
            _ => None,
        };
        let has_changed = std::mem::replace(&mut self.reported, awaited) != awaited;
        has_changed.then(|| ToCoordinator::Blocked(awaited.map(|awaited| self.describe(awaited, calls, lanes))))
    }

    fn describe(&self, awaited: Awaited, calls: &Calls, lanes: &Lanes) -> Blocked {
        let scope = calls.scope();
        // A lane with work in the background may make any number of calls while the program waits.
        let can_go_on = |lane: Lane| !matches!(awaited, Awaited::Call(call) if calls.holds_up(call, lane));
        let mut counts = calls.counts().clone();
        counts.extend(lanes.in_use().filter(|&lane| can_go_on(lane)).map(|lane| ((scope, lane), u64::MAX)));
        let are_final = !self.is_threaded && !lanes.open_ended().any(can_go_on);
        let entered = (are_final && counts.len() <= MOST_GROUPS as usize).then_some(counts);
        let (what, members) = match awaited {
            Awaited::End(_) if scope.after => ("the start of the next step".into(), None),
            Awaited::End(_) => (format!("the commit of step {}", scope.attempt.step), None),
            Awaited::Call(call) => calls.describe(call),
        };
        Blocked { what, awaited, members, entered, since: calls.oldest_scope() }
    }
}
