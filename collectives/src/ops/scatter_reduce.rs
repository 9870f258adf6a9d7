//! Reductions whose result is not everyone's: reduce-scatter, and reduce to one rank.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::reduce::plain;
use crate::cpu::fold;
use crate::settle::Settled;
use crate::{Buffer, BufferMut, Call, Exchange, Op, Place, Reduction, Region, Result, Storage, Tensor, TensorMut};

/// The chunks' descriptors, in words that are equal only if they are.
fn describe(chunks: &[Tensor<'_>]) -> String {
    const SHOWN: usize = 8;
    let all: Vec<_> = chunks.iter().map(|chunk| chunk.descriptor().to_string()).collect();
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
            Some(own) if chunks.iter().any(|chunk| chunk.dtype() != own.dtype()) => Err("the dtypes differ".into()),
            Some(own) => op.check(own.dtype()).and(out.as_ref().map_or(Ok(()), |out| out.check_fits(own.descriptor()))),
        };
        self.check_own_room("reduce_scatter", chunks.iter().map(Tensor::byte_len).sum())?;
        let chunks = chunks.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        let bytes: Vec<_> = chunks.iter().map(Tensor::packed).collect();
        let total = bytes.iter().map(|chunk| chunk.len()).sum();
        let settled = self.settle(&signature, usable, if self.fits_inline(total) { &bytes } else { &[] })?;

        let reduction = plain(chunks[rank].dtype(), op);
        TensorMut::write_or_new(out, chunks[rank].descriptor(), |out| {
            if self.fits_inline(total) {
                let start = bytes[..rank].iter().map(|chunk| chunk.len()).sum();
                return self.fold_payloads(&settled, total, start..start + out.len(), out, reduction);
            }
            self.scatter_sums(&bytes, out, reduction)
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
        let (bytes, reduction) = (x.packed(), plain(x.dtype(), op));
        let usable = op.check(x.dtype()).and(out.as_ref().map_or(Ok(()), |out| out.check_fits(x.descriptor())));
        let inline = self.fits_inline(bytes.len());
        let signature = format!("reduce({}, {op}, to {name})", x.descriptor());
        let settled = self.settle(&signature, usable, &[if inline { bytes } else { &[] }])?;

        // Each rank reduces a chunk and passes it on, so that the root takes in the buffer twice and not once a member.
        let chunk = if size <= 2 { 0 } else { bytes.len().div_ceil(size).next_multiple_of(16) };
        let span = |owner: usize| match chunk {
            0 => 0..bytes.len() * usize::from(owner == root),
            _ => bytes.len().min(owner * chunk)..bytes.len().min((owner + 1) * chunk),
        };
        let chunks: Vec<_> = (0..size).map(|owner| &bytes[span(owner)]).collect();
        let mut finish = |out: &mut [u8]| {
            if inline {
                return self.fold_payloads(&settled, bytes.len(), 0..out.len(), out, reduction);
            }
            let own = if rank == root { span(rank) } else { 0..out.len() };
            self.scatter_sums(&chunks, &mut out[own.clone()], reduction)?;
            let regions: Vec<_> = (0..size).map(|owner| [Region::run(Place::Output(0), span(owner))]).collect();
            let own = [Region::run(Place::Output(0), own)];
            self.exchange(Exchange {
                inputs: Vec::new(),
                outputs: vec![BufferMut::Host(out)],
                sends: (0..size).map(|to| &own[..usize::from(to == root)]).collect(),
                receives: regions.iter().map(|from| &from[..usize::from(rank == root)]).collect(),
            })
        };
        if rank == root {
            return TensorMut::write_or_new(out, x.descriptor(), finish);
        }
        finish(&mut Storage::zeroed(if inline { 0 } else { span(rank).len() })?).map(|()| None)
    }

    fn scatter_sums(&mut self, chunks: &[&[u8]], out: &mut [u8], reduction: Reduction<'_>) -> Result<()> {
        let chunks: Vec<_> = chunks.iter().map(|chunk| Buffer::Host(chunk)).collect();
        self.backend.reduce_scatter(self, &chunks, BufferMut::Host(out), reduction)?.wait(self)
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
