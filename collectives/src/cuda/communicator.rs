//! One non-blocking NCCL communicator, and the thread that waits to abort it.
//!
//! Stopping a communicator must work while the driver's lock is held by a thread that waits for its stuck kernel. So
//! its *keeper* thread takes the GPU's context before the first kernel, and calls NCCL's abort with no CUDA call before
//! it. With a context current, the abort also makes none on GPU 0. It may then block for long, and holds up nothing
//! else.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use reknit_protocol::Seat;

use super::api::{self, Config, Handle, Nccl, UniqueId};
use super::context::Context;
use super::transfer::{Native, Transfer};
use crate::os::spawn_essential;
use crate::{Error, Result, Stream};

/// A call that has not returned after this long is taken to be blocked in the driver.
const STUCK_AFTER: Duration = Duration::from_millis(50);
/// A group call that NCCL has not carried out this long after a stop is taken to wait for a lost member or the driver.
const GROUP_STUCK_AFTER: Duration = Duration::from_millis(500);
/// Older versions keep a call in progress with the thread that began it, and only that thread can abort it.
const ABORTS_FROM_ANY_THREAD: c_int = 22600;

pub(crate) struct Communicator {
    /// The same on all members that made it together.
    id: u64,
    seats: Vec<Seat>,
    nccl: &'static Nccl,
    /// NCCL may write it from a thread of its own, after the call that makes the communicator has returned. The word is
    /// never freed, because an abort that hangs may still write it.
    handle: &'static AtomicUsize,
    /// Held during every call on the handle. An abort frees the handle, so it takes this before it begins.
    usage: Mutex<Usage>,
    /// Whether a group call is open, and has not been handed to NCCL's own thread. Only then is a revoke safe.
    grouping: Mutex<bool>,
    life: Mutex<Life>,
    life_changed: Condvar,
}

