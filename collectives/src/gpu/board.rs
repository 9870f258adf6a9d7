//! What a GPU's threads share: its communicators, and the work that has not left the device.
//!
//! Invariants:
//! - Nothing calls CUDA under the lock, so stopping a communicator never waits for the driver.
//! - Work is launched, and leaves, in the order in which it was submitted.
//! - Work keeps its buffers until the stream has passed it, broken off or not.
//! - Work is *broken* if its communicator is stopped before it has been seen to end well.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use reknit_protocol::Lane;

use super::Doom;
use super::communicator::Communicator;
use super::communicators::Communicators;
use super::cuda::Event;
use super::program::Instruction;
use crate::{Error, Result};

/// After this many errors from NCCL in a row, NCCL is taken to be unusable here.
const STRIKES: u32 = 3;
/// How often a waiting thread lets its caller look around.
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// One collective's work for the device.
pub(super) struct Launch {
    pub lane: Lane,
    /// The point at which its inputs are ready.
    pub ready: Arc<Event>,
    pub instructions: Vec<Instruction>,
    pub doom: Doom,
    /// NCCL's unique id and this member's rank, if its communicator has to be made first.
    pub init: Option<(Vec<u8>, usize)>,
}

/// Work that has been submitted. It holds none of its buffers.
pub(crate) struct Ticket {
    pub(super) number: u64,
    /// A team of one needs none.
    pub(super) communicator: Option<Arc<Communicator>>,
    /// Set when the launcher has finished with it. Without an event, the device has failed.
    pub(super) done: OnceLock<Option<Arc<Event>>>,
    broken: AtomicBool,
}

impl Ticket {
    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(SeqCst)
    }

    /// The end of the work on the stream.
    pub(crate) fn done(&self) -> Option<Arc<Event>> {
        self.done.get()?.clone()
    }
}

#[derive(Clone)]
pub(super) struct Work {
    pub ticket: Arc<Ticket>,
    pub launch: Arc<Launch>,
    pub since: Instant,
}

#[derive(Default)]
pub(super) struct Board {
    pub state: Mutex<State>,
    /// Told of every change that a thread may wait for.
    pub changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub communicators: Communicators,
    pub pending: VecDeque<Work>,
    /// The communicator of each early launch that its members have not compared yet.
    pub unverified: Vec<u64>,
    /// How much work has been submitted, and the number of the last that was broken off.
    pub submitted: u64,
    pub broken: u64,
    /// How many threads wait for the device now, and how many waits have found it busy.
    pub waiting: usize,
    pub waits: u64,
    /// Why this GPU cannot be used any more.
    pub fatal: Option<Error>,
    pub closed: bool,
    pub abort_patience: Duration,
    strikes: u32,
}

impl State {
    pub fn break_off(&mut self, ticket: &Ticket) {
        ticket.broken.store(true, SeqCst);
        self.broken = self.broken.max(ticket.number);
        ticket.communicator.iter().for_each(|communicator| self.stop(communicator));
    }

    fn work_on(&self, communicator: &Communicator) -> impl Iterator<Item = &Arc<Ticket>> {
        let tickets = self.pending.iter().map(|work| &work.ticket);
        tickets.filter(|ticket| ticket.communicator.as_ref().is_some_and(|own| own.id == communicator.id))
    }

    /// Breaks off all work on `communicator`, and has it aborted.
    pub fn stop(&mut self, communicator: &Arc<Communicator>) {
        let last = self.work_on(communicator).inspect(|ticket| ticket.broken.store(true, SeqCst)).map(|one| one.number);
        self.broken = self.broken.max(last.max().unwrap_or(0));
        self.communicators.stop(communicator);
    }

    /// [`break_off`](Self::break_off) for an error. What follows from work being broken off is no fault of NCCL's.
    pub fn fail(&mut self, ticket: &Ticket, cause: Error) {
        if !ticket.is_broken() && cause != Error::Interrupted {
            tracing::warn!("a collective has failed on the GPU: {cause}");
            self.strikes += 1;
            self.fatal = self.fatal.take().or((self.strikes >= STRIKES).then_some(cause));
        }
        self.break_off(ticket);
    }

