//! The program's side of a map.

use std::ops::Range;

use super::packing::Value;
use crate::data::{Cursor, Lane, OpenLanes, Piece, Reading};
use crate::error::Failure;

/// What runs on the batches of an indexed data set.
pub trait Batches<S> {
    /// These batches probably come next.
    fn expect(&mut self, _batches: Vec<Range<u64>>) -> Result<(), Failure> {
        Ok(())
    }

    fn run(&mut self, state: &S, samples: Range<u64>) -> Result<Value, Failure>;
}

/// What reads the lanes of a stream, and runs on their batches.
pub trait Lanes<S> {
    /// These are this worker's lanes from now on. If the stream `is_whole`, lane 0 has all of it.
    fn hold(&mut self, lanes: &[u64], is_whole: bool) -> Result<(), Failure>;

    /// Reads on from `cursor` to the position `upto`.
    fn read(&mut self, lane: u64, cursor: &Cursor, upto: u64) -> Result<Reading, Failure>;

    /// Runs on samples that have just been read.
    fn run(&mut self, state: &S, piece: Piece) -> Result<Value, Failure>;
}

pub enum Work<'a, S> {
    Batches(&'a mut dyn Batches<S>),
    Lanes(&'a mut dyn Lanes<S>),
}

impl<S, F: FnMut(&S, Range<u64>) -> Result<Value, Failure>> Batches<S> for F {
    fn run(&mut self, state: &S, samples: Range<u64>) -> Result<Value, Failure> {
        self(state, samples)
    }
}

impl<S, L: Lane, F: FnMut(&S, Vec<L::Sample>) -> Result<Value, Failure>> Lanes<S> for (OpenLanes<'_, L>, F) {
    fn hold(&mut self, lanes: &[u64], _: bool) -> Result<(), Failure> {
        self.0.keep(0, |lane| lanes.contains(&lane));
        Ok(())
    }

    fn read(&mut self, lane: u64, cursor: &Cursor, upto: u64) -> Result<Reading, Failure> {
        Ok(Reading { lane, cursor: self.0.read(lane, cursor, upto, upto)?, is_whole: false })
    }

    fn run(&mut self, state: &S, piece: Piece) -> Result<Value, Failure> {
        self.1(state, self.0.samples(piece)?)
    }
}
