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

use parking_lot::{Condvar, Mutex, MutexGuard};
use reknit_protocol::{Lane, Seat};

use super::communicators::Communicators;
use super::program::Instruction;
use crate::cuda::{Communicator, Event};
use crate::{Error, Result};

/// After this many errors from NCCL in a row, NCCL is taken to be unusable here.
const MOST_FAILURES: u32 = 3;
/// How often a waiting thread calls back, so that its caller can check on the other members.
const CHECK_EVERY: Duration = Duration::from_millis(10);

/// Says whether work that has been on the device for this long must be broken off. It outlives its call.
pub type Doom = Arc<dyn Fn(Duration) -> bool + Send + Sync>;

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
pub(super) struct Ticket {
    number: u64,
    /// A team of one needs none.
    communicator: Option<Arc<Communicator>>,
    /// Set when the launcher has finished with it. Without an event, the device has failed.
    done: OnceLock<Option<Arc<Event>>>,
    broken: AtomicBool,
}

impl Ticket {
    pub fn communicator(&self) -> Option<&Arc<Communicator>> {
        self.communicator.as_ref()
    }

    /// Whether the launcher has put the work on the stream, or has given it up.
    pub fn is_launched(&self) -> bool {
        self.done.get().is_some()
    }

    pub fn is_broken(&self) -> bool {
        self.broken.load(SeqCst)
    }

    /// The end of the work on the stream.
    pub fn done(&self) -> Option<Arc<Event>> {
        self.done.get()?.clone()
    }
}

#[derive(Clone)]
pub(super) struct Work {
    pub ticket: Arc<Ticket>,
    pub launch: Arc<Launch>,
    pub since: Instant,
}

/// What the launcher is to do.
pub(super) enum Next {
    Launch(Work),
    Reap,
    End,
}

/// What the watchdog needs to know. It holds no buffer and no event, since dropping the last of those calls CUDA.
pub(super) struct Overview {
    /// The number of the oldest work that can be waiting for other members, if that is broken.
    pub oldest_broken: Option<u64>,
    pub unbroken: Vec<Running>,
    pub abort_patience: Duration,
}

pub(super) struct Running {
    pub number: u64,
    pub communicator: Option<Arc<Communicator>>,
    pub doom: Doom,
    pub since: Instant,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    /// Notified of every change that a thread may wait for.
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    communicators: Communicators,
    pending: VecDeque<Work>,
    unverified: Vec<u64>,
    /// How much work has been submitted, and the number of the last that was broken off.
    submitted: u64,
    broken: u64,
    /// How many threads wait for the device now, and how many waits have found it busy.
    waiting: usize,
    waits: u64,
    /// Why this GPU cannot be used any more.
    fatal: Option<Error>,
    closed: bool,
    abort_patience: Duration,
    /// NCCL's errors in a row.
    failures: u32,
}

impl State {
    pub fn communicators(&self) -> &Communicators {
        &self.communicators
    }

    /// Adds `new`, and stops the communicator that its members have had so far.
    pub fn replace_communicator(&mut self, new: Arc<Communicator>) {
        self.stop_communicator_of(new.seats());
        self.communicators.add(new);
    }

    pub fn stop_communicator_of(&mut self, seats: &[Seat]) {
        self.communicators.of(seats).iter().for_each(|communicator| self.stop(communicator));
    }

    /// The id of the communicator of each early launch that its members have not compared yet.
    pub fn unverified(&self) -> &[u64] {
        &self.unverified
    }

    pub fn begin_early_launch(&mut self, communicator: u64) {
        self.unverified.push(communicator);
    }

    pub fn break_off(&mut self, ticket: &Ticket) {
        ticket.broken.store(true, SeqCst);
        self.broken = self.broken.max(ticket.number);
        ticket.communicator.iter().for_each(|communicator| self.stop(communicator));
    }

