//! What a worker's threads share: the core, the sending half of the control link, and the mesh.
//!
//! Whichever thread changes the core also sends what that produces, so a vote leaves without a hop between threads.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use actix::System;
use parking_lot::{Condvar, Mutex, MutexGuard};
use reknit_collectives::{Gpu, Mesh, Unshared};
use reknit_protocol::{Channel, Incarnation, Lane, Security, Timeouts, ToCoordinator, encode};
use rustix::net::{SendFlags, send};

use crate::checkpoint::Checkpoints;
use crate::control::Solo;
use crate::core::{Core, Roster, Wait};
use crate::group::{CallPlan, LaneThreads};
use crate::metrics::{Metrics, Stopwatch};
use crate::steps::Upkeep;
use crate::{Config, Error, Result};

/// How long a wait lasts before the coordinator is told of it.
pub(crate) const REPORT_AFTER: Duration = Duration::from_millis(200);

/// How often a wait asks whether it has been interrupted.
pub(crate) const INTERRUPT_POLL: Duration = Duration::from_millis(50);

/// Set by a language binding whose signal handlers run only when asked. It is called on threads that have waited for a
/// while, with no lock held. If it returns true the worker leaves the job, which ends every wait.
pub static INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// What a worker opens before it asks to join, so that a mistake in its settings disturbs nobody.
pub(crate) struct Outfit {
    pub security: Security,
    pub checkpoints: Option<Checkpoints>,
    pub gpu: Option<Gpu>,
    pub metrics: Option<Metrics>,
    /// A digest of the state, if the program has one by now.
    pub first_state: Option<u64>,
}

pub(crate) struct Station {
    pub config: Config,
    pub security: Security,
    pub checkpoints: Option<Checkpoints>,
    pub upkeep: Mutex<Upkeep>,
    pub own: Incarnation,
    pub mesh: Mesh,
    pub gpu: Option<Gpu>,
    /// Where the worker's actors run.
    pub system: System,
    pub lane_threads: Arc<LaneThreads>,
    /// Whether a top-level loop is open.
    pub in_loop: AtomicBool,
    /// Whether the program is inside a step's micro-batch loop.
    pub in_batches: AtomicBool,
    /// Whether a step has written a state that was being sent without a copy.
    pub spoils_loans: AtomicBool,
    /// Whether the program waits for one member's work, for which there is no deadline.
    pub is_attending: AtomicBool,
    pub shape_exchanges: AtomicU64,
    /// How many rounds on the host all calls together have made before their data started to move.
    pub rounds_before_data: AtomicU64,
    pub call_plan: Mutex<CallPlan>,
    /// How many groups exist, and how many of each name this worker is in.
    pub groups: AtomicU32,
    pub subgroups: Mutex<BTreeMap<String, u32>>,
    pub metrics: Option<Metrics>,
    pub stopwatch: Mutex<Stopwatch>,
    /// The groups that have put work on the GPU in this attempt.
    pub launched_on: Mutex<BTreeMap<Lane, Roster>>,
    /// The mismatches of this attempt's calls in the background, until the program waits for them.
    pub unheard: Mutex<Vec<String>>,
    program: OnceLock<ThreadId>,
    state: Mutex<State>,
    changed: Condvar,
}

pub(crate) struct State {
    pub core: Core,
    pub uplink: Uplink,
    pub timeouts: Timeouts,
}

pub(crate) enum Uplink {
    Down,
    /// The channel is shared with the link's reader.
    Socket {
        socket: Unshared<TcpStream>,
        channel: Arc<Mutex<Channel>>,
    },
    Solo(Solo),
}

impl State {
    pub fn send(&mut self, message: &ToCoordinator) {
        match &mut self.uplink {
            Uplink::Down => {}
            Uplink::Socket { channel, .. } => {
                let mut frame = Vec::with_capacity(128);
                encode(message, &mut frame);
                channel.lock().send(&frame);
            }
            Uplink::Solo(solo) => solo.answer(message).into_iter().for_each(|answer| self.core.handle_message(answer)),
        }
    }

    /// Sends what the core has to say, and says whether there was anything.
    fn flush(&mut self) -> bool {
        let mut any = false;
        while let Some(message) = self.core.poll_transmit() {
            self.send(&message);
            any = true;
        }
        if let Uplink::Socket { socket, channel } = &self.uplink
            && let unsent = &mut channel.lock().outgoing
            && !unsent.is_empty()
        {
            // A full socket is tried again at the next tick, and a broken one is noticed by its reader.
            unsent.drain(..send(socket.get(), unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0));
        }
        any
    }
}

impl Station {
    pub fn new(config: Config, outfit: Outfit, system: System) -> Arc<Station> {
        let Outfit { security, checkpoints, gpu, metrics, first_state } = outfit;
        let own = Incarnation(crate::random());
        let core = Core::new(own, config.policy(), checkpoints.as_ref().map(|checkpoints| checkpoints.had_any));
        let state =
            State { core: core.with_first_state(first_state), uplink: Uplink::Down, timeouts: Timeouts::default() };
        Arc::new(Station {
            security,
            checkpoints,
            upkeep: Mutex::default(),
            groups: AtomicU32::new(0),
            subgroups: Mutex::default(),
            metrics,
            stopwatch: Mutex::default(),
            mesh: Mesh::new(own, config.transport),
            gpu,
            config,
            own,
            system,
            is_attending: AtomicBool::new(false),
            lane_threads: Arc::default(),
            in_loop: AtomicBool::new(false),
            in_batches: AtomicBool::new(false),
            spoils_loans: AtomicBool::new(false),
            shape_exchanges: AtomicU64::new(0),
            rounds_before_data: AtomicU64::new(0),
            call_plan: Mutex::default(),
            launched_on: Mutex::default(),
            unheard: Mutex::default(),
            program: OnceLock::new(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        })
    }

    /// Reads or changes the core in a way that no other thread waits for.
    pub fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = action(&mut state.core);
        state.flush();
        outcome
    }

