//! Sharded state: each piece is kept by a few members, who all update it, and send the others its new weights.
//!
//! Members compute the layout themselves when the view changes, and move pieces while that attempt computes. The layout
//! takes effect with the attempt's commit, so the coordinator learns it from the votes.

mod delivery;
mod gather;
mod gpu;
mod handle;
mod mover;
mod pieces;
mod vectors;

pub use handle::Shards;
pub(crate) use handle::{States, describe_sharding, piece_digests};
pub(crate) use mover::{Moving, PieceMover};
pub use pieces::{Piece, PieceStore, piece_elements};
pub use vectors::Sharded;
