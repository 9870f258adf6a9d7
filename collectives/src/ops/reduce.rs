//! All-reduce.

use std::ops::Range;

use reknit_protocol::{DType, Descriptor};

use crate::settle::Settled;
use crate::{Buffer, BufferMut, Call, Op, Order, Reduction, Result, Tensor, TensorMut};

/// What a member's header says of its tensor: nothing for a plain one, and otherwise its tag and the parts to reduce.
pub(super) type Layout = Option<(String, Vec<Descriptor>)>;

pub(super) fn all_reduce_signature(described: &str, op: Op) -> String {
    format!("all_reduce({described}, {op})")
}

impl Call<'_> {
    /// Every member's `x`, reduced element by element.
    pub fn all_reduce(&mut self, x: &Tensor<'_>, op: Op) -> Result<Tensor<'static>> {
        self.check_own_room("all_reduce", x.byte_len())?;
        let x = x.contiguous()?;
        let settled = self.settle_all_reduce(&x, op, Ok(()))?;
        let reduce = |call: &mut Self, out: BufferMut<'_>| {
            call.reduce_all(&settled, Some(&[x.data()]), out, plain(x.dtype(), op))
        };
        Ok(self.write_or_new(None, &x, reduce)?.expect("there is no output"))
    }

    /// [`all_reduce`](Self::all_reduce) into `out`, which is also the input if there is no `x`.
    pub fn all_reduce_into(&mut self, x: Option<&Tensor<'_>>, op: Op, out: &mut TensorMut<'_>) -> Result<()> {
        self.check_own_room("all_reduce", x.map_or(0, Tensor::byte_len))?;
        let x = x.map(Tensor::contiguous).transpose()?;
        if x.is_none() {
            self.launch_all_reduce_early(op, out);
        }
        let settled = match &x {
            Some(x) => self.settle_all_reduce(x, op, out.check_fits(x))?,
            None => self.settle_all_reduce(&out.as_tensor(), op, Ok(()))?,
        };
        let (terms, reduction) = (x.as_ref().map(|x| [x.data()]), plain(out.descriptor().dtype, op));
        out.write(x.is_none(), |out| self.reduce_all(&settled, terms.as_ref().map(|terms| &terms[..]), out, reduction))
    }

    fn settle_all_reduce(&mut self, x: &Tensor<'_>, op: Op, usable: Result<(), String>) -> Result<Settled<Layout>> {
        let inline = self.goes_inline(x, x.byte_len()).then(|| x.contiguous()).transpose()?;
        let payload = inline.as_ref().map_or(&[][..], Tensor::packed);
        let signature = all_reduce_signature(&x.describe(), op);
        let detail = usable.and(op.check(x.dtype())).map(|()| None);
        let settled = match x.as_bytes().filter(|_| self.plan.gradients && inline.is_none()) {
            Some(bytes) => self.settle_before_sum(&signature, detail, &[bytes], None)?,
            None => self.settle(&signature, detail, &[payload])?,
        };
        if settled.details.iter().all(Layout::is_none) {
            return Ok(settled);
        }
        self.agree_to_convert(&signature, &settled.details, true)?;
        self.settle(&signature, Ok(None), &[payload])
    }

    /// Sums numbered leaves in one fixed [`Order`] into `out` on every member, so that the bytes do not depend on who had
    /// which. This member holds the `run` of them, and its `terms` are the sums of that run's [blocks](Order::blocks),
    /// each with the dtype (`f32` or `f64`) and the shape of `out`.
    pub fn sum_in_order(&mut self, terms: &[Tensor<'_>], run: Range<u64>, out: &mut TensorMut<'_>) -> Result<()> {
        let (usable, dtype) = (check_terms(terms, &run, out), out.descriptor().dtype);
        let signature = format!("sum_in_order({})", out.as_tensor().describe());
        let terms = terms.iter().filter(|_| usable.is_ok()).map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        self.launch_sum_early(&terms, &run, out);
        let planned = self.planned_order(&run);
        let first: Vec<_> = terms.iter().filter(|_| planned.is_some()).filter_map(Tensor::as_bytes).collect();
        let settled = self.settle_before_sum(&signature, usable.map(|()| run), &first, planned.as_ref())?;
        let runs = &settled.details;
        let end =
            runs.iter().filter(|run| !run.is_empty()).try_fold(0, |end, run| (run.start == end).then_some(run.end));
        if end.unwrap_or(0) == 0 {
            return Err(self.mismatch(|rank| format!("called {signature} with the leaves {:?}", runs[rank])));
        }
        // A member whose run is the planned one may have begun in the planned order.
        let plan = if self.plan.gradients { &self.plan.runs[..] } else { &[] };
        if plan.len() == runs.len() && plan != runs {
            return Err(self.mismatch(|rank| {
                format!("called {signature} with the leaves {:?}, and its share is {:?}", runs[rank], plan[rank])
            }));
        }
        let order = &Order::tree(runs);
        let terms: Vec<_> = terms.iter().map(Tensor::data).collect();
        let reduction = Reduction { dtype, op: Op::Sum, order: Some(order) };
        out.write(false, |out| self.reduce_all(&settled, Some(&terms), out, reduction))
    }

    fn reduce_all<D>(
        &mut self,
        settled: &Settled<D>,
        terms: Option<&[Buffer<'_>]>,
        out: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        if reduction.order.is_none() && !out.is_on_gpu() && self.fits_inline(out.len()) {
            return self.fold_payloads(settled, out.len(), 0..out.len(), out.host()?, reduction);
        }
        if self.verify_early_launch()? {
            return Ok(());
        }
        self.backend(out.is_on_gpu())?.all_reduce(self, terms, out, reduction)
    }
}

/// Fails unless `terms` can be the sums of the blocks of `run`, for a sum into `out`.
pub(super) fn check_terms(terms: &[Tensor<'_>], run: &Range<u64>, out: &TensorMut<'_>) -> Result<(), String> {
    match out.descriptor().dtype {
        _ if Order::blocks(run.clone()).count() != terms.len() => Err("its run has another number of blocks".into()),
        DType::F32 | DType::F64 => terms.iter().try_for_each(|term| out.check_fits(term)),
        dtype => Err(format!("{dtype} cannot be summed in a fixed order")),
    }
}

pub(super) fn plain(dtype: DType, op: Op) -> Reduction<'static> {
    Reduction { dtype, op, order: None }
}
