//! An array that Python owns, lent to Rust as a tensor without a copy.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use reknit_worker::{DType, Descriptor, Gpu, Stream, Tensor, TensorMut};

use super::numpy;
use crate::calls::{to_python, usage};
use crate::dtypes::dtype;

/// The mark of a NumPy array. A mark says which kind of Python value a tensor was made of.
pub const NUMPY: u8 = 0;

/// An array that Python owns.
pub struct Array {
    /// Keeps the memory alive.
    owner: Py<PyAny>,
    /// The addresses from its lowest element to its highest.
    span: Range<usize>,
    descriptor: Descriptor,
    /// The strides, and the element at index zero, unless it is contiguous.
    strides: Option<(Vec<isize>, usize)>,
    mark: u8,
    /// The number of its GPU, if it is on one; and the tensor that [`Placer::place`] has made of it.
    gpu: Option<u32>,
    placed: Option<Tensor<'static>>,
}

/// Makes tensors of the arrays of one call that are on a GPU.
pub struct Placer<'a> {
    gpu: Option<&'a Gpu>,
    stream: Stream,
    /// Each storage's address and memory, by its object. Views share these, so the engine sees which are adjacent.
    storages: HashMap<usize, (usize, Tensor<'static>)>,
}

impl<'a> Placer<'a> {
    pub fn new(py: Python<'_>, gpu: Option<&'a Gpu>) -> PyResult<Placer<'a>> {
        static STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let stream = gpu
            .map(|gpu| STREAM.import(py, "reknit._arrays", "current_stream")?.call1((gpu.index(),))?.extract())
            .transpose()?;
        Ok(Placer { gpu, stream: Stream(stream.unwrap_or(0)), storages: HashMap::new() })
    }

    /// The calling thread's current stream.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    pub fn place(&mut self, py: Python<'_>, array: &mut Array) -> PyResult<()> {
        let Some(index) = array.gpu else { return Ok(()) };
        let Some(gpu) = self.gpu.filter(|gpu| gpu.index() == index) else {
            let own = self.gpu.map_or("the CPU".into(), |gpu| format!("cuda:{}", gpu.index()));
            return Err(usage(format!(
                "a tensor is on cuda:{index}, and this worker uses {own}; give it that GPU with --device, or put its \
                 state there before reknit.join"
            )));
        };
        let (start, whole) = match self.storages.entry(array.owner.as_ptr() as usize) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let ask = |method: &str| array.owner.call_method0(py, method)?.extract::<usize>(py);
                let (start, bytes) = (ask("data_ptr")?, Descriptor { dtype: DType::U8, shape: vec![ask("nbytes")?] });
                // SAFETY: the address and the length come from the torch storage. Holding it keeps the caching allocator from
                // giving the memory to another tensor until the device has finished with it.
                let whole = unsafe { gpu.wrap(start as u64, bytes, self.stream, array.owner.clone_ref(py)) };
                new.insert((start, whole.map_err(to_python)?))
            }
        };
        let offset = if array.span.is_empty() { 0 } else { array.span.start - *start };
        array.placed = Some(whole.part(offset, array.descriptor.clone()).map_err(to_python)?.marked(array.mark));
        Ok(())
    }
}

type Exported = (Py<PyAny>, usize, u64, Vec<usize>, Option<Vec<isize>>, u8, Option<u32>);

impl Array {
    /// Reads what `export` makes of a plain array: its owner, address, dtype, shape, strides, mark and GPU.
    pub fn from_export(exported: &Bound<'_, PyAny>) -> PyResult<Array> {
        let (owner, address, number, shape, strides, mark, gpu): Exported = exported.extract()?;
        let descriptor = Descriptor { dtype: dtype(number), shape };
        let (len, size) = (descriptor.checked_bytes().map_err(PyValueError::new_err)?, descriptor.dtype.size());
        let Some(strides) = strides.filter(|_| len > 0) else {
            return Ok(Array {
                owner,
                span: address..address + len,
                descriptor,
                strides: None,
                mark,
                gpu,
                placed: None,
            });
        };
        let reaches = descriptor.shape.iter().zip(&strides).map(|(&dim, &stride)| (dim as isize - 1) * stride);
        let below = reaches.clone().filter(|&reach| reach < 0).sum::<isize>().unsigned_abs();
        let above = reaches.filter(|&reach| reach > 0).sum::<isize>() as usize;
        let span = address - below * size..address + (above + 1) * size;
        Ok(Array { owner, span, descriptor, strides: Some((strides, below)), mark, gpu, placed: None })
    }

