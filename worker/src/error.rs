//! What can go wrong for a worker.

use reknit_protocol::{Chore, Dismissal};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the program's own code.
pub(crate) type Failure = Box<dyn std::error::Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A collective in a step was broken off. Go on to `commit()`: the step comes round again.
    #[error("the step was aborted, and will be tried again")]
    StepAborted,
    /// The members' calls do not fit together. Every member gets this, and the group stays usable.
    #[error("{0}")]
    Mismatch(String),
    /// A member that the call cannot do without, such as the source of a broadcast, is gone.
    #[error("{0}")]
    MemberLost(String),
    /// A setting or an argument is wrong, or calls were made in the wrong order.
    #[error("{0}")]
    Invalid(String),
    /// This worker is not needed: it was drained, or the job is complete. The program should exit with status 0, and
    /// not run the code after its loop.
    #[error("{0}")]
    Released(String),
    /// The coordinator will not have this worker.
    #[error("{0}")]
    Refused(String),
    /// This worker's replica has been dropped from the job. Its supervisor starts all of its processes again.
    #[error("{0}")]
    ReplicaDropped(String),
    /// Every holder of the job's state is gone.
    #[error("{0}")]
    StateLost(String),
    /// The work cannot be done, whoever tries: a batch fails on, or kills, each worker that takes it.
    #[error("{0}")]
    Failed(String),
    /// A coordinator or a peer did not answer in time.
    #[error("{0}")]
    Unreachable(String),
    /// The operating system denied something, such as a thread or a socket, or a GPU is missing or has failed.
    #[error("{0}")]
    System(String),
}

impl Error {
    pub(crate) fn system(doing: &str, cause: impl std::fmt::Display) -> Error {
        Error::System(format!("cannot {doing}: {cause}"))
    }
}

impl From<reknit_collectives::Error> for Error {
    fn from(error: reknit_collectives::Error) -> Error {
        match error {
            reknit_collectives::Error::Mismatch(text) => Error::Mismatch(text),
            reknit_collectives::Error::Invalid(text) => Error::Invalid(text),
            reknit_collectives::Error::Device(text) | reknit_collectives::Error::System(text) => Error::System(text),
            other => Error::Unreachable(other.to_string()),
        }
    }
}

impl From<Dismissal> for Error {
    fn from(dismissal: Dismissal) -> Error {
        match dismissal {
            Dismissal::Finished => Error::Invalid("this worker has finished its part in the job".into()),
            Dismissal::Released(text) => Error::Released(text),
            Dismissal::Refused(text) | Dismissal::NameInUse(text) => Error::Refused(text),
            Dismissal::StateLost(text) => Error::StateLost(text),
            Dismissal::ReplicaDropped(text) => Error::ReplicaDropped(text),
            Dismissal::Poisoned { batch, victims } => {
                Error::Failed(format!("{victims} died, one after another, with {}", Chore(batch)))
            }
        }
    }
}
