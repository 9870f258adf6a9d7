//! A worker with a GPU: `on_gpu PROGRAM`, for a program that `main` names. It checks its own results.

mod compare;
mod ending;
mod gathers;
mod groups;
mod joins;
mod sums;
mod training;

use std::process::ExitCode;

fn main() -> ExitCode {
    let program = match std::env::args().nth(1).as_deref() {
        Some("compare") => compare::compare,
        Some("crossed") => groups::crossed,
        Some("gather") => gathers::gather,
        Some("sums") => sums::sums,
        Some("twins") => groups::twins,
        Some("idle") => groups::idle,
        Some("odd-gathers") => gathers::odd_gathers,
        Some("odd-state") => joins::odd_state,
        Some("large-state") => joins::large_state,
        _ => training::train,
    };
    reknit_worker::run(|job| Ok(program(job).map(|()| println!("{} is done", job.worker()))?))
}
