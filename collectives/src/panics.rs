//! Turning a panic into a message.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a panic said.
pub fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Runs `work`. If it panics, the error says that `what` has, and why.
pub fn catch_panic<T>(what: &str, work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| format!("{what} has panicked: {}", panic_message(&*panic)))
}
