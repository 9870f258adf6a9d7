//! Typed ids, so that a term is never passed where a step is meant.

use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode)]
        #[cbor(transparent)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// One coordinator's time as leader. A later leader has a higher term.
    Term
}
id! {
    /// The number of a view within its job.
    ViewId
}
id! {
    /// The number of a step within its job, counted across all of the job's loops.
    Step
}
id! {
    /// A random number that a worker draws at each start.
    Incarnation
}
id! {
    /// A random number that is drawn at each start of a replica. All of its ranks have the same.
    ReplicaId
}
id! {
    /// A sequence of collectives that run one after another. Calls on different lanes may run at once.
    Lane
}
id! {
    /// Tells apart jobs that had the same name at different times.
    RunId
}

/// A worker: its stable name, and which start of it this is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode)]
pub struct WorkerId {
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub incarnation: Incarnation,
}

/// One unbroken membership of one worker. A worker that is dropped and admitted again has a new seat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode)]
pub struct Seat {
    /// The view that admitted the worker.
    #[n(0)]
    pub since: ViewId,
    #[n(1)]
    pub incarnation: Incarnation,
}

/// One try at a step. Attempts are ordered as a worker meets them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode)]
pub struct Attempt {
    #[n(0)]
    pub term: Term,
    #[n(1)]
    pub step: Step,
    #[n(2)]
    pub number: u32,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} (attempt {} of term {})", self.step, self.number, self.term)
    }
}

/// Where a step stands in the user's program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode)]
pub struct Position {
    /// Which top-level loop, from 0.
    #[n(0)]
    pub loop_number: u32,
    /// Which step of that loop, from 0.
    #[n(1)]
    pub index: u64,
}

impl Position {
    /// The index of a checkpoint that was written after its loop, however that had ended.
    pub const END: u64 = u64::MAX;
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Position::END => write!(f, "the end of loop {}", self.loop_number),
            index => write!(f, "step {index} of loop {}", self.loop_number),
        }
    }
}

const MAX_NAME: usize = 253;

/// Checks the name of a job, worker, group or label. `what` says which, for the message.
pub fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() {
        Err(format!("the {what} is empty"))
    } else if name.len() > MAX_NAME {
        Err(format!("the {what} has {} bytes; the limit is {MAX_NAME}", name.len()))
    } else if name.chars().any(char::is_control) {
        Err(format!("the {what} {name:?} has a control character"))
    } else {
        Ok(())
    }
}
