//! The parts of the step protocol: entries, plans and ballots.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::{Attempt, Incarnation, Position, Profile, ShapeRow, View, ViewId, wire};

/// What every worker in a loop must agree on (seed, batch sizes, the model's layout), by name.
pub type LoopSettings = BTreeMap<String, String>;

/// A worker's request for a plan, as it enters a step.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub position: Position,
    #[cbor(n(1), with = "wire::arc")]
    pub settings: Arc<LoopSettings>,
}

/// A worker's part of a step's data: the slice `start..end` out of `total` equal parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Share {
    #[n(0)]
    pub start: u32,
    #[n(1)]
    pub end: u32,
    #[n(2)]
    pub total: u32,
}

impl Share {
    /// Adjacent shares of `total`, with these numbers of parts.
    pub fn adjacent(parts: impl Iterator<Item = u32>, total: u32) -> impl Iterator<Item = Share> {
        parts.scan(0_u32, move |end, parts| {
            Some(Share { start: std::mem::replace(end, end.saturating_add(parts)), end: *end, total })
        })
    }

    /// This share of `count` micro-batches. Adjacent shares give adjacent ranges.
    pub fn of(self, count: u64) -> Range<u64> {
        let bound = |part: u32| (u128::from(count) * u128::from(part)).div_ceil(u128::from(self.total.max(1))) as u64;
        bound(self.start)..bound(self.end)
    }
}

/// What a member is working on, as one number: a micro-batch, or reading a lane of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chore(pub u64);

impl Chore {
    const FIRST_LANE: u64 = 1 << 63;

    pub fn reading(lane: u64) -> Chore {
        Chore(Self::FIRST_LANE | lane)
    }

    pub fn lane(self) -> Option<u64> {
        self.0.checked_sub(Self::FIRST_LANE)
    }

    /// Its place among the step's micro-batches, or among the lanes.
    pub fn number(self) -> u64 {
        self.lane().unwrap_or(self.0)
    }
}

impl fmt::Display for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.lane().is_some() { "lane" } else { "micro-batch" }, self.number())
    }
}

/// The copy of state that opens an attempt. In a job with replicas, it is among the workers of one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub enum Transfer {
    #[default]
    #[n(0)]
    None,
    /// Nothing has been committed yet: everyone takes this member's state.
    #[n(1)]
    Founding(#[n(0)] Incarnation),
    /// These members fetch the state in stripes from all the others.
    #[n(2)]
    To(#[cbor(n(0), with = "wire::arc")] Arc<BTreeSet<Incarnation>>),
    /// This member loads the checkpoint of the plan's position, and everyone takes it. The attempt does nothing else.
    #[n(3)]
    Restore(#[n(0)] Incarnation),
}

/// What the coordinator pushes to one member before a step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub attempt: Attempt,
    #[n(1)]
    pub view: ViewId,
    #[n(2)]
    pub last_commit: Option<Attempt>,
    /// Where the job's program stands. Only a worker that fetches state needs to be told.
    #[n(3)]
    pub position: Position,
    #[n(4)]
    pub share: Share,
    /// The position and the number of parts of each replica whose share is not one part, so that all know every share.
    /// The workers of a replica have the same share.
    #[cbor(n(5), with = "wire::arc")]
    pub uneven_parts: Arc<Vec<(u32, u32)>>,
    #[n(6)]
    pub transfer: Transfer,
    /// The rows of the shape table that this member has not been sent.
    #[cbor(n(7), with = "wire::arc")]
    pub shapes: Arc<Vec<ShapeRow>>,
    /// Whether votes are to carry a digest of the state.
    #[n(8)]
    pub audit: bool,
    /// Whether members are to say which micro-batch they are working on, so that a batch that kills workers is found.
    #[n(9)]
    pub watched: bool,
    /// The first of the holders that write checkpoints, if any member has a directory for them.
    #[n(10)]
    pub checkpoint_writer: Option<Incarnation>,
    /// Members that this view or a later one has admitted are newcomers, who take the blame for a mismatch.
    #[n(11)]
    pub newcomers_since: Option<ViewId>,
    /// Whether members have called a loop from different places.
    #[n(12)]
    pub paths_differ: bool,
    /// The members that write no part of a checkpoint, because they lack the state or the first writer's directory.
    #[cbor(n(13), default, with = "wire::arc")]
    pub not_writing: Arc<BTreeSet<Incarnation>>,
    /// Whether a writer is behind, so that a periodic checkpoint is left out.
    #[cbor(n(14), default)]
    pub is_disk_behind: bool,
    /// The members that hand their pieces of sharded state over, in order to leave.
    #[cbor(n(15), default, with = "wire::arc")]
    pub leaving: Arc<BTreeSet<Incarnation>>,
    /// What `share` would be if all members were equally fast, unless it is that. The lanes of a stream follow this.
    #[n(16)]
    pub even_share: Option<Share>,
    /// The candidates to which this member is to send a rough copy of the state.
    #[cbor(n(17), default, with = "wire::arcs")]
    pub lends_to: Vec<Arc<Profile>>,
}

/// What a candidate needs in order to prepare for its admission.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Preparation {
    /// The next view, if that admitted its replica and nothing else changed.
    #[cbor(n(0), with = "wire::arc")]
    pub view: Arc<View>,
    /// The member that sends it a rough copy of the state.
    #[n(1)]
    pub source: Incarnation,
}

