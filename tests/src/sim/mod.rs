//! The real cores, and the workers' real rounds, on a simulated network, store and clock.
//!
//! Nothing happens unless [`Sim::perform`] is told to do it, so a scenario can place a fault between any two messages,
//! and a seed replays a random run. [`Ledger`] checks the promises at every event.

mod collective;
mod control;
mod ledger;
mod peers;
mod pieces;
mod process;
mod program;
mod random;
mod worker;
mod world;

pub use ledger::Ledger;
pub use random::{Ending, run_seed};
pub use worker::{HOSTS, Worker};
pub use world::{Move, Sim, TIMEOUTS};
