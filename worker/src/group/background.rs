//! Work that runs while the program does something else: its place in its lane's order, and the handle on its outcome.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::{EarlyLaunch, Event, Stream, panic_message};
use reknit_protocol::Lane;

use super::call::Turn;
use super::caller::{Caller, lane_held};
use super::groups::Groups;
use super::lane::{LaneKind, Started};
use crate::core::{LaneTeam, Narrowed, Wait};
use crate::error::{Error, Result};
use crate::host::{Host, ending};

/// How work ended, what retries had left of its team by then, and the end of what it put on a GPU.
type Ending<T> = (std::thread::Result<Result<T>>, Option<Narrowed>, Option<Arc<Event>>);

struct Slot<T>(Mutex<Option<Ending<T>>>);

impl<T> Slot<T> {
    fn new(outcome: Option<Result<T>>) -> Arc<Slot<T>> {
        Arc::new(Slot(Mutex::new(outcome.map(|outcome| (Ok(outcome), None, None)))))
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let Some((Ok(Err(error @ (Error::Mismatch(_) | Error::MemberLost(_)))), ..)) = self.0.get_mut() {
            tracing::error!("a collective that was started and never waited for has failed: {error}");
        }
    }
}

/// Work that runs in the background. It finishes before its step's vote or the next step's start, waited for or not.
/// If it ends in a mismatch inside a step and has not been waited for, that step's commit gives the error.
#[must_use = "wait for it, or its errors are only logged"]
pub struct Handle<T> {
    groups: Arc<Groups>,
    lane: Lane,
    stream: Stream,
    slot: Arc<Slot<T>>,
}

impl<T> Handle<T> {
    /// The handle of work that has ended already.
    fn finished(caller: &Caller, outcome: Result<T>) -> Handle<T> {
        let (groups, slot) = (caller.groups().clone(), Slot::new(Some(outcome)));
        Handle { groups, lane: Lane::default(), stream: caller.stream(), slot }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.0.lock().is_some()
    }

    /// Has [`wait`](Self::wait) order `stream` after the work, and not the stream that it was started on.
    pub fn on_stream(self, stream: Stream) -> Handle<T> {
        Handle { stream, ..self }
    }

