//! A result's memory, handed to NumPy by its address or to torch by DLPack, without a copy.

use pyo3::prelude::*;
use reknit_worker::Tensor;

use crate::allocator;
use crate::ffi::{dlpack, numpy};

/// Rust does not touch the tensor again, so Python may write it.
#[pyclass(frozen, module = "reknit._native")]
pub struct Block {
    tensor: Tensor<'static>,
    #[pyo3(get)]
    address: usize,
    /// The number of its GPU, if it is on one.
    #[pyo3(get)]
    gpu: Option<u32>,
}

impl Block {
    pub fn new(tensor: Tensor<'static>) -> reknit_collectives::Result<Block> {
        let tensor = tensor.contiguous()?;
        let (address, gpu) = dlpack::location(&tensor);
        Ok(Block { tensor, address, gpu })
    }
}

#[pymethods]
impl Block {
    #[getter]
    fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    /// The torch storage that a tensor on a GPU is in, unless its memory is the driver's.
    #[getter]
    fn storage(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        allocator::storage_of(&self.tensor.device_buffer()?).map(|storage| storage.clone_ref(py))
    }

    #[getter(__array_struct__)]
    fn array_struct<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let kind = numpy::kind_of(self.tensor.dtype()).filter(|_| self.gpu.is_none());
        let kind = kind.ok_or_else(|| pyo3::exceptions::PyAttributeError::new_err("NumPy cannot hold this tensor"))?;
        numpy::show(py, &self.tensor, kind)
    }

    fn dlpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dlpack::capsule(py, &self.tensor)
    }
}
