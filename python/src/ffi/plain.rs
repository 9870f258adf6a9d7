//! The fast path of the `torch.distributed` backend: contiguous tensors on the host, given by their addresses.

use pyo3::prelude::*;
use reknit_worker::{Descriptor, Nested, Result, Tensor, TensorMut};

use crate::dtypes::dtype;

/// A tensor's address, dtype and shape. Only the package makes these. It keeps the tensor alive during the call, and
/// has made sure that a call's input and output do not overlap.
#[derive(FromPyObject)]
pub struct Plain(usize, u64, Vec<usize>);

impl Plain {
    /// The address, length and descriptor of each of `split` equal flat parts, or else of the whole.
    fn parts(&self, split: Option<usize>) -> impl Iterator<Item = (*mut u8, usize, Descriptor)> {
        let (address, mut part) = (self.0, Descriptor { dtype: dtype(self.1), shape: self.2.clone() });
        if let Some(count) = split {
            part.shape = vec![part.elements() / count];
        }
        let len = part.elements() * part.dtype.size();
        (0..split.unwrap_or(1)).map(move |at| ((address + at * len) as *mut u8, len, part.clone()))
    }

    pub fn as_inputs(&self, split: Option<usize>) -> Result<Vec<Nested<Tensor<'_>>>> {
        let tensor = |(start, len, descriptor): (*mut u8, usize, Descriptor)| {
            // SAFETY: the package keeps the memory alive, and no output overlaps it.
            Ok(Tensor::from_bytes(unsafe { std::slice::from_raw_parts(start, len) }, descriptor)?.into())
        };
        self.parts(split).map(tensor).collect()
    }

    pub fn as_outputs(&mut self, split: Option<usize>) -> Result<Vec<TensorMut<'_>>> {
        let tensor = |(start, len, descriptor): (*mut u8, usize, Descriptor)| {
            // SAFETY: as in `as_inputs`, and the parts do not overlap each other.
            Ok(TensorMut::from_bytes(unsafe { std::slice::from_raw_parts_mut(start, len) }, descriptor)?)
        };
        self.parts(split).map(tensor).collect()
    }
}
