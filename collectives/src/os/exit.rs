//! The end of the process: handlers for it, ending it at once, and threads whose panic does so.
#![allow(unsafe_code)]

use std::io;
use std::thread::{Builder, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::catch_panic;

/// Has `handler` called when the process exits. Thread-local values may be gone by then.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function. The C library also calls it if the code that registered it is unloaded.
    unsafe { libc::atexit(handler) };
}

/// Starts a thread whose panic ends the process.
pub(crate) fn spawn_essential(name: &'static str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Builder::new().name(name.into()).spawn(move || {
        if let Err(panic) = catch_panic(name, work) {
            end_process(&panic, 1);
        }
    })
}

/// Ends the process at once. `error` is printed unless stderr stays full for a second.
pub(crate) fn end_process(error: &str, status: i32) -> ! {
    let stderr = io::stderr();
    if poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec { tv_sec: 1, tv_nsec: 0 })) != Ok(0) {
        let _ = rustix::io::write(&stderr, format!("error: {error}, so this worker ends itself\n").as_bytes());
    }
    // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which would wait for the GPU.
    unsafe { libc::_exit(status) }
}
