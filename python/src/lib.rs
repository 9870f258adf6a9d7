//! `reknit._native`: the worker's API and the collectives, for the Python package around it.
//!
//! Invariants:
//! - Every wait releases the GIL, and on the main thread runs Python's signal handlers.
//! - Only a lane's thread takes the GIL, to allocate memory on a GPU. Heartbeats and stopping a kernel never need it.
//! - In a forked child, nothing of the parent's is used or dropped.

mod allocator;
mod block;
mod calls;
mod coco;
mod cursors;
mod digest;
mod dtypes;
mod exit;
mod ffi;
mod fixed;
mod group;
mod job;
mod map;
mod mean;
mod process_local;
mod request;
mod rounds;
mod scans;
mod schedule;
mod shards;
mod site;
mod state;
mod values;
mod window;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `reknit` command, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>, own_command: Vec<OsString>) -> u8 {
    py.detach(|| reknit_cli::main(arguments, &own_command))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let _ = reknit_worker::INTERRUPTED.set(calls::is_interrupted);
    module.py().import("atexit")?.call_method1("register", (wrap_pyfunction!(exit::before_exit, module)?,))?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DTYPES", dtypes::DTYPES.map(|dtype| dtype.to_string()))?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(job::given_replica, module)?)?;
    module.add_function(wrap_pyfunction!(state::load, module)?)?;
    module.add_function(wrap_pyfunction!(state::can_resume, module)?)?;
    module.add_function(wrap_pyfunction!(state::load_some, module)?)?;
    module.add_function(wrap_pyfunction!(digest::digest, module)?)?;
    module.add_function(wrap_pyfunction!(cursors::slot_of, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::even_part, module)?)?;
    module.add_function(wrap_pyfunction!(window::lane_changed, module)?)?;
    scans::add_to(module)?;
    module.add_class::<cursors::Anchor>()?;
    module.add_class::<cursors::Draft>()?;
    module.add_class::<window::Window>()?;
    module.add_class::<shards::Shards>()?;
    module.add_class::<state::Stored>()?;
    module.add_class::<block::Block>()?;
    module.add_class::<coco::Coco>()?;
    module.add_class::<fixed::FixedGroup>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<group::Handle>()?;
    module.add_class::<job::Job>()?;
    module.add_class::<mean::WeightedSums>()?;
    module.add_class::<mean::Weighting>()?;
    module.add_class::<request::Call>()?;
    module.add_class::<request::Operation>()?;
    module.add_class::<schedule::Loop>()?;
    module.add_class::<schedule::Schedule>()?;
    module.add_class::<rounds::Round>()?;
    module.add_class::<rounds::Rounds>()
}
