//! Digests of the state, by which members find out that they differ.

use std::collections::BTreeMap;

use reknit_collectives::Tensor;
use xxhash_rust::xxh3::Xxh3;

use super::tensors::read_runs;
use crate::digest::digest;
use crate::error::Result;

/// The most tensors whose names fit one message, however long they are.
const MOST_ITEMS: usize = 6000;
const LONGEST_NAME: usize = 150;

/// A digest of each of a state's tensors.
pub(crate) struct Digests(BTreeMap<String, u64>);

impl Digests {
    pub fn of_tensors(tensors: &BTreeMap<String, Tensor<'_>>) -> Result<Digests> {
        let of_one = |(name, tensor): (&String, &Tensor<'_>)| {
            let mut hasher = Xxh3::with_seed(digest(tensor.descriptor()));
            read_runs(tensor, 0..tensor.byte_len(), &mut |run| {
                hasher.update(run);
                Ok(true)
            })?;
            Ok((name.clone(), hasher.digest()))
        };
        tensors.iter().map(of_one).collect::<Result<_>>().map(Digests)
    }

    pub fn whole(&self) -> u64 {
        digest(&self.0)
    }

    /// For the coordinator, which names the tensors that differ.
    pub fn items(&self) -> BTreeMap<String, u64> {
        let shown = |name: &str| match name {
            "__reknit__" => "its numbers and other plain values".into(),
            _ => {
                name[..(0..=LONGEST_NAME.min(name.len())).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0)].into()
            }
        };
        self.0.iter().take(MOST_ITEMS).map(|(name, digest)| (shown(name), *digest)).collect()
    }
}
