//! The coordinator's decisions for one job, as a pure state machine.
//!
//! Events go in through [`JobCore`]'s `handle_*`, with the time as an argument, and actions come out of
//! [`JobCore::poll_action`]. [`JobCore::next_timeout`] says when the core must be told that time has passed.
//!
//! | part | knows | never knows |
//! | --- | --- | --- |
//! | `roster` | who is a member, candidate, spare or leaving | votes |
//! | `rounds` | attempts, votes, verdicts, rulings on calls outside a step | why a member left |
//! | `custody` | who holds the state, checkpoints, audits; whether the state is safe | sockets, timers |
//! | `health` | silence, stragglers, link faults, poison, cycles of waits | the store |
//!
//! `rounds` and `custody` import `roster`, and `health` imports `roster` and `custody`. Above them, `gate` matches
//! requests for a plan, `views` keeps the stored record, `recovery` finds out where a job stands, and `shapes` is the
//! shape table. `job` routes events to all of these, and `status` only reads them.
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
mod recovery;
mod roster;
mod rounds;
mod shapes;
mod status;
#[cfg(test)]
mod tests;
mod timers;
mod views;

pub use actions::{Action, LinkId};
pub use job::JobCore;
pub use notes::{Cause, Note};
pub use timers::Time;
