//! Scenarios as transcripts: what workers say, and what the core answers. `UPDATE_EXPECT=1 cargo test` rewrites them.

mod custody;
mod health;
mod pieces;
mod replicas;
mod roster;
mod rounds;
mod script;
