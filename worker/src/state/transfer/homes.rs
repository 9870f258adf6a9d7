//! Where a receiver puts the state's tensors on the host: in its own memory if it may, and otherwise in new blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use reknit_collectives::{self as collectives, BufferMut, Descriptor, Place, Region, Storage, Tensor};

use super::layout::Layout;
use crate::state::interface::Home;
use crate::state::tensors::{Inventory, Tensors};

/// A received tensor of this many bytes shares its memory with no other. The Python package relies on it.
pub(super) const OWN_BLOCK: usize = 1 << 20;

enum Block {
    New(Storage),
    Home(Box<dyn Home>),
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        match self {
            Block::New(storage) => storage,
            Block::Home(home) => home.bytes(),
        }
    }
}

pub(super) struct Room {
    blocks: Vec<Block>,
    /// Each tensor's block and its start there, by its number in the inventory.
    places: BTreeMap<usize, (usize, usize)>,
}

impl Room {
    pub fn new(
        inventory: &Inventory,
        layout: &Layout,
        mut homes: BTreeMap<String, Box<dyn Home>>,
    ) -> collectives::Result<Room> {
        let (mut blocks, mut places, mut shared) = (vec![Block::New(Storage::default())], BTreeMap::new(), 0_usize);
        for (number, place) in layout.places() {
            let (name, descriptor, _) = &inventory[*number];
            if place.len() < OWN_BLOCK {
                places.insert(*number, (0, shared));
                shared = (shared + place.len()).next_multiple_of(16);
                continue;
            }
            places.insert(*number, (blocks.len(), 0));
            blocks.push(match homes.remove(name).filter(|home| home.descriptor() == descriptor) {
                Some(home) => Block::Home(home),
                None => Block::New(Storage::zeroed(place.len())?),
            });
        }
        blocks[0] = Block::New(Storage::zeroed(shared)?);
        Ok(Room { blocks, places })
    }

    /// Whether the tensor may have the job's bytes already.
    pub fn is_home(&self, tensor: usize) -> bool {
        matches!(self.blocks[self.places[&tensor].0], Block::Home(_))
    }

    pub fn bytes(&self, tensor: usize, part: Range<usize>) -> &[u8] {
        let (block, start) = self.places[&tensor];
        &self.blocks[block].as_ref()[start + part.start..start + part.end]
    }

    /// Where that part of a tensor is among the [`outputs`](Self::outputs).
    pub fn region(&self, tensor: usize, part: Range<usize>) -> Region {
        let (block, start) = self.places[&tensor];
        Region::run(Place::Output(block), start + part.start..start + part.end)
    }

    pub fn outputs(&mut self) -> Vec<BufferMut<'_>> {
        let each = self.blocks.iter_mut().map(|block| match block {
            Block::New(storage) => &mut storage[..],
            Block::Home(home) => home.bytes_mut(),
        });
        each.map(BufferMut::Host).collect()
    }

    pub fn into_tensors(self, inventory: &Inventory) -> collectives::Result<Tensors> {
        let whole = |block: Block| {
            let bytes = Descriptor { dtype: collectives::DType::U8, shape: vec![block.as_ref().len()] };
            Tensor::from_shared(Arc::new(block), bytes)
        };
        let blocks = self.blocks.into_iter().map(whole).collect::<Result<Vec<_>, _>>()?;
        let tensor = |(number, (block, start)): (usize, (usize, usize))| {
            Ok((inventory[number].0.clone(), blocks[block].part(start, inventory[number].1.clone())?))
        };
        self.places.into_iter().map(tensor).collect()
    }
}
