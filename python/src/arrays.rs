//! Python's arrays and containers as tensors and structures, and back. `reknit._arrays` knows NumPy and torch.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use reknit_worker::{DType, Descriptor, Encoded, Gpu, Key, Nested, Stream, Tensor, TensorMut};

use crate::block::Block;
use crate::calls::{to_python, usage};
use crate::numpy;

/// The mark of a NumPy array.
const NUMPY: u8 = 0;

/// A dtype's number in Python is its position here. Any other is its own code, times 256, plus its size.
pub const DTYPES: [DType; 17] = {
    use DType::*;
    [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64, Complex128, F8E4M3, F8E5M2]
};

pub fn dtype(number: u64) -> DType {
    DTYPES.get(number as usize).copied().unwrap_or(DType::Opaque { code: (number >> 8) as u32, size: number as u8 })
}

fn number(dtype: DType) -> u64 {
    match dtype {
        DType::Opaque { code, size } => u64::from(code) << 8 | u64::from(size),
        known => DTYPES.iter().position(|&other| other == known).unwrap_or(usize::MAX) as u64,
    }
}

/// An array that Python owns.
pub struct Array {
    /// Keeps the memory alive.
    owner: Py<PyAny>,
    /// The addresses from its lowest element to its highest.
    pub span: Range<usize>,
    pub descriptor: Descriptor,
    /// The strides, and the element at index zero, unless it is contiguous.
    strides: Option<(Vec<isize>, usize)>,
    mark: u8,
    /// The number of its GPU, if it is on one; and the tensor that [`Placer::place`] has made of it.
    pub gpu: Option<u32>,
    pub placed: Option<Tensor<'static>>,
}

/// Makes tensors of the arrays of one call that are on a GPU.
pub struct Placer<'a> {
    gpu: Option<&'a Gpu>,
    pub stream: Stream,
    /// Each storage once, by its object, so that views which follow each other are seen to.
    storages: HashMap<usize, (usize, Tensor<'static>)>,
}

