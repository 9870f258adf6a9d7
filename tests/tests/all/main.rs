//! The tests across crates, as one program so that they link once.

mod bad_input;
mod chaos;
mod checkpoints;
mod churn;
mod collectives;
mod commands;
mod coordinators;
mod data_path;
mod etcd;
mod evaluation;
mod gpu;
mod panics;
mod places;
mod release;
mod replicas;
mod rounds;
mod security;
mod sick_workers;
mod simulation;
mod steps;
mod streams;
mod toolchain;
mod training;

const REKNIT: &str = env!("CARGO_BIN_EXE_reknit-under-test");
