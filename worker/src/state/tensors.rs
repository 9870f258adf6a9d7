//! Named tensors, as the state is saved and sent.

use std::collections::BTreeMap;

use reknit_collectives::{Descriptor, Tensor};

use crate::error::Result;

/// The tensor that Reknit adds to the state of a loop that has cursors in its data.
pub(crate) const CURSORS: &str = "__cursors__";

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
