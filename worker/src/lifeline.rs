//! How a supervisor learns of its worker's death at once.
//!
//! After SIGKILL the kernel frees a process's memory before it closes its sockets, which takes 50 ms for 300 MiB and
//! grows from there. It releases robust mutexes first. So the worker holds one, in memory that it shares with its
//! supervisor, and the supervisor waits on it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use reknit_protocol::Incarnation;
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::Pid;

/// Names the shared memory by a path, which reaches a worker through wrappers that close inherited descriptors.
pub(crate) const VARIABLE: &str = "REKNIT_LIFELINE";
const MAGIC: u64 = u64::from_le_bytes(*b"RKNTlif1");

/// How a worker's part in its job has ended, which its exit status does not tell. A worker that is in no replica only
/// says that it was drained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Parting {
    Drained = 1,
    Finished,
    /// The job is complete without it.
    Unneeded,
    Dropped,
    Failed,
    /// It has lost its coordinators, and is on its way to a last checkpoint.
    Orphaned,
}

#[repr(C)]
struct Page {
    magic: AtomicU64,
    holder: AtomicU64,
    /// The worker's [`Parting`], or 0.
    parting: AtomicU64,
    /// The process that holds the mutex, or 0.
    process: AtomicI32,
    mutex: libc::pthread_mutex_t,
    /// Posted when a worker has taken the mutex, and when the supervisor wants to stop waiting.
    taken: libc::sem_t,
}

struct Mapping(NonNull<Page>);

// SAFETY: the page holds only atomics and primitives that are made for use from several threads and processes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: impl AsFd) -> io::Result<Mapping> {
        if fstat(&file)?.st_size != size_of::<Page>() as i64 {
            return Err(io::Error::other("it has the wrong size"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address that the kernel picks overlaps nothing.
        let page = unsafe { mmap(ptr::null_mut(), size_of::<Page>(), access, MapFlags::SHARED, file, 0) }?;
        Ok(Mapping(NonNull::new(page.cast()).expect("the kernel maps nothing at null")))
    }

    fn parts(&self) -> (&AtomicU64, &AtomicU64, *mut libc::pthread_mutex_t, *mut libc::sem_t) {
        let page = self.0.as_ptr();
        // SAFETY: the page is mapped while `self` lives, and references are made only to its atomics.
        unsafe { (&(*page).magic, &(*page).holder, &raw mut (*page).mutex, &raw mut (*page).taken) }
    }

    fn process(&self) -> &AtomicI32 {
        // SAFETY: as in `parts`.
        unsafe { &(*self.0.as_ptr()).process }
    }

    fn parting(&self) -> &AtomicU64 {
        // SAFETY: as in `parts`.
        unsafe { &(*self.0.as_ptr()).parting }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the page any more, and this process does not hold its mutex.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<Page>()) };
    }
}

/// The supervisor's end.
pub(crate) struct Watcher {
    mapping: Mapping,
    file: OwnedFd,
}

impl Watcher {
    pub fn new() -> io::Result<Watcher> {
        let file = memfd_create("reknit-lifeline", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, size_of::<Page>() as u64)?;
        let mapping = Mapping::new(&file)?;
        let (magic, _, mutex, taken) = mapping.parts();
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: each object is initialised once, in place, before anything else can reach it.
        let failed = unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr())
                | libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED)
                | libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST)
                | libc::pthread_mutex_init(mutex, attributes.as_ptr())
                | libc::sem_init(taken, 1, 0)
        };
        if failed != 0 {
            return Err(io::Error::other("this system has no robust mutexes"));
        }
        magic.store(MAGIC, SeqCst);
        Ok(Watcher { mapping, file })
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// Calls `died` for each worker that dies holding the lifeline, until [`stop`](Self::stop) and the last one's end.
    pub fn watch(&self, died: impl Fn(Incarnation)) {
        let (magic, holder, mutex, taken) = self.mapping.parts();
        loop {
            // SAFETY: both objects were initialised by `new`, and this thread unlocks what it has locked.
            let (stopped, dead) = unsafe {
                libc::sem_wait(taken);
                let stopped = magic.load(SeqCst) != MAGIC;
                let dead = (libc::pthread_mutex_lock(mutex) == libc::EOWNERDEAD).then(|| holder.load(SeqCst));
                libc::pthread_mutex_consistent(mutex);
                libc::pthread_mutex_unlock(mutex);
                (stopped, dead)
            };
            dead.map(Incarnation).into_iter().for_each(&died);
            if stopped {
                return;
            }
        }
    }

    /// The process that is in the job. The command may be only a script that has started it.
    pub fn holder(&self) -> Option<Pid> {
        Pid::from_raw(self.mapping.process().load(SeqCst).max(0))
    }

    pub fn parting(&self) -> Option<Parting> {
        use Parting::*;
        let stored = self.mapping.parting().load(SeqCst);
        [Drained, Finished, Unneeded, Dropped, Failed, Orphaned].into_iter().find(|&one| one as u64 == stored)
    }

    pub fn stop(&self) {
        let (magic, _, _, taken) = self.mapping.parts();
        magic.store(0, SeqCst);
        // SAFETY: the semaphore was initialised by `new`.
        unsafe { libc::sem_post(taken) };
    }
}

/// The worker's end. The thread that makes it must be the one that drops it, and must live until then.
pub(crate) struct Lifeline(Mapping, std::marker::PhantomData<*const ()>);

impl Lifeline {
    /// `None` without a supervisor, or if its memory cannot be opened. The closed socket then shows a death.
    pub fn hold(own: Incarnation) -> Option<Lifeline> {
        let file = File::options().read(true).write(true).open(std::env::var_os(VARIABLE)?).ok()?;
        let mapping = Mapping::new(file).ok()?;
        let (magic, holder, mutex, taken) = mapping.parts();
        // SAFETY: the magic number shows that a supervisor has initialised both objects.
        unsafe {
            match (magic.load(SeqCst) == MAGIC).then(|| libc::pthread_mutex_trylock(mutex))? {
                0 => {}
                libc::EOWNERDEAD => _ = libc::pthread_mutex_consistent(mutex),
                _ => return None,
            }
            holder.store(own.0, SeqCst);
            mapping.process().store(std::process::id() as i32, SeqCst);
            libc::sem_post(taken);
        }
        Some(Lifeline(mapping, std::marker::PhantomData))
    }

    pub fn mark(&self, parting: Parting) {
        self.0.parting().store(parting as u64, SeqCst);
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.0.process().store(0, SeqCst);
        // SAFETY: this thread locked it in `hold`; the type cannot be sent to another.
        unsafe { libc::pthread_mutex_unlock(self.0.parts().2) };
    }
}
