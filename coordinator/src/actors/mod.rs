//! The actors that drive the core. They all live on one thread.
//!
//! ```text
//! Connection --> Registry --> JobActor --> StoreActor
//!                   ^-- Election
//! ```

mod complaints;
mod connection;
mod election;
mod job;
mod lobby;
mod outbox;
mod registry;
mod restarts;
mod vitals;
mod writer;

pub use connection::{Connection, Reception};
pub use election::{Election, Persist, Resign, Round};
pub use lobby::Lobby;
pub use registry::{Excuse, GatherMetrics, GetStatus, IsReady, Registry, Rules};
pub use vitals::{Failure, Vitals, new_context};
pub use writer::StoreActor;

fn unix_time() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Declares the answer types of actix messages.
macro_rules! messages {
    ($($message:ty => $answer:ty),+ $(,)?) => {
        $(impl actix::Message for $message {
            type Result = $answer;
        })+
    };
}
use messages;
