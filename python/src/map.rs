//! `job.map`, with a function and a state that Python holds.

use std::error::Error as Failure;
use std::ops::Range;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use reknit_worker::data::{Cursor, Piece, Reading};
use reknit_worker::{self as worker, Error, Map, Nested, Tensor};

use crate::calls::{blocking, to_python};
use crate::cursors::{from_cursor, from_piece, to_reading};
use crate::state::State;
use crate::values::{structure, to_value};

type Outcome<T> = Result<T, Box<dyn Failure>>;

/// One of the classes in `reknit._map.work`, and what it has raised.
struct Work<'a> {
    object: &'a Py<PyAny>,
    raised: Option<PyErr>,
}

impl Work<'_> {
    fn call<T>(&mut self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Outcome<T> {
        Python::attach(|py| {
            call(self.object.bind(py)).map_err(|error| {
                let (is_ordinary, text) = (error.is_instance_of::<PyException>(py), error.to_string());
                self.raised = Some(error);
                // Ctrl-C and `sys.exit` do not wait for the others.
                if is_ordinary { text.into() } else { Error::Released(text).into() }
            })
        })
    }

    /// A copy of what `call` returns. The program may reuse its arrays.
    fn result(
        &mut self,
        call: impl for<'py> FnOnce(&Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
    ) -> Outcome<Nested<Tensor<'static>>> {
        self.call(|work| {
            let arrays = structure(&call(work)?)?;
            work.py().detach(|| arrays.each_ref().try_map(&mut |array| array.tensor()?.copied())).map_err(to_python)
        })
    }
}

impl worker::Batches<State> for Work<'_> {
    fn expect(&mut self, batches: Vec<Range<u64>>) -> Outcome<()> {
        let batches = Vec::from_iter(batches.into_iter().map(|samples| (samples.start, samples.end)));
        self.call(|work| work.call_method1("expect", (batches,)).map(drop))
    }

    fn run(&mut self, _: &State, samples: Range<u64>) -> Outcome<Nested<Tensor<'static>>> {
        self.result(|work| work.call_method1("run", (samples.start, samples.end)))
    }
}

impl worker::Lanes<State> for Work<'_> {
    fn hold(&mut self, lanes: &[u64], is_whole: bool) -> Outcome<()> {
        self.call(|work| work.call_method1("hold", (lanes, is_whole)).map(drop))
    }

    fn read(&mut self, lane: u64, cursor: &Cursor, upto: u64) -> Outcome<Reading> {
        let reading = self.call(|work| work.call_method1("read", (lane, from_cursor(cursor.clone()), upto))?.extract());
        reading.map(|reading| to_reading(lane, reading))
    }

    fn run(&mut self, _: &State, piece: Piece) -> Outcome<Nested<Tensor<'static>>> {
        self.result(|work| work.call_method1("run", (from_piece(piece),)))
    }
}

pub fn run<'py>(
    py: Python<'py>,
    loops: &worker::Loops,
    (map, is_streamed): (Map, bool),
    mut state: State,
    object: &Py<PyAny>,
) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let mut work = Work { object, raised: None };
    let results = blocking(py, || {
        let kind = if is_streamed { worker::Work::Lanes(&mut work) } else { worker::Work::Batches(&mut work) };
        match worker::map(loops, map, &mut state, kind) {
            Err(_) if work.raised.is_some() => Ok(None),
            other => other
                .map_err(|error| error.downcast().map_or_else(|other| Error::Invalid(other.to_string()), |own| *own)),
        }
    })?;
    work.raised.map_or(Ok(()), Err)?;
    results.map(|results| results.into_iter().map(|result| to_value(py, result, None)).collect()).transpose()
}
