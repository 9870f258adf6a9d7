//! Who is in a call, what names its frames, and when to give up on it.

use std::sync::OnceLock;
use std::time::Duration;

use reknit_protocol::{CallId, Incarnation, Member, Retry};
use xxhash_rust::xxh3::Xxh3Default;

use crate::Result;
use crate::hosts::Hosts;

/// The members of a call in rank order, and which of them this worker is.
#[derive(Clone, Debug)]
pub struct Team {
    name: String,
    members: Vec<Member>,
    rank: usize,
    digest: u64,
    hosts: OnceLock<Hosts>,
}

impl Team {
    /// `None` if `own` is not among `members`. The name is for messages.
    pub fn new(name: &str, members: Vec<Member>, own: Incarnation) -> Option<Team> {
        let rank = members.iter().position(|member| member.incarnation() == own)?;
        let mut digest = Xxh3Default::new();
        digest.update(name.as_bytes());
        for seat in members.iter().map(Member::seat) {
            digest.update(&seat.since.0.to_le_bytes());
            digest.update(&seat.incarnation.0.to_le_bytes());
        }
        Some(Team { name: name.into(), members, rank, digest: digest.digest(), hosts: OnceLock::new() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn hosts(&self) -> &Hosts {
        self.hosts.get_or_init(|| Hosts::of(&self.members))
    }

    /// A hash of the name and the members' seats.
    pub fn digest(&self) -> u64 {
        self.digest
    }
}

/// One try at a call. All of its frames carry this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    pub call: CallId,
    pub retry: Retry,
}

impl Tag {
    /// Whether the try `self` is over, given that this worker has come to `current`.
    pub(crate) fn is_before(&self, current: &Tag) -> bool {
        let (own, now) = (self.call, current.call);
        let same_lane = own.scope == now.scope && own.lane == now.lane;
        own.scope < now.scope || same_lane && (own.sequence, self.retry) < (now.sequence, current.retry)
    }
}

/// Decides when a call is given up.
pub trait Watch {
    /// An error ends the call. It is asked after every [`Mesh::wake`](crate::Mesh::wake), and ten times a second while
    /// the call is stuck; `stuck` is the time since any byte moved.
    fn check(&self, stuck: Duration) -> Result<()>;
}

impl<F: Fn(Duration) -> Result<()>> Watch for F {
    fn check(&self, stuck: Duration) -> Result<()> {
        self(stuck)
    }
}
