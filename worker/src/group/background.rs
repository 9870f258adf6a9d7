//! Collectives that run while the program does something else. Each lane that is used that way gets an actor with a
//! thread of its own, which ends when the group is dropped.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use actix::prelude::*;
use parking_lot::Mutex;
use reknit_protocol::Lane;

use super::agreement::Turn;
use super::{Group, Peer};
use crate::core::{Roster, Wait};
use crate::station::Station;
use crate::{Error, Result};

/// The lanes of one group, which run independently of each other.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Queue {
    Collectives,
    Pair(Peer),
}

pub(super) type Actors = Mutex<HashMap<Queue, Addr<LaneActor>>>;

pub(super) struct LaneActor;

impl Actor for LaneActor {
    type Context = SyncContext<Self>;
}

struct Work(Box<dyn FnOnce() + Send>);

impl Message for Work {
    type Result = ();
}

impl Handler<Work> for LaneActor {
    type Result = ();

    fn handle(&mut self, Work(work): Work, _: &mut SyncContext<Self>) {
        work();
    }
}

type Slot<T> = Arc<Mutex<Option<std::thread::Result<Result<T>>>>>;

/// Work that runs in the background. It finishes before its step's vote or the next step's start, waited for or not.
pub struct Handle<T> {
    station: Arc<Station>,
    lane: Lane,
    slot: Slot<T>,
}

impl<T> Handle<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.lock().is_some()
    }

    pub fn wait(self) -> Result<T> {
        let _waiting = self.station.waiting(Wait::Lane(self.lane));
        self.station.block(|_| self.slot.lock().take(), |_| {}).unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// A place in a lane's queue. If the work is dropped unrun, because the job has ended, the handle still gets an answer.
struct Queued<T> {
    group: Group,
    lane: Lane,
    turn: u64,
    slot: Option<Slot<T>>,
}

impl<T> Queued<T> {
    fn run(&mut self, work: impl FnOnce(&Group) -> Result<T>) {
        let Some(slot) = self.slot.take() else { return };
        let _turn = Turn::wait(self.group.station(), self.lane, self.turn);
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&self.group)));
        *slot.lock() = Some(outcome);
    }
}

impl<T> Drop for Queued<T> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            *slot.lock() = Some(Ok(Err(Error::Invalid("this worker has left the job".into()))));
            self.group.station().update(|state| state.core.end_turn(self.lane));
        }
    }
}

impl Group {
    /// Runs `work` in the background, where it makes this group's calls through its argument.
    ///
    /// A group's calls keep the order in which they were made or started. Different groups run independently. Ranks
    /// in `work` are those of the group as it is now, whoever is lost before its turn comes.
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
        self.pinned().start_on(Queue::Collectives, self.roster_to_call("start"), work)
    }

    pub(super) fn start_on<T: Send + 'static>(
        &self,
        queue: Queue,
        roster: Result<Option<Roster>>,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let station = self.shared.station.clone();
        let lane = match roster {
            Ok(Some(Roster { lane, .. })) if self.turn_held != Some(lane) => lane,
            // There is nothing to wait for on a non-member, or for work that already has the lane's turn.
            other => {
                let slot = Arc::new(Mutex::new(Some(Ok(other.and_then(|_| work(self))))));
                return Handle { station, lane: Lane::default(), slot };
            }
        };
        let slot = Slot::default();
        let mut actors = self.shared.actors.lock();
        let actor = actors.entry(queue).or_insert_with(|| {
            let own = System::try_current();
            System::set_current(station.system.clone());
            let actor = SyncArbiter::start(1, || LaneActor);
            own.into_iter().for_each(System::set_current);
            actor
        });
        let group = Group { turn_held: Some(lane), ..self.clone() };
        let mut queued =
            Queued { group, lane, turn: station.with(|core| core.take_turn(lane)), slot: Some(slot.clone()) };
        actor.do_send(Work(Box::new(move || queued.run(work))));
        Handle { station, lane, slot }
    }
}
