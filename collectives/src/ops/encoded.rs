//! All-reduce of tensors that have no plain buffer.

use super::reduce::{Layout, all_reduce_signature};
use crate::layouts::{is_sparse, sum_sparse};
use crate::{Call, Encoded, Gathering, Nested, Op, Result, Tensor};

impl Call<'_> {
    /// Every member's `x`, reduced. The result keeps the layout if all members have the same; otherwise each converts
    /// with `to_dense`, and the result is a plain tensor. Other members may call [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_encoded(
        &mut self,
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
        let layouts = self.share(&signature, usable.map(|()| Some((x.layout.clone(), parts))))?;
        if layouts.iter().any(|layout| *layout != layouts[0]) {
            let dense = to_dense();
            self.agree_to_convert(&signature, &layouts, dense.is_some())?;
            return self.all_reduce(&dense.expect("every member can convert"), op).map(Nested::Tensor);
        }
        if !sparse {
            let parts = x.parts.iter().map(|part| self.all_reduce(part, op)).collect::<Result<_>>()?;
            return Ok(Nested::Encoded(Encoded { layout: x.layout.clone(), descriptor: x.descriptor.clone(), parts }));
        }
        let gathered = self.all_gather(&Nested::Encoded(x.clone()), &Gathering::default(), None)?;
        let term = |(rank, term)| match term {
            Nested::Encoded(term @ Encoded { .. }) if term.layout == x.layout && term.descriptor == x.descriptor => {
                Ok(term)
            }
            _ => Err(self.wire.garbled(rank)),
        };
        let terms = gathered.into_iter().enumerate().map(term).collect::<Result<Vec<_>>>()?;
        sum_sparse(&terms)?.map(Nested::Encoded).map_err(|(culprit, problem)| {
            self.mismatch(|rank| match rank == culprit {
                true => format!("called {signature} with unusable arguments ({problem})"),
                false => format!("called {signature}"),
            })
        })
    }

    /// Members have different `layouts`. Fails unless each of them can give a plain tensor.
    pub(super) fn agree_to_convert(&mut self, signature: &str, layouts: &[Layout], convertible: bool) -> Result<()> {
        let convertible = self.share(signature, Ok(convertible))?;
        if convertible.iter().all(|&convertible| convertible) {
            return Ok(());
        }
        Err(self.mismatch(|rank| {
            let Some((layout, parts)) = &layouts[rank] else { return format!("called {signature} on a plain tensor") };
            let parts: String = parts.iter().map(|part| format!(" {part}")).collect();
            let fault = if convertible[rank] { "" } else { ", which cannot be converted" };
            format!("called {signature} in the layout {layout:?}{parts}{fault}")
        }))
    }
}
