//! Sharded state whose pieces Python holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_worker::{self as worker, Gpu, Nested, Piece, PieceStore, Result, Tensor};

use crate::calls::{blocking, raise_later, to_python};
use crate::ffi::array::{Array, Placer};
use crate::ffi::weights::Weights;
use crate::process_local::ProcessLocal;
use crate::values::{array_of, named_arrays, to_value};

#[pyclass(frozen, module = "reknit._native")]
pub struct Shards {
    shards: worker::Shards,
    store: Arc<Store>,
    /// Once it is in a job. This keeps a forked child from dropping what it has of that job.
    in_job: Mutex<Option<ProcessLocal<worker::Shards>>>,
}

struct Store {
    /// A weak proxy of a `reknit._shards.pieces.Pieces`, which owns this.
    pieces: Py<PyAny>,
    /// For its job's GPU.
    world: Mutex<Option<worker::Group>>,
}

impl Store {
    fn with_gpu<T>(&self, action: impl FnOnce(Option<&Gpu>) -> T) -> T {
        let world = self.world.lock().clone();
        action(world.as_ref().and_then(worker::Group::gpu))
    }
}

/// The array without a copy, unless it is strided.
fn shared(array: Array) -> Result<Tensor<'static>> {
    if array.gpu().is_some() || !array.is_contiguous() {
        return Ok(array.tensor()?.into_owned()?);
    }
    let descriptor = array.descriptor().clone();
    Ok(Tensor::from_shared(Arc::new(array), descriptor)?)
}

impl PieceStore for Store {
    fn save(&self, piece: usize, with_weights: bool) -> Result<BTreeMap<String, Tensor<'static>>> {
        let arrays = Python::attach(|py| {
            let saved = self.pieces.bind(py).call_method1("save", (piece, with_weights))?;
            self.with_gpu(|gpu| named_arrays(&saved, gpu))
        });
        arrays.map_err(raise_later)?.into_iter().map(|(name, array)| Ok((name, shared(array)?))).collect()
    }

    fn load(&self, piece: usize, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        let load =
            |py: Python<'_>| self.pieces.call_method1(py, "load", (piece, to_value(py, Nested::map(tensors), None)?));
        Python::attach(|py| load(py).map(drop)).map_err(raise_later)
    }

    fn retain(&self, pieces: &[usize]) -> Result<()> {
        Python::attach(|py| self.pieces.call_method1(py, "retain", (pieces,)).map(drop)).map_err(raise_later)
    }
}

impl Shards {
    /// The handle for the job of `world`.
    pub fn enter(&self, world: &worker::Group) -> worker::Shards {
        *self.store.world.lock() = Some(world.clone());
        *self.in_job.lock() = Some(ProcessLocal::new(self.shards.clone()));
        self.shards.clone()
    }
}

#[pymethods]
impl Shards {
    #[new]
    fn new(pieces: Py<PyAny>, copies: u32, detail: &str) -> PyResult<Shards> {
        let store = Arc::new(Store { pieces, world: Mutex::default() });
        let shards = worker::Shards::new(store.clone(), copies, detail).map_err(to_python)?;
        Ok(Shards { shards, store, in_job: Mutex::default() })
    }

    #[staticmethod]
    fn piece_elements(elements: usize) -> usize {
        worker::piece_elements(elements)
    }

    /// Each is its parameter's number, the start and the end of its bytes there, and its size.
    fn set_pieces(&self, pieces: Vec<(usize, usize, usize, u64)>) {
        let piece = |(tensor, start, end, size)| Piece { tensor, bytes: start..end, size };
        self.shards.set_pieces(pieces.into_iter().map(piece).collect());
    }

    fn kept(&self) -> Vec<usize> {
        self.shards.kept()
    }

    fn is_spread(&self) -> bool {
        self.shards.is_spread()
    }

    fn gather(&self, py: Python<'_>, weights: Vec<Option<Bound<'_, PyAny>>>) -> PyResult<()> {
        self.in_job.lock().as_ref().map(ProcessLocal::get).transpose()?;
        let (arrays, stream) = self.store.with_gpu(|gpu| {
            let mut placer = Placer::new(py, gpu)?;
            let mut place = |one| array_of(one).and_then(|mut array| placer.place(py, &mut array).map(|()| array));
            let arrays = weights.iter().map(|one| one.as_ref().map(&mut place).transpose()).collect::<PyResult<_>>();
            Ok::<_, PyErr>((arrays?, placer.stream()))
        })?;
        let mut weights = Weights::new(arrays)?;
        blocking(py, || self.shards.gather(&mut weights.tensors()?, stream))
    }
}
