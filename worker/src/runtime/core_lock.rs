//! The lock around a worker's core and its control link, and the waits for a change of that core.
//!
//! Whichever thread changes the core also sends what that produces, and one that waits for the coordinator reads the answer.
//! So neither a vote nor a prompt verdict takes a hop between threads.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::connection::{LOAN, read_buffer};
use super::linked_core::LinkedCore;
use crate::core::Core;

/// How long a wait lasts before the coordinator is told of it.
pub(crate) const REPORT_AFTER: Duration = Duration::from_millis(200);

/// How often a wait asks whether it has been interrupted.
pub(crate) const INTERRUPT_POLL: Duration = Duration::from_millis(50);

/// Set by a language binding whose signal handlers run only when asked. It is called on threads that have waited for a
/// while, with no lock held. If it returns true the worker leaves the job, which ends every wait.
pub static INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

pub(super) struct CoreLock {
    linked: Mutex<LinkedCore>,
    changed: Condvar,
}

impl CoreLock {
    pub fn new(linked: LinkedCore) -> CoreLock {
        CoreLock { linked: Mutex::new(linked), changed: Condvar::new() }
    }

    pub fn with<T>(&self, action: impl FnOnce(&mut LinkedCore) -> T) -> T {
        let mut linked = self.linked.lock();
        let outcome = action(&mut linked);
        linked.flush();
        outcome
    }

    /// Has every thread that waits on the core look at it again.
    pub fn notify(&self) {
        self.changed.notify_all();
    }

    /// Reads the leader's messages on this thread until `poll` gives an answer. `None` if that takes more than a moment,
    /// or if there is no connection to borrow. `on_change` is called after each read.
    pub fn read_until<T>(&self, mut poll: impl FnMut(&mut Core) -> Option<T>, on_change: impl Fn()) -> Option<T> {
        let (mut linked, mut start) = (self.linked.lock(), None);
        loop {
            let answer = poll(linked.core());
            let reads = answer.is_none() && start.get_or_insert_with(Instant::now).elapsed() < LOAN;
            // The loan comes before the question leaves, or a prompt answer would wake the link actor.
            let socket = reads.then(|| linked.lend()).flatten();
            linked.flush();
            let Some(socket) = socket else { return answer };
            let mut buffer = read_buffer();
            let received = MutexGuard::unlocked(&mut linked, || socket.wait_and_read(&mut buffer));
            linked.take_back(&socket, received);
            on_change();
        }
    }

    /// [`Host::block`](crate::host::Host::block). `check_interrupt` is called now and then, with the lock released.
    pub fn block<T>(
        &self,
        mut poll: impl FnMut(&mut Core) -> Option<T>,
        lasted: impl FnOnce(&mut Core),
        check_interrupt: impl Fn(),
    ) -> T {
        let mut linked = self.linked.lock();
        let (mut lasted, mut deadlines) = (Some(lasted), None);
        loop {
            let answer = poll(linked.core());
            let sent = linked.flush();
            match answer {
                Some(answer) => return answer,
                // A job of one worker has been answered already.
                None if sent => {}
                None if lasted.is_none() && INTERRUPTED.get().is_none() => self.changed.wait(&mut linked),
                None => {
                    let now = Instant::now();
                    let (report_at, poll_at) = deadlines.get_or_insert((now + REPORT_AFTER, now + INTERRUPT_POLL));
                    if now >= *report_at && lasted.is_some() {
                        lasted.take().into_iter().for_each(|lasted| lasted(linked.core()));
                    } else if now >= *poll_at {
                        *poll_at = now + INTERRUPT_POLL;
                        MutexGuard::unlocked(&mut linked, &check_interrupt);
                    } else {
                        self.changed.wait_until(&mut linked, *poll_at);
                    }
                }
            }
        }
    }
}
