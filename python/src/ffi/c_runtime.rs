//! The C library's part in ending a process.

use std::ffi::{c_int, c_void};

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
