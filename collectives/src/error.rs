use reknit_protocol::WorkerId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The members' calls do not fit together. Every member gets this, and no output has been written.
    #[error("{0}")]
    Mismatch(String),
    /// A value is wrong in itself, such as a shape that does not fit its data.
    #[error("{0}")]
    Invalid(String),
    #[error("the link to {} failed: {cause}", peer.name)]
    Link { peer: WorkerId, cause: String },
    /// A GPU, its driver or NCCL is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// This worker lacks something that a link needs, such as a file descriptor or a thread.
    #[error("{0}")]
    System(String),
    /// The call's [`Watch`](crate::Watch) broke it off.
    #[error("the collective was broken off")]
    Interrupted,
}
