//! Checkpoints: the state on disk, with the position from which the program goes on.

mod checkpoints;
mod claim;
mod directory;
mod format;
mod load;
mod origin;
mod writer;

pub(crate) use checkpoints::Checkpoints;
pub use format::Manifest;
pub use load::load;
pub(crate) use origin::{Origin, Resume};
pub(crate) use writer::Snapshot;