    /// Results on a GPU are ready for the work that is put on the group's stream after this.
    pub fn wait(self) -> Result<T> {
        let (runtime, in_background) = (self.groups.runtime(), lane_held().is_some());
        let _waiting = (!in_background).then(|| runtime.waiting(Wait::Lane(self.lane)));
        let (outcome, narrowed, done) = runtime.block(|_| self.slot.0.lock().take(), |_| {});
        narrowed
            .filter(|_| !in_background)
            .into_iter()
            .for_each(|narrowed| runtime.with(|core| core.publish_team(narrowed)));
        if let Ok(Err(Error::Mismatch(text))) = &outcome {
            self.groups.note_reported(text);
        }
        done.map(|done| done.hold_back(self.stream)).transpose()?;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// What is known of the calls that some work will make.
pub(super) enum Calls {
    /// It is the program's, and may make any.
    Any,
    /// It calls only its own lane. The first call may have been launched already.
    OwnLane(Option<EarlyLaunch>),
}

/// A place in a lane's order. If it is dropped unused, because the job has ended, the handle still gets an answer.
pub(crate) struct Queued<T> {
    caller: Caller,
    lane: Lane,
    /// `None` once the turn has been taken.
    turn: Option<u64>,
    is_open_ended: bool,
    early: Option<EarlyLaunch>,
    /// Whether it may still launch something on the GPU, which other calls must not overtake.
    is_unlaunched: bool,
    slot: Option<Arc<Slot<T>>>,
}

impl<T> Queued<T> {
    /// Takes the next place in `lane`.
    pub(super) fn new(caller: &Caller, lane: Lane, calls: Calls) -> (Queued<T>, Handle<T>) {
        let (groups, slot, stream) = (caller.groups().clone(), Slot::new(None), caller.stream());
        let (is_open_ended, early) = match calls {
            Calls::Any => (true, None),
            Calls::OwnLane(early) => (false, early),
        };
        let turn = Some(caller.runtime().with(|core| {
            is_open_ended.then(|| core.begin_open_ended(lane));
            core.take_turn(lane)
        }));
        // What the program puts on its stream from now on must not hold the work up. A failure here shows at the launch.
        let gpu = caller.runtime().gpu().filter(|_| early.is_none());
        let (caller, is_unlaunched) = (caller.ready_at(gpu.and_then(|gpu| gpu.mark(stream).ok())), gpu.is_some());
        is_unlaunched.then(|| groups.call_plan().add_unlaunched(lane));
        let queued = Queued { caller, lane, turn, is_open_ended, early, is_unlaunched, slot: Some(slot.clone()) };
        (queued, Handle { groups, lane, stream, slot })
    }

    /// Waits for the turn, runs `work`, and gives its outcome to the handle. After a panic, other members would wait in
    /// vain for its calls, so this worker leaves the job.
    pub(super) fn run(mut self, work: impl FnOnce(Caller) -> Result<T>) {
        let runtime = self.caller.runtime().clone();
        let _turn = self.turn.take().map(|turn| Turn::wait(&runtime, self.lane, turn));
        let work = AssertUnwindSafe(|| work(self.caller.clone()));
        let (outcome, done) = self.caller.work_in_lane(self.lane, self.early.take(), || catch_unwind(work));
        self.note_launched();
        match &outcome {
            Ok(Err(Error::Mismatch(text))) => self.caller.groups().note_mismatch(text.clone()),
            Ok(_) => {}
            Err(panic) => {
                let (name, cause) = (self.caller.selection().name(), panic_message(&**panic));
                runtime.fail(Error::System(format!("work in the background on group {name:?} has panicked: {cause}")));
            }
        }
        let narrowed = runtime.with(|core| {
            self.is_open_ended.then(|| core.end_open_ended(self.lane));
            core.narrowed(self.lane)
        });
        if let Some(slot) = self.slot.take() {
            *slot.0.lock() = Some((outcome, narrowed, done));
        }
    }

    fn note_launched(&mut self) {
        if std::mem::take(&mut self.is_unlaunched) {
            self.caller.groups().call_plan().remove_unlaunched(self.lane);
        }
    }
}

impl<T> Drop for Queued<T> {
    fn drop(&mut self) {
        self.note_launched();
        if let Some(slot) = self.slot.take() {
            self.caller.runtime().update(|core| {
                let error = ending(core).unwrap_or_else(|| Error::Invalid("this worker has left the job".into()));
                *slot.0.lock() = Some((Ok(Err(error)), None, None));
                self.turn.inspect(|_| core.end_turn(self.lane));
            });
        }
    }
}

impl<T: Send, W: FnOnce(Caller) -> Result<T> + Send> Started for (Queued<T>, W) {
    fn run(self: Box<Self>) {
        self.0.run(self.1);
    }
}

/// Sends `work` to the actor of the lane `kind`, in which the members of `lane_team` call.
pub(super) fn start<T: Send + 'static>(
    caller: &Caller,
    kind: LaneKind,
    calls: Calls,
    lane_team: Result<Option<LaneTeam>>,
    work: impl FnOnce(Caller) -> Result<T> + Send + 'static,
) -> Handle<T> {
    match lane_team {
        Ok(Some(LaneTeam { lane, .. })) if lane_held() != Some(lane) => caller.selection().send(kind, || {
            let (queued, handle) = Queued::new(caller, lane, calls);
            (Box::new((queued, work)), handle)
        }),
        // There is nothing to wait for on a non-member, or for work that already has the lane's turn.
        other => Handle::finished(caller, other.and_then(|_| work(caller.clone()))),
    }
}
