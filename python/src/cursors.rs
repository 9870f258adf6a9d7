//! A stream's cursors and a step's layout, as Python has them.

use pyo3::prelude::*;
use pyo3::types::PyType;
use reknit_worker::Result;
use reknit_worker::data::{self, Demand, Mark, Piece, Reading};

/// A reader's saved state. It can be pickled, for the worker's own loader processes.
#[pyclass(frozen, from_py_object, module = "reknit._native")]
#[derive(Clone)]
pub struct Anchor(data::Anchor);

#[pymethods]
impl Anchor {
    #[new]
    fn new(position: u64, digest: u64, state: &[u8]) -> Anchor {
        Anchor(data::Anchor { at: Mark { position, digest }, state: state.into() })
    }

    #[getter]
    fn position(&self) -> u64 {
        self.0.at.position
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (u64, u64, &[u8])) {
        (py.get_type::<Anchor>(), (self.0.at.position, self.0.at.digest, &self.0.state))
    }
}

/// The position, the digest, the end and the anchor.
pub type Cursor = (u64, u64, Option<u64>, Option<Anchor>);
/// The lane, the start and the end.
pub type Run = (u64, u64, u64);

pub fn from_cursor(cursor: data::Cursor) -> Cursor {
    (cursor.at.position, cursor.at.digest, cursor.end, cursor.anchor.map(Anchor))
}

pub fn to_cursor((position, digest, end, anchor): Cursor) -> data::Cursor {
    data::Cursor { at: Mark { position, digest }, anchor: anchor.map(|anchor| anchor.0), end }
}

pub fn to_reading(lane: u64, (cursor, is_whole): (Cursor, bool)) -> Reading {
    Reading { lane, cursor: to_cursor(cursor), is_whole }
}

pub fn from_piece(piece: Piece) -> Run {
    (piece.lane, piece.start, piece.end)
}

pub fn to_piece((lane, start, end): Run) -> Piece {
    Piece { lane, start, end }
}

pub fn to_demand((samples, micro_batch, next): (u64, u64, Option<u64>)) -> Result<Demand> {
    Demand::new(samples, micro_batch, next)
}

#[pyclass(module = "reknit._native")]
pub struct Draft(pub data::Draft);

#[pymethods]
impl Draft {
    #[getter]
    fn epoch(&self) -> u64 {
        self.0.before().epoch
    }

    #[getter]
    fn is_whole(&self) -> bool {
        self.0.is_whole()
    }

    #[getter]
    fn samples(&self) -> u64 {
        self.0.layout().samples()
    }

    #[getter]
    fn ends_epoch(&self) -> bool {
        self.0.layout().ends_epoch
    }

    /// For each lane that the layout needs: the lane, up to where the step takes it, and how far to look.
    fn asks(&self) -> Vec<Run> {
        self.0.layout().asks.iter().map(|ask| (ask.lane, ask.upto, ask.peek)).collect()
    }

    fn pieces(&self, start: u64, end: u64) -> Vec<Run> {
        self.0.layout().pieces(start..end).into_iter().map(from_piece).collect()
    }

    fn committed(&self, lane: usize) -> Cursor {
        from_cursor(self.0.before().lanes[lane].clone())
    }

    /// What the lane's owner has reported.
    fn reading(&self, lane: u64) -> Option<Cursor> {
        self.0.reading(lane).cloned().map(from_cursor)
    }

    fn forecast(&self, demand: (u64, u64, Option<u64>)) -> Option<Draft> {
        self.0.forecast(to_demand(demand).ok()?).map(Draft)
    }
}

#[pyfunction]
pub fn slot_of(lane: u64, lanes: u64, slots: u64) -> u64 {
    data::slot_of(lane, lanes, slots)
}
