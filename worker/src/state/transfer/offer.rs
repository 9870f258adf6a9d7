//! What the members of a transfer say to each other before and after the state itself.
//!
//! Copying a stripe first stalls the job, so a state may lend tensors instead. The sender then takes a checksum of its
//! stripe before the step begins, and receivers check that. If the step has written it, the attempt fails, and the next
//! one copies. On a GPU the state takes the checksums itself, and the next attempt waits for the transfer.

use std::collections::BTreeMap;
use std::thread;

use reknit_collectives::{self as collectives, Call};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::digest::digest;
use crate::state::tensors::Inventory;

/// The step waits for a checksum, so that takes a thread for each so many parts, up to a number that fills a memory bus.
const PARTS_PER_THREAD: usize = 16;
const MOST_THREADS: usize = 8;
const SAMPLE: usize = 1 << 10;
const SAMPLE_EVERY: usize = 64 << 10;

/// What a sender says before it sends. Only the first one spells the inventory out.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub digest: u64,
    pub inventory: Option<Inventory>,
    /// If any of its stripe on the host is lent.
    pub lent: Option<Checksum>,
    pub lent_on_gpu: GpuChecksums,
}

/// By the tensors' names.
pub(super) type GpuChecksums = BTreeMap<String, i64>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Checksum {
    value: u64,
    /// For each of the stripe's parts: whether only evenly spaced runs of it were read.
    is_sampled: Vec<bool>,
}

impl Checksum {
    pub fn new(parts: &[&[u8]], is_sampled: Vec<bool>) -> Checksum {
        Checksum { value: checksum(&Vec::from_iter(parts.iter().copied().zip(is_sampled.iter().copied()))), is_sampled }
    }

    pub fn fits(&self, parts: &[&[u8]]) -> bool {
        self.value == Checksum::new(parts, self.is_sampled.clone()).value
    }
}

fn hash(&(part, is_sampled): &(&[u8], bool)) -> u64 {
    match is_sampled {
        true => part.chunks(SAMPLE_EVERY).fold(0, |hash, run| xxh3_64_with_seed(&run[..run.len().min(SAMPLE)], hash)),
        false => xxh3_64(part),
    }
}

fn checksum(parts: &[(&[u8], bool)]) -> u64 {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(MOST_THREADS).min(1 + parts.len() / PARTS_PER_THREAD);
    let share = |first| {
        let own = parts.iter().enumerate().skip(first).step_by(threads);
        own.fold(0, |all, (at, part)| all ^ digest(&(at, hash(part))))
    };
    thread::scope(|scope| {
        let spawn = |first| (first, thread::Builder::new().spawn_scoped(scope, move || share(first)));
        let others = Vec::from_iter((1..threads).map(spawn));
        others.into_iter().fold(share(0), |all, (first, thread)| {
            all ^ thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| share(first))
        })
    })
}

/// Each rank's hashes of parts: a sender's of its stripe, and a receiver's of all stripes in turn.
pub(super) struct Hashes(Vec<Vec<Option<u64>>>);

impl Hashes {
    /// This member has these `parts`. One that is `None` must travel in any case.
    pub fn share<'a>(
        call: &mut Call<'_>,
        parts: impl Iterator<Item = Option<&'a [u8]>>,
        terms: &Terms,
    ) -> collectives::Result<Hashes> {
        if !terms.compares {
            return Ok(Hashes(Vec::new()));
        }
        let own = Vec::from_iter(parts.map(|part| part.map(xxh3_64)));
        call.share("the hashes of the state", Ok(own)).map(Hashes)
    }

    /// Whether `receiver` has the `part` of the stripe of `sender` already. That stripe comes after `before` parts.
    pub fn has(&self, receiver: usize, sender: usize, before: usize, part: usize) -> bool {
        let hash = |rank: usize, at: usize| *self.0.get(rank)?.get(at)?;
        hash(sender, part).is_some_and(|sent| hash(receiver, before + part) == Some(sent))
    }
}

/// Whether every receiver has found the lent stripes as their senders had hashed them.
pub(super) fn all_intact(call: &mut Call<'_>, lent: &[Option<Checksum>], here: bool) -> collectives::Result<bool> {
    Ok(lent.iter().all(Option::is_none) || call.share("the check of the state", Ok(here))?.into_iter().all(|one| one))
}

/// What the members have agreed on.
pub(super) struct Terms {
    pub inventory: Inventory,
    /// For each rank.
    pub checksums: Vec<Option<Checksum>>,
    /// Those of all senders.
    pub lent_on_gpu: GpuChecksums,
    /// Whether any receiver has tensors on the host that may be the job's already.
    compares: bool,
}

/// Shares the offers, and checks that they are of one state.
pub(super) fn agree(call: &mut Call<'_>, own: Option<Offer>, has_homes: bool) -> collectives::Result<Terms> {
    let (offers, homes): (Vec<_>, Vec<_>) = call.share("state_transfer()", Ok((own, has_homes)))?.into_iter().unzip();
    let first = offers.iter().flatten().next();
    match first.filter(|first| offers.iter().flatten().all(|offer| offer.digest == first.digest)) {
        Some(Offer { inventory: Some(inventory), .. }) => Ok(Terms {
            inventory: inventory.clone(),
            checksums: offers.iter().map(|offer| offer.as_ref()?.lent.clone()).collect(),
            lent_on_gpu: offers.iter().flatten().flat_map(|offer| offer.lent_on_gpu.clone()).collect(),
            compares: homes.contains(&true),
        }),
        _ => Err(call.mismatch(|rank| match &offers[rank] {
            Some(offer) => format!("holds a state with layout {:08x}", offer.digest as u32),
            None => "needs the state".into(),
        })),
    }
}
