//! Opening and closing a GPU, and what a program does with it outside of a call.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reknit_protocol::{Descriptor, Seat};

use super::launcher::Launcher;
use super::program::Program;
use super::queue::Queue;
use super::scheduler::Scheduler;
use super::watchdog::Watchdog;
use crate::cuda::{self, Allocator, Context, DeviceBuffer, Event, Inventory, Nccl};
use crate::os::spawn_essential;
use crate::{Error, Result, Stream, Team, Tensor};

const WATCHDOG_THREAD: &str = "reknit-watchdog";

/// One GPU, ready for collectives. Dropping it frees its communicators.
pub struct Gpu {
    context: Arc<Context>,
    queue: Arc<Queue>,
    scheduler: Scheduler,
    launcher: Mutex<Option<std::thread::JoinHandle<()>>>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.close();
    }
}

impl Gpu {
    /// How many GPUs this process sees, or why the driver cannot say.
    pub fn count() -> Result<usize, String> {
        cuda::devices().map(|devices| devices.len())
    }

    #[doc(hidden)]
    pub fn inventory() -> Inventory {
        Inventory::read()
    }

    pub fn open(index: u32) -> Result<Gpu> {
        let unusable = |problem: String| Error::Device(format!("cannot use cuda:{index}: {problem}"));
        let (context, nccl) = (Arc::new(Context::open(index).map_err(unusable)?), Nccl::get().map_err(unusable)?);
        let queue = Arc::<Queue>::default();
        let (launcher, watchdog) = (Launcher::new(context.clone(), queue.clone()), Watchdog::new(index, queue.clone()));
        let scheduler = Scheduler::new(context.clone(), nccl, queue.clone());
        let gpu = Gpu { context, queue, scheduler, launcher: Mutex::new(None) };
        gpu.set_abort_patience(Duration::from_secs(10));
        let no_thread = |error: std::io::Error| unusable(format!("cannot start a thread: {error}"));
        *gpu.launcher.lock() = Some(spawn_essential("reknit-gpu", move || launcher.run()).map_err(no_thread)?);
        spawn_essential(WATCHDOG_THREAD, || watchdog.run()).map_err(no_thread)?;
        Ok(gpu)
    }

    /// Breaks off all work and frees the communicators. That must come before the exit handlers of NCCL and CUDA.
    #[doc(hidden)]
    pub fn close(&self) {
        let Some(launcher) = self.launcher.lock().take() else { return };
        let (stopping, deadline) = self.queue.close(Error::Device(format!("cuda:{} has been closed", self.index())));
        // The watchdog may have dropped the last reference, and the launcher may need it in order to end.
        if std::thread::current().name() != Some(WATCHDOG_THREAD) {
            let _ = launcher.join();
            // An abort can wait for the node's other ranks, and they may have work of their own left.
            stopping.iter().for_each(|communicator| _ = communicator.wait_until_gone(deadline));
        }
    }

    /// Stops every communicator, busy or idle, that has a member who is not alive. It makes no CUDA call.
    #[doc(hidden)]
    pub fn retain(&self, is_alive: impl Fn(&Seat) -> bool) {
        self.queue.stop_communicators_unless(is_alive);
    }

    /// Has results and scratch come from `allocator`. Only the first one counts.
    #[doc(hidden)]
    pub fn set_allocator(&self, allocator: Allocator) {
        self.context.set_allocator(allocator);
    }

    pub fn index(&self) -> u32 {
        self.context.index()
    }

    /// A copy of a host tensor on this GPU, for use on the default stream.
    pub fn upload(&self, x: &Tensor<'_>) -> Result<Tensor<'static>> {
        let (x, buffer) = (x.to_host()?.contiguous()?, self.allocate(x.byte_len(), Stream::default())?);
        buffer.upload(x.packed())?;
        Ok(Tensor::on_gpu(buffer, x.descriptor().clone())?.marked(x.mark()))
    }

    /// A contiguous tensor in memory that something else has allocated, and uses on `stream`.
    ///
    /// # Safety
    /// The memory must be on this GPU, have the size and alignment of `descriptor`, and live as long as `owner`.
    #[allow(unsafe_code)]
    pub unsafe fn wrap(
        &self,
        address: u64,
        descriptor: Descriptor,
        stream: Stream,
        owner: impl Any + Send + Sync,
    ) -> Result<Tensor<'static>> {
        let len = descriptor.checked_bytes().map_err(Error::Invalid)?;
        // SAFETY: the caller makes the same promise.
        let buffer = unsafe { DeviceBuffer::wrap(&self.context, address, len, stream, Box::new(owner)) };
        Tensor::on_gpu(buffer, descriptor)
    }

    /// Blocks until `stream` has done its work.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        self.context.synchronize(stream)
    }

    #[doc(hidden)]
    pub fn allocate(&self, len: usize, stream: Stream) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.context, len, stream, stream)
    }

    /// How long an abort may take before the process ends itself.
    #[doc(hidden)]
    pub fn set_abort_patience(&self, patience: Duration) {
        self.queue.set_abort_patience(patience);
    }

    /// The end of what is on `stream` now.
    #[doc(hidden)]
    pub fn mark(&self, stream: Stream) -> Result<Arc<Event>> {
        Event::record(&self.context, stream).map(Arc::new)
    }

    /// How many launches there have been.
    #[doc(hidden)]
    pub fn launches(&self) -> u64 {
        self.queue.launches()
    }

    /// How often a thread has had to wait for the device.
    #[doc(hidden)]
    pub fn waits(&self) -> u64 {
        self.queue.waits()
    }

    /// Blocks until the device has left all work launched so far, and fails if any after the first `since` launches was
    /// broken off. `meanwhile` is called now and then.
    #[doc(hidden)]
    pub fn wait(&self, since: u64, meanwhile: impl FnMut(Duration)) -> Result<()> {
        self.queue.wait_for_all(since, meanwhile)
    }

    /// Memory for a result, which the collectives' stream writes first.
    pub(super) fn allocate_result(&self, len: usize, stream: Stream) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.context, len, self.context.stream(), stream)
    }

    pub(super) fn new_program(&self, team: &Team) -> Program {
        Program::new(self.context.clone(), team.rank(), team.size())
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(super) fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }
}
