//! Sharded state for Rust programs: vectors with one element for each weight.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::{Stream, Tensor, TensorMut};

use super::handle::Shards;
use super::pieces::{Piece, PieceStore, piece_elements};
use crate::error::{Error, Result};
use crate::state::tensors::Tensors;

/// `N` vectors with an `f32` for each weight, such as Adam's moments, of which each member keeps only some pieces.
///
/// They begin as zeros. Give [`shards`](Self::shards) out from [`State::shards`](crate::State::shards). In a checkpoint
/// each vector is one tensor under its name, so a program that keeps them whole can resume from it, and the reverse.
pub struct Sharded<const N: usize> {
    shards: Shards,
    store: Arc<Vectors<N>>,
}

struct Vectors<const N: usize> {
    names: [String; N],
    weights: usize,
    pieces: Mutex<BTreeMap<usize, [Vec<f32>; N]>>,
}

impl<const N: usize> Sharded<N> {
    /// Vectors of these `names` for this many `weights`. Each piece is kept by `copies` members.
    pub fn new(names: [&str; N], weights: usize, copies: u32) -> Result<Sharded<N>> {
        if let Some(at) = (0..N).find(|&at| names[..at].contains(&names[at])) {
            return Err(Error::Invalid(format!("two sharded vectors are named {:?}", names[at])));
        }
        let store = Arc::new(Vectors { names: names.map(Into::into), weights, pieces: Mutex::default() });
        let shards = Shards::new(store.clone(), copies, "")?;
        let piece = |run: Range<usize>| Piece { tensor: 0, size: run.len() as u64, bytes: 4 * run.start..4 * run.end };
        shards.set_pieces((0..store.count()).map(|number| piece(store.run(number))).collect());
        Ok(Sharded { shards, store })
    }

    pub fn shards(&self) -> Shards {
        self.shards.clone()
    }

    /// Updates all `weights`. Every member calls this after a commit.
    ///
    /// `update` runs on each piece that this worker keeps, with its range of the weights, those weights, and its part of
    /// each vector. The other weights come from their keepers.
    pub fn update(
        &mut self,
        weights: &mut [f32],
        mut update: impl FnMut(Range<usize>, &mut [f32], [&mut [f32]; N]),
    ) -> Result<()> {
        if weights.len() != self.store.weights {
            let (sharded, given) = (self.store.weights, weights.len());
            return Err(Error::Invalid(format!("the sharded state is for {sharded} weights, and not for {given}")));
        }
        for piece in self.shards.kept() {
            let (run, mut pieces) = (self.store.run(piece), self.store.pieces.lock());
            let vectors = pieces.entry(piece).or_insert_with(|| [(); N].map(|()| vec![0.0; run.len()]));
            update(run.clone(), &mut weights[run], vectors.each_mut().map(Vec::as_mut_slice));
        }
        self.shards.gather(&mut [Some(TensorMut::from(weights))], Stream::default())
    }
}

impl<const N: usize> Vectors<N> {
    fn count(&self) -> usize {
        self.weights.div_ceil(piece_elements(self.weights))
    }

    fn run(&self, piece: usize) -> Range<usize> {
        let each = piece_elements(self.weights);
        piece * each..self.weights.min((piece + 1) * each)
    }

    /// The `run` of each vector in `tensors`, which have `len` elements.
    fn take(&self, tensors: &Tensors, len: usize, run: Range<usize>) -> Result<[Vec<f32>; N]> {
        let mut vectors = [(); N].map(|()| Vec::new());
        for (vector, name) in vectors.iter_mut().zip(&self.names) {
            let values = tensors.get(name).map(Tensor::as_slice::<f32>).transpose()?.filter(|all| all.len() == len);
            let missing = || Error::Invalid(format!("the job's state has no {name:?} of {len} elements"));
            *vector = values.ok_or_else(missing)?[run.clone()].into();
        }
        Ok(vectors)
    }
}

impl<const N: usize> PieceStore for Vectors<N> {
    fn save(&self, piece: usize, _: bool) -> Result<Tensors> {
        let vectors = self.pieces.lock().get(&piece).cloned().into_iter().flatten();
        Ok(self.names.iter().cloned().zip(vectors.map(Tensor::from)).collect())
    }

    fn load(&self, piece: usize, tensors: Tensors) -> Result<()> {
        let len = self.run(piece).len();
        self.pieces.lock().insert(piece, self.take(&tensors, len, 0..len)?);
        Ok(())
    }

    fn retain(&self, pieces: &[usize]) -> Result<()> {
        self.pieces.lock().retain(|piece, _| pieces.binary_search(piece).is_ok());
        Ok(())
    }

    fn cut(&self, whole: &Tensors) -> Result<()> {
        let pieces = (0..self.count()).map(|piece| Ok((piece, self.take(whole, self.weights, self.run(piece))?)));
        *self.pieces.lock() = pieces.collect::<Result<_>>()?;
        Ok(())
    }
}