    /// A lost member explains the errors so far.
    pub fn forgive(&mut self) {
        self.strikes = 0;
    }

    /// The error for work that was broken off, if it was.
    pub fn outcome(&self, broken: bool) -> Result<()> {
        self.fatal.clone().or(broken.then_some(Error::Interrupted)).map_or(Ok(()), Err)
    }
}

impl Board {
    /// Queues `launch`. `state` is this board's.
    pub fn submit(
        &self,
        state: &mut State,
        communicator: Option<Arc<Communicator>>,
        launch: Arc<Launch>,
    ) -> Result<Arc<Ticket>> {
        state.outcome(false)?;
        state.submitted += 1;
        let (number, lane) = (state.submitted, launch.lane);
        let ticket = Arc::new(Ticket { number, communicator, done: OnceLock::new(), broken: AtomicBool::new(false) });
        state.pending.push_back(Work { ticket: ticket.clone(), launch, since: Instant::now() });
        if let Some(communicator) = &ticket.communicator {
            for unwanted in state.communicators.note_launch(communicator.id, lane) {
                if state.work_on(&unwanted).next().is_none() {
                    state.stop(&unwanted);
                }
            }
        }
        self.changed.notify_all();
        Ok(ticket)
    }

    /// Lets go of the work that has left the device. This calls CUDA.
    pub fn reap(&self) {
        loop {
            let oldest = self.state.lock().pending.front().map(|work| work.ticket.clone());
            let Some((ticket, done)) = oldest.as_ref().and_then(|ticket| Some((ticket, ticket.done.get()?))) else {
                return;
            };
            // After a fault on the device no event passes, and nothing runs any more either.
            let fault = match done.as_ref().map_or(Ok(true), |done| done.has_passed()) {
                Ok(false) => return,
                passed => passed.err(),
            };
            // A kernel that has met a network error ends as if it had succeeded.
            let communicator = ticket.communicator.as_ref().filter(|_| !ticket.is_broken());
            let Some(health) = communicator.map_or(Some(Ok(())), |communicator| communicator.health()) else { return };
            let mut state = self.state.lock();
            state.fatal = state.fatal.take().or(fault);
            match health {
                Err(problem) => state.fail(ticket, Error::Device(problem)),
                Ok(()) if ticket.communicator.is_some() && !ticket.is_broken() => state.forgive(),
                Ok(()) => {}
            }
            let is_oldest = state.pending.front().is_some_and(|work| work.ticket.number == ticket.number);
            let finished = is_oldest.then(|| state.pending.pop_front());
            self.changed.notify_all();
            drop(state);
            drop(finished);
        }
    }

    /// Blocks until `answer` gives one. `meanwhile` is called now and then with the time so far, and may end the wait.
    pub fn wait_for<T>(
        &self,
        mut answer: impl FnMut(&mut State) -> Option<Result<T>>,
        mut meanwhile: impl FnMut(Duration) -> Result<()>,
    ) -> Result<T> {
        let (start, mut state) = (Instant::now(), self.state.lock());
        let mut next_look = start + LOOK_EVERY;
        loop {
            if let Some(answer) = answer(&mut state) {
                return answer;
            }
            if self.changed.wait_until(&mut state, next_look).timed_out() {
                parking_lot::MutexGuard::unlocked(&mut state, || meanwhile(start.elapsed()))?;
                next_look = Instant::now() + LOOK_EVERY;
            }
        }
    }

    /// Blocks until the launcher has seen the work up to number `last` leave the device. It makes no CUDA call, so
    /// `meanwhile`, which is called now and then, can notice a lost member whatever the driver does.
    pub fn wait_for_device(&self, last: u64, mut meanwhile: impl FnMut(Duration)) {
        let has_left = |state: &mut State| state.pending.front().is_none_or(|work| work.ticket.number > last);
        let mut state = self.state.lock();
        if has_left(&mut state) {
            return;
        }
        state.waiting += 1;
        self.changed.notify_all();
        drop(state);
        let look = |stuck| {
            meanwhile(stuck);
            Ok(())
        };
        let _ = self.wait_for(|state| has_left(state).then_some(Ok(())), look);
        self.state.lock().waiting -= 1;
    }
}
