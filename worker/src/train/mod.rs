//! Training, as two recipes. [`Rounds`] is a loop whose rounds average gradients, and [`Steps`] is that with data.

mod round;
mod rounds;
mod step;
mod steps;

pub use round::{Commit, Round};
pub use rounds::Rounds;
pub use step::Step;
pub use steps::Steps;
