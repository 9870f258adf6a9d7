//! Where rounds meet the state: a job's top-level loops, with their transfers, audits and checkpoints. Training and maps
//! are recipes over this. It knows nothing of data or gradients.

mod job_loops;
mod open_loop;
mod open_round;
mod progress;
mod saves;
mod state_policy;

pub use job_loops::Loops;
pub(crate) use open_loop::OpenLoop;
pub(crate) use open_round::OpenRound;
pub(crate) use progress::Progress;
