//! Keeping a forked child away from its parent's job.

use pyo3::prelude::*;

use crate::calls::usage;

/// A value that belongs to the process that made it. A forked child neither uses nor drops it, because the
/// threads that it depends on are not in the child.
pub struct ProcessLocal<T> {
    value: Option<T>,
    process: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> ProcessLocal<T> {
        ProcessLocal { value: Some(value), process: std::process::id() }
    }

    /// `None` in a forked child.
    pub fn here(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.process == std::process::id())
    }

    pub fn into_here(mut self) -> Option<T> {
        self.here()?;
        self.value.take()
    }

    pub fn get(&self) -> PyResult<&T> {
        self.here().ok_or_else(|| usage("a forked process cannot use its parent's job or groups"))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.here().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}
