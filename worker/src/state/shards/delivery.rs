//! The call in which members agree on a new layout, and send pieces to their new keepers.

use std::time::Instant;

use reknit_collectives::{self as collectives, Block, Call, Exchange, Place, Region, Tensor};
use reknit_protocol::placement::Keepers;
use serde::{Deserialize, Serialize};

use super::gpu::{self, Role};
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::group::{Group, Queued};
use crate::runtime::Actor;
use crate::state::tensors::{Inventory, Tensors, inventory};

/// The new layout of one sharded state.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Target {
    pub keepers: Keepers,
    /// Whether the keepers read their pieces from the checkpoint that is being restored.
    pub is_on_disk: bool,
}

/// One piece, of the state with this number in the order of their names.
pub(super) struct Parcel {
    pub state: usize,
    pub piece: usize,
    pub tensors: Tensors,
}

/// This member's part.
pub(super) struct Delivery {
    /// A digest of what all members must agree on.
    pub key: u64,
    /// Only holders know these, and one of them `tells` the other members.
    pub targets: Option<Vec<Target>>,
    pub tells: bool,
    /// Contiguous tensors, with the ranks that they go to.
    pub outgoing: Vec<(Parcel, Vec<usize>)>,
}

pub(super) struct Delivered {
    pub targets: Vec<Target>,
    pub parcels: Vec<Parcel>,
}

#[derive(Serialize, Deserialize)]
struct Label {
    state: usize,
    piece: usize,
    fetchers: Vec<usize>,
    inventory: Inventory,
}

#[derive(Serialize, Deserialize)]
struct Note {
    digest: Option<u64>,
    targets: Option<Vec<Target>>,
    labels: Vec<Label>,
}

pub(super) struct Courier;

impl Actor for Courier {
    const NAME: &'static str = "a move of sharded state";
    type Message = (Queued<Delivered>, Delivery);

    fn handle(&mut self, (place, delivery): Self::Message) {
        Group::in_turn(place, |group| delivery.run(group));
    }
}

impl Delivery {
    fn run(&self, group: &Group) -> Result<Delivered> {
        let start = Instant::now();
        // It allocates in the order of the stream, so its launches must come after that.
        let outcome = group.following_stream().run("piece transfer", |call| self.deliver(call))?;
        let delivered = outcome.ok_or(Error::StepAborted)?.value;
        let bytes = |parcel: &Parcel| parcel.tensors.values().map(Tensor::byte_len).sum::<usize>();
        let sent = self.outgoing.iter().map(|(parcel, fetchers)| bytes(parcel) * fetchers.len()).sum();
        for (direction, bytes) in [("sent", sent), ("received", delivered.parcels.iter().map(bytes).sum())] {
            let metrics = group.runtime().metrics().filter(|_| bytes > 0);
            metrics.into_iter().for_each(|metrics| metrics.count_transfer(direction, start.elapsed(), bytes));
        }
        Ok(delivered)
    }

    fn deliver(&self, call: &mut Call<'_>) -> collectives::Result<Delivered> {
        let label = |(parcel, fetchers): &(Parcel, Vec<usize>)| Label {
            state: parcel.state,
            piece: parcel.piece,
            fetchers: fetchers.clone(),
            inventory: inventory(&parcel.tensors),
        };
        let own = Note {
            digest: self.targets.as_ref().map(digest),
            targets: self.targets.clone().filter(|_| self.tells),
            labels: self.outgoing.iter().map(label).collect(),
        };
        let notes = call.share(&format!("a move of sharded state (layout {:08x})", self.key as u32), Ok(own))?;
        let first = notes.iter().find_map(|note| note.digest);
        let targets = self.targets.as_ref().or(notes.iter().find_map(|note| note.targets.as_ref()));
        match targets.filter(|_| notes.iter().all(|note| note.digest.is_none() || note.digest == first)) {
            Some(targets) => Ok(Delivered { targets: targets.clone(), parcels: self.exchange(call, &notes)? }),
            None => Err(call.mismatch(|rank| match notes[rank].digest {
                Some(digest) => format!("places the pieces as {:08x}", digest as u32),
                None => "needs its pieces".into(),
            })),
        }
    }

    fn exchange(&self, call: &mut Call<'_>, notes: &[Note]) -> collectives::Result<Vec<Parcel>> {
        let own = call.team().rank();
        let (mut sends, mut receives) = (vec![Vec::new(); notes.len()], vec![Vec::new(); notes.len()]);
        let (mut inputs, mut blocks, mut places, mut on_gpu, mut parcels) = (vec![], vec![], vec![], vec![], vec![]);
        for (sender, note) in notes.iter().enumerate() {
            for (number, label) in note.labels.iter().enumerate() {
                let (is_fetched, mut tensors) = (label.fetchers.contains(&own), Tensors::new());
                for (name, descriptor, is_on_gpu) in &label.inventory {
                    let len = descriptor.checked_bytes().map_err(collectives::Error::Invalid)?;
                    let sent = (sender == own).then(|| &self.outgoing[number].0.tensors[name]);
                    if *is_on_gpu {
                        let fetched = is_fetched.then(|| call.allocate_to_keep(descriptor)).transpose()?;
                        let send = sent.and_then(Tensor::device_buffer).map(|one| Role::Send(one, &label.fetchers));
                        let receive =
                            fetched.as_ref().and_then(Tensor::device_buffer).map(|one| Role::Receive(one, sender));
                        on_gpu.push((len, send.or(receive).unwrap_or(Role::None)));
                        tensors.extend(fetched.map(|tensor| (name.clone(), tensor)));
                    } else if let Some(sent) = sent {
                        let region = Region::run(Place::Input(inputs.len()), 0..len);
                        label.fetchers.iter().for_each(|&rank| sends[rank].push(region));
                        inputs.push(sent.data());
                    } else if is_fetched {
                        receives[sender].push(Region::run(Place::Output(blocks.len()), 0..len));
                        blocks.push(call.allocate(len, false)?);
                        places.push((parcels.len(), name, descriptor));
                    }
                }
                parcels.extend(is_fetched.then_some(Parcel { state: label.state, piece: label.piece, tensors }));
            }
        }
        let outputs = blocks.iter_mut().map(Block::buffer).collect();
        let [sends, receives] = [&sends, &receives].map(|each| each.iter().map(Vec::as_slice).collect());
        call.exchange(Exchange { inputs, outputs, sends, receives, same_to_all: false }, false)?;
        gpu::pass(call, on_gpu)?;
        for (block, (parcel, name, descriptor)) in blocks.into_iter().zip(places) {
            parcels[parcel].tensors.insert(name.clone(), block.into_tensor(descriptor.clone())?);
        }
        Ok(parcels)
    }
}
