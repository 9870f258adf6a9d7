//! What gathers, scatters and sends have in common: laying out a result, and moving tensors straight into place.

use std::ops::Range;
use std::sync::Arc;

use reknit_protocol::Descriptor;

use crate::cpu::Cursor;
use crate::nested::Outline;
use crate::{Buffer, BufferMut, Call, Exchange, Nested, Place, Region, Result, Storage, Tensor, TensorMut};

/// Tensors laid end to end in one buffer, each aligned for any dtype.
#[derive(Default)]
pub(super) struct Packing {
    pub len: usize,
}

/// A tensor that has a place in a [`Packing`], with its mark.
pub(super) type Slot = (Descriptor, Range<usize>, u8);

impl Packing {
    /// The descriptor must have been checked.
    pub fn place(&mut self, descriptor: &Descriptor, mark: u8) -> Slot {
        let start = self.len.checked_next_multiple_of(16).unwrap_or(usize::MAX);
        self.len = start.saturating_add(descriptor.elements() * descriptor.dtype.size());
        (descriptor.clone(), start..self.len, mark)
    }

    /// Places a whole structure, and says where each of its tensors goes.
    pub fn place_all(&mut self, outline: &Outline) -> (Nested<Slot>, Vec<Region>) {
        let mut regions = Vec::new();
        let slots = outline.build(|descriptor, mark| {
            let slot = self.place(descriptor, mark);
            regions.push(Region::run(Place::Output(0), slot.1.clone()));
            slot
        });
        (slots, regions)
    }

    /// Allocates the buffer, has `fill` write it, and returns the tensors in it.
    pub fn fill(
        self,
        slots: Vec<Nested<Slot>>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let mut storage = Storage::zeroed(self.len)?;
        fill(&mut storage)?;
        let storage = Arc::new(storage);
        let mut tensor =
            |(descriptor, bytes, mark): Slot| Ok(Tensor::within(&storage, bytes, descriptor)?.marked(mark));
        slots.into_iter().map(|slots| slots.try_map(&mut tensor)).collect()
    }
}

/// The tensors of one structure, in order.
pub(super) type Item<'x, 'a> = Vec<&'x Tensor<'a>>;

/// One member's part in moving items between members.
pub(super) struct Delivery<'d, 'a> {
    pub items: &'d [Item<'d, 'a>],
    /// Which item goes to each rank, this one included.
    pub sends: Vec<Option<usize>>,
    /// For each rank, what it has sent to this one in its header. A rank that does so sends nothing else.
    pub inline: Vec<Option<&'d [u8]>>,
}

impl Call<'_> {
    /// The items' bytes for a header, if they are few enough. The others learn that from the outlines.
    pub(super) fn inline<'a>(&self, items: &[Item<'_, 'a>]) -> Result<Vec<Tensor<'a>>> {
        let tensors = items.iter().flatten();
        let bytes = tensors.clone().fold(0_usize, |sum, tensor| sum.saturating_add(tensor.byte_len()));
        tensors.filter(|_| self.fits_inline(bytes)).map(|tensor| tensor.contiguous()).collect()
    }

    /// Receives a structure from each rank that has an outline, into a new buffer or else into one output each.
    pub(super) fn deliver_each(
        &mut self,
        delivery: Delivery<'_, '_>,
        outlines: &[Option<&Outline>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let mut receives = vec![Vec::new(); outlines.len()];
        let sources = outlines.iter().zip(&mut receives).filter_map(|(outline, regions)| Some(((*outline)?, regions)));
        if let Some(outputs) = outputs {
            for (number, ((_, regions), output)) in sources.zip(&*outputs).enumerate() {
                regions.push(Region::run(Place::Output(number), 0..output.byte_len()));
            }
            return TensorMut::write_all(outputs, |outputs| self.deliver(delivery, &receives, outputs))
                .map(|()| vec![]);
        }
        let (mut packing, mut slots) = (Packing::default(), Vec::new());
        for (outline, regions) in sources {
            let placed = packing.place_all(outline);
            slots.push(placed.0);
            *regions = placed.1;
        }
        packing.fill(slots, |out| self.deliver(delivery, &receives, vec![out]))
    }

    /// Moves the items. `receives` has a region of `outputs` for each tensor that each rank sends to this one.
    pub(super) fn deliver(
        &mut self,
        Delivery { items, sends, inline }: Delivery<'_, '_>,
        receives: &[Vec<Region>],
        mut outputs: Vec<&mut [u8]>,
    ) -> Result<()> {
        let rank = self.team().rank();
        for (source, bytes) in inline.iter().enumerate().filter_map(|(source, bytes)| Some((source, (*bytes)?))) {
            if !Cursor::new(&receives[source]).fill(&mut outputs, bytes) {
                return Err(self.wire.garbled(source));
            }
        }
        let own = sends[rank].filter(|_| inline[rank].is_none());
        for (tensor, region) in own.iter().flat_map(|&own| &items[own]).zip(&receives[rank]) {
            pack_into(tensor, region, &mut outputs);
        }

        // A strided tensor that has just been packed into the output is sent from there, so that it needs no copy.
        let (mut inputs, mut regions) = (Vec::new(), Vec::new());
        for (number, item) in items.iter().enumerate().filter(|_| inline[rank].is_none()) {
            let mut parts = Vec::with_capacity(item.len());
            for (index, tensor) in item.iter().enumerate() {
                if own == Some(number) && tensor.as_bytes().is_none() {
                    parts.push(receives[rank][index]);
                } else {
                    parts.push(Region::run(Place::Input(inputs.len()), 0..tensor.byte_len()));
                    inputs.push(tensor.contiguous()?);
                }
            }
            regions.push(parts);
        }
        let sent = |item: &Option<usize>| item.and_then(|item| regions.get(item)).map_or(&[][..], Vec::as_slice);
        let received =
            inline.iter().zip(receives).map(|(inline, regions)| if inline.is_some() { &[] } else { &regions[..] });
        self.exchange(Exchange {
            inputs: inputs.iter().map(|input| Buffer::Host(input.packed())).collect(),
            outputs: outputs.into_iter().map(BufferMut::Host).collect(),
            sends: sends.iter().map(sent).collect(),
            receives: received.collect(),
        })
    }
}

/// Writes `tensor` to `region` of `outputs`, in row-major order.
pub(super) fn pack_into(tensor: &Tensor<'_>, region: &Region, outputs: &mut [&mut [u8]]) {
    match *region {
        Region { place: Place::Output(index), offset, width, rows: 1, .. } => {
            tensor.pack(&mut outputs[index][offset..offset + width]);
        }
        _ => {
            let mut cursor = Cursor::new(std::slice::from_ref(region));
            tensor.for_each_run(|run| _ = cursor.fill(outputs, run));
        }
    }
}
