//! The actor that sends this worker's part of the state, or fetches the state for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::fetch::{Fetched, fetch};
use super::send::Outgoing;
use crate::error::{Error, Result};
use crate::group::{Group, Queued};
use crate::runtime::Actor;
use crate::state::interface::Homes;

const VERB: &str = "state transfer";

/// Each has its place in the order of its group's calls, through which it is answered.
pub(super) enum Request {
    Send { place: Queued<()>, part: Outgoing },
    Fetch { place: Queued<Fetched>, senders: Vec<usize>, homes: Homes },
}

pub(super) struct TransferActor {
    /// Cleared for good when a step has written tensors that were lent.
    may_borrow: Arc<AtomicBool>,
}

impl Actor for TransferActor {
    const NAME: &'static str = "a state transfer";
    type Message = Request;

    fn handle(&mut self, request: Request) {
        match request {
            Request::Send { place, part } => Group::in_turn(place, |group| self.send(group, part)),
            Request::Fetch { place, senders, homes } => Group::in_turn(place, |group| receive(group, &senders, homes)),
        }
    }
}

impl TransferActor {
    pub fn new(may_borrow: Arc<AtomicBool>) -> TransferActor {
        TransferActor { may_borrow }
    }

    fn send(&self, group: &Group, part: Outgoing) -> Result<()> {
        let start = Instant::now();
        let Some(bytes) = group.run(VERB, |call| part.send(call))?.ok_or(Error::StepAborted)?.value else {
            self.may_borrow.store(false, Relaxed);
            let name = group.runtime().name();
            tracing::warn!("{name}: a step has written the state, so joiners get a copy from now on");
            return Err(Error::StepAborted);
        };
        count(group, "sent", start, bytes);
        Ok(())
    }
}

fn receive(group: &Group, senders: &[usize], mut homes: Homes) -> Result<Fetched> {
    let start = Instant::now();
    // The fetch allocates in the order of the stream, so its launches must come after that.
    let fetched = group.following_stream().run(VERB, |call| fetch(call, senders, std::mem::take(&mut homes)))?;
    let (fetched, bytes) = fetched.and_then(|fetched| fetched.value).ok_or(Error::StepAborted)?;
    count(group, "received", start, bytes);
    Ok(fetched)
}

fn count(group: &Group, direction: &'static str, start: Instant, bytes: usize) {
    group.runtime().metrics().iter().for_each(|metrics| metrics.count_transfer(direction, start.elapsed(), bytes));
}
