//! What a worker's process runs beside its program: the lock around the core, and the supervised actors.
//!
//! The link is an actix actor on a native thread of its own. Actors that block, on peers or on a disk, implement
//! [`Actor`] and borrow a thread from their [`Supervisor`] while they have messages.

mod actor;
mod connection;
mod core_lock;
mod disk_watch;
mod link;
mod linked_core;
mod news;
mod process;
mod siblings;
mod solo;
mod start;
mod supervisor;

pub(crate) use actor::{Actor, Address};
pub use core_lock::INTERRUPTED;
pub(crate) use core_lock::{INTERRUPT_POLL, REPORT_AFTER};
pub(crate) use disk_watch::{DiskTask, DiskWatch};
pub(crate) use process::{Resources, Runtime};
pub(crate) use siblings::Siblings;
pub(crate) use start::start;
pub(crate) use supervisor::Supervisor;
