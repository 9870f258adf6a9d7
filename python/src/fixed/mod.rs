//! A group with fixed members and no coordinator, for the `torch.distributed` backend.
//!
//! Nothing is tried again. A member that meets a dead link or a timeout hangs up on all the others, so that every one of
//! them fails promptly, and not only those that were talking to the dead one.

mod gpu;
mod group;
mod launcher;
mod peers;

pub use group::FixedGroup;
