//! The C library's heap, and its part in ending a process.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

unsafe extern "C" {
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Like `atexit`, but `handler` is told the exit status, which Python's own exit hooks are not. Its pointer is null.
pub fn at_exit(handler: extern "C" fn(c_int, *mut c_void)) {
    // SAFETY: Python never unloads an extension, so the handler stays in memory.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Flushes all of C's output streams.
pub fn flush_streams() {
    // SAFETY: it is allowed on any thread.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Ends the process without running its exit handlers.
pub fn exit_now(status: c_int) -> ! {
    // SAFETY: it is allowed on any thread, and in an exit handler.
    unsafe { libc::_exit(status) }
}

/// Gives the system the heap's free pages back, if the heap is over `margin` bytes larger than at the last such time.
pub fn trim_heap_if_grown(margin: usize) {
    static TRIMMED_AT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: this only asks where the heap ends.
    let end = unsafe { libc::sbrk(0) }.addr();
    if end.saturating_sub(TRIMMED_AT.load(Relaxed)) > margin {
        TRIMMED_AT.store(end, Relaxed);
        // SAFETY: it is allowed on any thread, and leaves memory that is in use alone.
        unsafe { libc::malloc_trim(0) };
    }
}
