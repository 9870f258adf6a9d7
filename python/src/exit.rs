//! The end of the process: jobs are finished or left, and GPUs closed, before the exit handlers of NCCL and CUDA run.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_collectives::catch_panic;
use reknit_worker::{Error, Result};

use crate::calls::Own;

/// It is told whether the program has ended well.
type Ending = Box<dyn FnOnce(bool) -> Result<()> + Send>;

static ENDINGS: Mutex<Vec<Own<Ending>>> = Mutex::new(Vec::new());

unsafe extern "C" {
    /// Like `atexit`, but the function is told the exit status, which Python's own exit hooks are not.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Has `ending` run when this process exits. Its error makes the exit status 1.
pub fn at_exit(ending: impl FnOnce(bool) -> Result<()> + Send + 'static) {
    ENDINGS.lock().push(Own::new(Box::new(ending)));
    register();
}

/// Python's last exit hook. Exit handlers run in reverse, and NCCL has registered its own since `at_exit`.
#[pyfunction]
pub fn before_exit(py: Python<'_>) {
    py.detach(crate::allocator::retire);
    register();
}

fn register() {
    // SAFETY: Python never unloads an extension.
    unsafe { on_exit(run_endings, std::ptr::null_mut()) };
}

extern "C" fn run_endings(status: c_int, _: *mut c_void) {
    let endings = ENDINGS.try_lock().map(|mut endings| std::mem::take(&mut *endings)).unwrap_or_default();
    for ending in endings.into_iter().filter_map(Own::into_here) {
        if let Err(error) = run_ending(ending, status & 0xff == 0) {
            fail(&error);
        }
    }
}

/// Runs `ending` on a new thread if the system gives one, because this one's thread-locals have been destroyed by now.
fn run_ending(ending: Ending, ended_well: bool) -> Result<()> {
    let ending = Arc::new(Mutex::new(Some(ending)));
    let run = move || {
        let run = || ending.lock().take().map_or(Ok(()), |ending| ending(ended_well));
        catch_panic("the end of the job", run).unwrap_or_else(|panic| Err(Error::System(panic)))
    };
    match Builder::new().name("reknit-exit".into()).spawn(run.clone()) {
        Ok(thread) => thread.join().unwrap_or(Ok(())),
        Err(_) => run(),
    }
}

/// Prints `error`, and ends the process at once with status 1.
pub fn fail(error: &dyn std::fmt::Display) -> ! {
    reknit_worker::print_error(error);
    // C's buffers are flushed on a thread, because their readers may have stopped.
    let (flushed, done) = mpsc::channel();
    // SAFETY: it is allowed on any thread.
    let _ = Builder::new().spawn(move || flushed.send(unsafe { libc::fflush(std::ptr::null_mut()) }));
    let _ = done.recv_timeout(Duration::from_secs(1));
    // SAFETY: it is allowed on any thread, and in an exit handler.
    unsafe { libc::_exit(1) }
}
