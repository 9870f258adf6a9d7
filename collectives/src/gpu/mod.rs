//! The GPU backend, on NCCL.
//!
//! A call's work is put on the device's one stream for collectives, between two events, and the call returns. Whether the
//! work has succeeded is known only after [`Gpu::wait`]. [`arrange`] says how the members agree on it.
//!
//! The [`launcher`] thread makes the calls that put work on the stream, and may block in the driver. So stopping work is
//! left to threads that make no CUDA call: the [`sentinel`], and each [`communicator`]'s keeper.
#![allow(unsafe_code)]

mod api;
mod arrange;
mod board;
mod communicator;
mod communicators;
mod cuda;
mod kernels;
mod launcher;
mod memory;
mod order;
mod program;
mod sentinel;
mod threads;

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use api::binding_conditions;
use api::{Driver, Nccl};
pub(crate) use arrange::Claims;
pub use arrange::EarlyLaunch;
pub(crate) use board::Ticket;
use board::{Board, Launch};
use cuda::Context;
pub use cuda::Event;
pub use kernels::Kernel;
use launcher::Launcher;
pub use memory::{ALIGNMENT, Allocator, DeviceBuffer, Owner};
use order::LaunchOrder;
use parking_lot::Mutex;
use program::Program;
use reknit_protocol::{Descriptor, Seat};
use sentinel::Sentinel;

use crate::{Backend, Buffer, BufferMut, Call, Error, Exchange, Place, Reduction, Result, Stream, Tensor};

/// The exit status of a process that has ended itself because NCCL's abort hung.
pub const ABORT_HUNG: i32 = 117;

/// Says whether work that has been on the device for this long must be broken off. It outlives its call.
pub type Doom = Arc<dyn Fn(Duration) -> bool + Send + Sync>;

/// One GPU, ready for collectives. Dropping it frees its communicators.
pub struct Gpu {
    context: Arc<Context>,
    nccl: &'static Nccl,
    board: Arc<Board>,
    order: LaunchOrder,
    launcher: Mutex<Option<std::thread::JoinHandle<()>>>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.close();
    }
}

/// What a call needs in order to use a GPU.
#[derive(Clone)]
pub struct OnGpu<'a> {
    pub gpu: &'a Gpu,
    /// The stream on which the caller will use the results.
    pub stream: Stream,
    /// The point at which the inputs are ready. Without one, it is what is on `stream` at the launch.
    pub ready: Option<Arc<Event>>,
    pub doom: Doom,
}

/// What this machine has, or why it has not.
pub struct Inventory {
    /// The newest CUDA that the driver runs.
    pub driver: Result<String, String>,
    /// Each GPU's name and memory.
    pub devices: Vec<(String, usize)>,
    /// NCCL's version, and the newer calls that are used.
    pub nccl: Result<(String, Vec<&'static str>), String>,
}

impl Gpu {
    /// How many GPUs this process sees, or why the driver cannot say.
    pub fn count() -> Result<usize, String> {
        cuda::devices().map(|devices| devices.len())
    }

    #[doc(hidden)]
    pub fn inventory() -> Inventory {
        let features = |nccl: &Nccl| (api::nccl_version(nccl.version), nccl.revoke.iter().map(|_| "revoke").collect());
        Inventory {
            driver: Driver::get().map(|(_, version)| format!("CUDA {}.{}", version / 1000, version % 1000 / 10)),
            devices: cuda::devices().unwrap_or_default(),
            nccl: Nccl::get().map(features),
        }
    }

    pub fn open(index: u32) -> Result<Gpu> {
        let unusable = |problem: String| Error::Device(format!("cannot use cuda:{index}: {problem}"));
        let (context, nccl) = (Arc::new(Context::open(index).map_err(unusable)?), Nccl::get().map_err(unusable)?);
        let board = Arc::<Board>::default();
        let (launcher, sentinel) =
            (Launcher { context: context.clone(), board: board.clone() }, Sentinel::new(&context, board.clone()));
        let gpu = Gpu { context, nccl, board, order: LaunchOrder::default(), launcher: Mutex::new(None) };
        gpu.set_abort_patience(Duration::from_secs(10));
        let no_thread = |error: std::io::Error| unusable(format!("cannot start a thread: {error}"));
        *gpu.launcher.lock() = Some(threads::spawn("reknit-gpu", move || launcher.run()).map_err(no_thread)?);
        threads::spawn("reknit-sentinel", || sentinel.run()).map_err(no_thread)?;
        Ok(gpu)
    }

