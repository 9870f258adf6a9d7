//! The tensors of a state that are on the host, laid end to end and cut into one stripe for each sender.

use std::ops::Range;

use reknit_collectives::{self as collectives, Descriptor};

use crate::state::tensors::Inventory;

/// A large tensor is cut into parts, so that a receiver can say which of them it has already.
const SMALLEST_CUT: usize = 1 << 20;
const MOST_PARTS: usize = 4096;
/// A stripe has blocks from all over the state, so that senders share the parameters, whose checksum the step waits for.
const SMALLEST_BLOCK: usize = 16 << 20;
const MOST_BLOCKS: usize = 8;

pub(super) type Part = (usize, Range<usize>);

pub(super) struct Layout {
    places: Vec<(usize, Range<usize>)>,
    len: usize,
}

impl Layout {
    pub fn new(inventory: &Inventory) -> collectives::Result<Layout> {
        let mut layout = Layout { places: Vec::new(), len: 0 };
        for (number, (_, descriptor, _)) in inventory.iter().enumerate().filter(|(_, tensor)| !tensor.2) {
            let start = layout.len.next_multiple_of(16);
            layout.len = start + descriptor.checked_bytes().map_err(collectives::Error::Invalid)?;
            layout.places.push((number, start..layout.len));
            if layout.len > Descriptor::MAX_BYTES {
                return Err(collectives::Error::Invalid("the state is over the limit of 1 TiB".into()));
            }
        }
        Ok(layout)
    }

    /// Each tensor's number in the inventory, and its bytes in the whole.
    pub fn places(&self) -> &[(usize, Range<usize>)] {
        &self.places
    }

    /// The stripe `index` of `count`, as parts of tensors: each one's number, and a range of its bytes.
    pub fn stripe(&self, index: usize, count: usize) -> Vec<Part> {
        let blocks = count * (self.len / count / SMALLEST_BLOCK).clamp(1, MOST_BLOCKS);
        let block = |number: usize| self.len * number / blocks..self.len * (number + 1) / blocks;
        (index..blocks).step_by(count).flat_map(|number| self.parts(block(number))).collect()
    }

    fn parts(&self, block: Range<usize>) -> Vec<Part> {
        let most = (self.len / MOST_PARTS).max(SMALLEST_CUT);
        let parts = self.places.iter().flat_map(|(number, place)| {
            let end = place.end.min(block.end);
            let starts = (place.start.max(block.start)..end).step_by(most);
            starts.map(move |start| (*number, start - place.start..end.min(start + most) - place.start))
        });
        parts.collect()
    }
}
