//! Training, as recipes. [`Rounds`] is a loop whose rounds average gradients. [`Steps`] is that with an indexed data set,
//! and [`StreamSteps`] with a stream.

mod division;
mod feed;
mod kept;
mod progress;
mod round;
mod rounds;
mod step;
mod steps;
mod stream_steps;

pub use division::Portion;
pub use feed::Feed;
pub use kept::Remains;
pub use round::{Commit, Round};
pub use rounds::Rounds;
pub use step::Step;
pub use steps::Steps;
pub use stream_steps::StreamSteps;
