//! The tries to connect while a leader is looked for, and what they have shown.

use std::borrow::Cow;

use reknit_protocol::{FrameError, ToWorker};

use super::action::{DialError, DialId};

#[derive(Clone, Debug, Default)]
struct Address {
    /// The number of the try that is under way.
    dial: Option<u64>,
    /// Whether its latest answer was in another protocol, or another version of it.
    is_foreign: bool,
}

#[derive(Debug)]
pub struct Search {
    is_running: bool,
    addresses: Vec<Address>,
    dials: u64,
    /// Whether a standby has answered since the leader was last heard, and so may be about to take over.
    has_standby: bool,
    last_error: Cow<'static, str>,
}

impl Search {
    pub fn new(addresses: usize) -> Search {
        let addresses = vec![Address::default(); addresses];
        Search { is_running: false, addresses, dials: 0, has_standby: false, last_error: "no answer".into() }
    }

    pub fn check_invariants(&self) {
        assert!(self.is_running || self.addresses.iter().all(|one| one.dial.is_none()), "a try outlives its search");
    }

    /// Says whether it was not running before.
    pub fn start(&mut self) -> bool {
        !std::mem::replace(&mut self.is_running, true)
    }

    /// Says whether it was running.
    pub fn stop(&mut self) -> bool {
        self.addresses.iter_mut().for_each(|address| address.dial = None);
        std::mem::take(&mut self.is_running)
    }

    pub fn begin_dial(&mut self, address: usize) -> DialId {
        self.dials += 1;
        let earlier = self.addresses[address].dial.replace(self.dials);
        debug_assert!(earlier.is_none(), "an address has two tries at once");
        DialId { address, number: self.dials }
    }

    /// False if that try has been cancelled.
    pub fn end_dial(&mut self, DialId { address, number }: DialId) -> bool {
        self.addresses[address].dial.take_if(|dial| *dial == number).is_some()
    }

    pub fn record(&mut self, address: usize, outcome: &Result<ToWorker, DialError>) {
        self.addresses[address].is_foreign =
            matches!(outcome, Err(DialError::Frame(FrameError::Stranger | FrameError::Version(..))));
        self.has_standby |= matches!(outcome, Ok(ToWorker::Standby));
    }

    pub fn forget_standby(&mut self) {
        self.has_standby = false;
    }

    pub fn set_last_error(&mut self, error: impl Into<Cow<'static, str>>) {
        self.last_error = error.into();
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn are_all_foreign(&self) -> bool {
        self.addresses.iter().all(|address| address.is_foreign)
    }

    pub fn has_standby(&self) -> bool {
        self.has_standby
    }

    pub fn last_error(&self) -> &str {
        &self.last_error
    }
}