    fn work_on(&self, communicator: &Communicator) -> impl Iterator<Item = &Arc<Ticket>> {
        let tickets = self.pending.iter().map(|work| &work.ticket);
        tickets.filter(|ticket| ticket.communicator.as_ref().is_some_and(|own| own.id() == communicator.id()))
    }

    /// Breaks off all work on `communicator`, and has it aborted.
    fn stop(&mut self, communicator: &Arc<Communicator>) {
        let last = self.work_on(communicator).inspect(|ticket| ticket.broken.store(true, SeqCst)).map(|one| one.number);
        self.broken = self.broken.max(last.max().unwrap_or(0));
        self.communicators.stop(communicator);
    }

    /// [`break_off`](Self::break_off) for an error. An error of work that was broken already is not counted against
    /// NCCL.
    pub fn fail(&mut self, ticket: &Ticket, cause: Error) {
        if !ticket.is_broken() && cause != Error::Interrupted {
            tracing::warn!("a collective has failed on the GPU: {cause}");
            self.failures += 1;
            self.fatal = self.fatal.take().or((self.failures >= MOST_FAILURES).then_some(cause));
        }
        self.break_off(ticket);
    }

    /// The error for work that was broken off, if it was.
    pub fn outcome(&self, broken: bool) -> Result<()> {
        self.fatal.clone().or(broken.then_some(Error::Interrupted)).map_or(Ok(()), Err)
    }
}

impl Queue {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn abort_patience(&self) -> Duration {
        self.state.lock().abort_patience
    }

    pub fn set_abort_patience(&self, patience: Duration) {
        self.state.lock().abort_patience = patience;
    }

    pub fn launches(&self) -> u64 {
        self.state.lock().submitted
    }

    pub fn waits(&self) -> u64 {
        self.state.lock().waits
    }

    /// Stops all communicators, and fails later work with `error`. Returns those that NCCL has yet to free, and until
    /// when to wait for that.
    pub fn close(&self, error: Error) -> (Vec<Arc<Communicator>>, Instant) {
        let mut state = self.state.lock();
        state.closed = true;
        state.fatal.get_or_insert(error);
        state.communicators.all().iter().for_each(|communicator| state.stop(communicator));
        self.changed.notify_all();
        (state.communicators.stopping(), Instant::now() + state.abort_patience)
    }

    /// Stops every communicator that has a member who is not alive. The loss explains NCCL's errors so far.
    pub fn stop_communicators_unless(&self, is_alive: impl Fn(&Seat) -> bool) {
        let mut state = self.state.lock();
        for communicator in state.communicators.all().iter().filter(|one| !one.seats().iter().all(&is_alive)) {
            state.stop(communicator);
            state.failures = 0;
        }
    }

    /// Takes an early launch off the unverified ones, and breaks it off unless it `is_verified`.
    pub fn end_early_launch(&self, ticket: &Ticket, communicator: u64, is_verified: bool) {
        let mut state = self.state.lock();
        if !is_verified {
            state.break_off(ticket);
        }
        state.unverified.iter().position(|&id| id == communicator).map(|at| state.unverified.swap_remove(at));
        self.changed.notify_all();
    }

    /// The launcher's wait. If all work is on the stream, it lasts for at most `pause`, which is told whether a thread
    /// waits for that work.
    pub fn next(&self, pause: impl FnOnce(bool) -> Duration) -> Next {
        let mut state = self.state.lock();
        if let Some(work) = state.pending.iter().find(|work| !work.ticket.is_launched()) {
            return Next::Launch(work.clone());
        }
        if !state.pending.is_empty() {
            let pause = pause(state.waiting > 0);
            self.changed.wait_for(&mut state, pause);
        } else if state.closed {
            return Next::End;
        } else {
            self.changed.wait(&mut state);
        }
        Next::Reap
    }

    /// The launcher has finished with `ticket`, whose work ends at `done`. Without that event, the GPU has failed.
    pub fn finish_launch(&self, ticket: &Ticket, done: Result<Arc<Event>>) {
        let mut state = self.state.lock();
        let done = done.map_err(|fault| state.fatal = Some(fault)).ok();
        ticket.done.get_or_init(|| done);
        self.changed.notify_all();
    }

