//! A communicator's life, and the rules for using it from several threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{sleep, spawn};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{Pid, gettid};

use crate::context::{begin_torchs_load, default_to_gpu_0, wait_for_lock};
use crate::links::{Flags, Links};
use crate::log::log;
use crate::report::{count, counter, update};
use crate::streams::enqueue;
use crate::transfers::Transfer;
use crate::{kernel, rule, setting, wait_until};

pub const SYSTEM_ERROR: i32 = 2;
pub const INVALID_USAGE: i32 = 5;
const IN_PROGRESS: i32 = 7;

pub fn version() -> u64 {
    setting("DOUBLE_NCCL").unwrap_or(22809)
}

/// It is never deallocated, so that a use after its abort can be reported.
#[derive(Default)]
pub struct Communicator {
    rank: usize,
    size: usize,
    flags: Arc<Flags>,
    links: Mutex<Option<Arc<Links>>>,
    /// The names of its workers, once they have all connected.
    workers: OnceLock<String>,
    status: Mutex<Status>,
    /// How many threads are inside a call on it.
    callers: AtomicUsize,
    /// How many of its kernels are on a stream.
    kernels: AtomicUsize,
    is_freed: AtomicBool,
}

#[derive(Default)]
struct Status {
    /// The thread whose non-blocking call has returned and is still being carried out.
    in_progress: Option<Pid>,
    is_revoked: bool,
}

/// A thread's presence inside a call on a communicator.
struct Inside<'a>(&'a Communicator);

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.callers.fetch_sub(1, SeqCst);
    }
}

fn hang_if_asked() {
    static HANGS: LazyLock<bool> =
        LazyLock::new(|| std::env::var("DOUBLE_HANG_ONCE").is_ok_and(|path| std::fs::remove_file(path).is_ok()));
    if *HANGS {
        sleep(Duration::MAX);
    }
}

