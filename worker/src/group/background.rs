//! Collectives that run while the program does something else. Each lane that is used that way gets a mailbox, whose work
//! runs in order on one of the worker's [`LaneThreads`].

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::{EarlyLaunch, Event, Stream, Team, catch_panic, panic_message};
use reknit_protocol::Lane;

use super::agreement::Turn;
use super::lane_threads::{LaneThreads, Mailbox};
use super::planned::Unlaunched;
use super::{Group, Peer};
use crate::core::{Narrowed, Roster, Wait};
use crate::station::{Station, ending};
use crate::{Error, Result};

/// The lanes of one group, which run independently of each other.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Queue {
    Collectives,
    Pair(Peer),
}

pub(super) type Actors = Mutex<HashMap<Queue, Arc<Mailbox>>>;

/// The work that a lane's thread is running.
struct Working {
    /// The lane whose turn it holds, and the group that it was given.
    lane: Lane,
    group: Group,
    /// What has been launched for its call already.
    early: Option<EarlyLaunch>,
    /// The end of what it has left running on a GPU.
    done: Option<Arc<Event>>,
}

thread_local! {
    static WORKING: RefCell<Option<Working>> = const { RefCell::new(None) };
}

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
    station: Arc<Station>,
    lane: Lane,
    stream: Stream,
    slot: Arc<Slot<T>>,
}

impl<T> Handle<T> {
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
        let in_background = WORKING.with_borrow(Option::is_some);
        let _waiting = (!in_background).then(|| self.station.waiting(Wait::Lane(self.lane)));
        let (outcome, narrowed, done) = self.station.block(|_| self.slot.0.lock().take(), |_| {});
        narrowed
            .filter(|_| !in_background)
            .into_iter()
            .for_each(|narrowed| self.station.with(|core| core.show(narrowed)));
        if let Ok(Err(Error::Mismatch(text))) = &outcome {
            self.station.unheard.lock().retain(|other| other != text);
        }
        done.map(|done| done.hold_back(self.stream)).transpose()?;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// A place in a lane's queue. If the work is dropped unrun, because the job has ended, the handle still gets an answer.
struct Queued<T> {
    group: Group,
    lane: Lane,
    /// `None` once the turn has been taken.
    turn: Option<u64>,
    open_ended: bool,
    early: Option<EarlyLaunch>,
    unlaunched: Option<Unlaunched>,
    slot: Option<Arc<Slot<T>>>,
}

impl<T> Queued<T> {
    /// Runs the work. After a panic, other members would wait in vain for its calls, so this worker leaves the job.
    fn run(mut self, work: impl FnOnce(&Group) -> Result<T>) {
        if let Err(panic) = catch_panic("a lane", || self.run_in_turn(work)) {
            WORKING.take();
            self.group.station().update(|state| state.core.fail(Error::System(panic)));
        }
    }

    fn run_in_turn(&mut self, work: impl FnOnce(&Group) -> Result<T>) {
        let station = self.group.station();
        let _turn = self.turn.take().map(|turn| Turn::wait(station, self.lane, turn));
        WORKING.set(Some(Working { lane: self.lane, group: self.group.clone(), early: self.early.take(), done: None }));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&self.group)));
        let done = WORKING.take().and_then(|working| working.done);
        self.unlaunched = None;
        match &outcome {
            Ok(Err(Error::Mismatch(text))) => station.unheard.lock().push(text.clone()),
            Ok(_) => {}
            Err(panic) => {
                let (name, cause) = (self.group.name(), panic_message(&**panic));
                let error = Error::System(format!("work in the background on group {name:?} has panicked: {cause}"));
                station.update(|state| state.core.fail(error));
            }
        }
        let narrowed = station.with(|core| {
            self.open_ended.then(|| core.end_open_ended(self.lane));
            core.narrowed(self.lane)
        });
        if let Some(slot) = self.slot.take() {
            *slot.0.lock() = Some((outcome, narrowed, done));
        }
    }
}

impl<T> Drop for Queued<T> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            self.group.station().update(|state| {
                let error =
                    ending(&state.core).unwrap_or_else(|| Error::Invalid("this worker has left the job".into()));
                *slot.0.lock() = Some((Ok(Err(error)), None, None));
                self.turn.inspect(|_| state.core.end_turn(self.lane));
            });
        }
    }
}

