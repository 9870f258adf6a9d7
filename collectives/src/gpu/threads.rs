//! The threads without which work on a GPU can neither finish nor be stopped.

use std::io;
use std::thread::{Builder, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::catch_panic;

/// Starts a thread whose panic ends the process.
pub(super) fn spawn(name: &'static str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Builder::new().name(name.into()).spawn(move || {
        if let Err(panic) = catch_panic(name, work) {
            end_process(&panic, 1);
        }
    })
}

/// Ends the process at once. `error` is printed unless stderr stays full for a second.
pub(super) fn end_process(error: &str, status: i32) -> ! {
    let stderr = io::stderr();
    if poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec { tv_sec: 1, tv_nsec: 0 })) != Ok(0) {
        let _ = rustix::io::write(&stderr, format!("error: {error}, so this worker ends itself\n").as_bytes());
    }
    // SAFETY: exit handlers would wait for the device.
    unsafe { libc::_exit(status) }
}
