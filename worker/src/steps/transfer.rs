//! The training state, and its copy to workers that do not have it.
//!
//! The state's tensors are laid end to end, and each sender sends one stripe of that to every receiver. A sender takes
//! its stripe at the start of the step and sends it in the background, while it computes. Tensors on the host and on a
//! GPU are laid out apart, and each stay where they are.
//!
//! Copying a stripe first stalls the job, so a state may lend tensors instead. The sender then hashes its stripe before
//! the step begins, and receivers check that. If the step has written it, the attempt fails, and the next one copies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use reknit_collectives::{
    self as collectives, Block, Call, DType, Descriptor, Element, Exchange, Place, Region, Stream, Tensor, TensorMut,
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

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

    /// Replaces the state with what another worker has saved.
    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()>;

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
type Manifest = Vec<(String, Descriptor, bool)>;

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

/// Where the tensors that are on the host, or those on a GPU, lie in a receiver's buffer.
struct Layout {
    /// Each one's number in the manifest, and its bytes.
    places: Vec<(usize, Range<usize>)>,
    len: usize,
}

impl Layout {
    fn new(manifest: &Manifest, on_gpu: bool) -> collectives::Result<Layout> {
        let mut layout = Layout { places: Vec::new(), len: 0 };
        for (number, (_, descriptor, _)) in manifest.iter().enumerate().filter(|(_, tensor)| tensor.2 == on_gpu) {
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

/// Starts to send this worker's stripe. `senders` are ranks in `group`, and all other members receive.
pub(super) fn send(group: &Group, senders: Vec<usize>, index: usize, state: &dyn State) -> Result<Handle<()>> {
    let mut tensors = state.try_save()?;
    let lent = if group.shared_station().spoils_loans.load(Relaxed) { BTreeMap::new() } else { state.lend()? };
    let lends = !lent.is_empty();
    tensors.extend(lent);
    let manifest = manifest(&tensors);
    let tensors: Vec<_> = tensors.into_values().collect();
    let (on_host, on_gpu) = (Layout::new(&manifest, false)?, Layout::new(&manifest, true)?);
    let parts = on_host.parts(on_host.stripe(index, senders.len()));
    let parts = parts.map(|(number, part, _)| tensors[number].byte_range(part)?.into_owned());
    let mut stripes = vec![(parts.collect::<Result<Vec<_>, _>>()?, false)];
    let lent = lends.then(|| checksum(stripes[0].0.iter().filter_map(Tensor::as_bytes)));
    if !on_gpu.places.is_empty() {
        // One piece with the gaps in it, so that a receiver takes it straight into place.
        let stripe = on_gpu.stripe(index, senders.len());
        let gpu =
            group.gpu().ok_or_else(|| Error::Invalid("the state is on a GPU that this worker was not given".into()))?;
        let whole = Descriptor { dtype: DType::U8, shape: vec![stripe.len()] };
        let copy = Tensor::on_gpu(gpu.allocate(stripe.len(), state.stream())?, whole)?;
        for (number, part, place) in on_gpu.parts(stripe.clone()) {
            let place = copy.byte_range(place.start - stripe.start..place.end - stripe.start)?;
            TensorMut::on_gpu(&place)?.copy_from(&tensors[number].byte_range(part)?)?;
        }
        stripes.push((vec![copy], true));
    }

    Ok(group.start_call(move |group| {
        let (start, mut bytes) = (Instant::now(), 0);
        let sent = group.run("state transfer", |call, _| {
            let offer = Offer { digest: digest(&manifest), manifest: (index == 0).then(|| manifest.clone()), lent };
            let (_, checksums) = agree(call, Some(offer))?;
            stripes.iter().try_for_each(|(parts, on_gpu)| {
                let regions: Vec<_> =
                    (0..).zip(parts).map(|(at, part)| Region::run(Place::Input(at), 0..part.byte_len())).collect();
                let ranks = 0..call.team().size();
                let exchange = Exchange {
                    inputs: parts.iter().map(Tensor::data).collect(),
                    outputs: Vec::new(),
                    sends: ranks
                        .clone()
                        .map(|rank| if senders.binary_search(&rank).is_ok() { &[] } else { &regions[..] })
                        .collect(),
                    receives: ranks.map(|_| &[][..]).collect(),
                    same_to_all: false,
                };
                call.exchange(exchange, *on_gpu).map(|()| bytes = call.bytes_sent())
            })?;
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
    }))
}

/// Fetches every stripe. Those on a GPU have only been launched.
pub(super) fn fetch(group: &Group, senders: &[usize]) -> Result<BTreeMap<String, Tensor<'static>>> {
    let start = Instant::now();
    let fetched = group.run("state transfer", |call, _| {
        let ((manifest, checksums), mut tensors) = (agree(call, None)?, BTreeMap::new());
        for on_gpu in [false, true] {
            let layout = Layout::new(&manifest, on_gpu)?;
            if layout.places.is_empty() {
                continue;
            }
            // A large tensor on the host gets a block of its own, so that the program can keep it without a copy.
            let (mut lens, mut homes) = (vec![0], BTreeMap::new());
            for (number, place) in &layout.places {
                let block = if !on_gpu && place.len() >= OWN_BLOCK { lens.len() } else { 0 };
                lens.resize(lens.len().max(block + 1), 0_usize);
                let start = lens[block].next_multiple_of(16);
                lens[block] = start + place.len();
                homes.insert(*number, (block, start));
            }
            let mut regions = vec![Vec::new(); call.team().size()];
            for (index, &rank) in senders.iter().enumerate() {
                let stripe = layout.stripe(index, senders.len());
                let at_home = |(number, part, _): (usize, Range<usize>, _)| {
                    let (block, start) = homes[&number];
                    Region::run(Place::Output(block), start + part.start..start + part.end)
                };
                regions[rank] = match on_gpu {
                    true => vec![Region::run(Place::Output(0), stripe)],
                    false => layout.parts(stripe).map(at_home).collect(),
                };
            }
            let mut blocks = lens.iter().map(|&len| call.allocate(len, on_gpu)).collect::<Result<Vec<_>, _>>()?;
            let exchange = Exchange {
                inputs: Vec::new(),
                outputs: blocks.iter_mut().map(Block::buffer).collect(),
                sends: vec![&[]; regions.len()],
                receives: regions.iter().map(Vec::as_slice).collect(),
                same_to_all: false,
            };
            call.exchange(exchange, on_gpu)?;
            let blocks = blocks.into_iter().map(Block::into_bytes).collect::<Result<Vec<_>, _>>()?;
            for (number, (block, start)) in homes {
                tensors.insert(manifest[number].0.clone(), blocks[block].part(start, manifest[number].1.clone())?);
            }
        }
        let layout = Layout::new(&manifest, false)?;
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

fn count(group: &Group, direction: &'static str, start: Instant, bytes: usize) {
    group.shared_station().metrics.iter().for_each(|metrics| metrics.count_transfer(direction, start.elapsed(), bytes));
}
