//! What the link asks of its driver, and what the driver says of a try to connect.

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Complaint, FrameError, Member, Term, Timeouts, View};

/// One try to connect to one coordinator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DialId {
    /// An index into the list of addresses.
    pub address: usize,
    /// Counts the tries at all addresses.
    pub number: u64,
}

/// Why a try to connect has had no answer from a coordinator.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The address's host has answered, and no live coordinator is there.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Frame(FrameError),
    /// It has timed out, or has failed in another way that says nothing of the coordinator.
    #[error("{0}")]
    Other(String),
}

/// A leader that the worker is to turn to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leader {
    pub address: usize,
    pub term: Term,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Connect, say hello with `complaint`, and give the first answer to `Link::handle_dial` within `patience`.
    Dial {
        id: DialId,
        complaint: Option<Complaint>,
        patience: Duration,
    },
    /// Drop all tries to connect. Their outcomes would be ignored.
    CancelDials,
    /// Drop the connection to the leader.
    Close,
    /// The link has no more work. What the core has queued must still be sent.
    Stop,
    /// Call `Link::handle_news`.
    GatherNews,
    /// Try to open a link to each of these workers, and call `Core::probed`.
    Probe(Vec<Member>),
    /// Call `Core::itemized`.
    Itemize,
    /// Members may have been lost. Break off device work with anyone who is not in `Core::live_seats`.
    AbortWorkWithLost,
    /// Close the links to all workers outside this view.
    KeepLinks(Arc<View>),
    Log(tracing::Level, String),
}
