//! Safe types over the system calls for which rustix has no safe function.

mod board;
mod exit;
mod fork;
mod huge_pages;
pub(crate) mod keepalive;
mod peer_memory;
mod shared_memory;
mod signals;

pub(crate) use board::{Board, OwnBoard, SLOT, SLOTS};
pub use exit::at_exit;
pub(crate) use exit::{end_process, spawn_essential};
pub use fork::{NotInherited, Unshared};
pub(crate) use huge_pages::prefer_huge_pages;
pub(crate) use peer_memory::{Lent, Witness};
pub(crate) use shared_memory::{RING, Segment, Side};
pub use signals::block_file_size_signal;
