//! What the members of a transfer say to each other before and after the state itself.
//!
//! Copying a stripe first stalls the job, so a state may lend tensors instead. The sender then hashes its stripe before
//! the step begins, and receivers check that. If the step has written it, the attempt fails, and the next one copies.

use reknit_collectives::{self as collectives, Call};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::state::tensors::Inventory;

/// What a sender says before it sends. Only the first one spells the inventory out.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub digest: u64,
    pub inventory: Option<Inventory>,
    /// The checksum of its stripe on the host, if any of that is lent.
    pub lent: Option<u64>,
}

pub(super) fn checksum<'a>(parts: impl Iterator<Item = &'a [u8]>) -> u64 {
    let mut hasher = Xxh3::new();
    parts.for_each(|part| hasher.update(part));
    hasher.digest()
}

/// Whether every receiver has found the lent stripes as their senders had hashed them.
pub(super) fn all_intact(call: &mut Call<'_>, lent: &[Option<u64>], here: bool) -> collectives::Result<bool> {
    Ok(lent.iter().all(Option::is_none) || call.share("the check of the state", Ok(here))?.into_iter().all(|one| one))
}

/// Shares the offers, checks that they are of one state, and returns its inventory and each rank's checksum.
pub(super) fn agree(call: &mut Call<'_>, own: Option<Offer>) -> collectives::Result<(Inventory, Vec<Option<u64>>)> {
    let offers = call.share("state_transfer()", Ok(own))?;
    let first = offers.iter().flatten().next();
    match first.filter(|first| offers.iter().flatten().all(|offer| offer.digest == first.digest)) {
        Some(Offer { inventory: Some(inventory), .. }) => {
            Ok((inventory.clone(), offers.iter().map(|offer| offer.as_ref()?.lent).collect()))
        }
        _ => Err(call.mismatch(|rank| match &offers[rank] {
            Some(offer) => format!("holds a state with layout {:08x}", offer.digest as u32),
            None => "needs the state".into(),
        })),
    }
}
