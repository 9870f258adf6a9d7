//! What the operations of a call work with: its headers, its two backends, and the step's plan.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::{Backend, Cpu};
use crate::gpu::GpuCall;
use crate::settle::{Claims, HostCall};
use crate::{
    Block, Buffer, BufferMut, Doom, EarlyLaunch, Exchange, Reduction, Result, Storage, Team, Tensor, TensorMut,
};

/// What a step's plan says of a call.
#[derive(Clone, Default)]
pub struct Planned {
    /// Whether its sums are gradient buckets. NCCL may round those of half precision at every hop.
    pub gradients: bool,
    /// Each rank's runs of micro-batches, in the order of its terms.
    pub runs: Arc<[Vec<Range<u64>>]>,
    /// If it may launch early: when to give up on a launch that the other members have not matched.
    pub early: Option<Doom>,
}

pub(crate) struct CallState<'a> {
    host: HostCall<'a>,
    cpu: Cpu,
    gpu: GpuCall<'a>,
    plan: Planned,
    exchanged_shapes: bool,
}

impl<'a> CallState<'a> {
    pub fn new(host: HostCall<'a>) -> CallState<'a> {
        CallState {
            host,
            cpu: Cpu::default(),
            gpu: GpuCall::default(),
            plan: Planned::default(),
            exchanged_shapes: false,
        }
    }

    pub fn team(&self) -> &'a Team {
        self.host.team()
    }

    pub fn host(&self) -> &HostCall<'a> {
        &self.host
    }

    pub fn host_mut(&mut self) -> &mut HostCall<'a> {
        &mut self.host
    }

    pub fn gpu(&self) -> &GpuCall<'a> {
        &self.gpu
    }

    /// Runs `action` on the GPU's part of the call, which needs the host's part to talk to the other members.
    pub fn with_gpu<T>(&mut self, action: impl FnOnce(&mut GpuCall<'a>, &mut HostCall<'a>) -> T) -> T {
        action(&mut self.gpu, &mut self.host)
    }

    pub fn plan(&self) -> &Planned {
        &self.plan
    }

    pub fn follow(&mut self, plan: Planned, early: Option<EarlyLaunch>) {
        self.gpu.allow_rounding(plan.gradients);
        self.gpu.replace_early_launch(&mut self.host, early);
        self.plan = plan;
    }

    pub fn forgo_early_launch(&mut self) {
        self.plan.early = None;
    }

    /// Runs `launch` so that its one launch is early. `None` if that cannot be: the call then goes the ordinary way,
    /// and meets any error again there.
    pub fn launch_early<T>(&mut self, launch: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        if !self.gpu.could_launch_early(&self.host) {
            return None;
        }
        self.gpu.begin_launching_early(self.plan.early.clone()?);
        let launched = launch(self);
        self.host.wire_mut().forget_met();
        let is_early = self.gpu.end_launching_early();
        launched.ok().filter(|_| is_early)
    }

    /// Whether this member has launched the work of the call, which has settled. It fails if the others' does not fit.
    pub fn verify_early_launch(&mut self) -> Result<bool> {
        self.gpu.verify_early_launch(&mut self.host)
    }

    pub fn any_launched_early(&self) -> bool {
        self.host.claims() != Claims::None
    }

    pub fn exchanged_shapes(&self) -> bool {
        self.exchanged_shapes
    }

    pub fn set_exchanged_shapes(&mut self, exchanged: bool) {
        self.exchanged_shapes = exchanged;
    }

    /// Whether `bytes` of tensors like `x` travel in a header.
    pub fn goes_inline(&self, x: &Tensor<'_>, bytes: usize) -> bool {
        !x.is_on_gpu() && self.host.fits_inline(bytes)
    }

    /// Memory for a result of this call.
    pub fn allocate(&self, len: usize, on_gpu: bool) -> Result<Block> {
        match on_gpu {
            true => self.gpu.allocate_result(len).map(Block::Device),
            false => Storage::zeroed(len).map(Block::Host),
        }
    }

    /// Lets `fill` write `out`, or without one a new tensor like `x`, which is returned.
    pub fn write_or_new(
        &mut self,
        out: Option<&mut TensorMut<'_>>,
        x: &Tensor<'_>,
        fill: impl FnOnce(&mut Self, BufferMut<'_>) -> Result<()>,
    ) -> Result<Option<Tensor<'static>>> {
        if let Some(out) = out {
            return out.write(false, |out| fill(self, out)).map(|()| None);
        }
        let mut block = self.allocate(x.byte_len(), x.is_on_gpu())?;
        fill(self, block.buffer())?;
        block.into_tensor(x.descriptor().clone()).map(Some)
    }

    fn backend(&mut self, on_gpu: bool) -> Result<(&mut dyn Backend, &mut HostCall<'a>)> {
        if !on_gpu {
            return Ok((&mut self.cpu, &mut self.host));
        }
        self.gpu.gpu()?;
        Ok((&mut self.gpu, &mut self.host))
    }

    /// [`Backend::all_reduce`] on the device of `output`.
    pub fn all_reduce(
        &mut self,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        let (backend, host) = self.backend(output.is_on_gpu())?;
        backend.all_reduce(host, terms, output, reduction)
    }

    /// [`Cpu::take_finished`].
    pub fn take_finished(&mut self) -> Vec<Range<usize>> {
        self.cpu.take_finished()
    }

    /// [`Backend::reduce_scatter`] on the device of `output`.
    pub fn reduce_scatter(
        &mut self,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        let (backend, host) = self.backend(output.is_on_gpu())?;
        backend.reduce_scatter(host, chunks, output, reduction)
    }

    pub fn exchange(&mut self, exchange: Exchange<'_>, on_gpu: bool) -> Result<()> {
        let (backend, host) = self.backend(on_gpu)?;
        backend.exchange(host, exchange)
    }
}
