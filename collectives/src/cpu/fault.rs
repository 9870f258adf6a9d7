//! Why a link cannot be opened, and whose fault that is.

use std::{io, thread};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// This worker lacks descriptors, memory or threads. It must leave the job, or a healthy peer would be blamed.
    Own(String),
    /// The peer or the network may be the cause.
    Path(String),
}

impl Fault {
    pub fn no_thread(error: &io::Error) -> Fault {
        Fault::Own(format!("this worker cannot start a thread: {error}; raise `ulimit -u` or its memory limit"))
    }

    pub fn cause(&self) -> &str {
        let (Fault::Own(cause) | Fault::Path(cause)) = self;
        cause
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::TOOMANYREFS) => Fault::Own(format!(
                "this worker has run out of file descriptors: {error}; close some files, or raise `ulimit -n` from {}",
                getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
            )),
            Some(Errno::NFILE) => Fault::Own(format!("this worker's host has run out of file descriptors: {error}")),
            Some(Errno::NOMEM | Errno::NOBUFS) => Fault::Own(format!("this worker has run out of memory: {error}")),
            _ => Fault::Path(error.to_string()),
        }
    }
}

/// Starts a thread for opening links. If the system refuses, that is this worker's own fault.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Fault> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| Fault::no_thread(&error))
}
