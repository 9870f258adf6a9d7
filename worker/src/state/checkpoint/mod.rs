//! Checkpoints: the state on disk, with the position from which the program goes on.

mod checkpoints;
mod claim;
mod directory;
mod draft;
mod format;
pub mod inspect;
mod load;
mod models;
mod opened;
mod origin;
mod part;
mod pipe;
mod regions;
mod stored;
mod writer;

pub(crate) use checkpoints::{Checkpoints, Source, StagedPart};
pub(crate) use draft::Snapshot;
pub use format::Manifest;
pub(crate) use format::{Cutting, Rank};
pub use load::load;
pub(crate) use origin::{Origin, Resume};
pub(crate) use part::Entry;
pub use stored::Stored;
pub(crate) use writer::WantedPieces;
