//! Rounds of agreement: begin, vote, verdict. A round knows nothing of what is agreed on.
//!
//! It reaches the core through a [`Host`](crate::host::Host), and the state through a [`Holder`], so the simulation runs
//! this very code.

mod attempt;
mod holder;
mod rounds;

pub use attempt::Attempt;
pub use holder::Holder;
pub use rounds::{Length, Rounds};
