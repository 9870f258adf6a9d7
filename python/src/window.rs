//! A lane's window, over a reader that is Python's.

use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use reknit_worker::Error;
use reknit_worker::data::{self, Anchor, Fault, LaneName};

use crate::calls::to_python;
use crate::cursors::{Cursor, from_cursor, to_cursor};
use crate::digest::Digest;

/// A `reknit._data.streams.reader.Reader`.
struct Reader {
    object: Py<PyAny>,
    iterator: Option<Py<PyIterator>>,
    /// The latest sample, with its digest once that is known, and the one before it.
    latest: Option<(Py<PyAny>, Option<u64>)>,
    previous: Option<(Py<PyAny>, Option<u64>)>,
}

impl data::Reader for Reader {
    type Sample = Py<PyAny>;
    type Error = PyErr;

    fn open(&mut self, from: Option<&Anchor>) -> PyResult<()> {
        (self.iterator, self.latest) = (None, None);
        let from = from.map(|anchor| (anchor.at.position, &anchor.state[..]));
        let open = |py: Python<'_>| self.object.bind(py).call_method1("open", (from,))?.try_iter().map(Bound::unbind);
        Python::attach(open).map(|iterator| self.iterator = Some(iterator))
    }

    fn next(&mut self) -> PyResult<Option<Py<PyAny>>> {
        Python::attach(|py| {
            let sample = self.iterator.as_ref().and_then(|iterator| iterator.bind(py).clone().next()).transpose()?;
            self.previous = std::mem::replace(&mut self.latest, sample.clone().map(|sample| (sample.unbind(), None)));
            Ok(sample.map(Bound::unbind))
        })
    }

    fn digest(&mut self, sample: &Py<PyAny>) -> PyResult<(u64, u64)> {
        let Digest { value, bytes, .. } = Python::attach(|py| Digest::of(sample.bind(py)))?;
        if let Some((_, digest @ None)) = &mut self.latest {
            *digest = Some(value);
            if self.previous.as_ref().is_some_and(|(previous, then)| previous.is(sample) && *then != Some(value)) {
                return Err(PyValueError::new_err("it has written over the sample before; yield a copy of the buffer"));
            }
        }
        Ok((value, bytes))
    }

    fn state(&mut self) -> PyResult<Option<Vec<u8>>> {
        Python::attach(|py| self.object.call_method0(py, "state")?.extract(py))
    }

    fn warn(&self, text: &str) {
        Python::attach(|py| drop(self.object.call_method1(py, "warn", (text,))));
    }

    fn is_interrupt(&self, error: &PyErr) -> bool {
        Python::attach(|py| error.is_instance_of::<PyKeyboardInterrupt>(py))
    }
}

fn raise(py: Python<'_>, Fault { text, cause }: Fault<PyErr>) -> PyErr {
    match cause {
        Some(interrupt) if interrupt.is_instance_of::<PyKeyboardInterrupt>(py) => interrupt,
        cause => {
            let error = to_python(Error::Failed(text));
            error.set_cause(py, cause);
            error
        }
    }
}

#[pyclass(module = "reknit._native")]
pub struct Window(data::Window<Reader>);

#[pymethods]
impl Window {
    #[new]
    fn new(reader: Py<PyAny>, lane: u64, lanes: u64, epoch: u64) -> Window {
        let reader = Reader { object: reader, iterator: None, latest: None, previous: None };
        Window(data::Window::new(reader, LaneName { lane, lanes, epoch }))
    }

    fn read(&mut self, py: Python<'_>, committed: Cursor, upto: u64, peek: u64) -> PyResult<Cursor> {
        let read = self.0.follow(to_cursor(committed)).and_then(|()| self.0.read(upto, peek));
        read.map(from_cursor).map_err(|fault| raise(py, fault))
    }

    fn holds_fresh(&self, start: u64, end: u64) -> bool {
        self.0.holds_fresh(start..end)
    }

    fn samples(&mut self, py: Python<'_>, start: u64, end: u64) -> PyResult<Vec<Py<PyAny>>> {
        Ok(self.0.samples(start..end).map_err(|fault| raise(py, fault))?.map(|sample| sample.clone_ref(py)).collect())
    }
}

/// The message for a lane that differs from an earlier reading.
#[pyfunction]
pub fn lane_changed(lane: u64, lanes: u64, epoch: u64, position: u64) -> String {
    LaneName { lane, lanes, epoch }.changed(position)
}
