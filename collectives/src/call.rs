//! The interface of one collective.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call_state::CallState;
use crate::cpu::Wire;
use crate::settle::HostCall;
use crate::{
    BegunSum, Block, Descriptor, DeviceBuffer, EarlyLaunch, Encoded, Error, Event, Exchange, Gathering, Launched, Mesh,
    Nested, OnGpu, Op, Operation, Planned, Result, Route, Tag, Team, Tensor, TensorMut, Watch, ops,
};

/// One member's side of a call. Operations on it run in order, and every member must make the same ones.
pub struct Call<'a>(CallState<'a>);

/// Setting a call up, and asking how it went.
impl<'a> Call<'a> {
    /// A call that can take only tensors on the host.
    pub fn new(mesh: &'a Mesh, team: &'a Team, tag: Tag, watch: &'a dyn Watch) -> Call<'a> {
        Call(CallState::new(HostCall::new(Wire::new(mesh, team, tag, watch))))
    }

    /// Lets the call take tensors on a GPU too.
    pub fn use_gpu(&mut self, on: OnGpu<'a>) {
        self.0.with_gpu(|gpu, host| gpu.use_gpu(host, on));
    }

    /// Says whether this member can take nothing but plain tensors. If so, a structure is a mismatch on every member.
    pub fn take_only_plain(&mut self, only_plain: bool) {
        self.0.host_mut().announce_only_plain(only_plain);
    }

    /// `early` is what [`launch_ahead`](Self::launch_ahead) has launched for this call already.
    #[doc(hidden)]
    pub fn follow(&mut self, plan: Planned, early: Option<EarlyLaunch>) {
        self.0.follow(plan, early);
    }

    #[doc(hidden)]
    pub fn forgo_early_launch(&mut self) {
        self.0.forgo_early_launch();
    }

    pub fn team(&self) -> &'a Team {
        self.0.team()
    }

    /// Memory for a result of this call.
    pub fn allocate(&self, len: usize, on_gpu: bool) -> Result<Block> {
        self.0.allocate(len, on_gpu)
    }

    /// When the last member had come to the call, if all have.
    pub fn met(&self) -> Option<Instant> {
        self.0.host().wire().met()
    }

    /// The bytes that this member has sent, or has given NCCL.
    pub fn bytes_sent(&self) -> usize {
        self.0.host().wire().bytes_sent()
    }

    /// How many rounds on the host this member made before its first data left, or was launched.
    #[doc(hidden)]
    pub fn rounds_before_data(&self) -> u64 {
        self.0.host().rounds_before_data()
    }

    /// The error that lists what each member did, in `describe`'s words. Members that did the same are named together.
    pub fn mismatch(&self, describe: impl Fn(usize) -> String) -> Error {
        self.0.host().mismatch(describe)
    }

    /// Takes a number for each rank in the last mismatch. Those that did the same have the same.
    pub fn mismatched_kinds(&self) -> Vec<usize> {
        self.0.host().take_mismatched_kinds()
    }

    /// Whether any member had to send its shapes in the latest all-gather.
    pub fn exchanged_shapes(&self) -> bool {
        self.0.exchanged_shapes()
    }

    /// Whether the other member of a team of two has begun this call. It does not wait.
    pub fn peer_has_called(&mut self) -> Result<bool> {
        let peer = 1 - self.team().rank();
        self.0.host_mut().wire_mut().has_frame(peer)
    }
}

