//! Reknit's coordinator: it keeps each job's membership, pushes plans and gives verdicts.
//!
//! Every decision is made by [`core::JobCore`]. The actors only move its events and actions between sockets, the
//! store and the clock. Tensor bytes never come here.

mod actors;
pub mod core;
mod history;
mod http;
mod metrics;
mod record;
mod recorded;
mod relay;
mod server;
pub mod status;
mod store;

pub use record::{Fate, Record};
pub use server::{Coordinator, Options, StartError};
pub use store::EtcdAccess;
