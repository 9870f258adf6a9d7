//! Reknit's Rust API: join a job, run agreed steps, and call collectives while other workers die, leave and join.
//!
//! ```
//! use reknit_worker::{Job, Loop};
//!
//! # fn main() -> reknit_worker::Result<()> {
//! let job = Job::join()?;
//! let mut mean = vec![0.0_f32];
//! let mut steps = job.steps(Loop::over(100).global_batch(20).micro_batch(5).epochs(30))?;
//! while let Some(mut step) = steps.next(&mut mean)? {
//!     while let Some(batch) = step.next_batch() {
//!         let errors = batch.samples.iter().map(|&sample| mean[0] - sample as f32);
//!         step.add_gradient(&[errors.sum::<f32>() / batch.samples.len() as f32])?;
//!     }
//!     if let Some(commit) = step.commit()? {
//!         mean[0] -= 0.05 * commit.gradient()[0];
//!     }
//! }
//! assert!((mean[0] - 49.5).abs() < 2.0);
//! job.finish()
//! # }
//! ```
//!
//! Started by `reknit run` or `reknit worker`, the program is one worker of many. Started alone, it is a job of one.
//!
//! Every decision about membership and agreement is made by [`core::Core`]. The actors and the calling thread only move
//! its events and messages.

mod checkpoint;
mod config;
mod control;
#[doc(hidden)]
pub mod core;
mod error;
mod group;
mod job;
#[doc(hidden)]
pub mod launch;
mod lifeline;
mod logs;
mod map;
mod metrics;
#[doc(hidden)]
pub mod output;
mod request;
mod security;
mod station;
mod steps;

#[doc(hidden)]
pub use checkpoint::Manifest;
pub use checkpoint::load;
pub use config::Config;
pub use error::{Error, Result};
pub use group::{Group, Handle, Members, Outcome, Reply};
#[doc(hidden)]
pub use group::{Peer, Results};
pub use job::{Job, run, run_with};
#[doc(hidden)]
pub use launch as supervisor;
#[doc(hidden)]
pub use logs::{LogFormat, log_as_configured, log_release, log_to_stderr, print_error};
pub use map::Map;
pub use reknit_collectives::{
    Codec, DType, Descriptor, Device, Element, Encoded, Error as TensorError, Gpu, Key, Nested, Op, Reduced, SparseCoo,
    SparseCsr, Stream, Tensor, TensorMut, Transport,
};
#[doc(hidden)]
pub use request::{drain, forget, probe};
#[doc(hidden)]
pub use security::read_security;
#[doc(hidden)]
pub use station::{Attending, INTERRUPTED};
#[doc(hidden)]
pub use steps::Share;
pub use steps::{Commit, Loop, MicroBatch, State, Step, Steps};

/// A hash of `value` that is the same on every worker.
fn digest(value: &impl serde::Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&postcard::to_stdvec(value).expect("plain data always serialises into a vector"))
}

fn random() -> u64 {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).expect("the system gives random bytes");
    u64::from_le_bytes(bytes)
}