    /// Breaks off all work and frees the communicators. That must come before the exit handlers of NCCL and CUDA.
    #[doc(hidden)]
    pub fn close(&self) {
        let Some(launcher) = self.launcher.lock().take() else { return };
        let mut state = self.board.state.lock();
        state.closed = true;
        state.fatal.get_or_insert(Error::Device(format!("cuda:{} has been closed", self.index())));
        state.communicators.all().iter().for_each(|communicator| state.stop(communicator));
        let (stopping, deadline) = (state.communicators.stopping(), Instant::now() + state.abort_patience);
        self.board.changed.notify_all();
        drop(state);
        // The sentinel may have dropped the last reference, and the launcher may need it in order to end.
        if std::thread::current().name() != Some("reknit-sentinel") {
            let _ = launcher.join();
            // An abort can wait for the node's other ranks, and they may have work of their own left.
            stopping.iter().for_each(|communicator| _ = communicator.wait_until_gone(deadline));
        }
    }

    /// Stops every communicator, busy or idle, that has a member who is not alive. It makes no CUDA call.
    #[doc(hidden)]
    pub fn retain(&self, is_alive: impl Fn(&Seat) -> bool) {
        let mut state = self.board.state.lock();
        for communicator in state.communicators.all().iter().filter(|one| !one.seats.iter().all(&is_alive)) {
            state.stop(communicator);
            state.forgive();
        }
    }

    /// Has results and scratch come from `allocator`. Only the first one counts.
    #[doc(hidden)]
    pub fn set_allocator(&self, allocator: Allocator) {
        let _ = self.context.allocator.set(allocator);
    }

    pub fn index(&self) -> u32 {
        self.context.index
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
    pub unsafe fn wrap(
        &self,
        address: u64,
        descriptor: Descriptor,
        stream: Stream,
        owner: impl Any + Send + Sync,
    ) -> Result<Tensor<'static>> {
        let len = descriptor.checked_bytes().map_err(Error::Invalid)?;
        Tensor::on_gpu(DeviceBuffer::new(&self.context, address, len, stream, Box::new(owner)), descriptor)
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
        self.board.state.lock().abort_patience = patience;
    }

    /// The end of what is on `stream` now.
    #[doc(hidden)]
    pub fn mark(&self, stream: Stream) -> Result<Arc<Event>> {
        Event::record(&self.context, stream).map(Arc::new)
    }

    /// How many launches there have been.
    #[doc(hidden)]
    pub fn launches(&self) -> u64 {
        self.board.state.lock().submitted
    }

    /// How often a thread has had to wait for the device.
    #[doc(hidden)]
    pub fn waits(&self) -> u64 {
        self.board.state.lock().waits
    }

    /// Blocks until the device has left all work launched so far, and fails if any after the first `since` launches was
    /// broken off. `meanwhile` is called now and then.
    #[doc(hidden)]
    pub fn wait(&self, since: u64, meanwhile: impl FnMut(Duration)) -> Result<()> {
        let last = self.board.state.lock().pending.back().map(|work| work.ticket.clone());
        if let Some(last) = last {
            let has_passed = last.done().is_some_and(|done| done.has_passed() == Ok(true));
            self.board.state.lock().waits += u64::from(!has_passed);
            self.board.reap();
            self.board.wait_for_device(last.number, meanwhile);
        }
        let state = self.board.state.lock();
        state.outcome(state.broken > since)
    }