impl Group {
    /// Runs `work` in the background, where it makes this group's calls through its argument.
    ///
    /// A group's calls keep the order in which they were made or started. Different groups run independently. Ranks
    /// in `work` are those of the group as it is now, whoever is lost before its turn comes. If `work` panics, this
    /// worker leaves the job, and [`Handle::wait`] resumes the panic.
    ///
    /// ```
    /// # use reknit_worker::{Job, Op, Tensor};
    /// # let job = Job::join()?;
    /// let x = Tensor::from(vec![1.0_f32, 2.0]);
    /// let handle = job.world().start(move |world| world.all_reduce(&x, Op::Sum));
    /// assert_eq!(handle.wait()?.unwrap().as_slice::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), reknit_worker::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(&self, work: impl FnOnce(&Group) -> Result<T> + Send + 'static) -> Handle<T> {
        self.pinned().start_on(Queue::Collectives, true, None, self.roster_to_call("start"), work)
    }

    /// [`start`](Self::start) for `work` that calls no other group, and neither sends nor receives.
    #[doc(hidden)]
    pub fn start_call<T: Send + 'static>(&self, work: impl FnOnce(&Group) -> Result<T> + Send + 'static) -> Handle<T> {
        self.start_launched(None, work)
    }

    /// [`start_call`](Self::start_call) for the one call for which [`launch_ahead`](Self::launch_ahead) gave `early`.
    #[doc(hidden)]
    pub fn start_launched<T: Send + 'static>(
        &self,
        early: Option<EarlyLaunch>,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        self.pinned().start_on(Queue::Collectives, false, early, self.roster_to_call("start"), work)
    }

    pub(super) fn take_early_launch(&self) -> Option<EarlyLaunch> {
        WORKING.with_borrow_mut(|working| working.as_mut()?.early.take())
    }

    /// Has the caller's stream wait for `done`: now, or in the background when the handle is waited for.
    pub(super) fn order_after(&self, done: Arc<Event>) -> Result<()> {
        WORKING.with_borrow_mut(|working| {
            match working {
                Some(working) => working.done = Some(done),
                None => done.hold_back(self.stream)?,
            }
            Ok(())
        })
    }

    /// The lane whose turn this thread holds, if it is running work in the background.
    pub(super) fn lane_held(&self) -> Option<Lane> {
        WORKING.with_borrow(|working| working.as_ref().map(|working| working.lane))
    }

    /// The team that this group was pinned to, if this thread is running work that was started on it.
    pub(super) fn team_of_work(&self) -> Option<Arc<Team>> {
        let same = |group: &&Group| group.shared.lane == self.shared.lane;
        WORKING.with_borrow(|working| working.as_ref().map(|working| &working.group).filter(same)?.pinned.clone())
    }

    pub(super) fn start_on<T: Send + 'static>(
        &self,
        queue: Queue,
        open_ended: bool,
        early: Option<EarlyLaunch>,
        roster: Result<Option<Roster>>,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let station = self.shared.station.clone();
        let lane = match roster {
            Ok(Some(Roster { lane, .. })) if self.lane_held() != Some(lane) => lane,
            // There is nothing to wait for on a non-member, or for work that already has the lane's turn.
            other => {
                return Handle {
                    station,
                    lane: Lane::default(),
                    stream: self.stream,
                    slot: Slot::new(Some(other.and_then(|_| work(self)))),
                };
            }
        };
        let slot = Slot::new(None);
        let mut actors = self.shared.actors.lock();
        let mailbox = actors.entry(queue).or_default().clone();
        let turn = station.with(|core| {
            open_ended.then(|| core.begin_open_ended(lane));
            core.take_turn(lane)
        });
        // What the program puts on its stream from now on must not hold the work up. A failure here shows at the launch.
        let gpu = self.gpu().filter(|_| early.is_none());
        let group = Group { ready: gpu.and_then(|gpu| gpu.mark(self.stream).ok()), ..self.clone() };
        let unlaunched = gpu.map(|_| Unlaunched::new(station.clone(), lane));
        let queued = Queued { group, lane, turn: Some(turn), open_ended, early, unlaunched, slot: Some(slot.clone()) };
        let was_idle = mailbox.push(Box::new(move || queued.run(work)));
        drop(actors);
        if was_idle {
            LaneThreads::schedule(&station, mailbox);
        }
        Handle { station, lane, stream: self.stream, slot }
    }
}
