//! What a sharded state is cut into, and who holds the tensors of its pieces.

use std::ops::Range;

use serde::Serialize;

use crate::error::Result;
use crate::state::tensors::Tensors;

/// The state that belongs to one run of one tensor of weights.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Piece {
    /// The number of that tensor, and the run's bytes in it.
    pub tensor: usize,
    pub bytes: Range<usize>,
    /// How much a keeper has to hold for it, in any unit.
    pub size: u64,
}

/// How many elements a piece has at most, in a state for `elements` weights. Checkpoints depend on this.
///
/// Pieces are small enough to share out evenly, and few enough that each is worth a kernel. Vector instructions give the
/// same bits on a piece as on the whole if it starts at a multiple of 4,096.
pub fn piece_elements(elements: usize) -> usize {
    1 << (elements / 128).clamp(1 << 12, 1 << 20).ilog2()
}

/// Where a program keeps its pieces. A piece that has had no update yet may have no tensors.
///
/// A program that is not sharded gets each tensor of a checkpoint joined with those of the same name in later pieces.
pub trait PieceStore: Send + Sync {
    /// A piece's tensors, which stay as they are until the next commit. An audit asks for its weights too.
    fn save(&self, piece: usize, with_weights: bool) -> Result<Tensors>;

    fn load(&self, piece: usize, tensors: Tensors) -> Result<()>;

    /// Drops all pieces but these, which are in ascending order.
    fn retain(&self, pieces: &[usize]) -> Result<()>;

    /// Takes all pieces out of a checkpoint that is not sharded, unless the state's own `load` does that.
    fn cut(&self, _whole: &Tensors) -> Result<()> {
        Ok(())
    }
}
