//! Many arrays that one call writes in place.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use reknit_collectives as collectives;
use reknit_worker::TensorMut;

use super::array::Array;

/// Contiguous arrays, no two of which overlap.
pub struct Weights(Vec<Option<Array>>);

impl Weights {
    /// Python has checked that they are writable.
    pub fn new(arrays: Vec<Option<Array>>) -> PyResult<Weights> {
        let mut spans: Vec<_> = arrays.iter().flatten().map(Array::span).filter(|span| !span.is_empty()).collect();
        spans.sort_unstable_by_key(|span| span.start);
        if spans.windows(2).any(|pair| pair[0].end > pair[1].start)
            || !arrays.iter().flatten().all(Array::is_contiguous)
        {
            return Err(PyValueError::new_err("the parameters of a sharded optimizer must not share memory"));
        }
        Ok(Weights(arrays))
    }

    pub fn tensors(&mut self) -> collectives::Result<Vec<Option<TensorMut<'_>>>> {
        // SAFETY: `new` has checked that each is contiguous and overlaps no other, and the result borrows all of them.
        self.0.iter().map(|array| array.as_ref().map(|array| unsafe { array.tensor_mut() }).transpose()).collect()
    }
}