    /// Blocks until there is work. It returns false once the queue is closed and empty.
    pub fn wait_for_work(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.pending.is_empty() && !state.closed);
        !state.pending.is_empty()
    }

    pub fn overview(&self) -> Overview {
        let state = self.state.lock();
        // Work without a communicator waits for no member, and is still here if the launcher is blocked.
        let mut tickets = state.pending.iter().map(|work| &work.ticket);
        let oldest = tickets.find(|ticket| ticket.communicator.is_some() || ticket.is_broken());
        let running = |Work { ticket, launch, since }: &Work| Running {
            number: ticket.number,
            communicator: ticket.communicator.clone(),
            doom: launch.doom.clone(),
            since: *since,
        };
        Overview {
            oldest_broken: oldest.filter(|ticket| ticket.is_broken()).map(|ticket| ticket.number),
            unbroken: state.pending.iter().filter(|work| !work.ticket.is_broken()).map(running).collect(),
            abort_patience: state.abort_patience,
        }
    }

    /// Fails the work that has this number, unless it has left the device. It makes no CUDA call.
    pub fn fail_numbered(&self, number: u64, cause: Error) {
        let mut state = self.state.lock();
        let ticket = state.pending.iter().find(|work| work.ticket.number == number).map(|work| work.ticket.clone());
        // The queue still has the ticket when this reference is dropped.
        if let Some(ticket) = ticket {
            state.fail(&ticket, cause);
        }
    }

    /// Queues `launch`. `state` is this queue's.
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
            for unwanted in state.communicators.note_launch(communicator.id(), lane) {
                if state.work_on(&unwanted).next().is_none() {
                    state.stop(&unwanted);
                }
            }
        }
        self.changed.notify_all();
        Ok(ticket)
    }

    /// Releases the work that has left the device. This calls CUDA.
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
                Ok(()) if ticket.communicator.is_some() && !ticket.is_broken() => state.failures = 0,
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
        let mut next_check = start + CHECK_EVERY;
        loop {
            if let Some(answer) = answer(&mut state) {
                return answer;
            }
            if self.changed.wait_until(&mut state, next_check).timed_out() {
                MutexGuard::unlocked(&mut state, || meanwhile(start.elapsed()))?;
                next_check = Instant::now() + CHECK_EVERY;
            }
        }
    }

    /// Blocks until the device has left all work so far, and fails if any after the first `since` launches is broken.
    pub fn wait_for_all(&self, since: u64, meanwhile: impl FnMut(Duration)) -> Result<()> {
        let last = self.state.lock().pending.back().map(|work| work.ticket.clone());
        if let Some(last) = last {
            let has_passed = last.done().is_some_and(|done| done.has_passed() == Ok(true));
            self.state.lock().waits += u64::from(!has_passed);
            self.reap();
            self.wait_for_device(last.number, meanwhile);
        }
        let state = self.state.lock();
        state.outcome(state.broken > since)
    }

    /// [`wait_for_all`](Self::wait_for_all) for these launches alone. A later one may be held up by a member that has
    /// to hear how these ended first.
    pub fn wait_for_tickets(&self, tickets: &[Arc<Ticket>], meanwhile: impl FnMut(Duration)) -> Result<()> {
        self.state.lock().waits += 1;
        self.wait_for_device(tickets.last().map_or(0, |ticket| ticket.number), meanwhile);
        self.state.lock().outcome(tickets.iter().any(|ticket| ticket.is_broken()))
    }

    /// Blocks until the launcher has seen the work up to number `last` leave the device. It makes no CUDA call, so
    /// `meanwhile`, which is called now and then, can notice a lost member whatever the driver does.
    fn wait_for_device(&self, last: u64, mut meanwhile: impl FnMut(Duration)) {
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
