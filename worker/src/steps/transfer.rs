//! The training state, and its copy to workers that do not have it.
//!
//! The state's tensors are laid end to end, and each sender sends one stripe of that to every receiver. A sender takes
//! its stripe at the start of the step and sends it in the background, while it computes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use reknit_collectives::{
    self as collectives, Buffer, BufferMut, Call, Descriptor, Element, Exchange, Place, Region, Storage, Tensor,
};
use serde::{Deserialize, Serialize};

use crate::{Error, Group, Handle, Result, digest};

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

    /// Replaces the state with what another worker has saved.
    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()>;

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

type Manifest = Vec<(String, Descriptor)>;

fn manifest(tensors: &BTreeMap<String, Tensor<'_>>) -> Manifest {
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.descriptor().clone())).collect()
}

/// What a sender says before it sends. Only the first one spells the manifest out.
#[derive(Serialize, Deserialize)]
struct Offer {
    digest: u64,
    manifest: Option<Manifest>,
}

/// Where each tensor lies in a receiver's buffer, and the buffer's size.
fn lay_out(manifest: &Manifest) -> Result<(Vec<Range<usize>>, usize), String> {
    let mut end: usize = 0;
    let place = |(_, descriptor): &(String, Descriptor)| {
        let start = end.next_multiple_of(16);
        end = start + descriptor.checked_bytes()?;
        if end <= Descriptor::MAX_BYTES {
            Ok(start..end)
        } else {
            Err("the state is over the limit of 1 TiB".to_owned())
        }
    };
    Ok((manifest.iter().map(place).collect::<Result<_, _>>()?, end))
}

/// The parts of the tensors that fall into stripe `index` of `count`: each tensor's number, and a range of the buffer.
fn stripe(places: &[Range<usize>], len: usize, index: usize, count: usize) -> Vec<(usize, Range<usize>)> {
    let (start, end) = (len * index / count, len * (index + 1) / count);
    let parts = places.iter().map(|place| place.start.max(start)..place.end.min(end)).enumerate();
    parts.filter(|(_, part)| !part.is_empty()).collect()
}

/// Shares the offers, checks that they are of one state, and returns its manifest.
fn agree(call: &mut Call<'_>, own: Option<Offer>) -> collectives::Result<Manifest> {
    let offers = call.share("state_transfer()", Ok(own))?;
    let first = offers.iter().flatten().next();
    match first.filter(|first| offers.iter().flatten().all(|offer| offer.digest == first.digest)) {
        Some(Offer { manifest: Some(manifest), .. }) => Ok(manifest.clone()),
        _ => Err(call.mismatch(|rank| match &offers[rank] {
            Some(offer) => format!("holds a state with layout {:08x}", offer.digest as u32),
            None => "needs the state".into(),
        })),
    }
}

/// Starts to send this worker's stripe. `senders` are ranks in `group`, and all other members receive.
pub(super) fn send(group: &Group, senders: Vec<usize>, index: usize, state: &dyn State) -> Result<Handle<()>> {
    let tensors = state.try_save()?;
    let manifest = manifest(&tensors);
    let (places, len) = lay_out(&manifest).map_err(Error::Invalid)?;
    let tensors: Vec<_> = tensors.into_values().collect();
    let take = |(number, part): (usize, Range<usize>)| {
        let start = places[number].start;
        tensors[number].byte_range(part.start - start..part.end - start)?.into_owned()
    };
    let parts = stripe(&places, len, index, senders.len()).into_iter().map(take).collect::<Result<Vec<_>, _>>()?;

    Ok(group.start_call(move |group| {
        let sent = group.run("state transfer", |call, _| {
            agree(call, Some(Offer { digest: digest(&manifest), manifest: (index == 0).then(|| manifest.clone()) }))?;
            let regions: Vec<_> =
                (0..).zip(&parts).map(|(at, part)| Region::run(Place::Input(at), 0..part.byte_len())).collect();
            let ranks = 0..call.team().size();
            call.exchange(Exchange {
                inputs: parts.iter().filter_map(Tensor::as_bytes).map(Buffer::Host).collect(),
                outputs: Vec::new(),
                sends: ranks
                    .clone()
                    .map(|rank| if senders.binary_search(&rank).is_ok() { &[] } else { &regions[..] })
                    .collect(),
                receives: ranks.map(|_| &[][..]).collect(),
            })
        });
        sent.map(drop)
    }))
}

/// Fetches every stripe, and only then replaces `state`.
pub(super) fn fetch(group: &Group, senders: &[usize], state: &mut dyn State) -> Result<()> {
    let fetched = group.run("state transfer", |call, _| {
        let manifest = agree(call, None)?;
        let (places, len) = lay_out(&manifest).map_err(collectives::Error::Invalid)?;
        let mut regions = vec![Vec::new(); call.team().size()];
        for (index, &rank) in senders.iter().enumerate() {
            let parts = stripe(&places, len, index, senders.len());
            regions[rank] = parts.into_iter().map(|(_, part)| Region::run(Place::Output(0), part)).collect();
        }
        let mut buffer = Storage::zeroed(len)?;
        call.exchange(Exchange {
            inputs: Vec::new(),
            outputs: vec![BufferMut::Host(&mut buffer)],
            sends: vec![&[]; regions.len()],
            receives: regions.iter().map(Vec::as_slice).collect(),
        })?;
        let buffer = Arc::new(buffer);
        let named = |((name, descriptor), place)| Ok((name, Tensor::within(&buffer, place, descriptor)?));
        manifest.into_iter().zip(places).map(named).collect()
    })?;
    state.load(fetched.ok_or(Error::StepAborted)?.value)
}
