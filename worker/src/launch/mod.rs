//! Running workers' commands under supervisors.

mod capture;
mod guardian;
mod process;
mod relay;
mod replica;
mod supervisor;
mod timed_thread;
mod torch;

pub use capture::Capture;
pub use process::Variables;
pub use supervisor::{Event, Supervisor};
pub use torch::{TorchEnvironment, unless_set};