#[derive(Clone, Copy, PartialEq)]
enum Usage {
    Unmade,
    Idle,
    /// NCCL is making it in the background.
    Starting,
    /// NCCL is carrying out a group call in the background, and may put a kernel on the stream at any time.
    Launching,
    Aborted,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Life {
    Live,
    Stopped,
    Gone,
}

/// A new id for a communicator. It starts a listener, at which the members meet.
pub(crate) fn unique_id(nccl: &Nccl) -> Result<Vec<u8>, String> {
    let mut id = UniqueId([0; 128]);
    // SAFETY: the pointer is to a local.
    nccl.check(unsafe { (nccl.api.ncclGetUniqueId)(&mut id) }).map(|()| id.0.into())
}

impl Communicator {
    /// A communicator that NCCL does not know until [`begin_init`](Self::begin_init).
    pub fn new(nccl: &'static Nccl, id: u64, seats: Vec<Seat>) -> Arc<Communicator> {
        Arc::new(Communicator {
            id,
            seats,
            nccl,
            handle: Box::leak(Box::default()),
            usage: Mutex::new(Usage::Unmade),
            grouping: Mutex::new(false),
            life: Mutex::new(Life::Live),
            life_changed: Condvar::new(),
        })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    fn handle(&self) -> Handle {
        self.handle.load(Acquire)
    }

    fn move_on_to(&self, next: Life) {
        let mut life = self.life.lock();
        if *life < next {
            *life = next;
        }
        self.life_changed.notify_all();
    }

    /// Has its keeper abort it. This does not block, and calls neither CUDA nor NCCL.
    pub fn stop(&self) {
        self.move_on_to(Life::Stopped);
    }

    pub fn is_stopped(&self) -> bool {
        *self.life.lock() != Life::Live
    }

    /// Waits until NCCL has freed a communicator that was stopped, and says whether it has.
    pub fn wait_until_gone(&self, deadline: Instant) -> bool {
        if self.usage.try_lock().is_some_and(|usage| *usage == Usage::Unmade) {
            return true;
        }
        let mut life = self.life.lock();
        self.life_changed.wait_while_until(&mut life, |life| *life != Life::Gone, deadline);
        *life == Life::Gone
    }

    /// Makes a call that NCCL carries out in the background. The caller must then [`poll`](Self::poll) to its end.
    fn begin(&self, in_progress: Usage, call: impl FnOnce() -> Result<(), String>) -> Result<()> {
        let mut usage = self.usage.lock();
        if self.is_stopped() {
            return Err(Error::Interrupted);
        }
        let outcome = call();
        *usage = if outcome.is_ok() { in_progress } else { Usage::Idle };
        outcome.map_err(Error::Device)
    }

    pub fn begin_init(self: &Arc<Self>, context: &Arc<Context>, id: &[u8], rank: usize) -> Result<()> {
        let id = UniqueId(id.try_into().map_err(|_| Error::Device("a member sent a malformed NCCL id".into()))?);
        let (this, context, (has_context, waits)) = (self.clone(), context.clone(), channel::<()>());
        let keep = move || {
            context.while_current(|| {
                drop(has_context);
                this.abort_when_stopped();
            });
        };
        let keeper = spawn_essential("reknit-keeper", keep);
        keeper.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        let _ = waits.recv();
        let (size, mut config) = (self.seats.len() as c_int, Config::NON_BLOCKING);
        self.begin(Usage::Starting, || {
            // SAFETY: the handle's word is never freed, and NCCL copies the configuration.
            self.nccl.check(unsafe {
                (self.nccl.api.ncclCommInitRankConfig)(self.handle.as_ptr(), size, id, rank as c_int, &mut config)
            })
        })
    }

    /// Begins to put `transfers` on `stream`.
    pub fn begin_group(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        let nccl = self.nccl;
        // SAFETY: the group is closed whatever happens inside it.
        self.begin(Usage::Launching, || unsafe {
            *self.grouping.lock() = true;
            let started = nccl.check((nccl.api.ncclGroupStart)());
            let add = |transfer| nccl.check(self.add(transfer, stream));
            let called = started.clone().and_then(|()| transfers.iter().try_for_each(add));
            *self.grouping.lock() = false;
            started?;
            called.and(nccl.check((nccl.api.ncclGroupEnd)()))
        })
    }

    fn add(&self, transfer: &Transfer, Stream(stream): Stream) -> c_int {
        let (nccl, this) = (&self.nccl.api, self.handle());
        // SAFETY: each count is what its buffers hold, and the GPU's queue keeps those until the stream has passed
        // them.
        unsafe {
            match *transfer {
                Transfer::AllReduce(ref from, ref to, Native(kind, size, op)) => {
                    (nccl.ncclAllReduce)(from.address(), to.address(), to.byte_len() / size, kind, op, this, stream)
                }
                Transfer::Reduce(ref from, ref to, Native(kind, size, op), root) => {
                    let count = to.byte_len() / size;
                    (nccl.ncclReduce)(from.address(), to.address(), count, kind, op, root as c_int, this, stream)
                }
                Transfer::ReduceScatter(ref from, ref to, Native(kind, size, op)) => {
                    (nccl.ncclReduceScatter)(from.address(), to.address(), to.byte_len() / size, kind, op, this, stream)
                }
                Transfer::AllGather(ref from, ref to) => {
                    (nccl.ncclAllGather)(from.address(), to.address(), from.byte_len(), api::UINT8, this, stream)
                }
                Transfer::Broadcast(ref from, ref to, root) => (nccl.ncclBroadcast)(
                    from.address(),
                    to.address(),
                    to.byte_len(),
                    api::UINT8,
                    root as c_int,
                    this,
                    stream,
                ),
                Transfer::Send(ref from, peer) => {
                    (nccl.ncclSend)(from.address(), from.byte_len(), api::UINT8, peer as c_int, this, stream)
                }
                Transfer::Recv(ref to, peer) => {
                    (nccl.ncclRecv)(to.address(), to.byte_len(), api::UINT8, peer as c_int, this, stream)
                }
            }
        }
    }

    /// Whether NCCL has carried out the last call. `usage` must be locked.
    fn is_ready(&self) -> Result<bool, String> {
        let mut state = api::IN_PROGRESS;
        if self.handle() != 0 {
            // SAFETY: the callers have seen, under the lock, that it has not been aborted.
            self.nccl.check(unsafe { (self.nccl.api.ncclCommGetAsyncError)(self.handle(), &mut state) })?;
        }
        self.nccl.check(state).map(|()| state != api::IN_PROGRESS)
    }

    /// Whether the call that this thread has begun has been carried out, so that another may be made.
    pub fn poll(&self) -> Result<bool> {
        let mut usage = self.usage.lock();
        if self.is_stopped() {
            return Err(Error::Interrupted);
        }
        let ready = self.is_ready().map_err(Error::Device)?;
        if ready {
            *usage = Usage::Idle;
        }
        Ok(ready)
    }

    /// The error that NCCL has met in the background, if any. `None` if another thread is in a call on it.
    pub fn health(&self) -> Option<Result<(), String>> {
        let usage = self.usage.try_lock()?;
        Some(if *usage == Usage::Unmade || self.is_stopped() { Ok(()) } else { self.is_ready().map(drop) })
    }

    /// Whether its keeper can abort it while another thread's call is in progress.
    pub fn is_aborted_by_keeper(&self) -> bool {
        self.nccl.version >= ABORTS_FROM_ANY_THREAD
    }

    /// The thread that began a call gives it up, after the communicator has been stopped. Once this has returned, the
    /// call puts nothing more on the stream.
    pub fn abandon_call(&self) {
        let mut usage = self.usage.lock();
        self.let_group_end(&mut usage);
        if *usage == Usage::Launching || *usage == Usage::Starting && !self.is_aborted_by_keeper() {
            self.abort(usage);
        }
    }

    /// Gives a group call time to be carried out. If it is aborted instead, the launcher has to wait for that abort.
    fn let_group_end(&self, usage: &mut Usage) {
        let start = Instant::now();
        while *usage == Usage::Launching && start.elapsed() < GROUP_STUCK_AFTER {
            match self.is_ready() {
                Ok(false) => std::thread::sleep(Duration::from_micros(100)),
                _ => *usage = Usage::Idle,
            }
        }
    }

    /// The keeper thread: waits until the communicator is stopped, and then aborts it.
    fn abort_when_stopped(&self) {
        self.life_changed.wait_while(&mut self.life.lock(), |life| *life == Life::Live);
        let mut revoked = false;
        let mut usage = loop {
            match self.usage.try_lock_for(STUCK_AFTER) {
                Some(usage) => break usage,
                None => revoked = revoked || self.revoke(),
            }
        };
        self.let_group_end(&mut usage);
        if !matches!(*usage, Usage::Starting | Usage::Launching) || self.is_aborted_by_keeper() {
            self.abort(usage);
        }
    }

    /// Stops its kernels without freeing it, for the sake of a call on it that is blocked until they end.
    fn revoke(&self) -> bool {
        let grouping = self.grouping.lock();
        let revoke = self.nccl.revoke.as_ref().filter(|_| *grouping);
        // SAFETY: the call that is open keeps it from being aborted.
        revoke.map(|revoke| unsafe { (revoke.ncclCommRevoke)(self.handle(), 0) }).is_some()
    }

    /// Stops its kernels and frees it. This blocks and can hang, so it first releases `usage` for the launcher. It
    /// keeps that only during a group call, since nothing but the abort's return shows that such a call is over.
    fn abort(&self, mut usage: MutexGuard<'_, Usage>) {
        let _held = match std::mem::replace(&mut *usage, Usage::Aborted) {
            Usage::Aborted => return,
            before => (before == Usage::Launching).then_some(usage),
        };
        if self.handle() != 0 {
            // SAFETY: it is stopped, so nothing uses it afterwards.
            let aborted = self.nccl.check(unsafe { (self.nccl.api.ncclCommAbort)(self.handle()) });
            aborted.unwrap_or_else(|problem| tracing::debug!("an abort has failed: {problem}"));
        }
        self.move_on_to(Life::Gone);
    }
}
