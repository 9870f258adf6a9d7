//! The segment of memory that two workers share, with one ring of bytes in each direction.
//!
//! The segment is an anonymous file, so nothing is left when its processes end. It is sealed at its size, so a peer
//! cannot turn an access into a fault. The peer may write any of it at any time: positions are checked before use, and
//! the rest is only ever read as plain numbers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

/// The bytes in each ring.
pub(crate) const RING: usize = 1 << 20;
/// The part that holds the counters. It is a whole number of pages on every architecture.
const CONTROL: usize = 64 << 10;
const FILE: usize = CONTROL + 2 * RING;
/// Each ring is mapped twice in a row, so that a frame that wraps around is still one slice.
const MAPPED: usize = CONTROL + 4 * RING;

/// Which of the two workers this is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Side {
    Creator = 0,
    Guest = 1,
}

#[repr(align(128))]
pub(crate) struct Counter(pub AtomicU64);

/// The counters that one side raises, each on a cache line of its own.
#[repr(C)]
pub(crate) struct Counters {
    pub written: Counter,
    pub read: Counter,
    /// Non-zero while this side wants to be woken. The other side clears it as it does so.
    pub asleep: Counter,
}

pub(crate) struct Segment {
    base: NonNull<u8>,
    side: Side,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Segment {}

impl Segment {
    /// A new segment, and the descriptor to hand to the peer.
    pub fn create() -> io::Result<(Segment, OwnedFd)> {
        let file = memfd_create("reknit", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, FILE as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Segment::map(file.as_fd(), Side::Creator)?, file))
    }

    pub fn map(file: BorrowedFd<'_>, side: Side) -> io::Result<Segment> {
        if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fstat(file)?.st_size != FILE as i64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's segment has the wrong size or seals"));
        }
        // SAFETY: a new mapping at an address that the kernel picks overlaps nothing.
        let base = unsafe { mmap_anonymous(ptr::null_mut(), MAPPED, ProtFlags::empty(), MapFlags::PRIVATE) }?;
        let segment = Segment { base: NonNull::new(base.cast()).expect("the kernel maps nothing at null"), side };
        let rings = (0..4).map(|half| (CONTROL + half * RING, CONTROL + half / 2 * RING, RING));
        for (at, offset, len) in [(0, 0, CONTROL)].into_iter().chain(rings) {
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: this replaces part of the reservation above, to which nothing refers yet.
            unsafe { mmap(base.byte_add(at), len, access, flags, file, offset as u64) }?;
        }
        // SAFETY: this only keeps the mapping out of forked children.
        unsafe { madvise(base, MAPPED, Advice::LinuxDontFork) }?;
        Ok(segment)
    }

    fn counters(&self, side: usize) -> &Counters {
        // SAFETY: both sides' counters lie in the page-aligned control part, and any bits are valid atomics.
        unsafe { self.base.cast::<Counters>().add(side).as_ref() }
    }

    pub(crate) fn own(&self) -> &Counters {
        self.counters(self.side as usize)
    }

    pub(crate) fn peer(&self) -> &Counters {
        self.counters(1 - self.side as usize)
    }

    fn window(&self, side: usize, position: u64, len: usize) -> NonNull<[u8]> {
        assert!(len <= RING);
        // SAFETY: the ring is mapped twice, so up to RING bytes from any point of the first copy are in the mapping.
        let start = unsafe { self.base.add(CONTROL + side * 2 * RING + position as usize % RING) };
        NonNull::slice_from_raw_parts(start, len)
    }

    pub(crate) fn outgoing(&mut self, position: u64, len: usize) -> &mut [u8] {
        // SAFETY: the window is mapped while `self` lives, and `&mut self` excludes this process's other windows.
        unsafe { self.window(self.side as usize, position, len).as_mut() }
    }

    pub(crate) fn incoming(&self, position: u64, len: usize) -> &[u8] {
        // SAFETY: the window is mapped while `self` lives, and this process never writes the incoming ring.
        unsafe { self.window(1 - self.side as usize, position, len).as_ref() }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: every slice of the mapping borrowed `self`, so none is left.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), MAPPED) };
    }
}