    /// Changes the state, and has every waiting thread and running call look at it again.
    pub fn update<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = action(&mut state);
        state.flush();
        drop(state);
        self.changed.notify_all();
        self.mesh.wake();
        outcome
    }

    /// Has every thread that waits on the core look at it again.
    pub fn notify(&self) {
        self.changed.notify_all();
    }

    pub fn timeouts(&self) -> Timeouts {
        self.state.lock().timeouts
    }

    /// Marks the calling thread as waiting for `wait`, until the guard is dropped.
    pub fn waiting(&self, wait: Wait) -> Waiting<'_> {
        let caller = thread::current().id();
        self.with(|core| {
            if *self.program.get_or_init(|| caller) != caller {
                core.note_second_thread();
            }
            core.begin_wait(wait);
        });
        self.stopwatch.lock().block(Instant::now());
        Waiting(self)
    }

    /// The members wait for work that one does for all, until the guard is dropped. That one says what it is `doing`.
    pub fn attend(self: &Arc<Self>, doing: Option<&str>) -> Attending {
        doing.into_iter().for_each(|doing| self.with(|core| core.set_busy(Some(doing.into()))));
        self.is_attending.store(true, Relaxed);
        Attending { station: self.clone(), is_busy: doing.is_some() }
    }

    /// Blocks until `poll` gives an answer. `lasted` is called once if that takes long enough to report.
    pub fn block<T>(&self, mut poll: impl FnMut(&mut Core) -> Option<T>, lasted: impl FnOnce(&mut Core)) -> T {
        let mut state: MutexGuard<'_, State> = self.state.lock();
        let (mut lasted, mut deadlines) = (Some(lasted), None);
        loop {
            let answer = poll(&mut state.core);
            let sent = state.flush();
            match answer {
                Some(answer) => return answer,
                // A job of one worker has been answered already.
                None if sent => {}
                None if lasted.is_none() && INTERRUPTED.get().is_none() => self.changed.wait(&mut state),
                None => {
                    let now = Instant::now();
                    let (report_at, poll_at) = deadlines.get_or_insert((now + REPORT_AFTER, now + INTERRUPT_POLL));
                    if now >= *report_at && lasted.is_some() {
                        lasted.take().into_iter().for_each(|lasted| lasted(&mut state.core));
                    } else if now >= *poll_at {
                        *poll_at = now + INTERRUPT_POLL;
                        MutexGuard::unlocked(&mut state, || self.check_interrupt());
                    } else {
                        self.changed.wait_until(&mut state, *poll_at);
                    }
                }
            }
        }
    }

    /// Leaves the job if a binding says that the program has been interrupted.
    pub fn check_interrupt(&self) {
        if INTERRUPTED.get().is_some_and(|interrupted| interrupted()) {
            self.leave();
        }
    }

    /// Ends this worker's part in the job, as a crash would.
    pub fn leave(&self) {
        self.update(|state| state.core.fail(Error::Invalid("this worker has left the job".into())));
    }

    /// Blocks until `poll` gives an answer, or this worker's part in the job ends. The coordinator sets the deadlines
    /// on other workers, and the control link the one on the coordinator.
    pub fn ask<T>(&self, mut poll: impl FnMut(&mut Core) -> Option<Result<T>>) -> Result<T> {
        let _waiting = self.waiting(Wait::Coordinator);
        self.block(|core| poll(core).or_else(|| ending(core).map(Err)), Core::wait_has_lasted)
    }

    /// How many launches there have been on this worker's GPU.
    pub fn launches(&self) -> u64 {
        self.gpu.as_ref().map_or(0, Gpu::launches)
    }

    /// Blocks until the GPU has left all collectives, and fails if any after the first `since` was broken off.
    pub fn wait_for_gpu(&self, since: u64) -> Result<()> {
        match self.gpu.as_ref().map(|gpu| gpu.wait(since, |_| self.check_interrupt())) {
            Some(Err(reknit_collectives::Error::Interrupted)) => Err(Error::StepAborted),
            other => Ok(other.unwrap_or(Ok(()))?),
        }
    }

    /// Blocks until every call that was started in the background has ended.
    pub fn join_lanes(&self) {
        if !self.with(|core| core.lanes_are_idle()) {
            let _waiting = self.waiting(Wait::AllLanes);
            self.block(|core| core.lanes_are_idle().then_some(()), |_| {});
        }
    }
}

/// The error for a program that goes on after its worker's part in the job has ended.
pub(crate) fn ending(core: &Core) -> Option<Error> {
    core.end().map(|end| end.clone().err().unwrap_or_else(|| reknit_protocol::Dismissal::Finished.into()))
}

/// A wait for work that one member does for all.
pub struct Attending {
    station: Arc<Station>,
    is_busy: bool,
}

impl Drop for Attending {
    fn drop(&mut self) {
        self.station.is_attending.store(false, Relaxed);
        if self.is_busy {
            self.station.with(|core| core.set_busy(None));
        }
    }
}

pub(crate) struct Waiting<'a>(&'a Station);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.stopwatch.lock().unblock(Instant::now());
        self.0.with(Core::end_wait);
    }
}
