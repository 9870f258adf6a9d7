//! Broadcast.

use super::checks::check_outlines;
use super::delivery::{Delivery, Item, Packing, deliver, inline_tensors, pack_into};
use crate::call_state::CallState;
use crate::cpu::{Broadcast, Cursor};
use crate::nested::Outline;
use crate::settle::Settled;
use crate::{BufferMut, Nested, Place, Region, Result, Tensor, TensorMut};

type Opened<'x, 'a> = (Settled<Option<Outline>>, Outline, Item<'x, 'a>, Option<Broadcast>);

pub(crate) fn broadcast(
    call: &mut CallState<'_>,
    x: Option<&Nested<Tensor<'_>>>,
    source: usize,
) -> Result<Nested<Tensor<'static>>> {
    let sends = source == call.team().rank();
    let (settled, outline, item, begun) = settle_broadcast(call, x.filter(|x| sends || x.tensor().is_some()), source)?;
    let mut packing = Packing::default();
    let (slots, regions) = packing.place_all(&outline);
    let mut results = packing.fill(call, vec![slots], |call, outputs| {
        if outline.uses_gpu() {
            return spread_item(call, source, item, regions, outputs);
        }
        let mut out = outputs.into_iter().next().expect("a packing has two outputs").host()?;
        for (tensor, region) in item.iter().zip(&regions).filter(|_| sends) {
            pack_into(tensor, region, std::slice::from_mut(&mut out));
        }
        spread(call, &settled, source, &regions, out, begun)
    })?;
    Ok(results.remove(0))
}

pub(crate) fn broadcast_into(
    call: &mut CallState<'_>,
    x: Option<&Tensor<'_>>,
    source: usize,
    out: &mut TensorMut<'_>,
) -> Result<()> {
    let sends = source == call.team().rank();
    let x = x.filter(|_| sends);
    if let Some(Err(problem)) = x.map(|x| out.check_fits(x)) {
        return Err(call.host_mut().refuse("broadcast", &problem));
    }
    let (settled, .., begun) =
        settle_broadcast(call, Some(&x.cloned().unwrap_or_else(|| out.as_tensor()).into()), source)?;
    let descriptor = out.descriptor().clone();
    out.write(sends && x.is_none(), |out| {
        let whole = Region::run(Place::Output(0), 0..out.len());
        let BufferMut::Host(out) = out else {
            // The source's copy has to be in the order of the collectives' stream too.
            let own = Tensor::on_gpu(out.as_buffer().device()?, descriptor)?;
            return spread_item(call, source, vec![x.unwrap_or(&own)], vec![whole], vec![out]);
        };
        x.inspect(|x| x.pack(out));
        spread(call, &settled, source, &[whole], out, begun)
    })
}

/// A broadcast of an item that has tensors on a GPU: an all-gather in which only the source has anything.
fn spread_item(
    call: &mut CallState<'_>,
    source: usize,
    item: Item<'_, '_>,
    regions: Vec<Region>,
    outputs: Vec<BufferMut<'_>>,
) -> Result<()> {
    let (size, items) = (call.team().size(), [if source == call.team().rank() { item } else { Vec::new() }]);
    let mut receives = vec![Vec::new(); size];
    receives[source] = regions;
    let delivery = Delivery {
        items: &items,
        sends: vec![Some(0); size],
        inline: vec![None; size],
        uses_gpu: true,
        same_to_all: true,
    };
    deliver(call, delivery, &receives, outputs)
}

/// The headers, the source's outline, this member's tensors, and what the source has begun to send.
fn settle_broadcast<'x, 'a>(
    call: &mut CallState<'_>,
    x: Option<&'x Nested<Tensor<'a>>>,
    source: usize,
) -> Result<Opened<'x, 'a>> {
    let signature = format!("broadcast(from {})", call.host_mut().root_name("broadcast", source)?);
    let (outline, item) = match x.map(Outline::of).transpose() {
        Ok(outlined) => outlined.unzip(),
        Err(problem) => return Err(call.host_mut().refuse(&signature, &problem)),
    };
    let item = item.unwrap_or_default();
    let in_header =
        if source == call.team().rank() { inline_tensors(call, std::slice::from_ref(&item))? } else { Vec::new() };
    let bytes = x.and_then(Nested::tensor).and_then(Tensor::as_bytes);
    let bytes = bytes.filter(|bytes| source == call.team().rank() && !call.host().fits_inline(bytes.len()));
    let mut begun = bytes.map(|bytes| Broadcast::new(call.host().wire(), bytes.len(), source));
    let payload: Vec<_> = in_header.iter().map(Tensor::packed).collect();
    let settled = call.host_mut().settle_with(&signature, Ok(outline), &payload, |wire| {
        begun.as_mut().zip(bytes).map_or(Ok(()), |(begun, bytes)| begun.start_early(wire, bytes))
    })?;
    let outlines = &settled.details;
    let sizes = check_outlines(call, &signature, &settled, outlines.iter().map(Option::as_slice))?;
    let Some(outline) = outlines[source].clone().filter(|sent| outlines.iter().flatten().all(|given| given == sent))
    else {
        return Err(call.host().mismatch(|rank| match &outlines[rank] {
            Some(given) => format!("called {signature} with {given}"),
            None => format!("called {signature} with no tensor"),
        }));
    };
    call.host().check_room(&signature, &settled, |_| sizes[source][0])?;
    Ok((settled, outline, item, begun))
}

/// Makes everyone's `buffer` like the source's, whose tensors are in `regions` of it.
fn spread<D>(
    call: &mut CallState<'_>,
    settled: &Settled<D>,
    source: usize,
    regions: &[Region],
    buffer: &mut [u8],
    begun: Option<Broadcast>,
) -> Result<()> {
    let len = regions.iter().map(Region::len).sum();
    if call.host().fits_inline(len) {
        Cursor::new(regions).fill(&mut [buffer], call.host().payload(settled, source, len)?);
        return Ok(());
    }
    begun
        .unwrap_or_else(|| Broadcast::new(call.host().wire(), buffer.len(), source))
        .finish(call.host_mut().wire_mut(), buffer)
}
