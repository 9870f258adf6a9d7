//! A receiver's part of a transfer.

use std::collections::BTreeMap;
use std::ops::Range;

use reknit_collectives::{self as collectives, Block, Call, Exchange, Place, Region};

use super::gpu::Pieces;
use super::layout::Layout;
use super::offer::{agree, all_intact, checksum};
use crate::state::tensors::{Inventory, Tensors};

/// A received tensor of this many bytes shares its memory with no other. The Python package relies on it.
const OWN_BLOCK: usize = 1 << 20;

/// Fetches the whole state from the ranks `senders`. Tensors on a GPU go into their `homes`, if they have any. `None` if
/// a lent stripe was written meanwhile.
pub(super) fn fetch(call: &mut Call<'_>, senders: &[usize], homes: &Tensors) -> collectives::Result<Option<Tensors>> {
    let (inventory, checksums) = agree(call, None)?;
    let layout = Layout::new(&inventory)?;
    let mut tensors = fetch_stripes(call, &inventory, &layout, senders)?;
    tensors.extend(Pieces::new(&inventory, senders.len())?.fetch(call, &inventory, senders, homes)?);
    let bytes = |(number, part, _): (usize, Range<usize>, _)| tensors[&inventory[number].0].as_bytes()?.get(part);
    let received = |index| checksum(layout.parts(layout.stripe(index, senders.len())).filter_map(bytes));
    let intact =
        senders.iter().enumerate().all(|(index, &rank)| checksums[rank].is_none_or(|sent| sent == received(index)));
    Ok(all_intact(call, &checksums, intact)?.then_some(tensors))
}

/// The tensors that are on the host.
fn fetch_stripes(
    call: &mut Call<'_>,
    inventory: &Inventory,
    layout: &Layout,
    senders: &[usize],
) -> collectives::Result<Tensors> {
    // A large tensor gets a block of its own, so that the program can keep it without a copy.
    let (mut lens, mut places) = (vec![0], BTreeMap::new());
    for (number, place) in layout.places() {
        let block = if place.len() >= OWN_BLOCK { lens.len() } else { 0 };
        lens.resize(lens.len().max(block + 1), 0_usize);
        let start = lens[block].next_multiple_of(16);
        lens[block] = start + place.len();
        places.insert(*number, (block, start));
    }
    let in_block = |(number, part, _): (usize, Range<usize>, _)| {
        let (block, start) = places[&number];
        Region::run(Place::Output(block), start + part.start..start + part.end)
    };
    let mut regions = vec![Vec::new(); call.team().size()];
    for (index, &rank) in senders.iter().enumerate() {
        regions[rank] = layout.parts(layout.stripe(index, senders.len())).map(in_block).collect();
    }
    let mut blocks = lens.iter().map(|&len| call.allocate(len, false)).collect::<Result<Vec<_>, _>>()?;
    let exchange = Exchange {
        inputs: Vec::new(),
        outputs: blocks.iter_mut().map(Block::buffer).collect(),
        sends: vec![&[]; regions.len()],
        receives: regions.iter().map(Vec::as_slice).collect(),
        same_to_all: false,
    };
    call.exchange(exchange, false)?;
    let blocks = blocks.into_iter().map(Block::into_bytes).collect::<Result<Vec<_>, _>>()?;
    let tensor = |(number, (block, start)): (usize, (usize, usize))| {
        Ok((inventory[number].0.clone(), blocks[block].part(start, inventory[number].1.clone())?))
    };
    places.into_iter().map(tensor).collect()
}
