//! The tensors of a state that are on the host, laid end to end and cut into one stripe for each sender.

use std::ops::Range;

use reknit_collectives::{self as collectives, Descriptor};

use crate::state::tensors::Inventory;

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

    pub fn stripe(&self, index: usize, count: usize) -> Range<usize> {
        self.len * index / count..self.len * (index + 1) / count
    }

    /// The parts of the tensors that fall into `stripe`: each tensor's number, a range of it, and one of the buffer.
    pub fn parts(&self, stripe: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        self.places.iter().filter_map(move |(number, place)| {
            let part = place.start.max(stripe.start)..place.end.min(stripe.end);
            (!part.is_empty()).then(|| (*number, part.start - place.start..part.end - place.start, part))
        })
    }
}
