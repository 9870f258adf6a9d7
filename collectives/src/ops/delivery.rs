//! What gathers, scatters and sends have in common: laying out a result, and moving tensors straight into place.

use std::ops::Range;

use reknit_protocol::Descriptor;

use crate::call_state::CallState;
use crate::cpu::Cursor;
use crate::cuda::ALIGNMENT;
use crate::nested::{Outline, is_on_gpu};
use crate::{Buffer, BufferMut, Exchange, Nested, Place, Region, Result, Tensor, TensorMut};

/// Tensors laid end to end, each aligned for any dtype: in output 0 those on the host, and in output 1 those on a GPU.
#[derive(Default)]
pub(super) struct Packing {
    lens: [usize; 2],
    uses_gpu: bool,
}

/// A tensor that has a place in a [`Packing`], with its mark.
pub(super) type Slot = (Descriptor, Range<usize>, u8);

impl Packing {
    pub fn output(mark: u8) -> Place {
        Place::Output(is_on_gpu(mark).into())
    }

    /// The descriptor must have been checked.
    pub fn place(&mut self, descriptor: &Descriptor, mark: u8) -> Slot {
        let len = &mut self.lens[usize::from(is_on_gpu(mark))];
        // On a GPU, tensors that follow each other without a gap can be received in one piece.
        let alignment = if is_on_gpu(mark) { descriptor.dtype.size().next_power_of_two() } else { 16 };
        let start = len.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        *len = start.saturating_add(descriptor.elements() * descriptor.dtype.size());
        self.uses_gpu |= is_on_gpu(mark);
        (descriptor.clone(), start..*len, mark)
    }

    /// Places a whole structure, aligned for NCCL, and says where each of its tensors goes.
    pub fn place_all(&mut self, outline: &Outline) -> (Nested<Slot>, Vec<Region>) {
        let mut regions = Vec::new();
        self.lens[1] = self.lens[1].checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let slots = outline.build(|descriptor, mark| {
            let slot = self.place(descriptor, mark);
            regions.push(Region::run(Packing::output(mark), slot.1.clone()));
            slot
        });
        (slots, regions)
    }

    /// Allocates the outputs, has `fill` write them, and returns the tensors in them.
    pub fn fill<'a>(
        self,
        call: &mut CallState<'a>,
        slots: Vec<Nested<Slot>>,
        fill: impl FnOnce(&mut CallState<'a>, Vec<BufferMut<'_>>) -> Result<()>,
    ) -> Result<Vec<Nested<Tensor<'static>>>> {
        let (mut host, mut device) = (call.allocate(self.lens[0], false)?, call.allocate(self.lens[1], self.uses_gpu)?);
        fill(call, vec![host.buffer(), device.buffer()])?;
        let wholes = [host.into_bytes()?, device.into_bytes()?];
        let mut tensor = |(descriptor, bytes, mark): Slot| {
            Ok(wholes[usize::from(is_on_gpu(mark))].part(bytes.start, descriptor)?.marked(mark))
        };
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
    /// Whether any member sends a tensor that is on a GPU, and whether each sends one item to all.
    pub uses_gpu: bool,
    pub same_to_all: bool,
}

/// The items' bytes for a header, if they are few enough. The others learn that from the outlines.
pub(super) fn inline_tensors<'a>(call: &CallState<'_>, items: &[Item<'_, 'a>]) -> Result<Vec<Tensor<'a>>> {
    let tensors = items.iter().flatten();
    let bytes = tensors.clone().fold(0_usize, |sum, tensor| sum.saturating_add(tensor.byte_len()));
    let inline = tensors.clone().all(|tensor| call.goes_inline(tensor, bytes));
    tensors.filter(|_| inline).map(|tensor| tensor.contiguous()).collect()
}

