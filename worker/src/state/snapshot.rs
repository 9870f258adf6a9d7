//! Sharing a checkpoint out among its writers, and copying this worker's part.
//!
//! The replicated tensors are laid end to end and cut into one stripe for each writer. Each piece of sharded state is
//! written by one of its keepers.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::{RunId, Seat};

use super::checkpoint::{Contents, Cutting, Entry, Origin, Snapshot};
use super::interface::State;
use super::shards::States;
use super::tensors::copy_to_host;
use crate::digest::digest;
use crate::error::Result;

/// What this worker writes of one try at a checkpoint.
pub(crate) struct Assignment {
    /// As in [`Snapshot`].
    draft: u64,
    number: usize,
    parts: Option<usize>,
    pieces: BTreeMap<String, BTreeSet<usize>>,
}

impl Assignment {
    /// The part of `writers[number]`. It fails if a piece has no keeper among them.
    pub fn among(writers: &[Seat], number: usize, draft: u64, states: &States) -> Result<Assignment, String> {
        let present = BTreeSet::from_iter(writers);
        let own_pieces = |(name, shards): (&String, &super::shards::Shards)| {
            let (keepers, sizes) = (shards.keepers_among(|seat| present.contains(&seat)), shards.cut().sizes());
            let chosen = keepers.senders(sizes.into_iter().enumerate(), writers).map_err(|_| {
                format!(
                    "some pieces of {name} have no keeper that can write. All workers need the same checkpoint \
                     settings, and a directory that they share"
                )
            })?;
            let own = chosen.into_iter().filter(|&(_, writer)| writer == writers[number]).map(|(piece, _)| piece);
            Ok((name.clone(), own.collect()))
        };
        let pieces = states.iter().map(own_pieces).collect::<Result<_, String>>()?;
        Ok(Assignment { draft: digest(&(draft, writers)), number, parts: Some(writers.len()), pieces })
    }

    /// All that this worker has, for one that cannot agree with the others on who writes what.
    pub fn everything(rank: usize, draft: u64, states: &States) -> Assignment {
        let pieces = states.iter().map(|(name, shards)| (name.clone(), BTreeSet::from_iter(shards.kept()))).collect();
        Assignment { draft, number: rank, parts: None, pieces }
    }

    /// Copies that part of `state`. The checkpoint is completed only if all writers give the same `common` digest.
    pub fn snapshot(self, run: RunId, origin: Origin, state: &dyn State, common: u64) -> Result<Snapshot> {
        let Assignment { draft, number, parts, pieces } = self;
        let (tensors, states) = (state.try_save()?, state.shards());
        let total: usize = tensors.values().map(|tensor| tensor.byte_len()).sum();
        let bound = |writer: usize| (total as u128 * writer as u128 / parts.unwrap_or(1) as u128) as usize;
        let stripe = if parts.is_some() { bound(number)..bound(number + 1) } else { 0..total };
        let (mut entries, mut start) = (Vec::new(), 0);
        for (name, tensor) in &tensors {
            let len = tensor.byte_len();
            let bytes = stripe.start.saturating_sub(start).min(len)..stripe.end.saturating_sub(start).min(len);
            if !bytes.is_empty() || len == 0 && (number == 0 || parts.is_none()) {
                let (copy, tensor) = (copy_to_host(&tensor.byte_range(bytes.clone())?)?, tensor.descriptor().clone());
                entries.push((Entry { name: name.clone(), tensor, bytes, piece: None, checksum: None }, copy));
            }
            start += len;
        }
        let mut sharded = BTreeMap::new();
        for (state, shards) in &states {
            sharded.insert(state.clone(), Cutting { pieces: shards.cut().pieces.len(), bounds: shards.cut().bounds() });
            for &piece in pieces.get(state).into_iter().flatten() {
                for (name, tensor) in shards.store().save(piece, false)? {
                    let (copy, piece) = (copy_to_host(&tensor)?, Some((state.clone(), piece)));
                    let (tensor, bytes) = (copy.descriptor().clone(), 0..copy.byte_len());
                    entries.push((Entry { name, tensor, bytes, piece, checksum: None }, copy));
                }
            }
        }
        let layout: Vec<_> = tensors.iter().map(|(name, tensor)| (name, tensor.descriptor())).collect();
        let (digest, contents) = (digest(&(common, layout)), Contents { entries, pieces });
        Ok(Snapshot { run, origin, draft, number, parts, digest, sharded, contents })
    }
}
