//! Telling the coordinator what the program is waiting for, once a wait has lasted.

use std::sync::Arc;

use reknit_protocol::{Awaited, Blocked, CallId, Lane, ToCoordinator};

use super::Core;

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
pub(super) struct Waits {
    current: Option<Wait>,
    /// Whether a wait for the coordinator has lasted.
    lasted: bool,
    /// Whether the program makes calls from more than one thread.
    threaded: bool,
    /// The lane of each unfinished piece of work in the background that may make any calls.
    open_ended: Vec<Lane>,
    reported: Option<Awaited>,
    deadlock: Option<Arc<str>>,
}

impl Core {
    pub fn begin_wait(&mut self, wait: Wait) {
        self.waits.current = Some(wait);
        self.review_wait();
    }

    pub fn end_wait(&mut self) {
        (self.waits.current, self.waits.lasted) = (None, false);
        self.review_wait();
    }

    pub fn is_waiting(&self) -> bool {
        self.waits.current.is_some()
    }

    /// The wait for the coordinator has lasted long enough to report.
    pub fn wait_has_lasted(&mut self) {
        self.waits.lasted = true;
        self.review_wait();
    }

    /// Says whether `call` has moved nothing for long enough to report.
    pub fn set_stuck(&mut self, call: CallId, stuck: bool) {
        if let Some(running) = self.calls.running.get_mut(&call) {
            running.stuck = stuck;
            self.review_wait();
        }
    }

    pub fn begin_open_ended(&mut self, lane: Lane) {
        self.waits.open_ended.push(lane);
    }

    pub fn end_open_ended(&mut self, lane: Lane) {
        self.waits.open_ended.iter().position(|&other| other == lane).map(|at| self.waits.open_ended.swap_remove(at));
        if self.waits.reported.is_some() {
            self.repeat_wait();
        }
    }

    pub fn note_second_thread(&mut self) {
        self.waits.threaded = true;
    }

    /// The deadlock that a wait for the coordinator has been found to be part of.
    pub fn take_deadlock(&mut self) -> Option<Arc<str>> {
        self.waits.deadlock.take()
    }

    pub(super) fn fail_wait(&mut self, text: &Arc<str>) {
        if self.waits.current == Some(Wait::Coordinator) {
            self.waits.deadlock = Some(text.clone());
        }
    }

    pub(super) fn repeat_wait(&mut self) {
        self.waits.reported = None;
        self.review_wait();
    }

    pub(super) fn review_wait(&mut self) {
        let mut stuck = self.calls.running.iter().filter(|(_, running)| running.stuck);
        let awaited = match self.waits.current {
            Some(Wait::Lane(lane)) => stuck
                .find(|(call, running)| call.lane == lane || running.within == Some(lane))
                .map(|(call, _)| Awaited::Call(*call)),
            Some(Wait::AllLanes) => stuck.next().map(|(call, _)| Awaited::Call(*call)),
            Some(Wait::Coordinator) if self.waits.lasted => Some(Awaited::End(self.calls.scope())),
            _ => None,
        };
        if std::mem::replace(&mut self.waits.reported, awaited) != awaited {
            self.send(ToCoordinator::Blocked(awaited.map(|awaited| self.describe(awaited))));
        }
    }

    fn describe(&self, awaited: Awaited) -> Blocked {
        let scope = self.calls.scope();
        let mut entered = self.calls.entered.clone();
        // A lane with work in the background may make any number of calls while the program waits.
        let held_up = |lane: Lane, call: CallId| call.lane == lane || self.calls.running[&call].within == Some(lane);
        let elsewhere = |lane: &&Lane| !matches!(awaited, Awaited::Call(call) if held_up(**lane, call));
        let certain = !self.waits.threaded && !self.waits.open_ended.iter().any(|lane| elsewhere(&lane));
        entered.extend(self.calls.turns.keys().filter(elsewhere).map(|&lane| ((scope, lane), u64::MAX)));
        // The report must fit a frame.
        let certain = certain && entered.len() <= crate::group::MOST_GROUPS as usize;
        let (what, members) = match awaited {
            Awaited::End(_) if scope.after => ("the start of the next step".into(), None),
            Awaited::End(_) => (format!("the commit of step {}", scope.attempt.step), None),
            Awaited::Call(call) => {
                let running = &self.calls.running[&call];
                let members = running.team.members().iter().map(|member| member.incarnation());
                let everyone = self.base().is_some_and(|view| view.members.len() == running.team.size());
                let what = format!("{} #{} of group {:?}", running.verb, call.sequence, running.team.name());
                (what, (!everyone).then(|| members.collect()))
            }
        };
        Blocked { what, awaited, members, entered: certain.then_some(entered), since: self.calls.since }
    }
}
