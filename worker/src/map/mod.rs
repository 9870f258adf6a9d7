//! `map`: each batch's result exactly once, on every member.
//!
//! A map goes in rounds. Members compare their ledgers, deal out batches by speed, work for a slice of time, and gather
//! the results. Those are collectives outside a step, so every survivor sees the same ones. A top-level map is one of
//! the job's loops, and commits an empty round of that before each of its own, so that workers can join and leave.
//!
//! Of a stream it deals out whole lanes, and their cursors travel with the results.

mod lanes;
mod ledger;
mod packing;
mod recipe;
mod run;
mod settings;
mod shift;
mod work;

pub use recipe::map;
pub use settings::Map;
pub use work::{Batches, Lanes, Work};
