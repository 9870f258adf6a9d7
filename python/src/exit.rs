//! The end of the process: jobs are finished or left, and GPUs closed, before the exit handlers of NCCL and CUDA run.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_collectives::catch_panic;
use reknit_worker::{Error, Result};

use crate::ffi::c_runtime;
use crate::process_local::ProcessLocal;

/// Work for the exit. Its argument is whether the exit status is 0.
type Ending = Box<dyn FnOnce(bool) -> Result<()> + Send>;

static ENDINGS: Mutex<Vec<ProcessLocal<Ending>>> = Mutex::new(Vec::new());

/// Has `ending` run when this process exits. Its error makes the exit status 1.
pub fn at_exit(ending: impl FnOnce(bool) -> Result<()> + Send + 'static) {
    ENDINGS.lock().push(ProcessLocal::new(Box::new(ending)));
    c_runtime::at_exit(run_endings);
}

/// Python's last exit hook. Exit handlers run in reverse, and NCCL has registered its own since `at_exit`.
#[pyfunction]
pub fn before_exit(py: Python<'_>) {
    py.detach(crate::allocator::retire);
    c_runtime::at_exit(run_endings);
}

extern "C" fn run_endings(status: c_int, _: *mut c_void) {
    let endings = ENDINGS.try_lock().map(|mut endings| std::mem::take(&mut *endings)).unwrap_or_default();
    for ending in endings.into_iter().filter_map(ProcessLocal::into_here) {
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
    let _ = Builder::new().spawn(move || {
        c_runtime::flush_streams();
        flushed.send(())
    });
    let _ = done.recv_timeout(Duration::from_secs(1));
    c_runtime::exit_now(1)
}