/// A call's work on a GPU.
impl Call<'_> {
    /// A tensor on the GPU that the caller will keep, so its memory belongs to the caller's stream.
    #[doc(hidden)]
    pub fn allocate_to_keep(&self, descriptor: &Descriptor) -> Result<Tensor<'static>> {
        let len = descriptor.checked_bytes().map_err(Error::Invalid)?;
        Tensor::on_gpu(self.0.gpu().allocate_to_keep(len)?, descriptor.clone())
    }

    /// Waits for what the call has put on a GPU, and fails if that was broken off. It passes on `outcome`.
    pub fn complete<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.0.with_gpu(|gpu, host| gpu.complete(host, outcome))
    }

    /// The cause in place of `error`, if that only says that the call has broken off its own work.
    #[doc(hidden)]
    pub fn explain(&mut self, error: Error) -> Error {
        self.0.with_gpu(|gpu, _| gpu.explain(error))
    }

    /// Whether the call has put work on a GPU.
    pub fn has_launched(&self) -> bool {
        self.0.gpu().has_launched()
    }

    /// Whether any member has launched work for this call before it had settled.
    #[doc(hidden)]
    pub fn any_launched_early(&self) -> bool {
        self.0.any_launched_early()
    }

    /// What the call has launched, for another call to [`adopt`](Self::adopt).
    #[doc(hidden)]
    pub fn launched(&self) -> Launched {
        self.0.gpu().launched()
    }

    /// Makes [`complete`](Self::complete) wait for another call's work.
    #[doc(hidden)]
    pub fn adopt(&mut self, launched: Launched) {
        self.0.with_gpu(|gpu, _| gpu.adopt(launched));
    }

    /// The end of the work that the call has put on a GPU.
    #[doc(hidden)]
    pub fn done(&self) -> Option<Arc<Event>> {
        self.0.gpu().done()
    }

    /// Sends each buffer on a GPU to its ranks, and fills each from its rank. Between two ranks, the buffers must have
    /// the same sizes and the same order on both ends.
    #[doc(hidden)]
    pub fn pass_buffers(
        &mut self,
        sends: &[(DeviceBuffer, &[usize])],
        receives: &[(DeviceBuffer, usize)],
    ) -> Result<()> {
        self.0.with_gpu(|gpu, host| gpu.pass(host, sends, receives))
    }
}

