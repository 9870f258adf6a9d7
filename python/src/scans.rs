//! What a step does to each of a model's parameters. In Python these loops would cost more than the small ones' gradients.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::ffi::c_runtime::trim_heap_if_grown;

type Tensors<'a, 'py> = &'a Bound<'py, PyList>;

fn flag_of_each<'py>(
    items: Tensors<'_, 'py>,
    mut flag: impl FnMut(&Bound<'py, PyAny>) -> PyResult<bool>,
) -> PyResult<Bound<'py, PyBytes>> {
    let flags = items.iter().map(|item| flag(&item).map(u8::from)).collect::<PyResult<Vec<_>>>()?;
    Ok(PyBytes::new(items.py(), &flags))
}

/// A byte for each item: 1 if its attribute `name` is true.
#[pyfunction]
fn flags<'py>(items: Tensors<'_, 'py>, name: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyBytes>> {
    flag_of_each(items, |item| item.getattr(name)?.is_truthy())
}

/// A byte for each parameter: 1 if it has a gradient.
#[pyfunction]
fn has_gradients<'py>(parameters: Tensors<'_, 'py>) -> PyResult<Bound<'py, PyBytes>> {
    flag_of_each(parameters, |one| Ok(!one.getattr(intern!(one.py(), "grad"))?.is_none()))
}

/// Takes the parameters' gradients away. This gives them as dense tensors, and a byte for each parameter that had one.
#[pyfunction]
fn take_gradients<'py>(parameters: Tensors<'_, 'py>) -> PyResult<(Vec<Bound<'py, PyAny>>, Bound<'py, PyBytes>)> {
    let (py, mut gradients) = (parameters.py(), Vec::with_capacity(parameters.len()));
    let present = flag_of_each(parameters, |parameter| {
        let gradient = parameter.getattr(intern!(py, "grad"))?;
        if gradient.is_none() {
            return Ok(false);
        }
        parameter.setattr(intern!(py, "grad"), py.None())?;
        let is_sparse = gradient.getattr(intern!(py, "is_sparse"))?.is_truthy()?;
        gradients.push(if is_sparse { gradient.call_method0(intern!(py, "to_dense"))? } else { gradient });
        Ok(true)
    })?;
    Ok((gradients, present))
}

/// Gives each parameter its gradient.
#[pyfunction]
fn set_gradients(parameters: Tensors<'_, '_>, gradients: &Bound<'_, PyAny>) -> PyResult<()> {
    let name = intern!(parameters.py(), "grad");
    parameters
        .iter()
        .zip(gradients.try_iter()?)
        .try_for_each(|(parameter, gradient)| parameter.setattr(name, gradient?))
}

fn address(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

fn as_bytes<'py>(py: Python<'py>, words: &[u64]) -> Bound<'py, PyBytes> {
    PyBytes::new(py, &Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes())))
}

/// Two 64-bit words for each tensor: its version and its address. Either is 0 for a kind of tensor that has none.
#[pyfunction]
fn marks<'py>(tensors: Tensors<'_, 'py>) -> Bound<'py, PyBytes> {
    let version = |x: &Bound<'_, PyAny>| x.getattr(intern!(x.py(), "_version"))?.extract();
    let words = tensors.iter().flat_map(|x| [version(&x).unwrap_or(0), address(&x).unwrap_or(0)]);
    as_bytes(tensors.py(), &Vec::from_iter(words))
}

/// A value that changes with which parameters are trainable, and with their memory, shapes and gradients' dtypes.
#[pyfunction]
fn trainable_forms<'py>(parameters: Tensors<'_, 'py>) -> PyResult<Bound<'py, PyBytes>> {
    let (py, mut words) = (parameters.py(), Vec::with_capacity(8 * parameters.len()));
    for one in parameters {
        words.push(one.as_ptr() as u64);
        if one.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
            let chosen = one.getattr_opt(intern!(py, "grad_dtype"))?.filter(|dtype| !dtype.is_none());
            // Torch has one object for each dtype.
            let dtype = chosen.map_or_else(|| one.getattr(intern!(py, "dtype")), Ok)?;
            let shape = one.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
            words.extend([shape.len() as u64, address(&one)?, dtype.as_ptr() as u64]);
            shape.iter().try_for_each(|size| size.extract().map(|size| words.push(size)))?;
        }
    }
    Ok(as_bytes(py, &words))
}

/// Call it when gradients on the host have been freed. Each leaves a hole in glibc's heap that is a few bytes too small
/// for the next aligned tensor of its size, so the heap grows past such holes, and they would stay resident.
#[pyfunction]
fn release_freed(py: Python<'_>) {
    py.detach(|| trim_heap_if_grown(4 << 20));
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(release_freed, module)?)?;
    module.add_function(wrap_pyfunction!(flags, module)?)?;
    module.add_function(wrap_pyfunction!(has_gradients, module)?)?;
    module.add_function(wrap_pyfunction!(take_gradients, module)?)?;
    module.add_function(wrap_pyfunction!(set_gradients, module)?)?;
    module.add_function(wrap_pyfunction!(marks, module)?)?;
    module.add_function(wrap_pyfunction!(trainable_forms, module)?)
}