impl Communicator {
    pub fn new(rank: usize, size: usize) -> &'static Communicator {
        count("communicators_alive");
        Box::leak(Box::new(Communicator { rank, size, ..Communicator::default() }))
    }

    fn enter(&self, call: &str) -> Inside<'_> {
        self.callers.fetch_add(1, SeqCst);
        rule!(!self.is_freed.load(SeqCst), "{call} on a communicator that an abort frees or has freed");
        Inside(self)
    }

    /// Counts an event in the process's total, and under this communicator's workers.
    fn count(&self, name: &str) {
        count(name);
        self.workers.get().inspect(|workers| _ = count(&format!("{name}:{workers}")));
    }

    /// Does a call's work on a new thread.
    fn carry_out(&'static self, mut status: MutexGuard<'_, Status>, work: impl FnOnce() + Send + 'static) -> i32 {
        status.in_progress = Some(gettid());
        spawn(move || {
            // The work is never done at once, so code that forgets to poll is found out.
            sleep(Duration::from_micros(200));
            work();
            self.status.lock().in_progress = None;
        });
        IN_PROGRESS
    }

    pub fn init(&'static self, name: String) -> i32 {
        let _inside = self.enter("ncclCommInitRankConfig");
        self.carry_out(self.status.lock(), move || {
            wait_for_lock();
            if setting("DOUBLE_FAIL_INIT").is_some() {
                return self.flags.fail(SYSTEM_ERROR, "the communicator cannot start");
            }
            if setting("DOUBLE_STALL_INIT").is_some() {
                wait_until(|| self.flags.is_aborted());
            }
            match Links::connect(&name, self.rank, self.size, self.flags.clone()) {
                None => self.flags.fail_silently(SYSTEM_ERROR),
                Some(links) if links.has_two_ranks_on_one_gpu() => {
                    self.flags.fail(INVALID_USAGE, "two ranks are on one GPU");
                }
                Some(links) => {
                    log(&format!("INFO rank {} of {} is connected", self.rank, self.size));
                    self.workers.get_or_init(|| links.workers());
                    *self.links.lock() = Some(Arc::new(links));
                    self.count("communicators_made");
                }
            }
        })
    }

    /// It makes no CUDA call.
    pub fn async_result(&self) -> i32 {
        let _inside = self.enter("ncclCommGetAsyncError");
        if self.status.lock().in_progress.is_some() { IN_PROGRESS } else { self.flags.error() }
    }

    /// The error that a collective gets now, or 0.
    fn refusal(&self, status: &Status) -> i32 {
        if status.is_revoked {
            return INVALID_USAGE;
        }
        rule!(status.in_progress.is_none(), "a collective before the last call has been carried out");
        self.flags.error()
    }

    /// Checks a call that joins a group, and returns its result. It asks CUDA about the stream, so it can block.
    pub fn admit(&self, transfer: &Transfer) -> i32 {
        let _inside = self.enter("a collective");
        rule!(transfer.other < self.size, "there is no rank {}", transfer.other);
        if !transfer.is_aligned(self.rank) {
            count("unaligned_calls");
        }
        if setting("DOUBLE_LOAD_BEFORE_KERNEL") == Some(counter("group_calls") + 1) && counter("torch_loads") == 0 {
            begin_torchs_load();
        }
        wait_for_lock();
        self.refusal(&self.status.lock())
    }

    /// Ends a group. Its kernel is on the stream once the call has been carried out.
    pub fn launch(&'static self, stream: usize, transfers: Vec<Transfer>) -> i32 {
        let _inside = self.enter("ncclGroupEnd");
        let status = self.status.lock();
        if let error @ 1.. = self.refusal(&status) {
            return error;
        }
        let links = self.links.lock().clone();
        rule!(links.is_some(), "a collective on a communicator that has not been made");
        let number = count("group_calls");
        self.kernels.fetch_add(1, SeqCst);
        self.carry_out(status, move || {
            if setting("DOUBLE_STALL_BEFORE_KERNEL") == Some(number) {
                count("groups_stalled");
                wait_until(|| self.flags.is_aborted());
                sleep(Duration::from_millis(100));
            }
            wait_for_lock();
            enqueue(stream, move || {
                setting("DOUBLE_KERNEL_MS").into_iter().for_each(|delay| sleep(Duration::from_millis(delay)));
                kernel::run(&links.unwrap(), &transfers, number);
                count("kernels_ended");
                self.kernels.fetch_sub(1, SeqCst);
            });
            if setting("DOUBLE_LOAD_AFTER_KERNEL") == Some(number) {
                begin_torchs_load();
            }
        })
    }

    /// Stops its kernels and frees nothing, so another thread may be inside a call on it.
    pub fn revoke(&'static self) -> i32 {
        let _inside = self.enter("ncclCommRevoke");
        rule!(version() >= 22807, "this version cannot revoke");
        hang_if_asked();
        let mut status = self.status.lock();
        rule!(!status.is_revoked, "a revoke twice");
        rule!(status.in_progress.is_none(), "a revoke while a non-blocking call is in progress");
        status.is_revoked = true;
        self.flags.abort();
        self.count("revokes");
        default_to_gpu_0("ncclCommRevoke");
        self.carry_out(status, || self.tear_down())
    }

    /// Stops its kernels and frees it. Unlike the other calls, it blocks.
    pub fn abort(&self) {
        rule!(!self.is_freed.swap(true, SeqCst), "an abort twice");
        rule!(self.callers.load(SeqCst) == 0, "an abort while another thread is inside a call on the communicator");
        let is_own = self.status.lock().in_progress.is_none_or(|thread| thread == gettid());
        rule!(is_own || version() >= 22600, "before NCCL 2.26, only the thread that began a call may abort it");
        hang_if_asked();
        self.flags.abort();
        self.count("aborts_begun");
        wait_until(|| self.status.lock().in_progress.is_none());
        default_to_gpu_0("ncclCommAbort");
        self.tear_down();
        wait_until(|| counter("communicators_made") >= setting("DOUBLE_HOLD_ABORTS_UNTIL").unwrap_or(0));
        log(&format!("INFO rank {} of {} is aborted", self.rank, self.size));
        update("communicators_alive", |alive| alive - 1);
        self.count("communicators_aborted");
    }

    /// What follows the abort flag: waits for its kernels, and then for the proxy thread, which serves the other ranks
    /// on this host until they have disconnected.
    fn tear_down(&self) {
        wait_for_lock();
        wait_until(|| self.kernels.load(SeqCst) == 0);
        let Some(links) = self.links.lock().take() else { return };
        links.disconnect();
        wait_until(|| links.is_last_on_its_host());
        sleep(Duration::from_millis(setting("DOUBLE_PROXY_MS").unwrap_or(20)));
    }
}