    /// `None` unless `value` is a plain contiguous NumPy array.
    pub fn from_numpy(value: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
        let Some((address, descriptor)) = numpy::describe(value)? else { return Ok(None) };
        let span = address..address + descriptor.checked_bytes().map_err(PyValueError::new_err)?;
        let owner = value.clone().unbind();
        Ok(Some(Array { owner, span, descriptor, strides: None, mark: NUMPY, gpu: None, placed: None }))
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// The number of its GPU, if it is on one.
    pub fn gpu(&self) -> Option<u32> {
        self.gpu
    }

    /// Its tensor on a GPU, once a [`Placer`] has made that.
    pub fn placed(&self) -> Option<&Tensor<'static>> {
        self.placed.as_ref()
    }

    /// Replaces its tensor on a GPU by a copy, which is made in the order of the caller's stream.
    pub fn copy_on_gpu(&mut self) -> reknit_collectives::Result<()> {
        self.placed = self.placed.as_ref().map(Tensor::copied).transpose()?;
        Ok(())
    }

    /// Whether both are contiguous, and have the same memory, dtype and shape.
    pub fn is_same_as(&self, other: &Array) -> bool {
        self.is_contiguous() && other.is_contiguous() && self.span == other.span && self.descriptor == other.descriptor
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides.is_none()
    }

    pub(super) fn span(&self) -> Range<usize> {
        self.span.clone()
    }

    pub fn overlaps(&self, other: &Array) -> bool {
        self.span.start.max(other.span.start) < self.span.end.min(other.span.end)
    }

    /// An empty array may have no address at all.
    fn start(&self) -> *mut u8 {
        if self.span.is_empty() { std::ptr::dangling_mut() } else { self.span.start as *mut u8 }
    }

    pub fn tensor(&self) -> reknit_collectives::Result<Tensor<'_>> {
        if self.gpu.is_some() {
            return Ok(self.placed.clone().expect("an array on a GPU is placed before it is used"));
        }
        // SAFETY: the span lies in the owner's memory, which lives as long as `self`. As with any library that releases
        // the GIL, a program must not write an array while a call reads it.
        let bytes = unsafe { std::slice::from_raw_parts(self.start(), self.span.len()) };
        let Descriptor { dtype, shape } = &self.descriptor;
        let tensor = match &self.strides {
            None => Tensor::from_bytes(bytes, self.descriptor.clone()),
            Some((strides, first)) => {
                let whole = Descriptor { dtype: *dtype, shape: vec![bytes.len() / dtype.size()] };
                Tensor::from_bytes(bytes, whole)?.strided(shape, strides, *first)
            }
        };
        Ok(tensor?.marked(self.mark))
    }

    /// # Safety
    /// The array must be writable and contiguous, and no other tensor may refer to its span while the result lives.
    pub(super) unsafe fn tensor_mut(&self) -> reknit_collectives::Result<TensorMut<'_>> {
        if self.gpu.is_some() {
            return TensorMut::on_gpu(&self.tensor()?);
        }
        // SAFETY: as in `tensor`, and the caller vouches that the access is exclusive.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.start(), self.span.len()) };
        TensorMut::from_bytes(bytes, self.descriptor.clone())
    }
}

/// Lets a contiguous array on the host be shared with a thread that outlives the call.
impl AsRef<[u8]> for Array {
    fn as_ref(&self) -> &[u8] {
        assert!(self.gpu.is_none() && self.is_contiguous());
        // SAFETY: as in `tensor`.
        unsafe { std::slice::from_raw_parts(self.start(), self.span.len()) }
    }
}
