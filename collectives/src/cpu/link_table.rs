//! A worker's links by their ends, and the waking of the calls that wait for them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::Transport;
use super::fault::Fault;
use super::handshake::Ends;
use super::link::Link;

enum Slot {
    Dialing,
    Failed(Fault),
    Open(Arc<Link>),
}

#[derive(Default)]
pub(super) struct LinkTable {
    slots: Mutex<HashMap<Ends, Slot>>,
    /// Counts wake-ups, so that a call can tell whether it has missed one.
    generation: AtomicU64,
    /// The event descriptors of the threads that sleep in a call.
    sleepers: Mutex<Vec<Arc<OwnedFd>>>,
}

impl LinkTable {
    /// The link, if it is open. If there is none and none is being dialed, `dial` is called, and says whether it has
    /// begun to dial. A dial that has failed is reported once.
    pub fn get(&self, ends: Ends, dial: impl FnOnce() -> Result<bool, Fault>) -> Result<Option<Arc<Link>>, Fault> {
        let mut slots = self.slots.lock();
        match slots.get(&ends) {
            Some(Slot::Open(link)) => return Ok(Some(link.clone())),
            Some(Slot::Failed(fault)) => {
                let fault = fault.clone();
                slots.remove(&ends);
                return Err(fault);
            }
            None if dial()? => _ = slots.insert(ends, Slot::Dialing),
            None | Some(Slot::Dialing) => {}
        }
        Ok(None)
    }

    pub fn finish_dialing(&self, ends: Ends, outcome: Result<Link, Fault>) {
        if let Some(slot) = self.slots.lock().get_mut(&ends) {
            *slot = outcome.map_or_else(Slot::Failed, |link| Slot::Open(Arc::new(link)));
        }
        self.wake();
    }

    pub fn add_accepted(&self, ends: Ends, link: Link) {
        self.slots.lock().insert(ends, Slot::Open(Arc::new(link)));
        self.wake();
    }

    pub fn transport(&self, ends: Ends) -> Option<Transport> {
        match self.slots.lock().get(&ends) {
            Some(Slot::Open(link)) => Some(link.transport()),
            _ => None,
        }
    }

    pub fn retain(&self, keep: impl Fn(&Ends) -> bool) {
        self.slots.lock().retain(|ends, _| keep(ends));
    }

    /// Closes a link that has failed, so that the peer learns of it and the next call opens a new one.
    pub fn discard(&self, link: &Arc<Link>) {
        link.shut_down();
        self.slots.lock().retain(|_, slot| !matches!(slot, Slot::Open(open) if Arc::ptr_eq(open, link)));
    }

    pub fn shut_down_all(&self) {
        for slot in self.slots.lock().values() {
            if let Slot::Open(link) = slot {
                link.shut_down();
            }
        }
        self.wake();
    }

    pub fn wake(&self) {
        self.generation.fetch_add(1, SeqCst);
        for sleeper in self.sleepers.lock().iter() {
            // It fails only when the counter is full, which wakes the sleeper as well.
            let _ = rustix::io::write(sleeper, &1u64.to_ne_bytes());
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    /// Runs `sleep` while wake-ups are written to `event`.
    pub fn with_sleeper<T>(&self, event: &Arc<OwnedFd>, sleep: impl FnOnce() -> T) -> T {
        self.sleepers.lock().push(event.clone());
        let outcome = sleep();
        self.sleepers.lock().retain(|sleeper| !Arc::ptr_eq(sleeper, event));
        outcome
    }
}
