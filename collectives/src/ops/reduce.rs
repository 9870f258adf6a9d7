//! All-reduce.
//!
//! The data of a sum that the step's plan covers starts to move before the headers have been exchanged. On the host,
//! the first pieces follow the header, and a receiver reads them only if the call runs. On a GPU the work is launched
//! early, and the headers then show whether that was right.

use std::ops::Range;

use reknit_protocol::{DType, Descriptor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call_state::{CallState, Planned};
use crate::cpu::send_first_terms;
use crate::fold::fold;
use crate::settle::Settled;
use crate::{Buffer, BufferMut, Op, Order, Reduction, Result, Tensor, TensorMut};

/// What a member's header says of its tensor: nothing for a plain one, and otherwise its tag and the parts to reduce.
pub(super) type Layout = Option<(String, Vec<Descriptor>)>;

pub(super) fn all_reduce_signature(described: &str, op: Op) -> String {
    format!("all_reduce({described}, {op})")
}

pub(crate) fn all_reduce(call: &mut CallState<'_>, x: &Tensor<'_>, op: Op) -> Result<Tensor<'static>> {
    call.host_mut().check_own_room("all_reduce", x.byte_len())?;
    let x = x.contiguous()?;
    let settled = settle_all_reduce(call, &x, op, Ok(()))?;
    let reduce = |call: &mut CallState<'_>, out: BufferMut<'_>| {
        reduce_all(call, &settled, Some(&[x.data()]), out, plain(x.dtype(), op))
    };
    Ok(call.write_or_new(None, &x, reduce)?.expect("there is no output"))
}

pub(crate) fn all_reduce_into(
    call: &mut CallState<'_>,
    x: Option<&Tensor<'_>>,
    op: Op,
    out: &mut TensorMut<'_>,
) -> Result<()> {
    let outcome = write_all_reduce(call, x, op, out);
    match outcome {
        Ok(()) => out.set_finished(),
        Err(_) => out.set_partly_finished(call.take_finished()),
    }
    outcome
}

fn write_all_reduce(call: &mut CallState<'_>, x: Option<&Tensor<'_>>, op: Op, out: &mut TensorMut<'_>) -> Result<()> {
    call.host_mut().check_own_room("all_reduce", x.map_or(0, Tensor::byte_len))?;
    let x = x.map(Tensor::contiguous).transpose()?;
    if x.is_none() {
        launch_all_reduce_early(call, op, out);
    }
    let settled = match &x {
        Some(x) => settle_all_reduce(call, x, op, out.check_fits(x))?,
        None => settle_all_reduce(call, &out.as_tensor(), op, Ok(()))?,
    };
    let (terms, reduction) = (x.as_ref().map(|x| [x.data()]), plain(out.descriptor().dtype, op));
    out.write(x.is_none(), |out| reduce_all(call, &settled, terms.as_ref().map(|terms| &terms[..]), out, reduction))
}

fn settle_all_reduce(
    call: &mut CallState<'_>,
    x: &Tensor<'_>,
    op: Op,
    usable: Result<(), String>,
) -> Result<Settled<Layout>> {
    let inline = call.goes_inline(x, x.byte_len()).then(|| x.contiguous()).transpose()?;
    let payload = inline.as_ref().map_or(&[][..], Tensor::packed);
    let signature = all_reduce_signature(&x.describe(), op);
    let detail = usable.and(op.check(x.dtype())).map(|()| None);
    let settled = match x.as_bytes().filter(|_| call.plan().gradients && inline.is_none()) {
        Some(bytes) => settle_before_sum(call, &signature, detail, &[bytes], None)?,
        None => call.host_mut().settle(&signature, detail, &[payload])?,
    };
    if settled.details.iter().all(Layout::is_none) {
        return Ok(settled);
    }
    agree_to_convert(call, &signature, &settled.details, true)?;
    call.host_mut().settle(&signature, Ok(None), &[payload])
}