/// The operations.
impl Call<'_> {
    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.0.host_mut().barrier()
    }

    /// Gathers one small value from every member, in rank order. `signature` says what for, and must be equal on all
    /// of them. An error in place of the value fails the call everywhere.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        own: Result<T, String>,
    ) -> Result<Vec<T>> {
        self.0.host_mut().share(signature, own)
    }

    /// Moves raw bytes between the members, who must have agreed on the sizes earlier in this call.
    pub fn exchange(&mut self, exchange: Exchange<'_>, on_gpu: bool) -> Result<()> {
        self.0.exchange(exchange, on_gpu)
    }

    /// Takes this member's part in a call that its arguments rule out, so that every member learns why.
    pub fn refuse(&mut self, called: &str, problem: &str) -> Error {
        self.0.host_mut().refuse(called, problem)
    }

    /// The `x` of rank `source`. The others may pass nothing; a plain tensor that they do pass must have the same dtype
    /// and shape.
    pub fn broadcast(&mut self, x: Option<&Nested<Tensor<'_>>>, source: usize) -> Result<Nested<Tensor<'static>>> {
        ops::broadcast(&mut self.0, x, source)
    }

    /// Overwrites every member's `out` with the `x` of rank `source`, or with its `out` if it has no `x`.
    pub fn broadcast_into(&mut self, x: Option<&Tensor<'_>>, source: usize, out: &mut TensorMut<'_>) -> Result<()> {
        ops::broadcast_into(&mut self.0, x, source, out)
    }

    /// Every member's `x`, reduced. The result keeps the layout if all members have the same; otherwise each converts
    /// with `to_dense`, and the result is a plain tensor. Other members may call [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_encoded(
        &mut self,
        x: &Encoded<Tensor<'_>>,
        to_dense: &dyn Fn() -> Option<Tensor<'static>>,
        op: Op,
    ) -> Result<Nested<Tensor<'static>>> {
        ops::all_reduce_encoded(&mut self.0, x, to_dense, op)
    }

    /// Every member's `x` in rank order, or with `concat` one joined structure. With `outputs`, one for each rank, the
    /// tensors are written there and nothing is returned.
    pub fn all_gather(
        &mut self,
        x: &Nested<Tensor<'_>>,
        gathering: &Gathering,
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        ops::all_gather(&mut self.0, x, gathering, outputs)
    }

    /// Launches the work of a call that will be made later, on another thread, if the plan covers it. This call only
    /// stands in for that one, and sends nothing.
    #[doc(hidden)]
    pub fn launch_ahead(
        mut self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        out: &TensorMut<'_>,
    ) -> Option<EarlyLaunch> {
        ops::launch_ahead(&mut self.0, operation, inputs, out)
    }

    /// Runs `operation`, and returns its results unless it is given `outputs` for them.
    pub fn perform(
        &mut self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        ops::perform(&mut self.0, operation, inputs, outputs)
    }

    /// Shares a note from each member while their gradients start to move. This member has one term or none; or with
    /// `exact`, one for each [block](crate::Order::blocks) of the runs that the plan gives it.
    #[doc(hidden)]
    pub fn begin_sum<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        note: T,
        terms: &[Vec<f32>],
        exact: bool,
    ) -> Result<BegunSum<T>> {
        ops::begin_sum(&mut self.0, signature, note, terms, exact)
    }

    /// Finishes the sum into `out`, once the notes have shown that all terms are as long as that. Unless the sum is
    /// exact, `terms` is this member's one term, which is left alone; or it is empty, and `out` holds that term or zeros.
    #[doc(hidden)]
    pub fn finish_sum<T>(&mut self, begun: BegunSum<T>, terms: &[Vec<f32>], out: &mut [f32]) -> Result<()> {
        ops::finish_sum(&mut self.0, begun, terms, out)
    }

    /// Every member's `x`, reduced element by element.
    pub fn all_reduce(&mut self, x: &Tensor<'_>, op: Op) -> Result<Tensor<'static>> {
        ops::all_reduce(&mut self.0, x, op)
    }

    /// [`all_reduce`](Self::all_reduce) into `out`, which is also the input if there is no `x`.
    pub fn all_reduce_into(&mut self, x: Option<&Tensor<'_>>, op: Op, out: &mut TensorMut<'_>) -> Result<()> {
        ops::all_reduce_into(&mut self.0, x, op, out)
    }

    /// Sums numbered leaves in one fixed [`Order`](crate::Order) into `out` on every member, so that the bytes do not
    /// depend on who had which. This member holds the `run` of them, and its `terms` are the sums of that run's
    /// [blocks](crate::Order::blocks), each with the dtype (`f32` or `f64`) and the shape of `out`.
    pub fn sum_in_order(&mut self, terms: &[Tensor<'_>], run: Range<u64>, out: &mut TensorMut<'_>) -> Result<()> {
        ops::sum_in_order(&mut self.0, terms, &[run], out)
    }

    /// Sends `items` along `route`, and returns what arrives in rank order, or writes it to `outputs`. A rank that the
    /// route gives nothing to send, or nothing to receive, has that argument ignored.
    pub fn route(
        &mut self,
        route: Route,
        items: &[Nested<Tensor<'_>>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        ops::route(&mut self.0, route, items, outputs)
    }

    /// Every member's `chunks[r]`, reduced on rank `r`. It is returned, or else written to `out`.
    pub fn reduce_scatter(
        &mut self,
        chunks: &[Tensor<'_>],
        op: Op,
        out: Option<&mut TensorMut<'_>>,
    ) -> Result<Option<Tensor<'static>>> {
        ops::reduce_scatter(&mut self.0, chunks, op, out)
    }

    /// Every member's `x`, reduced on rank `root` alone. It is returned, or else written to `out`, which is also the
    /// input if there is no `x`.
    pub fn reduce(
        &mut self,
        x: Option<&Tensor<'_>>,
        op: Op,
        root: usize,
        out: Option<&mut TensorMut<'_>>,
    ) -> Result<Option<Tensor<'static>>> {
        ops::reduce(&mut self.0, x, op, root, out)
    }
}
