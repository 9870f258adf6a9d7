//! The lock around a worker's core and the sending half of its control link.
//!
//! Whichever thread changes the core also sends what that produces, so a vote leaves without a hop between threads.

use std::net::TcpStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use reknit_collectives::Unshared;
use reknit_protocol::{Channel, Timeouts, ToCoordinator, encode};
use rustix::net::{SendFlags, send};

use super::solo::Solo;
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

/// The core, and the way to its coordinator.
pub(super) struct LinkedCore {
    core: Core,
    uplink: Uplink,
    timeouts: Timeouts,
}

pub(super) enum Uplink {
    Down,
    /// The channel is shared with the link's reader.
    Socket {
        socket: Unshared<TcpStream>,
        channel: Arc<Mutex<Channel>>,
    },
    Solo(Solo),
}

impl LinkedCore {
    pub fn core(&mut self) -> &mut Core {
        &mut self.core
    }

    pub fn set_uplink(&mut self, uplink: Uplink) {
        self.uplink = uplink;
    }

    pub fn set_timeouts(&mut self, timeouts: Timeouts) {
        self.timeouts = timeouts;
    }

    fn send(&mut self, message: &ToCoordinator) {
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
            // A full socket is tried again at the next heartbeat, and a broken one is noticed by its reader.
            unsent.drain(..send(socket.get(), unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0));
        }
        any
    }
}

impl CoreLock {
    pub fn new(core: Core) -> CoreLock {
        let linked = LinkedCore { core, uplink: Uplink::Down, timeouts: Timeouts::default() };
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

    pub fn timeouts(&self) -> Timeouts {
        self.linked.lock().timeouts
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
            let answer = poll(&mut linked.core);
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
                        lasted.take().into_iter().for_each(|lasted| lasted(&mut linked.core));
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
