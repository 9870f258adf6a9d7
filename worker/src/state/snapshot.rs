//! Sharing a checkpoint out among its writers, and reading this worker's part.
//!
//! The replicated tensors are laid end to end and cut into one stripe for each writer. Each piece of sharded state is
//! written by one of its keepers. With replicas, the writers of each rank share out that rank's state.

use std::collections::{BTreeMap, BTreeSet};

use reknit_collectives::Tensor;
use reknit_protocol::{Member, RunId, Seat};
use serde::{Deserialize, Serialize};

use super::checkpoint::{Cutting, Entry, Origin, Rank, Snapshot, Source};
use super::interface::State;
use super::shards::States;
use super::tensors::{Tensors, overlap, read_runs};
use crate::digest::digest;
use crate::error::{Error, Result};

/// A member that writes a part, and its rank in its replica.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Writer {
    pub seat: Seat,
    pub rank: usize,
}

impl Writer {
    pub fn of(member: &Member) -> Writer {
        Writer { seat: member.seat(), rank: member.profile.replica_rank() as usize }
    }
}

/// What this worker writes of one try at a checkpoint.
pub(crate) struct Assignment {
    /// As in [`Snapshot`].
    draft: u64,
    number: usize,
    parts: Option<usize>,
    rank: Rank,
    /// Which stripe of its rank's tensors, and of how many.
    stripe: (usize, usize),
    pieces: BTreeMap<String, BTreeSet<usize>>,
}

impl Assignment {
    /// The part of `all[number]`, which is at `rank`. It fails if a rank has no writer, or a piece no keeper among them.
    pub fn among(
        all: &[Writer],
        (number, rank): (usize, Rank),
        draft: u64,
        states: &States,
    ) -> Result<Assignment, String> {
        if let Some(lacking) = (0..rank.of).find(|&lacking| all.iter().all(|writer| writer.rank != lacking)) {
            return Err(format!(
                "rank {lacking} cannot write in any replica. All workers need the same checkpoint settings"
            ));
        }
        let of_rank = |writers: &[Writer]| {
            Vec::from_iter(writers.iter().filter(|one| one.rank == rank.number).map(|one| one.seat))
        };
        let (writers, own) = (&of_rank(all)[..], of_rank(&all[..number]).len());
        let present = BTreeSet::from_iter(writers);
        let own_pieces = |(name, shards): (&String, &super::shards::Shards)| {
            let (keepers, sizes) = (shards.keepers_among(|seat| present.contains(&seat)), shards.cut().sizes());
            let chosen = keepers.senders(sizes.into_iter().enumerate(), writers).map_err(|_| {
                format!(
                    "some pieces of {name} have no keeper that can write. All workers need the same checkpoint \
                     settings, and a directory that they share"
                )
            })?;
            let pieces = chosen.into_iter().filter(|&(_, writer)| writer == writers[own]).map(|(piece, _)| piece);
            Ok((name.clone(), pieces.collect()))
        };
        let pieces = states.iter().map(own_pieces).collect::<Result<_, String>>()?;
        let stripe = (own, writers.len());
        Ok(Assignment { draft: digest(&(draft, all)), number, parts: Some(all.len()), rank, stripe, pieces })
    }

    /// All that this worker has, for one that cannot agree with the others on who writes what.
    pub fn everything((number, rank): (usize, Rank), draft: u64, states: &States) -> Assignment {
        let pieces = states.iter().map(|(name, shards)| (name.clone(), BTreeSet::from_iter(shards.kept()))).collect();
        Assignment { draft, number, parts: None, rank, stripe: (0, 1), pieces }
    }

    /// Describes that part of `state`. The checkpoint is completed only if all writers give the same `common` digest.
    pub fn snapshot(
        self,
        run: RunId,
        origin: Origin,
        state: &dyn State,
        common: u64,
    ) -> Result<(Snapshot, PartBytes<'_>)> {
        let Assignment { draft, number, parts, rank, stripe: (own, stripes), pieces } = self;
        let named = |name: &str| rank.prefix() + name;
        let (tensors, states) = (state.try_save()?, state.shards());
        let total: usize = tensors.values().map(|tensor| tensor.byte_len()).sum();
        let bound = |writer: usize| (total as u128 * writer as u128 / stripes as u128) as usize;
        let stripe = bound(own)..bound(own + 1);
        let (mut entries, mut start) = (Vec::new(), 0);
        for (name, tensor) in &tensors {
            let len = tensor.byte_len();
            let bytes = overlap(&stripe, start, len);
            if !bytes.is_empty() || len == 0 && own == 0 {
                let entry = Entry {
                    name: named(name),
                    tensor: tensor.descriptor().clone(),
                    bytes,
                    piece: None,
                    checksum: None,
                };
                entries.push((entry, Place::Replicated(tensor.clone())));
            }
            start += len;
        }
        let mut sharded = BTreeMap::new();
        for (state, shards) in &states {
            sharded.insert(named(state), Cutting { pieces: shards.cut().pieces.len(), bounds: shards.cut().bounds() });
            for &piece in pieces.get(state).into_iter().flatten() {
                for (name, tensor) in shards.store().save(piece, false)? {
                    let (bytes, tensor) = (0..tensor.byte_len(), tensor.descriptor().clone());
                    let entry =
                        Entry { name: named(&name), tensor, bytes, piece: Some((named(state), piece)), checksum: None };
                    entries.push((entry, Place::Piece { state: state.clone(), piece, name }));
                }
            }
        }
        let layout: Vec<_> = tensors.iter().map(|(name, tensor)| (name, tensor.descriptor())).collect();
        let pieces = pieces.into_iter().map(|(state, own)| (named(&state), own)).collect();
        entries.sort_by_cached_key(|(entry, _)| entry.order());
        let bytes = PartBytes { entries: entries.clone(), states };
        let (digest, entries) = (digest(&(common, layout)), entries.into_iter().map(|(entry, _)| entry).collect());
        Ok((Snapshot { run, origin, draft, number, parts, rank, digest, sharded, entries, pieces }, bytes))
    }
}

/// Where the program has an entry's tensor.
#[derive(Clone)]
enum Place<'a> {
    Replicated(Tensor<'a>),
    /// A store may copy the piece that it is asked for, so only one is held at a time.
    Piece {
        state: String,
        piece: usize,
        name: String,
    },
}

/// The bytes of this worker's part, in the state.
pub(crate) struct PartBytes<'a> {
    entries: Vec<(Entry, Place<'a>)>,
    states: States,
}

impl Source for PartBytes<'_> {
    fn read(self, mut take: impl FnMut(&[u8]) -> Result<bool>) -> Result<()> {
        let (mut held, mut tensors) = (None, Tensors::new());
        for (entry, place) in &self.entries {
            let tensor = match place {
                Place::Replicated(tensor) => tensor,
                Place::Piece { state, piece, name } => {
                    if held.replace(&entry.piece) != Some(&entry.piece) {
                        tensors.clear();
                        tensors = self.states[state].store().save(*piece, false)?;
                    }
                    let changed = || Error::Invalid(format!("piece {piece} of {state} has changed while it was saved"));
                    tensors.get(name).filter(|tensor| *tensor.descriptor() == entry.tensor).ok_or_else(changed)?
                }
            };
            if !read_runs(tensor, entry.bytes.clone(), &mut take)? {
                break;
            }
        }
        Ok(())
    }
}
