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

#[doc(hidden)]
pub mod agreed_call;
mod config;
mod control_socket;
#[doc(hidden)]
pub mod core;
#[doc(hidden)]
pub mod data;
mod digest;
mod error;
mod gradients;
mod group;
#[doc(hidden)]
pub mod host;
mod job;
#[doc(hidden)]
pub mod launch;
mod lifeline;
mod lockstep;
mod logs;
mod loops;
mod map;
#[doc(hidden)]
pub mod mean;
mod metrics;
mod once;
#[doc(hidden)]
pub mod output;
mod random;
mod request;
#[doc(hidden)]
pub mod round;
mod runtime;
mod security;
mod site;
mod state;
mod train;

pub use config::Config;
pub use data::{Lane, Loop, MicroBatch};
pub use error::{Error, Result};
pub use group::{Group, Handle, Members, Outcome, Reply};
#[doc(hidden)]
pub use group::{Peer, Results};
pub use job::{Job, run, run_with};
#[doc(hidden)]
pub use logs::{LogFormat, log_as_configured, log_release, log_to_stderr, print_error};
#[doc(hidden)]
pub use loops::Loops;
pub use map::Map;
#[doc(hidden)]
pub use map::{Batches, Lanes, Work, map};
#[doc(hidden)]
pub use once::run_once;
pub use reknit_collectives::{
    Codec, DType, Descriptor, Device, Element, Encoded, Error as TensorError, Gpu, Key, Nested, Op, Reduced, SparseCoo,
    SparseCsr, Stream, Tensor, TensorMut, Transport,
};
pub use reknit_protocol::Replica;
#[doc(hidden)]
pub use request::{drain, forget, probe};
#[doc(hidden)]
pub use runtime::INTERRUPTED;
#[doc(hidden)]
pub use security::read_security;
#[doc(hidden)]
pub use site::Site;
#[doc(hidden)]
pub use state::{Home, Homes, Manifest, Piece, PieceStore, Stored, inspect, piece_elements};
pub use state::{Sharded, Shards, State, load};
pub use train::{Commit, Round, Rounds, Step, Steps, StreamSteps};
#[doc(hidden)]
pub use train::{Feed, Portion, Remains};
