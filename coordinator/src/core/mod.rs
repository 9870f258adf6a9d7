//! The coordinator's decisions for one job, as a pure state machine.
//!
//! Events go in through [`JobCore`]'s `handle_*`, with the time as an argument, and actions come out of
//! [`JobCore::poll_action`]. [`JobCore::next_timeout`] says when the core must be told that time has passed.
//!
//! It has four parts: `roster`, `rounds`, `custody` and `health`. `job` routes events to them. `docs/architecture.md` says
//! what each module is for, and what it must never know.
//!
//! Each part has a `check` of its invariants, which debug builds and the simulation run around every decision.
//!
//! Work that grows with the job is done once per step, timer or view, never once per message.

mod actions;
mod admission;
mod custody;
mod gate;
mod health;
mod job;
mod listing;
mod loss_batch;
mod notes;
mod opening;
mod preparation;
mod recovery;
mod roster;
mod rounds;
mod shapes;
mod status;
#[cfg(test)]
mod tests;
mod time;
mod timers;
mod views;

pub use actions::{Action, LinkId};
pub use job::JobCore;
pub use notes::{Cause, Note};
pub use time::Time;
