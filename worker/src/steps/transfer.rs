//! The training state, and its copy to workers that do not have it.
//!
//! The state's tensors are laid end to end, and each sender sends one stripe of that to every receiver. A sender takes
//! its stripe at the start of the step and sends it in the background, while it computes. Tensors on a GPU stay there, and
//! travel as [`Pieces`].
//!
//! Copying a stripe first stalls the job, so a state may lend tensors instead. The sender then hashes its stripe before
//! the step begins, and receivers check that. If the step has written it, the attempt fails, and the next one copies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use reknit_collectives::{
    self as collectives, Block, Call, Descriptor, Element, Exchange, Place, Region, Stream, Tensor,
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::pieces::Pieces;
use crate::{Error, Group, Handle, Result, digest};

/// A received tensor of this many bytes shares its memory with no other. The Python package relies on it.
const OWN_BLOCK: usize = 1 << 20;

/// Everything that a worker needs in order to take the next step: weights, optimizer moments, counters.
pub trait State {
    /// The state's tensors, by name. Borrowed ones are copied if they have to be sent; shared ones are sent as they
    /// are, and must not change before the step commits.
    fn save(&self) -> BTreeMap<String, Tensor<'_>>;

    /// [`save`](State::save), for a state that may turn out to be unsendable.
    #[doc(hidden)]
    fn try_save(&self) -> Result<BTreeMap<String, Tensor<'_>>> {
        Ok(self.save())
    }

    /// Some of the saved tensors again, shared, to be sent from where they are though a step may write them.
    #[doc(hidden)]
    fn lend(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(BTreeMap::new())
    }

    /// Tensors on a GPU, under their saved names, into which a joiner may receive the job's. [`load`](State::load) is
    /// then given these same tensors, and the joiner needs no room for a second copy. If the transfer fails they hold
    /// garbage until the next one.
    fn homes(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(BTreeMap::new())
    }

    /// Replaces the state with what another worker has saved.
    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()>;

    /// Runs on every member after a checkpoint has been loaded. Change settings here, such as the rate.
    fn on_restore(&mut self) -> Result<()> {
        Ok(())
    }

    /// The stream on which the state's tensors on a GPU are used.
    fn stream(&self) -> Stream {
        Stream::default()
    }

    /// What workers compare in order to know that they have the same model. The default describes what
    /// [`save`](State::save) gives, so override it if that changes as training goes on.
    fn fingerprint(&self) -> String {
        let tensors = self.save();
        let elements: usize = tensors.values().map(|tensor| tensor.descriptor().elements()).sum();
        format!("{} tensors of {elements} elements (layout {:08x})", tensors.len(), digest(&manifest(&tensors)) as u32)
    }
}

/// No state.
impl State for () {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        BTreeMap::new()
    }

    fn load(&mut self, _: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        Ok(())
    }
}

/// A flat vector of a fixed length.
impl<T: Element> State for Vec<T> {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        [("values".into(), Tensor::from(&self[..]))].into()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        *self = tensors.get("values").ok_or_else(|| Error::Invalid("the state has no values".into()))?.to_vec()?;
        Ok(())
    }
}

/// Each tensor's name and descriptor, and whether it is on a GPU.
pub(super) type Manifest = Vec<(String, Descriptor, bool)>;

fn manifest(tensors: &BTreeMap<String, Tensor<'_>>) -> Manifest {
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.descriptor().clone(), tensor.is_on_gpu())).collect()
}

/// What a sender says before it sends. Only the first one spells the manifest out.
#[derive(Serialize, Deserialize)]
struct Offer {
    digest: u64,
    manifest: Option<Manifest>,
    /// The checksum of its stripe on the host, if any of that is lent.
    lent: Option<u64>,
}

fn checksum<'a>(parts: impl Iterator<Item = &'a [u8]>) -> u64 {
    let mut hasher = Xxh3::new();
    parts.for_each(|part| hasher.update(part));
    hasher.digest()
}

/// Whether every receiver has found the lent stripes as their senders had hashed them.
fn all_intact(call: &mut Call<'_>, lent: &[Option<u64>], here: bool) -> collectives::Result<bool> {
    Ok(lent.iter().all(Option::is_none) || call.share("the check of the state", Ok(here))?.into_iter().all(|one| one))
}

/// The tensors that are on the host, end to end.
struct Layout {
    /// Each one's number in the manifest, and its bytes.
    places: Vec<(usize, Range<usize>)>,
    len: usize,
}

impl Layout {
    fn new(manifest: &Manifest) -> collectives::Result<Layout> {
        let mut layout = Layout { places: Vec::new(), len: 0 };
        for (number, (_, descriptor, _)) in manifest.iter().enumerate().filter(|(_, tensor)| !tensor.2) {
            let start = layout.len.next_multiple_of(16);
            layout.len = start + descriptor.checked_bytes().map_err(collectives::Error::Invalid)?;
            layout.places.push((number, start..layout.len));
            if layout.len > Descriptor::MAX_BYTES {
                return Err(collectives::Error::Invalid("the state is over the limit of 1 TiB".into()));
            }
        }
        Ok(layout)
    }

    fn stripe(&self, index: usize, count: usize) -> Range<usize> {
        self.len * index / count..self.len * (index + 1) / count
    }

    /// The parts of the tensors that fall into `stripe`: each tensor's number, a range of it, and one of the buffer.
    fn parts(&self, stripe: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        self.places.iter().filter_map(move |(number, place)| {
            let part = place.start.max(stripe.start)..place.end.min(stripe.end);
            (!part.is_empty()).then(|| (*number, part.start - place.start..part.end - place.start, part))
        })
    }
}

