//! The worker's context, each thread's stack of current ones, and the lock that loading a kernel holds.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::mpsc::channel;

use parking_lot::RwLock;

use crate::report::count;
use crate::{rule, streams, wait_until};

/// The handle of GPU 0's context. The others follow it.
const FIRST_HANDLE: usize = 0x1000;

/// The GPU whose context was made first, which is the worker's.
static OWN_GPU: OnceLock<usize> = OnceLock::new();
static LOCK: RwLock<()> = RwLock::new(());

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// The handle of a GPU's context, which is made if there is none.
pub fn retain(gpu: usize, call: &str) -> usize {
    let own = *OWN_GPU.get_or_init(|| gpu);
    rule!(gpu == own, "{call} makes a context on GPU {gpu}, but this worker's is GPU {own}");
    FIRST_HANDLE + gpu
}

pub fn push(handle: usize) {
    rule!(own_gpu() == handle.checked_sub(FIRST_HANDLE), "{handle:#x} is not a context");
    // An exit handler may call this after its thread's stack has been destroyed.
    let _ = STACK.try_with(|stack| stack.borrow_mut().push(handle));
}

pub fn pop() -> Option<usize> {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok()?
}

fn current() -> Option<usize> {
    STACK.try_with(|stack| stack.borrow().last().copied()).unwrap_or_else(|_| own_gpu().map(|gpu| FIRST_HANDLE + gpu))
}

pub fn own_gpu() -> Option<usize> {
    OWN_GPU.get().copied()
}

pub fn needs_context(call: &str) {
    rule!(current().is_some(), "{call} without a current context");
}

/// What CUDA's runtime does on a thread with no current context.
pub fn default_to_gpu_0(call: &str) {
    if current().is_none() {
        push(retain(0, &format!("{call} on a thread with no current context")));
    }
}

/// Blocks while a kernel is being loaded.
pub fn wait_for_lock() {
    drop(LOCK.read());
}

/// Loads a kernel lazily: holds the context's lock until every stream is empty. `locked` runs once it has the lock.
pub fn load_kernel(locked: impl FnOnce()) {
    let _held = LOCK.write();
    locked();
    wait_until(streams::are_empty);
}

/// Has another thread load a kernel, as torch does at an operator's first use. Returns once that has the lock.
pub fn begin_torchs_load() {
    let (locked, wait) = channel();
    std::thread::spawn(move || load_kernel(|| _ = locked.send(count("torch_loads"))));
    wait.recv().unwrap();
}
