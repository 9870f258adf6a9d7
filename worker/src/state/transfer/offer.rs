//! What the members of a transfer say to each other before and after the state itself.
//!
//! Copying a stripe first stalls the job, so a state may lend tensors instead. The sender then takes a checksum of its
//! stripe before the step begins, and receivers check that. If the step has written it, the attempt fails, and the next
//! one copies.

use reknit_collectives::{self as collectives, Call};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::state::tensors::Inventory;

/// How much of a stripe its checksum reads at most, since the step waits for that, and in runs of how many bytes.
const CHECKED: usize = 8 << 20;
const RUN: usize = 1 << 10;

/// What a sender says before it sends. Only the first one spells the inventory out.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub digest: u64,
    pub inventory: Option<Inventory>,
    pub lent: Checksums,
}

/// Those of a sender's stripe on the host and of its share on a GPU, if any of that is lent.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Checksums {
    pub on_host: Option<u64>,
    pub on_gpu: Option<u64>,
}

/// That of a stripe's `parts`. Of a large stripe it reads evenly spaced runs.
pub(super) fn checksum(parts: &[&[u8]]) -> u64 {
    let (mut hasher, len) = (Xxh3::new(), parts.iter().map(|part| part.len()).sum::<usize>());
    let runs = parts.iter().flat_map(|part| part.chunks(RUN * len.div_ceil(CHECKED).max(1)));
    runs.for_each(|run| hasher.update(&run[..run.len().min(RUN)]));
    hasher.digest()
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
pub(super) fn all_intact(call: &mut Call<'_>, lent: &[Checksums], here: bool) -> collectives::Result<bool> {
    Ok(lent.iter().all(|one| *one == Checksums::default())
        || call.share("the check of the state", Ok(here))?.into_iter().all(|one| one))
}

/// What the members have agreed on.
pub(super) struct Terms {
    pub inventory: Inventory,
    /// For each rank.
    pub checksums: Vec<Checksums>,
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
            checksums: offers.iter().map(|offer| offer.as_ref().map(|offer| offer.lent).unwrap_or_default()).collect(),
            compares: homes.contains(&true),
        }),
        _ => Err(call.mismatch(|rank| match &offers[rank] {
            Some(offer) => format!("holds a state with layout {:08x}", offer.digest as u32),
            None => "needs the state".into(),
        })),
    }
}
