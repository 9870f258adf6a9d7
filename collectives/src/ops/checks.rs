//! Checking the outlines in the members' headers against each other.

use crate::call_state::CallState;
use crate::nested::{Clash, Outline};
use crate::settle::Settled;
use crate::{Error, Result};

/// The bytes of each member's items, once all of them are known to be within the limits.
pub(super) fn check_outlines<'o, D>(
    call: &CallState<'_>,
    signature: &str,
    settled: &Settled<D>,
    outlines: impl Iterator<Item = &'o [Outline]> + Clone,
) -> Result<Vec<Vec<usize>>> {
    let structure = |items: &'o [Outline]| items.iter().find(|item| item.as_tensor().is_none());
    let structures: Vec<_> = outlines.clone().map(structure).collect();
    if structures.iter().any(Option::is_some) && (0..structures.len()).any(|rank| settled.takes_only_plain(rank)) {
        return Err(call.host().mismatch(|rank| match structures[rank] {
            Some(structure) => format!("called {signature} with {structure}"),
            None if settled.takes_only_plain(rank) => format!("called {signature} for plain tensors"),
            None => format!("called {signature}"),
        }));
    }
    let uses_gpu = |rank: usize| outlines.clone().nth(rank).unwrap_or_default().iter().any(Outline::uses_gpu);
    if outlines.clone().flatten().any(Outline::uses_gpu) && !(0..structures.len()).all(|rank| settled.has_gpu(rank)) {
        return Err(call.host().mismatch(|rank| match (uses_gpu(rank), settled.has_gpu(rank)) {
            (_, false) => format!("called {signature}, and has no GPU"),
            (true, _) => format!("called {signature} with a tensor on a GPU"),
            _ => format!("called {signature}"),
        }));
    }
    let sizes: Vec<Result<_, String>> = outlines.map(|items| items.iter().map(Outline::check).collect()).collect();
    call.host().all_usable(signature, sizes)
}

pub(super) fn clash(call: &CallState<'_>, signature: &str, clash: &Clash) -> Error {
    call.host().mismatch(|rank| format!("called {signature} with {}", clash.held_by(rank)))
}
