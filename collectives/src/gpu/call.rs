//! One call's work on a GPU.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Gpu;
use super::program::Program;
use super::queue::{Doom, Launch, State, Ticket};
use super::scheduler::EarlyLaunch;
use crate::backend::Backend;
use crate::settle::HostCall;
use crate::{Buffer, BufferMut, DeviceBuffer, Error, Event, Exchange, Place, Reduction, Result, Stream};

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

/// Work that one call has launched, and that another is to wait for.
pub struct Launched(Vec<Arc<Ticket>>);

/// What a call has put on a GPU. Until it is given one, whatever needs a GPU fails.
#[derive(Default)]
pub(crate) struct GpuCall<'a> {
    on: Option<OnGpu<'a>>,
    /// Whether NCCL may round sums of half precision at every hop.
    may_round: bool,
    tickets: Vec<Arc<Ticket>>,
    /// Set while the next launch is to be an early one. It says when to give up on that if no other member matches it.
    launching_early: Option<Doom>,
    /// This member's early launch, until it is verified.
    early: Option<EarlyLaunch>,
    /// Why the call has broken off its own work.
    cause: Option<Error>,
}

impl<'a> GpuCall<'a> {
    pub fn use_gpu(&mut self, host: &mut HostCall<'_>, on: OnGpu<'a>) {
        self.on = Some(on);
        host.announce_gpu();
    }

    pub fn allow_rounding(&mut self, may_round: bool) {
        self.may_round = may_round;
    }

