//! The GPU backend, on NCCL.
//!
//! A call that has settled on the host makes one more small exchange there, in which its members agree on a launch order
//! and on a communicator. Then its work is put on the device's one stream for collectives, between two events, and the
//! call returns. Whether the work has succeeded is known only after [`Gpu::wait`].
#![allow(unsafe_code)]

mod api;
mod communicator;
mod cuda;
mod engine;
mod kernels;
mod order;
mod program;

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel, sync_channel};
use std::time::{Duration, Instant};

pub use api::binding_conditions;
use api::{Driver, Nccl};
use cuda::Context;
pub use cuda::{DeviceBuffer, Event};
use engine::{Board, Engine, Launch, Setup, Standing};
pub use kernels::Kernel;
use order::LaunchOrder;
use program::Program;
use reknit_protocol::{Descriptor, Member};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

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
    mailbox: Sender<Launch>,
    /// After the mailbox, whose end stops it.
    _engine: Joined,
}

/// The engine must have left NCCL before the process runs CUDA's exit handlers.
struct Joined(Option<std::thread::JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().filter(|engine| engine.thread().id() != std::thread::current().id()).map(|engine| engine.join());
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

#[derive(Serialize, Deserialize)]
struct Proposal {
    time: u64,
    standing: Option<Standing>,
    can_shrink: bool,
}

impl Gpu {
    /// How many GPUs this process sees, or why the driver cannot say.
    pub fn count() -> Result<usize, String> {
        cuda::devices().map(|devices| devices.len())
    }

    #[doc(hidden)]
    pub fn inventory() -> Inventory {
        let features = |nccl: &Nccl| {
            let optional = [("shrink", nccl.shrink.is_some()), ("revoke", nccl.revoke.is_some())];
            (
                api::nccl_version(nccl.version),
                optional.into_iter().filter(|(_, has)| *has).map(|(name, _)| name).collect(),
            )
        };
        Inventory {
            driver: Driver::get().map(|(_, version)| format!("CUDA {}.{}", version / 1000, version % 1000 / 10)),
            devices: cuda::devices().unwrap_or_default(),
            nccl: Nccl::get().map(features),
        }
    }

    pub fn open(index: u32) -> Result<Gpu> {
        let unusable = |problem: String| Error::Device(format!("cannot use cuda:{index}: {problem}"));
        let (context, nccl) = (Arc::new(Context::open(index).map_err(unusable)?), Nccl::get().map_err(unusable)?);
        let (board, (mailbox, launches)) = (Arc::<Board>::default(), channel());
        let (engine, shared) =
            (std::thread::Builder::new().name("reknit-gpu".into()), (context.clone(), board.clone()));
        let engine = engine.spawn(move || Engine::run(shared.0, nccl, shared.1, &launches));
        let _engine = Joined(Some(engine.map_err(|error| unusable(error.to_string()))?));
        let gpu = Gpu { context, nccl, board, order: LaunchOrder::default(), mailbox, _engine };
        gpu.set_abort_patience(Duration::from_secs(10));
        Ok(gpu)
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
        self.board.state.lock().launched
    }

    /// The end of the work that is on the device, if there have been more launches than `since`.
    #[doc(hidden)]
    pub fn latest(&self, since: u64) -> Option<Arc<Event>> {
        let board = self.board.state.lock();
        board.latest.clone().filter(|_| board.launched > since)
    }

    /// Blocks until the device has left all work launched so far, and fails if any after the first `since` launches was
    /// broken off. `meanwhile` is called now and then.
    #[doc(hidden)]
    pub fn wait(&self, since: u64, meanwhile: impl FnMut(Duration)) -> Result<()> {
        self.wait_until(since, self.launches(), meanwhile)
    }

    /// [`wait`](Self::wait), for the first `last` launches only.
    pub(crate) fn wait_until(&self, since: u64, last: u64, mut meanwhile: impl FnMut(Duration)) -> Result<()> {
        let (mut board, start) = (self.board.state.lock(), Instant::now());
        while board.finished < last {
            if self.board.changed.wait_for(&mut board, Duration::from_millis(10)).timed_out() {
                parking_lot::MutexGuard::unlocked(&mut board, || meanwhile(start.elapsed()));
            }
        }
        board.fatal.clone().or((board.broken > since && last > since).then_some(Error::Interrupted)).map_or(Ok(()), Err)
    }

    /// Memory for a result, which the collectives' stream writes first.
    pub(crate) fn result(&self, len: usize, stream: Stream) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.context, len, self.context.stream, stream)
    }

    fn run(&self, call: &mut Call<'_>, build: impl FnOnce(&mut Program) -> Result<()>) -> Result<()> {
        let (team, tag, on) = (call.team(), call.wire.tag, call.on_gpu()?.clone());
        self.board.state.lock().fatal.clone().map_or(Ok(()), Err)?;
        let mut program = Program::new(self.context.clone(), team.rank(), team.size());
        build(&mut program)?;
        let ready = on.ready.map_or_else(|| self.mark(on.stream), Ok)?;

        let (group, seats) = (tag.call.lane.0, team.members().iter().map(Member::seat).collect::<Vec<_>>());
        let name = postcard::to_stdvec(&(tag.call, tag.retry)).expect("a tag always serialises into a vector");
        let name = xxh3_64_with_seed(&name, team.digest());
        let (standing, before) = self.board.state.lock().standings.get(&group).cloned().unzip();
        let has_shrunk =
            |before: Vec<_>| before.len() > seats.len() && before.iter().filter(|seat| seats.contains(seat)).eq(&seats);
        let mut place = self.order.propose(name);
        let own = Proposal {
            time: place.time(),
            standing,
            can_shrink: self.nccl.shrink.is_some() && before.is_some_and(has_shrunk),
        };
        let all = call.share("a launch on the GPU", Ok(own))?;
        let time = all.iter().map(|proposal| proposal.time).max().unwrap_or(0);
        let id = name ^ time;

        let all_have = |test: &dyn Fn(&Proposal, &Standing) -> bool| {
            all.iter().all(|one| one.standing.as_ref().is_some_and(|standing| test(one, standing)))
        };
        let setup = match &all[0].standing {
            _ if team.size() == 1 => Setup::Alone,
            Some(first)
                if first.team == team.digest() && first.launches.is_some() && all_have(&|_, other| other == first) =>
            {
                Setup::Reuse(first.id)
            }
            Some(first) if all_have(&|one, other| one.can_shrink && other.id == first.id) => {
                Setup::Shrink { parent: first.id, id }
            }
            _ => {
                let unique = (team.rank() == 0).then(|| self.context.with(|_| communicator::unique_id(self.nccl)));
                let unique = unique.transpose().map_err(Error::Device)?.unwrap_or_default();
                Setup::Init { unique: call.share("an NCCL id", Ok(unique))?.swap_remove(0), id }
            }
        };

        place.wait_at(time, || call.wire.check(Duration::ZERO))?;
        let (reply, answer) = sync_channel(1);
        let (rank, instructions) = (team.rank(), program.instructions);
        call.has_launched = true;
        let _ = self.mailbox.send(Launch {
            group,
            team: team.digest(),
            seats,
            rank,
            setup,
            ready,
            instructions,
            doom: on.doom,
            reply,
        });
        drop(place);
        let start = Instant::now();
        loop {
            match answer.recv_timeout(Duration::from_millis(10)) {
                Ok((launches, outcome)) => {
                    call.last_launch = launches;
                    return outcome;
                }
                // The engine gives up by itself. This lets the caller's watch see signals and dead links meanwhile.
                Err(std::sync::mpsc::RecvTimeoutError::Timeout) => call.look_around(start.elapsed()),
                Err(_) => return Err(Error::Device("the GPU's thread has ended".into())),
            }
        }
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
        self.run(call, |program| program.all_reduce(&terms, &output, reduction))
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
