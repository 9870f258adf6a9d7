//! A thread's signal mask.
#![allow(unsafe_code)]

/// Blocks `SIGXFSZ` on the calling thread. A write beyond the limit on file sizes then fails with an error, and does
/// not end the process.
pub fn block_file_size_signal() {
    // SAFETY: the set is a local, and the mask is this thread's alone.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    fn is_blocked() -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (libc::SIGXFSZ - 1) & 1 == 1
    }

    #[test]
    fn the_signal_is_blocked_on_the_calling_thread_alone() {
        let blocks = std::thread::spawn(|| {
            super::block_file_size_signal();
            is_blocked()
        });
        assert!(blocks.join().unwrap());
        assert!(!is_blocked());
    }
}
