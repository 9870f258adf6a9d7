//! Any collective as a value, for callers that treat them all alike: retries, and language bindings.

use std::ops::Range;
use std::slice::from_ref;

use super::broadcast::{broadcast, broadcast_into};
use super::encoded::all_reduce_encoded;
use super::gather::all_gather;
use super::reduce::{all_reduce, all_reduce_into, launch_all_reduce_early, launch_sum_early, sum_in_order};
use super::route::route;
use super::scatter_reduce::{reduce, reduce_scatter};
use crate::call_state::CallState;
use crate::layouts::sparse_to_dense;
use crate::{EarlyLaunch, Gathering, Nested, Op, Result, Route, Tensor, TensorMut};

#[derive(Clone, Debug)]
pub enum Operation {
    Barrier,
    AllReduce(Op),
    Reduce(Op, usize),
    ReduceScatter(Op),
    Broadcast(usize),
    AllGather(Gathering),
    Route(Route),
    SumInOrder(Range<u64>),
    /// [`SumInOrder`](Self::SumInOrder) on a member that holds any number of runs.
    #[doc(hidden)]
    SumRunsInOrder(Vec<Range<u64>>),
}

impl Operation {
    pub fn verb(&self) -> &'static str {
        match self {
            Operation::Barrier => "barrier",
            Operation::AllReduce(_) => "all_reduce",
            Operation::SumInOrder(_) | Operation::SumRunsInOrder(_) => "sum_in_order",
            Operation::Reduce(..) => "reduce",
            Operation::ReduceScatter(_) => "reduce_scatter",
            Operation::Broadcast(_) => "broadcast",
            Operation::AllGather(_) => "all_gather",
            Operation::Route(Route::Gather(_)) => "gather",
            Operation::Route(Route::Scatter(_)) => "scatter",
            Operation::Route(Route::AllToAll) => "all_to_all",
            Operation::Route(Route::Send(_)) => "send",
        }
    }

    /// The rank that the operation cannot do without.
    pub fn root_mut(&mut self) -> Option<&mut usize> {
        match self {
            Operation::Reduce(_, root) | Operation::Broadcast(root) => Some(root),
            Operation::Route(Route::Gather(root) | Route::Scatter(root) | Route::Send(root)) => Some(root),
            _ => None,
        }
    }

    /// Whether it takes an input for each rank.
    pub fn has_input_per_rank(&self) -> bool {
        matches!(self, Operation::ReduceScatter(_) | Operation::Route(Route::Scatter(_) | Route::AllToAll))
    }

    /// Whether it takes an output for each rank.
    pub fn has_output_per_rank(&self) -> bool {
        matches!(self, Operation::AllGather(_) | Operation::Route(Route::Gather(_) | Route::AllToAll))
    }

    /// Whether its output stands for its input, when it is given no input.
    pub fn works_in_place(&self) -> bool {
        matches!(self, Operation::AllReduce(_) | Operation::Reduce(..) | Operation::Broadcast(_))
    }

    /// Whether `rank` gets a result.
    pub fn has_result_on(&self, rank: usize) -> bool {
        match *self {
            Operation::Barrier => false,
            Operation::Reduce(_, root) | Operation::Route(Route::Gather(root)) => rank == root,
            Operation::Route(Route::Send(from)) => rank != from,
            _ => true,
        }
    }
}

pub(crate) fn launch_ahead(
    call: &mut CallState<'_>,
    operation: &Operation,
    inputs: &[Nested<Tensor<'_>>],
    out: &TensorMut<'_>,
) -> Option<EarlyLaunch> {
    let terms: Vec<_> = inputs.iter().map(|x| x.tensor().cloned()).collect::<Option<_>>()?;
    match operation {
        &Operation::AllReduce(op) if terms.is_empty() => launch_all_reduce_early(call, op, out),
        Operation::SumInOrder(run) => launch_sum_early(call, &terms, from_ref(run), out),
        Operation::SumRunsInOrder(runs) => launch_sum_early(call, &terms, runs, out),
        _ => {}
    }
    call.with_gpu(|gpu, host| gpu.replace_early_launch(host, None))
}

pub(crate) fn perform(
    call: &mut CallState<'_>,
    operation: &Operation,
    inputs: &[Nested<Tensor<'_>>],
    outputs: Option<&mut [TensorMut<'_>]>,
) -> Result<Vec<Nested<Tensor<'static>>>> {
    let listed = |result: Option<Tensor<'static>>| result.map(Nested::Tensor).into_iter().collect();
    let out = match (operation, inputs, outputs) {
        (Operation::Barrier, ..) => return call.host_mut().barrier().map(|()| Vec::new()),
        (Operation::Route(way), _, outputs) => return route(call, *way, inputs, outputs),
        (Operation::AllGather(gathering), [x], outputs) => return all_gather(call, x, gathering, outputs),
        (&Operation::Broadcast(source), [] | [_], None) => {
            return Ok(vec![broadcast(call, inputs.first(), source)?]);
        }
        (&Operation::AllReduce(op), [Nested::Encoded(x)], None) => {
            return Ok(vec![all_reduce_encoded(call, x, &|| sparse_to_dense(x), op)?]);
        }
        (_, _, None) => None,
        (_, _, Some([out])) => Some(out),
        (_, _, Some(outputs)) => {
            return Err(call.host_mut().refuse(operation.verb(), &format!("it has {} outputs", outputs.len())));
        }
    };
    let tensors: Result<Vec<_>, _> = inputs.iter().map(|x| x.tensor().cloned().ok_or_else(|| x.kind())).collect();
    let tensors = match tensors {
        Ok(tensors) => tensors,
        Err(kind) => {
            return Err(call.host_mut().refuse(operation.verb(), &format!("it takes plain tensors, not {kind}")));
        }
    };
    match (operation, &tensors[..], out) {
        (&Operation::AllReduce(op), [x], None) => all_reduce(call, x, op).map(Some),
        (&Operation::AllReduce(op), [] | [_], Some(out)) => {
            all_reduce_into(call, tensors.first(), op, out).map(|()| None)
        }
        (&Operation::Reduce(op, root), [] | [_], out) => reduce(call, tensors.first(), op, root, out),
        (Operation::SumInOrder(run), terms, Some(out)) => sum_in_order(call, terms, from_ref(run), out).map(|()| None),
        (Operation::SumRunsInOrder(runs), terms, Some(out)) => sum_in_order(call, terms, runs, out).map(|()| None),
        (&Operation::ReduceScatter(op), chunks, out) => reduce_scatter(call, chunks, op, out),
        (&Operation::Broadcast(source), [] | [_], Some(out)) => {
            broadcast_into(call, tensors.first(), source, out).map(|()| None)
        }
        _ => Err(call.host_mut().refuse(operation.verb(), &format!("it has {} inputs", inputs.len()))),
    }
    .map(listed)
}
