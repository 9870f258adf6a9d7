//! Calls that a step's plan covers. Their data starts to move before the headers have been exchanged.
//!
//! On the host, the first pieces follow the header, and a receiver reads them only if the call runs. On a GPU the work is
//! launched early, and the headers then show whether that was right.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::reduce::{check_terms, plain};
use crate::cpu::{fold, send_first_terms};
use crate::gpu::Claims;
use crate::settle::Settled;
use crate::{
    Buffer, BufferMut, Call, DType, Doom, EarlyLaunch, Error, Nested, Op, Operation, Order, Reduction, Result, Tensor,
    TensorMut,
};

/// What a step's plan says of a call.
#[derive(Clone, Default)]
pub struct Planned {
    /// Whether its sums are gradient buckets. NCCL may round those of half precision at every hop.
    pub gradients: bool,
    /// Each rank's micro-batches.
    pub runs: Arc<[Range<u64>]>,
    /// If it may launch early: when to give up on a launch that the other members have not matched.
    pub early: Option<Doom>,
}

/// A sum of gradients whose members have met, and have yet to finish it.
pub struct BegunSum<T> {
    settled: Settled<T>,
    order: Option<Order>,
}

impl<T> BegunSum<T> {
    /// Each member's note, in rank order.
    pub fn notes(&self) -> &[T] {
        &self.settled.details
    }
}

