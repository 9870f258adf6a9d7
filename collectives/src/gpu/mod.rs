//! The GPU backend, on NCCL.
//!
//! A call's work is put on the device's one stream for collectives, between two events, and the call returns. Whether
//! the work has succeeded is known only after [`Gpu::wait`]. The [`scheduler`] says how the members agree on it.
//!
//! The [`launcher`] thread makes the calls that put work on the stream, and may block in the driver. So stopping work
//! is left to threads that make no CUDA call: the [`watchdog`], and each communicator's keeper.

mod call;
mod communicators;
mod handle;
mod launcher;
mod order;
mod program;
mod queue;
mod scheduler;
mod watchdog;

pub(crate) use call::GpuCall;
pub use call::{Launched, OnGpu};
pub use handle::Gpu;
pub use queue::Doom;
pub use scheduler::EarlyLaunch;
pub use watchdog::ABORT_HUNG;
