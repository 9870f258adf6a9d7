//! Replicas: workers that hold one model between them, and that join and leave a job together.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::{ReplicaId, check_name};

/// The most workers that a replica may have.
pub const MAX_REPLICA_SIZE: u32 = 1024;

/// A worker's place in its replica. Nothing here says where the other ranks run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Replica {
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub id: ReplicaId,
    #[n(2)]
    pub rank: u32,
    #[n(3)]
    pub size: u32,
}

impl Replica {
    pub fn check(&self) -> Result<(), String> {
        let Replica { name, rank, size, .. } = self;
        if rank >= size || *size > MAX_REPLICA_SIZE {
            return Err(format!("a replica has up to {MAX_REPLICA_SIZE} ranks, and this is rank {rank} of {size}"));
        }
        check_name("replica's name", name)
    }
}

/// Each rank of a replica has a state of its own. Given workers' ranks and the digests of their states, this finds the
/// most common digest of each rank. A tie goes to the one that comes first.
pub fn majorities<R: Copy + Ord>(digests: &[(R, u64)]) -> BTreeMap<R, u64> {
    let (mut counts, mut truths) = (BTreeMap::<_, usize>::new(), BTreeMap::new());
    digests.iter().for_each(|&own| *counts.entry(own).or_default() += 1);
    for &(rank, own) in digests {
        let truth = truths.entry(rank).or_insert(own);
        *truth = if counts[&(rank, own)] > counts[&(rank, *truth)] { own } else { *truth };
    }
    truths
}
