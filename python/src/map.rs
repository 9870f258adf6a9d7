//! `job.map`, with a function and a state that Python holds.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use reknit_worker::{self as worker, Error, Map, Nested, Tensor};

use crate::calls::{blocking, to_python};
use crate::state::State;
use crate::values::{structure, to_value};

/// A copy of what `work` returns for a range of samples. The program may reuse its arrays.
fn call(work: &Py<PyAny>, start: u64, end: u64) -> PyResult<Nested<Tensor<'static>>> {
    let arrays = Python::attach(|py| structure(&work.bind(py).call1((start, end))?))?;
    arrays.each_ref().try_map(&mut |array| array.tensor()?.copied()).map_err(to_python)
}

pub fn run<'py>(
    py: Python<'py>,
    loops: &worker::Loops,
    map: Map,
    mut state: State,
    work: &Py<PyAny>,
) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let mut raised = None;
    let results = blocking(py, || {
        let results = worker::map(loops, map, &mut state, |_, samples| {
            call(work, samples.start, samples.end).map_err(|error| {
                let (ordinary, text) =
                    (Python::attach(|py| error.is_instance_of::<PyException>(py)), error.to_string());
                raised = Some(error);
                // Ctrl-C and `sys.exit` do not wait for the others.
                if ordinary { text.into() } else { Error::Released(text).into() }
            })
        });
        match results {
            Err(_) if raised.is_some() => Ok(None),
            other => other
                .map_err(|error| error.downcast().map_or_else(|other| Error::Invalid(other.to_string()), |own| *own)),
        }
    })?;
    raised.map_or(Ok(()), Err)?;
    results.map(|results| results.into_iter().map(|result| to_value(py, result, None)).collect()).transpose()
}
