//! A sum of gradients on the host in two halves, between which the caller reads a note from each member.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::reduce::settle_before_sum;
use crate::call_state::CallState;
use crate::fold::fold;
use crate::settle::Settled;
use crate::{Buffer, BufferMut, DType, Error, Op, Order, Reduction, Result};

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

pub(crate) fn begin_sum<T: Serialize + DeserializeOwned>(
    call: &mut CallState<'_>,
    signature: &str,
    note: T,
    terms: &[Vec<f32>],
    exact: bool,
) -> Result<BegunSum<T>> {
    let terms: Vec<&[u8]> = terms.iter().map(|term| bytemuck::cast_slice(term)).collect();
    let order = exact.then(|| Order::of_runs(&call.plan().runs));
    if order.as_ref().is_some_and(|order| order.terms().len() != call.team().size()) {
        return Err(Error::Interrupted);
    }
    if order.as_ref().is_some_and(|order| order.terms().iter().any(|&count| count > Order::MOST_TERMS)) {
        return Err(call.host_mut().refuse(signature, &format!("a member has more than {} terms", Order::MOST_TERMS)));
    }
    // A member whose terms do not fit sends none. The others see that in its note.
    let is_whole = order.as_ref().is_none_or(|order| order.terms()[call.team().rank()] == terms.len());
    let settled = match terms[..] {
        [term] if !exact && call.host().fits_inline(term.len()) => {
            call.host_mut().settle(signature, Ok(note), &[term])?
        }
        _ => settle_before_sum(call, signature, Ok(note), if is_whole { &terms } else { &[] }, order.as_ref())?,
    };
    Ok(BegunSum { settled, order })
}

pub(crate) fn finish_sum<T>(
    call: &mut CallState<'_>,
    begun: BegunSum<T>,
    terms: &[Vec<f32>],
    out: &mut [f32],
) -> Result<()> {
    let (BegunSum { settled, order }, out) = (begun, bytemuck::cast_slice_mut(out));
    let reduction = Reduction { dtype: DType::F32, op: Op::Sum, order: order.as_ref() };
    if order.is_none() && call.host().fits_inline(out.len()) {
        let zeros = vec![0_f32; out.len() / 4];
        let term = |rank| match settled.payload_len(rank) {
            0 => Ok(bytemuck::cast_slice(&zeros)),
            _ => call.host().payload(&settled, rank, out.len()),
        };
        let terms = (0..call.team().size()).map(term).collect::<Result<Vec<_>>>()?;
        fold(out, false, &terms, reduction);
        return Ok(());
    }
    let terms: Vec<_> = terms.iter().map(|term| Buffer::Host(bytemuck::cast_slice(term))).collect();
    call.all_reduce((order.is_some() || !terms.is_empty()).then_some(&terms), BufferMut::Host(out), reduction)
}