/// Whether a member whose items have these outlines, and `bytes` together, has sent them in its header.
pub(super) fn came_inline(call: &CallState<'_>, outlines: &[Outline], bytes: usize) -> bool {
    call.host().fits_inline(bytes) && !outlines.iter().any(Outline::uses_gpu)
}

/// Receives a structure from each rank that has an outline, into a new buffer or else into one output each.
pub(super) fn deliver_each(
    call: &mut CallState<'_>,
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
        return TensorMut::write_all(outputs, |outputs| deliver(call, delivery, &receives, outputs)).map(|()| vec![]);
    }
    let (mut packing, mut slots) = (Packing::default(), Vec::new());
    for (outline, regions) in sources {
        let placed = packing.place_all(outline);
        slots.push(placed.0);
        *regions = placed.1;
    }
    packing.fill(call, slots, |call, outputs| deliver(call, delivery, &receives, outputs))
}

/// Moves the items. `receives` has a region of `outputs` for each tensor that each rank sends to this one.
pub(super) fn deliver(
    call: &mut CallState<'_>,
    delivery: Delivery<'_, '_>,
    receives: &[Vec<Region>],
    mut outputs: Vec<BufferMut<'_>>,
) -> Result<()> {
    if !delivery.uses_gpu {
        let outputs = outputs.into_iter().map(BufferMut::host).collect::<Result<_>>()?;
        return deliver_on_host(call, &delivery, receives, outputs);
    }
    let on_gpu: Vec<_> = outputs.iter().map(BufferMut::is_on_gpu).collect();
    let is_on_gpu = |region: &Region| matches!(region.place, Place::Output(index) if on_gpu[index]);
    let (on_device, on_host): (Vec<Vec<_>>, Vec<Vec<_>>) =
        receives.iter().map(|regions| regions.iter().partition(|region| is_on_gpu(region))).unzip();
    let (items_on_device, items): (Vec<Item<'_, '_>>, Vec<_>) =
        delivery.items.iter().map(|item| item.iter().partition(|tensor| tensor.is_on_gpu())).unzip();
    let hosts = outputs.iter_mut().map(|out| if let BufferMut::Host(bytes) = out { &mut **bytes } else { &mut [] });
    let delivery = Delivery { items: &items, ..delivery };
    deliver_on_host(call, &delivery, &on_host, hosts.collect())?;

    let mut numbers = 0..;
    let mut region =
        |tensor: &&Tensor<'_>| Region::run(Place::Input(numbers.next().unwrap_or_default()), 0..tensor.byte_len());
    let regions: Vec<Vec<_>> = items_on_device.iter().map(|item| item.iter().map(&mut region).collect()).collect();
    let exchange = Exchange {
        inputs: items_on_device.iter().flatten().map(|tensor| tensor.data()).collect(),
        outputs,
        sends: delivery.sends.iter().map(|item| item.map_or(&[][..], |item| &regions[item])).collect(),
        receives: on_device.iter().map(Vec::as_slice).collect(),
        same_to_all: delivery.same_to_all,
    };
    call.exchange(exchange, true)
}

fn deliver_on_host(
    call: &mut CallState<'_>,
    delivery: &Delivery<'_, '_>,
    receives: &[Vec<Region>],
    mut outputs: Vec<&mut [u8]>,
) -> Result<()> {
    let (rank, Delivery { items, sends, inline, same_to_all, .. }) = (call.team().rank(), delivery);
    for (source, bytes) in inline.iter().enumerate().filter_map(|(source, bytes)| Some((source, (*bytes)?))) {
        if !Cursor::new(&receives[source]).fill(&mut outputs, bytes) {
            return Err(call.host().wire().garbled(source));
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
    let exchange = Exchange {
        inputs: inputs.iter().map(|input| Buffer::Host(input.packed())).collect(),
        outputs: outputs.into_iter().map(BufferMut::Host).collect(),
        sends: sends.iter().map(sent).collect(),
        receives: received.collect(),
        same_to_all: *same_to_all,
    };
    call.exchange(exchange, false)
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
