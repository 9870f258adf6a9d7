//! A board: memory that one worker writes, and that the other workers of its host can only read.
//!
//! Like a segment it is an anonymous file that is sealed at its size. Its bytes are only ever read as plain numbers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// A board has so many slots, of so many bytes.
pub(crate) const SLOTS: usize = 32;
pub(crate) const SLOT: usize = 64 << 10;
const FILE: usize = SLOTS * SLOT;

/// A board as its readers have it.
pub(crate) struct Board(NonNull<[[u8; SLOT]; SLOTS]>);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Board {}

impl Board {
    pub fn map(file: BorrowedFd<'_>) -> io::Result<Board> {
        if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fstat(file)?.st_size != FILE as i64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's board has the wrong size or seals"));
        }
        Board::map_with(file, ProtFlags::READ)
    }

    fn map_with(file: BorrowedFd<'_>, access: ProtFlags) -> io::Result<Board> {
        // SAFETY: a new mapping at an address that the kernel picks overlaps nothing.
        let base = unsafe { mmap(ptr::null_mut(), FILE, access, MapFlags::SHARED, file, 0) }?;
        let board = Board(NonNull::new(base.cast()).expect("the kernel maps nothing at null"));
        // SAFETY: this only keeps the mapping out of forked children.
        unsafe { madvise(base, FILE, Advice::LinuxDontFork) }?;
        Ok(board)
    }

    fn place(&self, slot: usize) -> NonNull<[u8; SLOT]> {
        assert!(slot < SLOTS);
        // SAFETY: the slot lies in the mapping.
        unsafe { self.0.cast().add(slot) }
    }

    pub fn slot(&self, slot: usize) -> &[u8] {
        // SAFETY: the slot is mapped while `self` lives, and nothing writes it through this mapping.
        unsafe { self.place(slot).as_ref() }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: every slice of the mapping borrowed `self`, so none is left.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), FILE) };
    }
}

/// A board as its writer has it.
pub(crate) struct OwnBoard {
    board: Board,
    file: OwnedFd,
}

impl OwnBoard {
    pub fn create() -> io::Result<OwnBoard> {
        let file = memfd_create("reknit-board", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, FILE as u64)?;
        let board = Board::map_with(file.as_fd(), ProtFlags::READ | ProtFlags::WRITE)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL)?;
        Ok(OwnBoard { board, file })
    }

    /// The descriptor to hand to a reader.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn slot_mut(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: the slot is mapped for writing while `self` lives, and `&mut self` excludes its other slices.
        unsafe { self.board.place(slot).as_mut() }
    }
}
