//! The choice between the two algorithms for a large all-reduce.

use std::ops::Range;

use super::headers::RADIX;
use super::{Wire, reduce, ring};
use crate::{Order, Reduction, Result, Team};

/// The direct algorithm takes the fewest hops. The ring saves nothing on one host, nor among lone workers that are so
/// few that their headers link them all anyway.
fn is_direct(team: &Team) -> bool {
    let hosts = team.hosts().count();
    hosts == 1 || hosts == team.size() && hosts <= RADIX
}

/// Sends the next of the pieces with which the coming [`all_reduce`] of `terms` begins.
pub(crate) fn send_first_terms(wire: &mut Wire<'_>, terms: &[&[u8]], order: Option<&Order>) -> Result<()> {
    let send = if is_direct(wire.team()) { reduce::send_first_terms } else { ring::send_first_terms };
    send(wire, terms, order)
}

/// Without `terms`, `output` is this rank's one term. If the call fails, `finished` gets the bytes of `output` that hold
/// the result. No others have been written.
pub(crate) fn all_reduce(
    wire: &mut Wire<'_>,
    terms: Option<&[&[u8]]>,
    output: &mut [u8],
    reduction: Reduction<'_>,
    finished: &mut Vec<Range<usize>>,
) -> Result<()> {
    let run = if is_direct(wire.team()) { reduce::all_reduce } else { ring::all_reduce };
    run(wire, terms, output, reduction, finished)
}