impl<'a> Placer<'a> {
    pub fn new(py: Python<'_>, gpu: Option<&'a Gpu>) -> PyResult<Placer<'a>> {
        static STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let stream =
            gpu.map(|gpu| helper(py, &STREAM, "current_stream")?.call1((gpu.index(),))?.extract()).transpose()?;
        Ok(Placer { gpu, stream: Stream(stream.unwrap_or(0)), storages: HashMap::new() })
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
                // SAFETY: that is a torch storage's own account of itself. Holding it keeps the caching allocator from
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
    fn new(exported: &Bound<'_, PyAny>) -> PyResult<Array> {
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

    /// A plain array, without its containers.
    pub fn of(value: &Bound<'_, PyAny>) -> PyResult<Array> {
        match structure(value)? {
            Nested::Tensor(array) => Ok(array),
            _ => Err(PyTypeError::new_err(format!("expected a tensor or an array, not {}", value.get_type().name()?))),
        }
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides.is_none()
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
    pub unsafe fn tensor_mut(&self) -> reknit_collectives::Result<TensorMut<'_>> {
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

/// A function of `reknit._arrays`.
fn helper<'py>(py: Python<'py>, cell: &'py PyOnceLock<Py<PyAny>>, name: &str) -> PyResult<&'py Bound<'py, PyAny>> {
    cell.import(py, "reknit._arrays", name)
}

pub fn structure(value: &Bound<'_, PyAny>) -> PyResult<Nested<Array>> {
    read(value, 0)
}

fn read(value: &Bound<'_, PyAny>, depth: usize) -> PyResult<Nested<Array>> {
    static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if depth > Nested::MAX_DEPTH {
        return Err(PyValueError::new_err(format!("it is nested deeper than {} levels", Nested::MAX_DEPTH)));
    }
    let items = || value.try_iter()?.map(|item| read(&item?, depth + 1)).collect::<PyResult<_>>();
    if value.is_instance_of::<PyDict>() {
        let entry = |entry: PyResult<Bound<'_, PyAny>>| {
            let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = entry?.extract()?;
            let is_text = key.is_instance_of::<PyString>();
            let known = if is_text { key.extract().map(Key::Text) } else { key.extract().map(Key::Number) };
            let key =
                known.map_err(|_| PyTypeError::new_err(format!("the key {key:?} is not a string or an integer")))?;
            Ok((key, read(&value, depth + 1)?))
        };
        return value.call_method0("items")?.try_iter()?.map(entry).collect::<PyResult<_>>().map(Nested::Map);
    } else if value.is_instance_of::<PyList>() {
        return items().map(Nested::List);
    } else if value.is_instance_of::<PyTuple>() {
        return items().map(Nested::Tuple);
    }
    if let Some((address, descriptor)) = numpy::describe(value)? {
        let span = address..address + descriptor.checked_bytes().map_err(PyValueError::new_err)?;
        let owner = value.clone().unbind();
        return Ok(Nested::Tensor(Array {
            owner,
            span,
            descriptor,
            strides: None,
            mark: NUMPY,
            gpu: None,
            placed: None,
        }));
    }
    let exported = helper(value.py(), &EXPORT, "export")?.call1((value,))?;
    if exported.is_instance_of::<PyDict>() {
        return read(&exported, depth);
    } else if exported.len()? != 4 {
        return Array::new(&exported).map(Nested::Tensor);
    }
    let (layout, number, shape, parts): (String, u64, Vec<usize>, Vec<Bound<'_, PyAny>>) = exported.extract()?;
    let parts = parts.iter().map(Array::new).collect::<PyResult<_>>()?;
    Ok(Nested::Encoded(Encoded { layout, descriptor: Descriptor { dtype: dtype(number), shape }, parts }))
}

/// The Python value of a result. With a `mark`, its tensors are of that kind, whatever their senders had.
pub fn to_value<'py>(
    py: Python<'py>,
    result: Nested<Tensor<'static>>,
    mark: Option<u8>,
) -> PyResult<Bound<'py, PyAny>> {
    static ADOPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static DECODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let adopt = |tensor: Tensor<'static>, mark: Option<u8>| {
        let (mark, dtype) = (mark.unwrap_or(tensor.mark()), number(tensor.dtype()));
        if mark == NUMPY && tensor.byte_len() > 0 && !tensor.is_on_gpu() && numpy::kind_of(tensor.dtype()).is_some() {
            return AS_ARRAY.import(py, "numpy", "asarray")?.call1((Block::new(tensor).map_err(to_python)?,));
        }
        helper(py, &ADOPT, "adopt")?.call1((Block::new(tensor).map_err(to_python)?, dtype, mark))
    };
    let each = |items: Vec<_>| items.into_iter().map(|item| to_value(py, item, mark)).collect::<PyResult<Vec<_>>>();
    match result {
        Nested::Tensor(tensor) => adopt(tensor, mark),
        Nested::Encoded(Encoded { layout, descriptor, parts }) => {
            let parts = parts.into_iter().map(|part| adopt(part, None)).collect::<PyResult<Vec<_>>>()?;
            helper(py, &DECODE, "decode")?.call1((layout, descriptor.shape, parts))
        }
        Nested::List(items) => Ok(PyList::new(py, each(items)?)?.into_any()),
        Nested::Tuple(items) => Ok(PyTuple::new(py, each(items)?)?.into_any()),
        Nested::Map(entries) => {
            let map = PyDict::new(py);
            for (key, value) in entries {
                match key {
                    Key::Number(number) => map.set_item(number, to_value(py, value, mark)?)?,
                    Key::Text(text) => map.set_item(text, to_value(py, value, mark)?)?,
                    other => return Err(PyTypeError::new_err(format!("the key {other} has no Python type"))),
                }
            }
            Ok(map.into_any())
        }
        other => Err(PyTypeError::new_err(format!("{other:?} has no Python type"))),
    }
}
