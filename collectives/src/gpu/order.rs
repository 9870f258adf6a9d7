//! One launch order on all GPUs, across groups.
//!
//! Two collectives that are launched in different orders on two GPUs can wait for each other for ever. So each member
//! proposes a time for a call, all take the highest, and every GPU launches in the order of those times. A proposal
//! holds later calls up, so it is made only once all members are in the call and past the CUDA calls that prepare it.
//! One of those may wait for the driver until a kernel has ended, which needs the very launch that would be held up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::Result;

#[derive(Default)]
pub(super) struct LaunchOrder {
    /// The highest time seen, and the calls that have yet to be launched: each one's time, and what breaks a tie.
    state: Mutex<(u64, BTreeSet<(u64, u64)>)>,
    changed: Condvar,
}

/// A call's turn in the order. Later calls wait until it is dropped.
pub(super) struct Turn<'a> {
    order: &'a LaunchOrder,
    key: (u64, u64),
}

impl LaunchOrder {
    /// `call` is the same on all members, and differs from that of any other call.
    pub fn propose(&self, call: u64) -> Turn<'_> {
        let (clock, queue) = &mut *self.state.lock();
        *clock += 1;
        queue.insert((*clock, call));
        Turn { order: self, key: (*clock, call) }
    }

    /// A call that has been launched already was given `time`. Later proposals come after it.
    pub fn observe(&self, time: u64) {
        let (clock, _) = &mut *self.state.lock();
        *clock = time.max(*clock);
    }

    /// Whether no call waits for its turn.
    pub fn is_idle(&self) -> bool {
        self.state.lock().1.is_empty()
    }
}

impl Turn<'_> {
    pub fn time(&self) -> u64 {
        self.key.0
    }

    /// Moves to the agreed time, and waits to be first. A proposal can only move later, so none can overtake then.
    /// `check` is called now and then with the time so far, and may end the wait.
    pub fn wait_at(&mut self, time: u64, check: impl Fn(Duration) -> Result<()>) -> Result<()> {
        let (start, mut state) = (Instant::now(), self.order.state.lock());
        state.1.remove(&self.key);
        (self.key.0, state.0) = (time, state.0.max(time));
        state.1.insert(self.key);
        self.order.changed.notify_all();
        while state.1.first() != Some(&self.key) {
            if self.order.changed.wait_for(&mut state, Duration::from_millis(5)).timed_out() {
                parking_lot::MutexGuard::unlocked(&mut state, || check(start.elapsed()))?;
            }
        }
        Ok(())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.order.state.lock().1.remove(&self.key);
        self.order.changed.notify_all();
    }
}
