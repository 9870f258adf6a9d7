//! The tests across crates, as one program so that they link once.

mod bad_input;
mod churn;
mod collectives;
mod commands;
mod coordinators;
mod data_path;
mod evaluation;
mod gpu;
mod simulation;
mod steps;
mod training;

const REKNIT: &str = env!("CARGO_BIN_EXE_reknit-under-test");
