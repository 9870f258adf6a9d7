//! Keeping sockets out of forked children.
//!
//! A child that holds a copy of a socket keeps it open after its parent has died, so peers would wait for the child
//! too. Data loaders are such children. Closing on exec does not help, because they never exec.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// One bit for each descriptor. Children do inherit descriptors from 65,536 on.
static MARKED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// While this lives, forked children get `/dev/null` in place of a descriptor. Drop it before closing that.
#[derive(Debug)]
pub struct NotInherited(usize);

impl NotInherited {
    pub fn new(socket: &impl AsFd) -> NotInherited {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        HANDLER.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(replace_marked)) });
        let number = socket.as_fd().as_raw_fd() as usize;
        MARKED.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), SeqCst));
        NotInherited(number)
    }
}

impl Drop for NotInherited {
    fn drop(&mut self) {
        MARKED.get(self.0 / 64).map(|word| word.fetch_and(!(1 << (self.0 % 64)), SeqCst));
    }
}

/// A socket that is [`NotInherited`] for as long as it is open.
#[derive(Debug)]
pub struct Unshared<S> {
    _mark: NotInherited,
    socket: S,
}

impl<S: AsFd> Unshared<S> {
    pub fn new(socket: S) -> Self {
        Unshared { _mark: NotInherited::new(&socket), socket }
    }

    pub fn get(&self) -> &S {
        &self.socket
    }
}

/// Runs in a new child. The descriptors' numbers stay in use, so that nothing in the child mistakes a new file for one
/// of these.
extern "C" fn replace_marked() {
    // SAFETY: these calls are async-signal-safe, and touch only descriptors that their owners have marked.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for (index, word) in MARKED.iter().enumerate().filter(|_| null >= 0) {
            let mut bits = word.swap(0, SeqCst);
            while bits != 0 {
                libc::dup3(null, (index * 64) as i32 + bits.trailing_zeros() as i32, libc::O_CLOEXEC);
                bits &= bits - 1;
            }
        }
        libc::close(null);
    }
}
