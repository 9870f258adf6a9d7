//! Reading another process's memory, which the kernel allows where it would allow a debugger.
//!
//! The owner cannot stop a read that has begun. So each read ends with a *witness*, a random word in the owner's memory
//! that it clears before it uses the bytes for anything else. The same word shows that the process is still the owner.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use serde::{Deserialize, Serialize};

/// Bytes that were lent with it can be read until it is dropped.
pub(crate) struct Witness(Box<AtomicU64>);

impl Witness {
    pub fn new() -> Witness {
        Witness(Box::new(AtomicU64::new(RandomState::new().hash_one(()) | 1)))
    }

    pub fn lend(&self, bytes: &[u8]) -> Lent {
        let witness = (self.0.as_ptr().expose_provenance(), self.0.load(SeqCst));
        Lent { address: bytes.as_ptr().expose_provenance(), len: bytes.len(), witness }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.swap(0, SeqCst);
    }
}

/// Bytes of another process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Lent {
    address: usize,
    pub len: usize,
    /// Its address and its value.
    witness: (usize, u64),
}

impl Lent {
    /// Fills `out` with the bytes from `start` on. Their owner is at the other end of the UNIX `socket`. If that is not
    /// allowed or the loan is over, this gives false, and `out` has any bytes.
    pub fn read(&self, socket: BorrowedFd<'_>, start: usize, out: &mut [u8]) -> bool {
        // The first read leaves `out` alone if the loan has been over for a while.
        self.read_once(socket, start, &mut []) && self.read_once(socket, start, out)
    }

    fn read_once(&self, socket: BorrowedFd<'_>, start: usize, out: &mut [u8]) -> bool {
        let (mut witness, len) = ([0_u8; 8], out.len());
        let here = |bytes: &mut [u8]| libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let there = |address, iov_len| libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len };
        let to = [here(out), here(&mut witness)];
        let from = [there(self.address.wrapping_add(start), len), there(self.witness.0, 8)];
        // SAFETY: the kernel writes only `out` and `witness`, in that order, and checks the other process's addresses.
        let read = unsafe { libc::process_vm_readv(peer_of(socket), to.as_ptr(), 2, from.as_ptr(), 2, 0) };
        usize::try_from(read) == Ok(len + 8) && u64::from_ne_bytes(witness) == self.witness.1
    }
}

/// It is 0, which no process has, for a peer in a namespace that this one cannot see into.
fn peer_of(socket: BorrowedFd<'_>) -> libc::pid_t {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    peer.pid
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::Witness;

    #[test]
    fn bytes_can_be_read_only_while_their_witness_lasts() {
        let ((socket, _other), witness, mut out) = (UnixStream::pair().unwrap(), Witness::new(), [0; 2]);
        let lent = witness.lend(&[1, 2, 3]);
        assert!(lent.read(socket.as_fd(), 1, &mut out));
        assert_eq!(out, [2, 3]);
        drop(witness);
        // This one probably has the other's address.
        let _next = Witness::new();
        assert!(!lent.read(socket.as_fd(), 1, &mut out));
    }
}
