//! All-reduce of tensors that have no plain buffer.

use super::gather::all_gather;
use super::reduce::{agree_to_convert, all_reduce, all_reduce_signature};
use crate::call_state::CallState;
use crate::layouts::{is_sparse, sum_sparse};
use crate::{Encoded, Gathering, Nested, Op, Result, Tensor};

pub(crate) fn all_reduce_encoded(
    call: &mut CallState<'_>,
    x: &Encoded<Tensor<'_>>,
    to_dense: &dyn Fn() -> Option<Tensor<'static>>,
    op: Op,
) -> Result<Nested<Tensor<'static>>> {
    let (signature, sparse) = (all_reduce_signature(&x.descriptor.to_string(), op), is_sparse(&x.layout));
    let usable = match op {
        Op::Prod | Op::Min | Op::Max | Op::Avg if sparse => Err("sparse tensors can only be summed".into()),
        _ if sparse && x.parts.iter().any(Tensor::is_on_gpu) => Err("sparse tensors are summed on the host".into()),
        _ => op.check(x.descriptor.dtype),
    };
    let parts = x.parts.iter().filter(|_| !sparse).map(|part| part.descriptor().clone()).collect();
    let layouts = call.host_mut().share(&signature, usable.map(|()| Some((x.layout.clone(), parts))))?;
    if layouts.iter().any(|layout| *layout != layouts[0]) {
        let dense = to_dense();
        agree_to_convert(call, &signature, &layouts, dense.is_some())?;
        return all_reduce(call, &dense.expect("every member can convert"), op).map(Nested::Tensor);
    }
    if !sparse {
        let parts = x.parts.iter().map(|part| all_reduce(call, part, op)).collect::<Result<_>>()?;
        return Ok(Nested::Encoded(Encoded { layout: x.layout.clone(), descriptor: x.descriptor.clone(), parts }));
    }
    let gathered = all_gather(call, &Nested::Encoded(x.clone()), &Gathering::default(), None)?;
    let term = |(rank, term)| match term {
        Nested::Encoded(term @ Encoded { .. }) if term.layout == x.layout && term.descriptor == x.descriptor => {
            Ok(term)
        }
        _ => Err(call.host().wire().garbled(rank)),
    };
    let terms = gathered.into_iter().enumerate().map(term).collect::<Result<Vec<_>>>()?;
    sum_sparse(&terms)?.map(Nested::Encoded).map_err(|(culprit, problem)| {
        call.host().mismatch(|rank| match rank == culprit {
            true => format!("called {signature} with unusable arguments ({problem})"),
            false => format!("called {signature}"),
        })
    })
}
