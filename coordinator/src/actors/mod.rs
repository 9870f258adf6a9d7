//! The actors that drive the core. They all live on one thread.
//!
//! ```text
//! Connection --> Registry --> JobActor --> StoreActor
//!                   ^-- Election
//! ```
//!
//! Imports follow the arrows. An actor that sends against them holds a `Recipient` of a message that it defines.

mod complaints;
mod connection;
mod election;
mod job;
mod lobby;
mod messages;
mod outbox;
mod registry;
mod restarts;
mod vitals;
mod writer;

pub use connection::{Connection, Reception};
pub use election::{Election, Persist, Resign, Round};
pub use job::Rules;
pub use lobby::Lobby;
pub use registry::{Excuse, GatherMetrics, GetStatus, IsReady, Registry};
pub use vitals::{Failure, Vitals, new_context};
pub use writer::StoreActor;

fn unix_time() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
