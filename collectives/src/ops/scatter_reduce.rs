//! Reductions whose result is not everyone's: reduce-scatter, and reduce to one rank.

use xxhash_rust::xxh3::xxh3_64;

use super::reduce::{fold_payloads, plain};
use crate::call_state::CallState;
use crate::{BufferMut, Exchange, Op, Place, Region, Result, Tensor, TensorMut};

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

pub(crate) fn reduce_scatter(
    call: &mut CallState<'_>,
    chunks: &[Tensor<'_>],
    op: Op,
    out: Option<&mut TensorMut<'_>>,
) -> Result<Option<Tensor<'static>>> {
    let (rank, size) = (call.team().rank(), call.team().size());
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
    call.host_mut().check_own_room("reduce_scatter", chunks.iter().map(Tensor::byte_len).sum())?;
    let chunks = chunks.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
    let total = chunks.iter().map(Tensor::byte_len).sum();
    let inline = chunks.iter().all(|chunk| call.goes_inline(chunk, total));
    let settled = call.host_mut().settle(
        &signature,
        usable,
        &chunks.iter().filter(|_| inline).map(Tensor::packed).collect::<Vec<_>>(),
    )?;

    let reduction = plain(chunks[rank].dtype(), op);
    call.write_or_new(out, &chunks[rank], |call, out| {
        if inline {
            let start = chunks[..rank].iter().map(Tensor::byte_len).sum();
            return fold_payloads(call, &settled, total, start..start + out.len(), out.host()?, reduction);
        }
        let chunks: Vec<_> = chunks.iter().map(Tensor::data).collect();
        call.reduce_scatter(&chunks, out, reduction)
    })
}

pub(crate) fn reduce(
    call: &mut CallState<'_>,
    x: Option<&Tensor<'_>>,
    op: Op,
    root: usize,
    out: Option<&mut TensorMut<'_>>,
) -> Result<Option<Tensor<'static>>> {
    let (rank, size, name) = (call.team().rank(), call.team().size(), call.host_mut().root_name("reduce", root)?);
    call.host_mut().check_own_room("reduce", x.map_or(0, Tensor::byte_len))?;
    let (x, out) = match (x, out) {
        (Some(x), out) => (x.contiguous()?, out.filter(|_| rank == root)),
        (None, Some(out)) if rank == root => (out.as_tensor().into_owned()?, Some(out)),
        (None, Some(out)) => (TensorMut::as_tensor(out).contiguous()?, None),
        (None, None) => return Err(call.host_mut().refuse("reduce", "it has no tensor")),
    };
    let (bytes, reduction) = (x.data(), plain(x.dtype(), op));
    let usable = op.check(x.dtype()).and(out.as_ref().map_or(Ok(()), |out| out.check_fits(&x)));
    let (inline, on_gpu) = (call.goes_inline(&x, bytes.len()), x.is_on_gpu());
    let signature = format!("reduce({}, {op}, to {name})", x.describe());
    let settled = call.host_mut().settle(&signature, usable, &[if inline { x.packed() } else { &[] }])?;

    // Each rank reduces a chunk and passes it on, so that the root takes in the buffer twice and not once a member.
    // NCCL has a reduce of its own.
    let chunk = if size <= 2 || on_gpu { 0 } else { bytes.len().div_ceil(size).next_multiple_of(16) };
    let span = |owner: usize| match chunk {
        0 => 0..bytes.len() * usize::from(owner == root),
        _ => bytes.len().min(owner * chunk)..bytes.len().min((owner + 1) * chunk),
    };
    let chunks: Vec<_> = (0..size).map(|owner| bytes.slice(span(owner))).collect();
    let finish = |call: &mut CallState<'_>, mut out: BufferMut<'_>| {
        if inline {
            return fold_payloads(call, &settled, bytes.len(), 0..out.len(), out.host()?, reduction);
        }
        let own = if rank == root { span(rank) } else { 0..out.len() };
        call.reduce_scatter(&chunks, out.slice(own.clone()), reduction)?;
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
        return call.write_or_new(out, &x, finish);
    }
    let mut own = call.allocate(if inline { 0 } else { span(rank).len() }, on_gpu)?;
    finish(call, own.buffer()).map(|()| None)
}
