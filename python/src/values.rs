//! Python's arrays and containers as tensors and structures, and back. `reknit._arrays` knows NumPy and torch.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use reknit_worker::{Descriptor, Encoded, Gpu, Key, Nested, Tensor};

use crate::block::Block;
use crate::calls::to_python;
use crate::dtypes::{dtype, number};
use crate::ffi::array::{Array, NUMPY, Placer};
use crate::ffi::numpy;

/// A function of `reknit._arrays`.
fn helper<'py>(py: Python<'py>, cell: &'py PyOnceLock<Py<PyAny>>, name: &str) -> PyResult<&'py Bound<'py, PyAny>> {
    cell.import(py, "reknit._arrays", name)
}

/// A plain array, without its containers.
pub fn array_of(value: &Bound<'_, PyAny>) -> PyResult<Array> {
    match structure(value)? {
        Nested::Tensor(array) => Ok(array),
        _ => Err(PyTypeError::new_err(format!("expected a tensor or an array, not {}", value.get_type().name()?))),
    }
}

/// The arrays of a list of pairs of a name and an array. Those on `gpu` are placed.
pub fn named_arrays(pairs: &Bound<'_, PyAny>, gpu: Option<&Gpu>) -> PyResult<Vec<(String, Array)>> {
    let mut placer = Placer::new(pairs.py(), gpu)?;
    let read = |pair: PyResult<Bound<'_, PyAny>>| {
        let (name, array): (String, Bound<'_, PyAny>) = pair?.extract()?;
        array_of(&array).and_then(|mut array| placer.place(pairs.py(), &mut array).map(|()| (name, array)))
    };
    pairs.try_iter()?.map(read).collect()
}

/// The arrays in `value`, in its dicts, lists and tuples.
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
    if let Some(array) = Array::from_numpy(value)? {
        return Ok(Nested::Tensor(array));
    }
    let exported = helper(value.py(), &EXPORT, "export")?.call1((value,))?;
    if exported.is_instance_of::<PyDict>() {
        return read(&exported, depth);
    } else if exported.len()? != 4 {
        return Array::from_export(&exported).map(Nested::Tensor);
    }
    let (layout, number, shape, parts): (String, u64, Vec<usize>, Vec<Bound<'_, PyAny>>) = exported.extract()?;
    let parts = parts.iter().map(Array::from_export).collect::<PyResult<_>>()?;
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
