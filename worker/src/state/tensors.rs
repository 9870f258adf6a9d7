//! Named tensors, as the state is saved and sent.

use std::collections::BTreeMap;
use std::ops::Range;

use reknit_collectives::{Descriptor, Tensor};

use crate::error::Result;

/// The tensor that Reknit adds to the state of a loop that has cursors in its data.
pub(crate) const CURSORS: &str = "__cursors__";

/// How much of a tensor is copied at a time, if the host cannot read it where it is.
const RUN: usize = 4 << 20;

pub type Tensors = BTreeMap<String, Tensor<'static>>;

/// Each tensor's name and descriptor, and whether it is on a GPU.
pub(super) type Inventory = Vec<(String, Descriptor, bool)>;

pub(super) fn inventory(tensors: &BTreeMap<String, Tensor<'_>>) -> Inventory {
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.descriptor().clone(), tensor.is_on_gpu())).collect()
}

/// A contiguous copy on the host.
pub(super) fn copy_to_host(tensor: &Tensor<'_>) -> Result<Tensor<'static>> {
    Ok(if tensor.is_on_gpu() { tensor.to_host()?.into_owned()? } else { tensor.copied()? })
}

/// Gives `take` these `bytes` of `tensor` on the host, in row-major order, until it returns false. Says whether it took all.
pub(super) fn read_runs(
    tensor: &Tensor<'_>,
    bytes: Range<usize>,
    take: &mut impl FnMut(&[u8]) -> Result<bool>,
) -> Result<bool> {
    if let Some(all) = tensor.as_bytes() {
        return take(&all[bytes]);
    }
    // A strided tensor is packed some rows at a time.
    let rows = if tensor.is_on_gpu() { 1 } else { tensor.shape().first().copied().unwrap_or(1) };
    let count = rows.min(tensor.byte_len().div_ceil(RUN));
    let mut start = 0;
    for slab in if count > 1 { tensor.split(count)? } else { vec![tensor.clone()] } {
        let own = overlap(&bytes, start, slab.byte_len());
        start += slab.byte_len();
        if own.is_empty() {
            continue;
        }
        let slab = slab.contiguous()?;
        for at in own.clone().step_by(RUN) {
            if !take(slab.byte_range(at..own.end.min(at + RUN))?.to_host()?.as_bytes().unwrap_or_default())? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Which of the `len` bytes from `start` on are in `range`, counted from `start`.
pub(super) fn overlap(range: &Range<usize>, start: usize, len: usize) -> Range<usize> {
    range.start.saturating_sub(start).min(len)..range.end.saturating_sub(start).min(len)
}