pub(crate) fn sum_in_order(
    call: &mut CallState<'_>,
    terms: &[Tensor<'_>],
    held: &[Range<u64>],
    out: &mut TensorMut<'_>,
) -> Result<()> {
    let (usable, dtype) = (check_terms(terms, held, out), out.descriptor().dtype);
    let signature = format!("sum_in_order({})", out.as_tensor().describe());
    let terms = terms.iter().filter(|_| usable.is_ok()).map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
    launch_sum_early(call, &terms, held, out);
    let planned = planned_order(call, held);
    let first: Vec<_> = terms.iter().filter(|_| planned.is_some()).filter_map(Tensor::as_bytes).collect();
    let settled = settle_before_sum(call, &signature, usable.map(|()| held.to_vec()), &first, planned.as_ref())?;
    let runs = &settled.details;
    let Some(order) = &Order::checked(runs) else {
        return Err(call.host().mismatch(|rank| format!("called {signature} with the leaves {:?}", runs[rank])));
    };
    // A member whose runs are the planned ones may have begun in the planned order.
    let plan = if call.plan().gradients { &call.plan().runs[..] } else { &[] };
    if plan.len() == runs.len() && !plan.iter().zip(runs).all(|(planned, held)| are_same_terms(planned, held)) {
        return Err(call.host().mismatch(|rank| {
            format!("called {signature} with the leaves {:?}, and its share is {:?}", runs[rank], plan[rank])
        }));
    }
    let terms: Vec<_> = terms.iter().map(Tensor::data).collect();
    let reduction = Reduction { dtype, op: Op::Sum, order: Some(order) };
    out.write(false, |out| reduce_all(call, &settled, Some(&terms), out, reduction))
}

fn reduce_all<D>(
    call: &mut CallState<'_>,
    settled: &Settled<D>,
    terms: Option<&[Buffer<'_>]>,
    out: BufferMut<'_>,
    reduction: Reduction<'_>,
) -> Result<()> {
    if reduction.order.is_none() && !out.is_on_gpu() && call.host().fits_inline(out.len()) {
        return fold_payloads(call, settled, out.len(), 0..out.len(), out.host()?, reduction);
    }
    if call.verify_early_launch()? {
        return Ok(());
    }
    call.all_reduce(terms, out, reduction)
}

pub(super) fn launch_all_reduce_early(call: &mut CallState<'_>, op: Op, out: &TensorMut<'_>) {
    let dtype = out.descriptor().dtype;
    if let Some(buffer) = out.as_tensor().device_buffer().filter(|_| call.plan().gradients && op.check(dtype).is_ok()) {
        call.launch_early(|call| call.all_reduce(None, BufferMut::Device(buffer), plain(dtype, op)));
    }
}

fn are_same_terms(these: &[Range<u64>], those: &[Range<u64>]) -> bool {
    Order::blocks_of(these).eq(Order::blocks_of(those))
}

/// The order that the plan gives, if it has this member hold the runs `held`.
fn planned_order(call: &CallState<'_>, held: &[Range<u64>]) -> Option<Order> {
    let Planned { gradients, runs, .. } = call.plan();
    let fits = *gradients && runs.len() == call.team().size() && are_same_terms(&runs[call.team().rank()], held);
    fits.then(|| Order::checked(runs))?
}

pub(super) fn launch_sum_early(
    call: &mut CallState<'_>,
    terms: &[Tensor<'_>],
    held: &[Range<u64>],
    out: &TensorMut<'_>,
) {
    let buffer = out.as_tensor().device_buffer().filter(|_| check_terms(terms, held, out).is_ok());
    let Some(buffer) = buffer else { return };
    let Some(order) = planned_order(call, held) else { return };
    let reduction = Reduction { dtype: out.descriptor().dtype, op: Op::Sum, order: Some(&order) };
    let terms: Vec<_> = terms.iter().map(Tensor::data).collect();
    call.launch_early(|call| call.all_reduce(Some(&terms), BufferMut::Device(buffer), reduction));
}

/// [`settle`](crate::settle::HostCall::settle), after whose header the first pieces of `terms` leave, if there are any.
pub(super) fn settle_before_sum<D: Serialize + DeserializeOwned>(
    call: &mut CallState<'_>,
    signature: &str,
    detail: Result<D, String>,
    terms: &[&[u8]],
    order: Option<&Order>,
) -> Result<Settled<D>> {
    if !terms.is_empty() {
        call.host_mut().note_data_leaving();
    }
    call.host_mut().settle_with(signature, detail, &[], |wire| send_first_terms(wire, terms, order))
}

/// Members have different `layouts`. Fails unless each of them can give a plain tensor.
pub(super) fn agree_to_convert(
    call: &mut CallState<'_>,
    signature: &str,
    layouts: &[Layout],
    convertible: bool,
) -> Result<()> {
    let convertible = call.host_mut().share(signature, Ok(convertible))?;
    if convertible.iter().all(|&convertible| convertible) {
        return Ok(());
    }
    Err(call.host().mismatch(|rank| {
        let Some((layout, parts)) = &layouts[rank] else { return format!("called {signature} on a plain tensor") };
        let parts: String = parts.iter().map(|part| format!(" {part}")).collect();
        let fault = if convertible[rank] { "" } else { ", which cannot be converted" };
        format!("called {signature} in the layout {layout:?}{parts}{fault}")
    }))
}

/// Reduces `part` of every member's payload, which has `len` bytes, into `out`.
pub(super) fn fold_payloads<D>(
    call: &CallState<'_>,
    settled: &Settled<D>,
    len: usize,
    part: Range<usize>,
    out: &mut [u8],
    reduction: Reduction<'_>,
) -> Result<()> {
    let terms = (0..call.team().size()).map(|rank| Ok(&call.host().payload(settled, rank, len)?[part.clone()]));
    fold(out, false, &terms.collect::<Result<Vec<_>>>()?, reduction);
    Ok(())
}

/// Fails unless `terms` can be the sums of the blocks of the runs `held`, for a sum into `out`.
fn check_terms(terms: &[Tensor<'_>], held: &[Range<u64>], out: &TensorMut<'_>) -> Result<(), String> {
    match out.descriptor().dtype {
        _ if Order::blocks_of(held).count() != terms.len() => Err("its runs have another number of blocks".into()),
        _ if terms.len() > Order::MOST_TERMS => Err(format!("it has more than {} terms", Order::MOST_TERMS)),
        DType::F32 | DType::F64 => terms.iter().try_for_each(|term| out.check_fits(term)),
        dtype => Err(format!("{dtype} cannot be summed in a fixed order")),
    }
}

pub(super) fn plain(dtype: DType, op: Op) -> Reduction<'static> {
    Reduction { dtype, op, order: None }
}
