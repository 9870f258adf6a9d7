//! Digests of a stream's samples, which are the same in every process. Checkpoints keep them, so they must never change.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::calls::to_python;
use crate::ffi::array::Array;

/// How deep it looks, and how much of that an object of the program's own uses up. Those may refer to anything.
const DEPTH: u32 = 64;
const OBJECT: u32 = 16;

#[derive(Default)]
pub struct Digest {
    pub value: u64,
    /// How many it has taken in.
    pub bytes: u64,
    /// The addresses of the values that it is inside.
    path: Vec<usize>,
}

/// A plain tensor's memory as an array, which saves most samples a call of `contents_of`. Any other value as it is.
fn as_array<'py>(value: &Bound<'py, PyAny>) -> Bound<'py, PyAny> {
    let is_tensor = value.get_type().name().is_ok_and(|name| name == "Tensor");
    let array = is_tensor.then(|| value.call_method0(intern!(value.py(), "numpy")).ok()).flatten();
    array.unwrap_or_else(|| value.clone())
}

impl Digest {
    pub fn of(sample: &Bound<'_, PyAny>) -> PyResult<Digest> {
        let mut digest = Digest::default();
        digest.add(sample, DEPTH).map(|()| digest)
    }

    fn add_bytes(&mut self, kind: u8, bytes: &[u8]) {
        self.value = xxh3_64_with_seed(bytes, self.value.wrapping_add(kind.into()));
        self.bytes += bytes.len() as u64;
    }

    fn add_all<'py>(
        &mut self,
        mut items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        depth: u32,
    ) -> PyResult<()> {
        self.add_bytes(b'[', &(items.len() as u64).to_le_bytes());
        items.try_for_each(|item| self.add(&item, depth))
    }

    /// The order of a dict or a set may depend on the process.
    fn add_unordered<'py, const N: usize>(
        &mut self,
        entries: impl Iterator<Item = [Bound<'py, PyAny>; N]>,
        depth: u32,
    ) -> PyResult<()> {
        let (mut sum, before) = (0_u64, self.value);
        for entry in entries {
            self.value = 0;
            self.add_all(entry.into_iter(), depth)?;
            sum = sum.wrapping_add(self.value);
        }
        self.value = before;
        self.add_bytes(b'{', &sum.to_le_bytes());
        Ok(())
    }

    fn add_array(&mut self, array: &Array) -> PyResult<()> {
        let tensor = array.tensor().map_err(to_python)?;
        array.descriptor().shape.iter().for_each(|&size| self.add_bytes(b'x', &(size as u64).to_le_bytes()));
        self.add_bytes(b'a', tensor.as_bytes().unwrap_or_default());
        Ok(())
    }

    fn add(&mut self, value: &Bound<'_, PyAny>, depth: u32) -> PyResult<()> {
        if value.is_instance_of::<PyInt>() {
            match value.extract::<i64>() {
                Ok(number) => self.add_bytes(b'i', &number.to_le_bytes()),
                Err(_) => self.add_bytes(b'I', value.call_method1("__format__", ("x",))?.to_string().as_bytes()),
            }
        } else if let Ok(text) = value.cast::<PyString>() {
            self.add_bytes(b's', text.to_string_lossy().as_bytes());
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            self.add_bytes(b'b', bytes.as_bytes());
        } else if let Ok(number) = value.cast::<PyFloat>() {
            self.add_bytes(b'f', &number.value().to_le_bytes());
        } else if value.is_none() || depth == 0 || self.path.contains(&(value.as_ptr() as usize)) {
            self.add_bytes(b'n', &[]);
        } else {
            value.py().check_signals()?;
            self.path.push(value.as_ptr() as usize);
            self.add_contents(value, depth - 1)?;
            self.path.pop();
        }
        Ok(())
    }

    fn add_contents(&mut self, value: &Bound<'_, PyAny>, depth: u32) -> PyResult<()> {
        static CONTENTS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if let Ok(list) = value.cast::<PyList>() {
            self.add_all(list.iter(), depth)
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            self.add_all(tuple.iter(), depth)
        } else if let Ok(dict) = value.cast::<PyDict>() {
            self.add_unordered(dict.iter().map(Into::into), depth)
        } else if let Some(array) = Array::from_numpy(&as_array(value))? {
            self.add_array(&array)
        } else if value.is_instance_of::<PySet>() || value.is_instance_of::<PyFrozenSet>() {
            let items = value.try_iter()?.collect::<PyResult<Vec<_>>>()?;
            self.add_unordered(items.into_iter().map(|item| [item]), depth)
        } else {
            let contents = CONTENTS.import(value.py(), "reknit._data.contents", "contents_of")?.call1((value,))?;
            self.add(&contents, depth.saturating_sub(if contents.is_instance_of::<PyTuple>() { OBJECT } else { 0 }))
        }
    }
}

/// `value` as one more item after those whose digest is `before`.
#[pyfunction]
pub fn digest(before: u64, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    let mut digest = Digest { value: before, ..Digest::default() };
    digest.add(value, DEPTH).map(|()| digest.value)
}