impl Plan {
    /// The shares of the view's `replicas`, in order.
    pub fn shares(&self, replicas: usize) -> impl Iterator<Item = Share> {
        let mut uneven = self.uneven_parts.iter().peekable();
        let parts = move |rank| uneven.next_if(|(other, _)| *other == rank).map_or(1, |&(_, parts)| parts);
        Share::adjacent((0..replicas as u32).map(parts), self.share.total)
    }
}

/// Where a member's time has gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Spent {
    /// In the program's own code.
    #[cbor(n(0), with = "wire::nanoseconds")]
    pub compute: Duration,
    /// Blocked on a collective that all members had come to.
    #[cbor(n(1), with = "wire::nanoseconds")]
    pub communication: Duration,
    /// Blocked on other members, or on the coordinator.
    #[cbor(n(2), with = "wire::nanoseconds")]
    pub waiting: Duration,
}

impl Spent {
    pub fn phases(&self) -> [(&'static str, Duration); 3] {
        [("compute", self.compute), ("communication", self.communication), ("waiting", self.waiting)]
    }

    /// Combines each phase with the same of `other`.
    pub fn merge(self, other: Spent, merge: impl Fn(Duration, Duration) -> Duration) -> Spent {
        Spent {
            compute: merge(self.compute, other.compute),
            communication: merge(self.communication, other.communication),
            waiting: merge(self.waiting, other.waiting),
        }
    }
}

/// How a member's checkpoint directory stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Disk {
    /// It is equal on members that see the same directory and write at the same steps. `None` while it is not known.
    #[n(0)]
    pub identity: Option<u64>,
    /// Whether one part of a checkpoint has to wait for another to be written.
    #[n(1)]
    pub is_behind: bool,
    /// Whether a write has failed within the last few checkpoints, so that the others had better write without it.
    #[cbor(n(2), default)]
    pub has_failed_lately: bool,
}

/// What an attempt has cost one member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Effort {
    #[n(0)]
    pub batches: u64,
    #[n(1)]
    pub samples: u64,
    /// In its micro-batches.
    #[cbor(n(2), with = "wire::nanoseconds")]
    pub compute: Duration,
    /// A digest of the state that it began with, and how long that took to make.
    #[n(3)]
    pub audit: Option<(u64, Duration)>,
    /// Its time since its last yes vote.
    #[n(4)]
    pub spent: Spent,
    /// A digest of where it has called the loop from.
    #[n(5)]
    pub site: u64,
    #[n(6)]
    pub disk: Option<Disk>,
}

/// A member's vote on one attempt.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Ballot {
    /// "I hold the complete result of everything in this attempt." `settings` is a digest of the loop's settings.
    #[n(0)]
    Yes {
        #[n(0)]
        position: Position,
        #[n(1)]
        settings: u64,
        #[n(2)]
        effort: Effort,
    },
    #[n(1)]
    No,
    /// A no, because the link to `peer` failed.
    #[n(2)]
    LinkFailed {
        #[n(0)]
        peer: Incarnation,
        #[n(1)]
        error: String,
    },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_every_micro_batch_once() {
        for total in 1..=9 {
            for count in [0, 1, 2, 7, 8, 100, u64::MAX] {
                let mut next = 0;
                for start in 0..total {
                    let range = Share { start, end: start + 1, total }.of(count);
                    assert_eq!(range.start, next);
                    assert!(range.end - range.start <= count.div_ceil(total.into()));
                    next = range.end;
                }
                assert_eq!(next, count);
            }
        }
    }
}