    /// [`wait`](Self::wait) for these launches alone. A later one may be held up by a member that has to hear how these
    /// ended first.
    pub(crate) fn wait_for(&self, tickets: &[Arc<Ticket>], meanwhile: impl FnMut(Duration)) -> Result<()> {
        self.board.state.lock().waits += 1;
        self.board.wait_for_device(tickets.last().map_or(0, |ticket| ticket.number), meanwhile);
        self.board.state.lock().outcome(tickets.iter().any(|ticket| ticket.is_broken()))
    }

    pub(crate) fn break_off(&self, tickets: &[Arc<Ticket>]) {
        let mut state = self.board.state.lock();
        tickets.iter().for_each(|ticket| state.break_off(ticket));
    }

    /// Memory for a result, which the collectives' stream writes first.
    pub(crate) fn result(&self, len: usize, stream: Stream) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.context, len, self.context.stream, stream)
    }

    fn prepare(&self, call: &Call<'_>, build: impl FnOnce(&mut Program) -> Result<()>) -> Result<Launch> {
        let (team, on) = (call.team(), call.on_gpu()?.clone());
        self.board.state.lock().outcome(false)?;
        let mut program = Program::new(self.context.clone(), team.rank(), team.size());
        build(&mut program)?;
        let (lane, ready) = (call.wire.tag.call.lane, on.ready.map_or_else(|| self.mark(on.stream), Ok)?);
        Ok(Launch { lane, ready, instructions: program.instructions, doom: on.doom, init: None })
    }

    fn run(&self, call: &mut Call<'_>, build: impl FnOnce(&mut Program) -> Result<()>) -> Result<()> {
        let launch = self.prepare(call, build)?;
        if let Some(unmatched) = call.device.launching_early.clone() {
            call.device.early = self.launch_early(call, launch, unmatched);
            Ok(())
        } else if call.team().size() == 1 {
            self.launch_alone(call, launch)
        } else {
            self.launch_late(call, launch)
        }
    }

    /// Copies each second buffer into the first, after the call's work so far.
    pub(crate) fn copy(&self, call: &mut Call<'_>, pairs: Vec<(DeviceBuffer, DeviceBuffer)>) -> Result<()> {
        let launch = self.prepare(call, |program| {
            pairs.into_iter().for_each(|(to, from)| program.copy(to, from));
            Ok(())
        })?;
        self.launch_alone(call, launch)
    }

    /// Sends each buffer to its ranks, and fills each from its rank.
    pub(crate) fn pass(
        &self,
        call: &mut Call<'_>,
        sends: &[(DeviceBuffer, &[usize])],
        receives: &[(DeviceBuffer, usize)],
    ) -> Result<()> {
        call.wire.sent += sends.iter().map(|(buffer, ranks)| buffer.len * ranks.len()).sum::<usize>();
        self.run(call, |program| program.pass(sends, receives))
    }
}

fn on_device(buffers: &[Buffer<'_>]) -> Result<Vec<DeviceBuffer>> {
    buffers.iter().map(Buffer::device).collect()
}

impl Backend for Gpu {
    fn all_reduce(
        &self,
        call: &mut Call<'_>,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        call.wire.sent += output.len();
        let output = output.as_buffer().device()?;
        let terms = terms.map_or_else(|| Ok(vec![output.clone()]), on_device)?;
        let rounds = call.plan.gradients;
        self.run(call, |program| program.all_reduce(&terms, &output, reduction, rounds))
    }

    fn reduce_scatter(
        &self,
        call: &mut Call<'_>,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        call.wire.sent += chunks.iter().map(Buffer::len).sum::<usize>();
        self.run(call, |program| program.reduce_scatter(&on_device(chunks)?, &output.as_buffer().device()?, reduction))
    }

    fn exchange(&self, call: &mut Call<'_>, exchange: Exchange<'_>) -> Result<()> {
        call.wire.sent += exchange.inputs.iter().map(Buffer::len).sum::<usize>();
        let buffer = |place| match place {
            Place::Input(index) => exchange.inputs[index].device(),
            Place::Output(index) => exchange.outputs[index].as_buffer().device(),
        };
        self.run(call, |program| program.exchange(buffer, &exchange.sends, &exchange.receives, exchange.same_to_all))
    }
}
