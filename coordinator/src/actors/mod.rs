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
mod registry;
mod writer;

pub use connection::{Connection, Reception};
pub use election::{Election, Resign, Round};
pub use lobby::Lobby;
pub use registry::{Excuse, GetStatus, IsReady, Registry, Rules, Status};
pub use writer::StoreActor;

/// Declares the answer types of actix messages.
macro_rules! messages {
    ($($message:ty => $answer:ty),+ $(,)?) => {
        $(impl actix::Message for $message {
            type Result = $answer;
        })+
    };
}
use messages;
