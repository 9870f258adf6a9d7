//! A sender's part of a transfer. It is taken at the start of a step, and sent while the step computes.

use std::collections::BTreeMap;

use reknit_collectives::{self as collectives, Call, Exchange, Gpu, Place, Region, Tensor};

use super::gpu::{GpuShare, Pieces};
use super::layout::Layout;
use super::offer::{Offer, agree, all_intact, checksum};
use crate::digest::digest;
use crate::error::Result;
use crate::state::interface::State;
use crate::state::tensors::{Inventory, inventory};

pub(super) struct Outgoing {
    inventory: Inventory,
    /// The ranks that send, in order. All other members receive.
    senders: Vec<usize>,
    is_first: bool,
    stripe: Vec<Tensor<'static>>,
    /// The stripe's checksum, if any of it is lent.
    lent: Option<u64>,
    on_gpu: GpuShare,
    is_copied: bool,
}

impl Outgoing {
    /// The part of `state` that falls to `senders[index]`.
    pub fn take(
        state: &dyn State,
        senders: Vec<usize>,
        index: usize,
        may_borrow: bool,
        gpu: Option<&Gpu>,
    ) -> Result<Outgoing> {
        let mut tensors = state.try_save()?;
        let lent = if may_borrow { state.lend()? } else { BTreeMap::new() };
        let lends = !lent.is_empty();
        tensors.extend(lent);
        let inventory = inventory(&tensors);
        let tensors: Vec<_> = tensors.into_values().collect();
        let layout = Layout::new(&inventory)?;
        let parts = layout.parts(layout.stripe(index, senders.len()));
        let parts = parts.map(|(number, part, _)| tensors[number].byte_range(part)?.into_owned());
        let stripe = parts.collect::<Result<Vec<_>, _>>()?;
        let lent = lends.then(|| checksum(stripe.iter().filter_map(Tensor::as_bytes)));
        let on_gpu = Pieces::new(&inventory, senders.len())?.share(index, &tensors);
        let (is_copied, on_gpu) = on_gpu.copied(gpu, state.stream()).map_or((false, on_gpu), |copy| (true, copy));
        Ok(Outgoing { inventory, senders, is_first: index == 0, stripe, lent, on_gpu, is_copied })
    }

    /// Whether the step may run meanwhile. It may not if the share on a GPU was too large to copy.
    pub fn allows_computing(&self) -> bool {
        self.is_copied
    }

    /// Gives the number of bytes sent, or `None` if a receiver has found that a lent stripe was written meanwhile.
    pub fn send(&self, call: &mut Call<'_>) -> collectives::Result<Option<usize>> {
        let Outgoing { inventory, senders, stripe, lent, .. } = self;
        let offer =
            Offer { digest: digest(inventory), inventory: self.is_first.then(|| inventory.clone()), lent: *lent };
        let (_, checksums) = agree(call, Some(offer))?;
        let (ranks, receives) = (0..call.team().size(), |rank: &usize| senders.binary_search(rank).is_err());
        let regions: Vec<_> =
            (0..).zip(stripe).map(|(at, part)| Region::run(Place::Input(at), 0..part.byte_len())).collect();
        let exchange = Exchange {
            inputs: stripe.iter().map(Tensor::data).collect(),
            outputs: Vec::new(),
            sends: ranks.clone().map(|rank| if receives(&rank) { &regions[..] } else { &[] }).collect(),
            receives: vec![&[]; ranks.len()],
            same_to_all: false,
        };
        call.exchange(exchange, false)?;
        self.on_gpu.send(call, &ranks.filter(receives).collect::<Vec<_>>())?;
        let bytes = call.bytes_sent();
        Ok(all_intact(call, &checksums, true)?.then_some(bytes))
    }
}