    fn on(&self) -> Result<&OnGpu<'a>> {
        self.on.as_ref().ok_or_else(|| Error::Invalid("a tensor is on a GPU that this worker was not given".into()))
    }

    pub fn gpu(&self) -> Result<&'a Gpu> {
        Ok(self.on()?.gpu)
    }

    /// Memory that the collectives' stream writes first.
    pub fn allocate_result(&self, len: usize) -> Result<DeviceBuffer> {
        self.on().and_then(|on| on.gpu.allocate_result(len, on.stream))
    }

    /// Memory that belongs to the caller's stream.
    pub fn allocate_to_keep(&self, len: usize) -> Result<DeviceBuffer> {
        self.on().and_then(|on| on.gpu.allocate(len, on.stream))
    }

    pub fn has_launched(&self) -> bool {
        !self.tickets.is_empty()
    }

    pub fn launched(&self) -> Launched {
        Launched(self.tickets.clone())
    }

    pub fn adopt(&mut self, Launched(tickets): Launched) {
        self.tickets.extend(tickets);
    }

    /// The end of the work so far.
    pub fn done(&self) -> Option<Arc<Event>> {
        self.tickets.last()?.done()
    }

    /// Waits for the work, and fails if that was broken off. It passes on `outcome`.
    pub fn complete<T>(&mut self, host: &mut HostCall<'_>, outcome: Result<T>) -> Result<T> {
        let Some(gpu) = self.on.as_ref().map(|on| on.gpu).filter(|_| self.has_launched()) else { return outcome };
        let waited = gpu.queue().wait_for_tickets(&self.tickets.clone(), |stuck| self.check_peers(host, stuck));
        // A kernel that is broken off passes garbage on, so a result is good only if every member's kernel has ended
        // well.
        let outcome = outcome.and_then(|value| waited.and_then(|()| host.barrier()).map(|()| value));
        outcome.map_err(|error| self.explain(error))
    }

    /// The cause in place of `error`, if that only says that the call has broken off its own work.
    pub fn explain(&mut self, error: Error) -> Error {
        self.cause.take_if(|_| error == Error::Interrupted).unwrap_or(error)
    }

    /// While the call waits for the GPU: breaks off its work if its watch says so, or if a member's link has closed.
    fn check_peers(&mut self, host: &mut HostCall<'_>, stuck: Duration) {
        let (rank, size, wire) = (host.team().rank(), host.team().size(), host.wire_mut());
        let links = (0..size).filter(|&peer| peer != rank).try_for_each(|peer| wire.has_frame(peer).map(drop));
        if let (Err(cause), Some(on)) = (links.and(wire.check(stuck)), &self.on) {
            self.cause.get_or_insert(cause);
            let mut state = on.gpu.queue().lock();
            self.tickets.iter().for_each(|ticket| state.break_off(ticket));
        }
    }

    /// Makes `early` this call's early launch, which its header then announces, and returns the one that it had.
    pub fn replace_early_launch(&mut self, host: &mut HostCall<'_>, early: Option<EarlyLaunch>) -> Option<EarlyLaunch> {
        host.announce_claim(early.as_ref().map_or(0, EarlyLaunch::claim));
        std::mem::replace(&mut self.early, early)
    }

    pub fn could_launch_early(&self, host: &HostCall<'_>) -> bool {
        let is_free = |on: &OnGpu<'_>| on.gpu.scheduler().could_launch_early(host);
        !host.has_exchanged_headers() && self.early.is_none() && self.on.as_ref().is_some_and(is_free)
    }

    /// Makes launches early until [`end_launching_early`](Self::end_launching_early).
    pub fn begin_launching_early(&mut self, unmatched: Doom) {
        self.launching_early = Some(unmatched);
    }

    /// Returns whether there has been an early launch.
    pub fn end_launching_early(&mut self) -> bool {
        self.launching_early = None;
        self.early.is_some()
    }

    /// Whether this member has launched the work of the call, which has settled. It fails if the others' does not fit.
    pub fn verify_early_launch(&mut self, host: &mut HostCall<'_>) -> Result<bool> {
        let Some(early) = self.replace_early_launch(host, None) else { return Ok(false) };
        host.note_data_left_first();
        let ticket = self.gpu()?.scheduler().verify(host, early)?;
        self.wait_for_launcher(host, ticket).map(|()| true)
    }

    /// Copies each second buffer into the first, after the call's work so far.
    pub fn copy(&mut self, host: &mut HostCall<'_>, pairs: Vec<(DeviceBuffer, DeviceBuffer)>) -> Result<()> {
        let launch = self.prepare(host, |program| {
            pairs.into_iter().for_each(|(to, from)| program.copy(to, from));
            Ok(())
        })?;
        let ticket = self.gpu()?.scheduler().launch_alone(launch)?;
        self.wait_for_launcher(host, ticket)
    }

    /// Sends each buffer to its ranks, and fills each from its rank.
    pub fn pass(
        &mut self,
        host: &mut HostCall<'_>,
        sends: &[(DeviceBuffer, &[usize])],
        receives: &[(DeviceBuffer, usize)],
    ) -> Result<()> {
        self.on()?;
        host.wire_mut().count_sent(sends.iter().map(|(buffer, ranks)| buffer.byte_len() * ranks.len()).sum());
        self.run(host, |program| program.pass(sends, receives))
    }

    fn prepare(&self, host: &HostCall<'_>, build: impl FnOnce(&mut Program) -> Result<()>) -> Result<Launch> {
        let OnGpu { gpu, stream, ready, doom } = self.on()?.clone();
        gpu.queue().lock().outcome(false)?;
        let mut program = gpu.new_program(host.team());
        build(&mut program)?;
        let (lane, ready) = (host.wire().tag().call.lane, ready.map_or_else(|| gpu.mark(stream), Ok)?);
        Ok(Launch { lane, ready, instructions: program.into_instructions(), doom, init: None })
    }

    fn run(&mut self, host: &mut HostCall<'_>, build: impl FnOnce(&mut Program) -> Result<()>) -> Result<()> {
        let (launch, scheduler) = (self.prepare(host, build)?, self.gpu()?.scheduler());
        if let Some(unmatched) = self.launching_early.clone() {
            let early = scheduler.launch_early(host, launch, unmatched);
            self.replace_early_launch(host, early);
            return Ok(());
        }
        let ticket = match host.team().size() {
            1 => scheduler.launch_alone(launch)?,
            _ => scheduler.launch_late(host, launch, !self.has_launched())?,
        };
        self.wait_for_launcher(host, ticket)
    }

    /// Returns once the work is on the stream, or has been given up.
    fn wait_for_launcher(&mut self, host: &mut HostCall<'_>, ticket: Arc<Ticket>) -> Result<()> {
        self.tickets.push(ticket.clone());
        let launched = |state: &mut State| ticket.is_launched().then(|| state.outcome(ticket.is_broken()));
        self.gpu()?.queue().wait_for(launched, |stuck| {
            self.check_peers(host, stuck);
            Ok(())
        })
    }
}

fn on_device(buffers: &[Buffer<'_>]) -> Result<Vec<DeviceBuffer>> {
    buffers.iter().map(Buffer::device).collect()
}

impl Backend for GpuCall<'_> {
    fn all_reduce(
        &mut self,
        host: &mut HostCall<'_>,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        host.wire_mut().count_sent(output.len());
        let output = output.as_buffer().device()?;
        let terms = terms.map_or_else(|| Ok(vec![output.clone()]), on_device)?;
        let may_round = self.may_round;
        self.run(host, |program| program.all_reduce(&terms, &output, reduction, may_round))
    }

    fn reduce_scatter(
        &mut self,
        host: &mut HostCall<'_>,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        host.wire_mut().count_sent(chunks.iter().map(Buffer::len).sum());
        self.run(host, |program| program.reduce_scatter(&on_device(chunks)?, &output.as_buffer().device()?, reduction))
    }

    fn exchange(&mut self, host: &mut HostCall<'_>, exchange: Exchange<'_>) -> Result<()> {
        host.wire_mut().count_sent(exchange.inputs.iter().map(Buffer::len).sum());
        let buffer = |place| match place {
            Place::Input(index) => exchange.inputs[index].device(),
            Place::Output(index) => exchange.outputs[index].as_buffer().device(),
        };
        self.run(host, |program| program.exchange(buffer, &exchange.sends, &exchange.receives, exchange.same_to_all))
    }
}
