//! The driver: memory, streams, events and kernels.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::memory::{Block, is_host_memory, read, release, with_memory, write};
use crate::ptx::Kernel;
use crate::{rule, setting};

type Work = Box<dyn FnOnce() + Send>;

/// The null handle names the same stream.
const LEGACY_STREAM: usize = 1;
const RELEASE_THRESHOLD: i32 = 4;

static NEXT: AtomicU64 = AtomicU64::new(1 << 56);
static STREAMS: LazyLock<Mutex<HashMap<usize, Sender<Work>>>> = LazyLock::new(Mutex::default);
static EVENTS: LazyLock<Mutex<HashMap<usize, Arc<AtomicBool>>>> = LazyLock::new(Mutex::default);

thread_local! {
    static CONTEXTS: Cell<usize> = const { Cell::new(0) };
}

pub fn handle() -> usize {
    NEXT.fetch_add(512, SeqCst) as usize
}

pub fn needs_context(call: &str) {
    rule!(CONTEXTS.get() > 0, "{call} without a current context");
}

pub fn enqueue(stream: usize, work: impl FnOnce() + Send + 'static) {
    if is_host_memory() && stream <= LEGACY_STREAM {
        return work();
    }
    let start = || {
        let (sender, queue) = channel::<Work>();
        std::thread::spawn(move || {
            // Work that is launched is never done at once, so code that forgets to wait is found out.
            while let Ok(first) = queue.recv() {
                std::thread::sleep(Duration::from_micros(100));
                std::iter::once(first).chain(queue.try_iter()).for_each(|work| work());
            }
        });
        sender
    };
    STREAMS.lock().entry(stream).or_insert_with(start).send(Box::new(work)).unwrap();
}

/// Exports functions that return 0 unless they say otherwise.
#[macro_export]
macro_rules! export {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)+) => {
        $(#[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            unsafe { $body };
            0
        })+
    };
}

export! {
    cuInit(_flags: u32) {
        return if setting("DOUBLE_GPUS") == Some(0) { 100 } else { 0 };
    }
    cuDriverGetVersion(version: *mut i32) { *version = 12080 }
    cuGetErrorString(_code: i32, text: *mut *const c_char) { *text = c"no CUDA-capable device is detected".as_ptr() }
    cuDeviceGetCount(count: *mut i32) { *count = setting("DOUBLE_GPUS").unwrap_or(8) }
    cuDeviceGet(device: *mut i32, index: i32) { *device = index }
    cuDeviceGetName(name: *mut c_char, _len: i32, _device: i32) { name.copy_from(c"Test double".as_ptr(), 12) }
    cuDeviceTotalMem_v2(bytes: *mut usize, _device: i32) { *bytes = 4 << 30 }
    cuDevicePrimaryCtxRetain(context: *mut usize, _device: i32) { *context = 1 }
    cuCtxPushCurrent_v2(_context: usize) { CONTEXTS.set(CONTEXTS.get() + 1) }
    cuCtxPopCurrent_v2(_context: *mut usize) { CONTEXTS.set(CONTEXTS.get() - 1) }
    cuCtxSetCurrent(context: usize) {
        CONTEXTS.set(if context == 0 { CONTEXTS.get().saturating_sub(1) } else { CONTEXTS.get().max(1) });
    }
    cuDeviceGetDefaultMemPool(pool: *mut usize, _device: i32) { *pool = 1 }
    cuMemPoolSetAttribute(_pool: usize, attribute: i32, _value: *const u64) {
        rule!(attribute == RELEASE_THRESHOLD, "the double does not know the pool attribute {attribute}");
    }
    cuMemsetD8Async(to: u64, value: u8, len: usize, stream: usize) {
        needs_context("cuMemsetD8Async");
        enqueue(stream, move || with_memory(to, len, |bytes| bytes.fill(value)));
    }
    cuStreamCreateWithPriority(stream: *mut usize, _flags: u32, _priority: i32) {
        needs_context("cuStreamCreateWithPriority");
        *stream = handle();
    }
    cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) {
        needs_context("cuStreamWaitEvent");
        let passed = EVENTS.lock()[&event].clone();
        enqueue(stream, move || while !passed.load(SeqCst) {
            std::thread::sleep(Duration::from_micros(50));
        });
    }
    cuStreamSynchronize(stream: usize) {
        let (done, wait) = channel();
        enqueue(stream, move || done.send(()).unwrap());
        wait.recv().unwrap();
    }
    cuEventCreate(event: *mut usize, _flags: u32) {
        needs_context("cuEventCreate");
        *event = handle();
    }
    cuEventRecord(event: usize, stream: usize) {
        let passed = Arc::new(AtomicBool::new(false));
        EVENTS.lock().insert(event, passed.clone());
        enqueue(stream, move || passed.store(true, SeqCst));
    }
    cuEventQuery(event: usize) {
        return if EVENTS.lock()[&event].load(SeqCst) { 0 } else { 600 };
    }
    cuEventDestroy_v2(event: usize) { EVENTS.lock().remove(&event) }
    cuMemAllocAsync(address: *mut u64, len: usize, stream: usize) {
        needs_context("cuMemAllocAsync");
        let block = Block::new(len);
        *address = block.address;
        enqueue(stream, move || block.make_usable());
    }
    cuMemFreeAsync(address: u64, stream: usize) {
        needs_context("cuMemFreeAsync");
        enqueue(stream, move || release(address));
    }
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        needs_context("cuMemcpyDtoDAsync");
        enqueue(stream, move || write(to, &read(from, len)));
    }
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: usize) {
        let bytes = std::slice::from_raw_parts(from, len).to_vec();
        enqueue(stream, move || write(to, &bytes));
    }
    cuMemcpyDtoHAsync_v2(to: usize, from: u64, len: usize, stream: usize) {
        enqueue(stream, move || (to as *mut u8).copy_from(read(from, len).as_ptr(), len));
    }
    cuModuleLoadData(module: *mut *const Kernel, source: *const c_char) {
        needs_context("cuModuleLoadData");
        *module = Box::leak(Box::new(Kernel::parse(CStr::from_ptr(source).to_str().unwrap())));
    }
    cuModuleGetFunction(function: *mut usize, module: usize, _name: *const c_char) { *function = module }
    cuLaunchKernel(
        function: &'static Kernel, blocks: u32, _y: u32, _z: u32, threads: u32, _ty: u32, _tz: u32, _shared: u32,
        stream: usize, arguments: *const [&u64; 6], _extra: usize
    ) {
        needs_context("cuLaunchKernel");
        rule!(blocks > 0, "a kernel with no blocks");
        let arguments = (*arguments).map(|argument| *argument);
        enqueue(stream, move || function.run(blocks, threads, arguments));
    }
}
