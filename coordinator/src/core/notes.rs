//! What the core says for logs, metrics and status. Nothing depends on anyone listening.

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Attempt, Spent};

#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    /// An attempt has begun.
    Planned,
    /// `spent` is the sum over the members.
    Committed {
        attempt: Attempt,
        samples: u64,
        spent: Spent,
    },
    Aborted(Attempt),
    /// The means that the program has recorded in an attempt, which has yet to commit.
    Recorded(Attempt, Vec<(String, f64)>),
    /// `lost` are the members that went without meaning to.
    View {
        cause: Cause,
        lost: Vec<String>,
        text: String,
    },
    Waiting(Arc<str>),
    Refused(String),
    /// Something that is probably a mistake, though the job goes on.
    Warning(String),
    /// The job has lost its state, or has been stopped.
    Ended(String),
    Diverged(String),
    Deadlock(Arc<str>),
    /// A call outside a step is tried again.
    Retry,
    Checkpoint {
        age: Duration,
    },
}

/// Why a view changed. From `Recovery` on, something has gone wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Start,
    Join,
    Finish,
    Drain,
    Recovery,
    Refusal,
    Timeout,
    Death,
}

impl Cause {
    pub const ALL: [Cause; 8] =
        [Self::Start, Self::Join, Self::Finish, Self::Drain, Self::Recovery, Self::Refusal, Self::Timeout, Self::Death];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