impl Call<'_> {
    /// `early` is what [`launch_ahead`](Self::launch_ahead) has launched for this call already.
    #[doc(hidden)]
    pub fn follow(&mut self, plan: Planned, early: Option<EarlyLaunch>) {
        (self.plan, self.device.early) = (plan, early);
    }

    #[doc(hidden)]
    pub fn forgo_early_launch(&mut self) {
        self.plan.early = None;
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
        let terms: Vec<_> = inputs.iter().map(|x| x.tensor().cloned()).collect::<Option<_>>()?;
        match operation {
            &Operation::AllReduce(op) if terms.is_empty() => self.launch_all_reduce_early(op, out),
            Operation::SumInOrder(run) => self.launch_sum_early(&terms, run, out),
            _ => {}
        }
        self.device.early.take()
    }

    /// Runs `launch` so that its one launch is early. `None` if that cannot be: the call then goes the ordinary way, and
    /// meets any error again there.
    pub(super) fn launch_early<T>(&mut self, launch: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let gpu = self.on_gpu().ok()?.gpu;
        if self.rounds > 0 || self.device.early.is_some() || !gpu.could_launch_early(self) {
            return None;
        }
        self.device.launching_early = Some(self.plan.early.clone()?);
        let launched = launch(self);
        (self.device.launching_early, self.wire.met) = (None, None);
        launched.ok().filter(|_| self.device.early.is_some())
    }

    /// Whether this member has launched the work of the call, which has settled. It fails if the others' does not fit.
    pub(super) fn verify_early_launch(&mut self) -> Result<bool> {
        let Some(early) = self.device.early.take() else { return Ok(false) };
        self.rounds_before_data.get_or_insert(0);
        self.on_gpu()?.gpu.verify(self, early).map(|()| true)
    }

    /// Whether any member has launched work for this call before it had settled.
    #[doc(hidden)]
    pub fn any_launched_early(&self) -> bool {
        self.device.claims != Claims::None
    }

    pub(super) fn launch_all_reduce_early(&mut self, op: Op, out: &TensorMut<'_>) {
        let dtype = out.descriptor().dtype;
        if let Some(buffer) = out.as_tensor().device_buffer().filter(|_| self.plan.gradients && op.check(dtype).is_ok())
        {
            self.launch_early(|call| {
                call.backend(true)?.all_reduce(call, None, BufferMut::Device(buffer), plain(dtype, op))
            });
        }
    }

    /// The order that the plan gives, if it has this member hold `run`.
    pub(super) fn planned_order(&self, run: &Range<u64>) -> Option<Order> {
        let Planned { gradients, runs, .. } = &self.plan;
        let fits = *gradients && runs.len() == self.team().size() && runs[self.team().rank()] == *run;
        (fits && runs.iter().any(|run| !run.is_empty())).then(|| Order::tree(runs))
    }

    pub(super) fn launch_sum_early(&mut self, terms: &[Tensor<'_>], run: &Range<u64>, out: &TensorMut<'_>) {
        let buffer = out.as_tensor().device_buffer().filter(|_| check_terms(terms, run, out).is_ok());
        let Some((buffer, order)) = buffer.zip(self.planned_order(run)) else { return };
        let reduction = Reduction { dtype: out.descriptor().dtype, op: Op::Sum, order: Some(&order) };
        let terms: Vec<_> = terms.iter().map(Tensor::data).collect();
        self.launch_early(|call| {
            call.backend(true)?.all_reduce(call, Some(&terms), BufferMut::Device(buffer), reduction)
        });
    }

    /// [`settle`](Self::settle), after whose header the first pieces of `terms` leave, if there are any.
    pub(super) fn settle_before_sum<D: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        detail: Result<D, String>,
        terms: &[&[u8]],
        order: Option<&Order>,
    ) -> Result<Settled<D>> {
        if !terms.is_empty() {
            self.note_data_leaving();
        }
        self.settle_with(signature, detail, &[], |wire| send_first_terms(wire, terms, order))
    }

    /// Shares a note from each member while their gradients start to move. This member has one term or none; or with
    /// `exact`, one for each [block](Order::blocks) of the run that the plan gives it.
    #[doc(hidden)]
    pub fn begin_sum<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        note: T,
        terms: &[Vec<f32>],
        exact: bool,
    ) -> Result<BegunSum<T>> {
        let terms: Vec<&[u8]> = terms.iter().map(|term| bytemuck::cast_slice(term)).collect();
        let order = exact.then(|| Order::tree(&self.plan.runs));
        if order.as_ref().is_some_and(|order| order.terms.len() != self.team().size()) {
            return Err(Error::Interrupted);
        }
        // One whose terms do not fit sends none. The notes tell all members so.
        let is_whole = order.as_ref().is_none_or(|order| order.terms[self.team().rank()] == terms.len());
        let settled = match terms[..] {
            [term] if !exact && self.fits_inline(term.len()) => self.settle(signature, Ok(note), &[term])?,
            _ => self.settle_before_sum(signature, Ok(note), if is_whole { &terms } else { &[] }, order.as_ref())?,
        };
        Ok(BegunSum { settled, order })
    }

    /// Finishes the sum into `out`, once the notes have shown that all terms are as long as that. Unless the sum is exact,
    /// `out` holds this member's term, or zeros, and there are no `terms`.
    #[doc(hidden)]
    pub fn finish_sum<T>(&mut self, begun: BegunSum<T>, terms: &[Vec<f32>], out: &mut [f32]) -> Result<()> {
        let (BegunSum { settled, order }, out) = (begun, bytemuck::cast_slice_mut(out));
        let reduction = Reduction { dtype: DType::F32, op: Op::Sum, order: order.as_ref() };
        if order.is_none() && self.fits_inline(out.len()) {
            let zeros = vec![0_f32; out.len() / 4];
            let term = |rank| match settled.payload_len(rank) {
                0 => Ok(bytemuck::cast_slice(&zeros)),
                _ => self.payload(&settled, rank, out.len()),
            };
            let terms = (0..self.team().size()).map(term).collect::<Result<Vec<_>>>()?;
            fold(out, false, &terms, reduction);
            return Ok(());
        }
        let terms: Vec<_> = terms.iter().map(|term| Buffer::Host(bytemuck::cast_slice(term))).collect();
        self.backend(false)?.all_reduce(self, order.is_some().then_some(&terms), BufferMut::Host(out), reduction)
    }
}
