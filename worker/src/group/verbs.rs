//! The collectives.

use std::sync::Arc;

use reknit_collectives::{self as collectives, Call, Op, Storage, Tensor, TensorMut};

use super::{Binding, Group, Outcome};
use crate::Result;

/// What a collective returns: `None` on a non-member.
type Reply<T> = Result<Option<Outcome<T>>>;

impl Group {
    /// Returns once every member has called it.
    pub fn barrier(&self) -> Reply<()> {
        self.run("barrier", |call, _| call.barrier())
    }

    /// Every member's `x`, reduced element by element.
    pub fn all_reduce(&self, x: &Tensor<'_>, op: Op) -> Reply<Tensor<'static>> {
        self.run("all_reduce", |call, _| call.all_reduce(x, op))
    }

    /// [`all_reduce`](Self::all_reduce) into `out`.
    pub fn all_reduce_into(&self, x: &Tensor<'_>, op: Op, out: &mut TensorMut<'_>) -> Reply<()> {
        self.run_into("all_reduce", out, |call, _, _, out| call.all_reduce_into(Some(x), op, out))
    }

    /// [`all_reduce`](Self::all_reduce) into `x` itself. If a step is aborted meanwhile, `x` may be half written.
    pub fn all_reduce_in_place(&self, x: &mut TensorMut<'_>, op: Op) -> Reply<()> {
        self.run_into("all_reduce", x, |call, _, original, out| call.all_reduce_into(original, op, out))
    }

    /// The `x` of rank `source`. The others may pass `None`; a tensor that they do pass must have its dtype and shape.
    pub fn broadcast<'a>(&self, x: impl Into<Option<&'a Tensor<'a>>>, source: usize) -> Reply<Tensor<'static>> {
        let x = x.into();
        self.run("broadcast", |call, ranks| {
            let source = ranks.rank(source, call)?;
            call.broadcast(x, source)
        })
    }

    /// Overwrites every other member's `x` with that of rank `source`.
    pub fn broadcast_in_place(&self, x: &mut TensorMut<'_>, source: usize) -> Reply<()> {
        self.run_into("broadcast", x, |call, ranks, original, out| {
            let source = ranks.rank(source, call)?;
            if let Some(original) = original.filter(|_| source == call.team().rank()) {
                out.copy_from(original)?;
            }
            call.broadcast_in_place(out, source)
        })
    }

    /// Runs an `op` that writes an output. Inside a step that is `out` itself. Outside, it is a stand-in that is copied
    /// to `out` once the outcome is sure, and `op` is also given what `out` holds.
    fn run_into(
        &self,
        verb: &'static str,
        out: &mut TensorMut<'_>,
        mut op: impl FnMut(&mut Call<'_>, &Binding<'_>, Option<&Tensor<'_>>, &mut TensorMut<'_>) -> collectives::Result<()>,
    ) -> Reply<()> {
        let outcome = self.run(verb, |call, binding| {
            if binding.in_step {
                return op(call, binding, None, out).map(|()| None);
            }
            let (original, descriptor) = (out.as_tensor(), out.descriptor());
            let mut stand_in = Storage::zeroed(original.byte_len())?;
            op(call, binding, Some(&original), &mut TensorMut::from_bytes(&mut stand_in, descriptor.clone())?)?;
            Tensor::from_shared(Arc::new(stand_in), descriptor.clone()).map(Some)
        })?;
        if let Some(Some(result)) = outcome.as_deref() {
            out.copy_from(result)?;
        }
        Ok(outcome.map(|outcome| outcome.map(drop)))
    }
}
