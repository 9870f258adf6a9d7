//! How a test ends a program that would go on.

/// Whether the test has made the file that tells programs to end.
pub fn may_end() -> bool {
    std::fs::exists(std::env::var_os("ON_GPU_END").expect("the test names a file")).unwrap_or(false)
}
