//! Training, as recipes. [`Rounds`] is a loop whose rounds average gradients. [`Steps`] is that with an indexed data set,
//! and [`StreamSteps`] with a stream.

mod feed;
mod progress;
mod round;
mod rounds;
mod step;
mod steps;
mod stream_steps;

pub use feed::Feed;
pub use round::{Commit, Round};
pub use rounds::Rounds;
pub use step::Step;
pub use steps::Steps;
pub use stream_steps::StreamSteps;