/// Shares the offers, checks that they are of one state, and returns its manifest and each rank's checksum.
fn agree(call: &mut Call<'_>, own: Option<Offer>) -> collectives::Result<(Manifest, Vec<Option<u64>>)> {
    let offers = call.share("state_transfer()", Ok(own))?;
    let first = offers.iter().flatten().next();
    match first.filter(|first| offers.iter().flatten().all(|offer| offer.digest == first.digest)) {
        Some(Offer { manifest: Some(manifest), .. }) => {
            Ok((manifest.clone(), offers.iter().map(|offer| offer.as_ref()?.lent).collect()))
        }
        _ => Err(call.mismatch(|rank| match &offers[rank] {
            Some(offer) => format!("holds a state with layout {:08x}", offer.digest as u32),
            None => "needs the state".into(),
        })),
    }
}

/// Sends this worker's part: in the background, unless its share on a GPU is too large to copy. `senders` are ranks in
/// `group`, and all other members receive.
pub(super) fn send(group: &Group, senders: Vec<usize>, index: usize, state: &dyn State) -> Result<Option<Handle<()>>> {
    let mut tensors = state.try_save()?;
    let lent = if group.shared_station().spoils_loans.load(Relaxed) { BTreeMap::new() } else { state.lend()? };
    let lends = !lent.is_empty();
    tensors.extend(lent);
    let manifest = manifest(&tensors);
    let tensors: Vec<_> = tensors.into_values().collect();
    let layout = Layout::new(&manifest)?;
    let parts = layout.parts(layout.stripe(index, senders.len()));
    let parts = parts.map(|(number, part, _)| tensors[number].byte_range(part)?.into_owned());
    let stripe = parts.collect::<Result<Vec<_>, _>>()?;
    let lent = lends.then(|| checksum(stripe.iter().filter_map(Tensor::as_bytes)));
    let share = Pieces::new(&manifest, senders.len())?.share(index, &tensors);
    let (in_background, share) = share.copied(group.gpu(), state.stream()).map_or((false, share), |copy| (true, copy));

    let work = move |group: &Group| {
        let (start, mut bytes) = (Instant::now(), 0);
        let sent = group.run("state transfer", |call, _| {
            let offer = Offer { digest: digest(&manifest), manifest: (index == 0).then(|| manifest.clone()), lent };
            let (_, checksums) = agree(call, Some(offer))?;
            let (ranks, receives) = (0..call.team().size(), |rank: &usize| senders.binary_search(rank).is_err());
            let regions: Vec<_> =
                (0..).zip(&stripe).map(|(at, part)| Region::run(Place::Input(at), 0..part.byte_len())).collect();
            let exchange = Exchange {
                inputs: stripe.iter().map(Tensor::data).collect(),
                outputs: Vec::new(),
                sends: ranks.clone().map(|rank| if receives(&rank) { &regions[..] } else { &[] }).collect(),
                receives: vec![&[]; ranks.len()],
                same_to_all: false,
            };
            call.exchange(exchange, false)?;
            share.send(call, &ranks.filter(receives).collect::<Vec<_>>())?;
            bytes = call.bytes_sent();
            all_intact(call, &checksums, true)
        });
        if sent?.is_some_and(|intact| !intact.value) {
            let station = group.shared_station();
            station.spoils_loans.store(true, Relaxed);
            tracing::warn!("{}: a step has written the state, so joiners get a copy from now on", station.config.name);
            return Err(Error::StepAborted);
        }
        count(group, "sent", start, bytes);
        Ok(())
    };
    if in_background { Ok(Some(group.start_call(work))) } else { work(group).map(|()| None) }
}

type Tensors = BTreeMap<String, Tensor<'static>>;

/// Fetches the whole state. Tensors on a GPU go into their `homes`, if they have any.
pub(super) fn fetch(group: &Group, senders: &[usize], homes: &Tensors) -> Result<Tensors> {
    let start = Instant::now();
    let fetched = group.run("state transfer", |call, _| {
        let (manifest, checksums) = agree(call, None)?;
        let layout = Layout::new(&manifest)?;
        let mut tensors = fetch_stripes(call, &manifest, &layout, senders)?;
        tensors.extend(Pieces::new(&manifest, senders.len())?.fetch(call, &manifest, senders, homes)?);
        let bytes = |(number, part, _): (usize, Range<usize>, _)| tensors[&manifest[number].0].as_bytes()?.get(part);
        let received = |index| checksum(layout.parts(layout.stripe(index, senders.len())).filter_map(bytes));
        let intact =
            senders.iter().enumerate().all(|(index, &rank)| checksums[rank].is_none_or(|sent| sent == received(index)));
        Ok(all_intact(call, &checksums, intact)?.then_some(tensors))
    })?;
    let tensors = fetched.and_then(|fetched| fetched.value).ok_or(Error::StepAborted)?;
    count(group, "received", start, tensors.values().map(Tensor::byte_len).sum());
    Ok(tensors)
}

/// The tensors that are on the host.
fn fetch_stripes(
    call: &mut Call<'_>,
    manifest: &Manifest,
    layout: &Layout,
    senders: &[usize],
) -> collectives::Result<Tensors> {
    // A large tensor gets a block of its own, so that the program can keep it without a copy.
    let (mut lens, mut places) = (vec![0], BTreeMap::new());
    for (number, place) in &layout.places {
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
        Ok((manifest[number].0.clone(), blocks[block].part(start, manifest[number].1.clone())?))
    };
    places.into_iter().map(tensor).collect()
}

fn count(group: &Group, direction: &'static str, start: Instant, bytes: usize) {
    group.shared_station().metrics.iter().for_each(|metrics| metrics.count_transfer(direction, start.elapsed(), bytes));
}
