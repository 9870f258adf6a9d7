//! Running workers' commands under supervisors.

mod guardian;
mod relay;
mod supervisor;
mod timed_thread;

pub use supervisor::{Event, Supervisor};
