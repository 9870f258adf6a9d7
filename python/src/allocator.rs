//! Memory on a GPU from torch's caching allocator.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use parking_lot::RwLock;
use pyo3::prelude::*;
use reknit_collectives::{DeviceBuffer, Gpu, Owner, Stream};

/// Set once Python is about to end, after which a thread that asked for the GIL would never get it.
static RETIRED: AtomicBool = AtomicBool::new(false);
/// Held for reading during an allocation.
static IN_USE: RwLock<()> = RwLock::new(());
/// The process that has installed the allocator. A forked child may have inherited `IN_USE` locked, and must not wait.
static USED_BY: AtomicU32 = AtomicU32::new(0);

/// Has `gpu` take results and scratch from torch, in a program that uses it.
pub fn install(gpu: &Gpu) {
    let index = gpu.index();
    USED_BY.store(std::process::id(), SeqCst);
    gpu.set_allocator(Box::new(move |len, Stream(first), Stream(stream)| {
        let _in_use = IN_USE.read_recursive();
        if RETIRED.load(SeqCst) {
            return None;
        }
        Python::try_attach(|py| allocate(py, (index, len, first, stream)).map_err(|error| error.to_string()))?
            .transpose()
    }));
}

fn allocate(py: Python<'_>, arguments: (u32, usize, usize, usize)) -> PyResult<Option<(u64, Owner)>> {
    let arrays = py.import("reknit._arrays")?;
    if !arrays.call_method0("uses_torch")?.is_truthy()? {
        return Ok(None);
    }
    let storage = arrays.call_method1("allocate", arguments)?;
    Ok(Some((storage.call_method0("data_ptr")?.extract()?, Box::new(storage.unbind()))))
}

/// Has the driver give all memory from now on. The caller must not hold the GIL.
pub fn retire() {
    RETIRED.store(true, SeqCst);
    if USED_BY.load(SeqCst) == std::process::id() {
        drop(IN_USE.write());
    }
}

/// The torch storage that `buffer` is in, unless it is the driver's.
pub fn storage_of(buffer: &DeviceBuffer) -> Option<&Py<PyAny>> {
    buffer.owner()?.downcast_ref()
}
