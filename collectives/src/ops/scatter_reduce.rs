//! Reductions whose result is not everyone's: reduce-scatter, and reduce to one rank.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::reduce::plain;
use crate::cpu::fold;
use crate::settle::Settled;
use crate::{BufferMut, Call, Exchange, Op, Place, Reduction, Region, Result, Tensor, TensorMut};

/// The chunks' descriptors, in words that are equal only if they are.
fn describe(chunks: &[Tensor<'_>]) -> String {
    const SHOWN: usize = 8;
    let all: Vec<_> = chunks.iter().map(Tensor::describe).collect();
    match &all[..] {
        [first, rest @ ..] if rest.iter().all(|other| other == first) => format!("{} x {first}", all.len()),
        _ if all.len() <= SHOWN => all.join(" "),
        _ => {
            format!("{} and {} more, {:x}", all[..SHOWN].join(" "), all.len() - SHOWN, xxh3_64(all.concat().as_bytes()))
        }
    }
}

impl Call<'_> {
    /// Every member's `chunks[r]`, reduced on rank `r`. It is returned, or else written to `out`.
    pub fn reduce_scatter(
        &mut self,
        chunks: &[Tensor<'_>],
        op: Op,
        out: Option<&mut TensorMut<'_>>,
    ) -> Result<Option<Tensor<'static>>> {
        let (rank, size) = (self.team().rank(), self.team().size());
        let signature = format!("reduce_scatter({}, {op})", describe(chunks));
        let usable = match chunks.get(rank).filter(|_| chunks.len() == size) {
            None => Err(format!("it has {} chunks for {size} members", chunks.len())),
            Some(own)
                if chunks.iter().any(|chunk| (chunk.dtype(), chunk.is_on_gpu()) != (own.dtype(), own.is_on_gpu())) =>
            {
                Err("the chunks differ in dtype or device".into())
            }
            Some(own) => op.check(own.dtype()).and(out.as_ref().map_or(Ok(()), |out| out.check_fits(own))),
        };
        self.check_own_room("reduce_scatter", chunks.iter().map(Tensor::byte_len).sum())?;
        let chunks = chunks.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        let total = chunks.iter().map(Tensor::byte_len).sum();
        let inline = chunks.iter().all(|chunk| self.goes_inline(chunk, total));
        let settled =
            self.settle(&signature, usable, &chunks.iter().filter(|_| inline).map(Tensor::packed).collect::<Vec<_>>())?;

        let reduction = plain(chunks[rank].dtype(), op);
        self.write_or_new(out, &chunks[rank], |call, out| {
            if inline {
                let start = chunks[..rank].iter().map(Tensor::byte_len).sum();
                return call.fold_payloads(&settled, total, start..start + out.len(), out.host()?, reduction);
            }
            let chunks: Vec<_> = chunks.iter().map(Tensor::data).collect();
            call.backend(out.is_on_gpu())?.reduce_scatter(call, &chunks, out, reduction)
        })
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
        let (rank, size, name) = (self.team().rank(), self.team().size(), self.root_name("reduce", root)?);
        self.check_own_room("reduce", x.map_or(0, Tensor::byte_len))?;
        let (x, out) = match (x, out) {
            (Some(x), out) => (x.contiguous()?, out.filter(|_| rank == root)),
            (None, Some(out)) if rank == root => (out.as_tensor().into_owned()?, Some(out)),
            (None, Some(out)) => (TensorMut::as_tensor(out).contiguous()?, None),
            (None, None) => return Err(self.refuse("reduce", "it has no tensor")),
        };
        let (bytes, reduction) = (x.data(), plain(x.dtype(), op));
        let usable = op.check(x.dtype()).and(out.as_ref().map_or(Ok(()), |out| out.check_fits(&x)));
        let (inline, on_gpu) = (self.goes_inline(&x, bytes.len()), x.is_on_gpu());
        let signature = format!("reduce({}, {op}, to {name})", x.describe());
        let settled = self.settle(&signature, usable, &[if inline { x.packed() } else { &[] }])?;

        // Each rank reduces a chunk and passes it on, so that the root takes in the buffer twice and not once a member.
        // NCCL has a reduce of its own.
        let chunk = if size <= 2 || on_gpu { 0 } else { bytes.len().div_ceil(size).next_multiple_of(16) };
        let span = |owner: usize| match chunk {
            0 => 0..bytes.len() * usize::from(owner == root),
            _ => bytes.len().min(owner * chunk)..bytes.len().min((owner + 1) * chunk),
        };
        let chunks: Vec<_> = (0..size).map(|owner| bytes.slice(span(owner))).collect();
        let finish = |call: &mut Self, mut out: BufferMut<'_>| {
            if inline {
                return call.fold_payloads(&settled, bytes.len(), 0..out.len(), out.host()?, reduction);
            }
            let own = if rank == root { span(rank) } else { 0..out.len() };
            call.backend(on_gpu)?.reduce_scatter(call, &chunks, out.slice(own.clone()), reduction)?;
            let regions: Vec<_> = (0..size).map(|owner| [Region::run(Place::Output(0), span(owner))]).collect();
            let own = [Region::run(Place::Output(0), own)];
            let exchange = Exchange {
                inputs: Vec::new(),
                outputs: vec![out],
                sends: (0..size).map(|to| &own[..usize::from(to == root)]).collect(),
                receives: regions.iter().map(|from| &from[..usize::from(rank == root)]).collect(),
                same_to_all: false,
            };
            if chunk == 0 { Ok(()) } else { call.exchange(exchange, false) }
        };
        if rank == root {
            return self.write_or_new(out, &x, finish);
        }
        let mut own = self.allocate(if inline { 0 } else { span(rank).len() }, on_gpu)?;
        finish(self, own.buffer()).map(|()| None)
    }

    /// Reduces `part` of every member's payload, which has `len` bytes, into `out`.
    pub(super) fn fold_payloads<D>(
        &self,
        settled: &Settled<D>,
        len: usize,
        part: Range<usize>,
        out: &mut [u8],
        reduction: Reduction<'_>,
    ) -> Result<()> {
        let terms = (0..self.team().size()).map(|rank| Ok(&self.payload(settled, rank, len)?[part.clone()]));
        fold(out, false, &terms.collect::<Result<Vec<_>>>()?, reduction);
        Ok(())
    }
}
