//! Checkpoints: the state on disk, with the position from which the program goes on.

mod checkpoints;
mod claim;
mod directory;
mod draft;
mod format;
pub mod inspect;
mod load;
mod models;
mod origin;
mod part;
mod writer;

pub(crate) use checkpoints::Checkpoints;
pub(crate) use draft::Snapshot;
pub(crate) use format::Cutting;
pub use format::Manifest;
pub use load::load;
pub(crate) use origin::{Origin, Resume};
pub(crate) use part::{Contents, Entry};
pub(crate) use writer::WantedPieces;
