//! Calling into Rust from Python: waiting without the GIL, and errors.

use std::cell::RefCell;

use pyo3::prelude::*;
use reknit_worker::Error;

thread_local! {
    /// What Python code raised while Rust was waiting on this thread: a signal handler, or a state's own methods.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Keeps `error` to be raised when the call returns to Python, and gives Rust an error to unwind with.
pub fn raise_later(error: PyErr) -> Error {
    RAISED.set(Some(error));
    Error::Invalid("Python code raised an exception".into())
}

/// Runs Python's signal handlers, and says whether one has raised. They run only on the main thread.
pub fn is_interrupted() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
        && Python::try_attach(|py| py.check_signals().map_err(raise_later).is_err()).unwrap_or(false)
}

/// Runs `work` without the GIL.
pub fn blocking<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    let outcome = py.detach(work);
    RAISED.take().map_or_else(|| outcome.map_err(to_python), Err)
}

pub fn to_python(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let (class, text) = match &error {
        Error::StepAborted => (
            "StepAborted",
            "a member was lost, so this step will be tried again; put the step's body in `with step:` to go on".into(),
        ),
        Error::Mismatch(text) => ("MismatchError", text.clone()),
        Error::MemberLost(text) => ("MemberLost", text.clone()),
        Error::Invalid(text) => ("UsageError", text.clone()),
        Error::Released(text) => {
            reknit_worker::log_release(text);
            ("Released", text.clone())
        }
        other => ("Error", other.to_string()),
    };
    Python::attach(|py| match py.import("reknit._errors").and_then(|errors| errors.getattr(class)?.call1((text,))) {
        Ok(exception) => PyErr::from_value(exception),
        Err(error) => error,
    })
}

pub fn usage(text: impl Into<String>) -> PyErr {
    to_python(Error::Invalid(text.into()))
}
