//! Which samples each step has. It knows nothing of workers, rounds or the state.

mod indexed;
mod schedule;
mod shuffle;

pub use schedule::{Loop, MicroBatch, Schedule};
