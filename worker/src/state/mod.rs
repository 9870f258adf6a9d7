//! A job's state: what it is, how it gets to other workers and to the disk, and how members compare theirs. It knows
//! nothing of loops.

mod audits;
mod checkpoint;
mod digests;
mod joint_save;
mod keeper;
mod tensors;
mod transfer;

pub(crate) use checkpoint::{Checkpoints, Origin, Resume, Snapshot};
pub use checkpoint::{Manifest, load};
pub(crate) use digests::Digests;
pub(crate) use joint_save::save_together;
pub(crate) use keeper::Keeper;
pub use tensors::State;
pub(crate) use tensors::{Tensors, copy};
pub(crate) use transfer::Sending;
