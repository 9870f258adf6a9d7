//! Who is in a job, and how to reach them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::{Incarnation, Replica, Seat, ViewId, WorkerId, check_name, wire};

pub type Labels = BTreeMap<String, String>;

const MAX_LABELS: usize = 64;

/// An abstract UNIX socket, which only processes in the same network namespace of the same kernel can reach.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct LocalAddress {
    /// Identifies the kernel and the network namespace.
    #[n(0)]
    pub host: u64,
    #[cbor(n(1), with = "minicbor::bytes")]
    pub name: Vec<u8>,
}

/// Where a worker accepts links from other workers. A transport that is switched off has no address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Endpoint {
    #[cbor(n(0), with = "wire::optional_address")]
    pub tcp: Option<SocketAddr>,
    #[n(1)]
    pub local: Option<LocalAddress>,
}

/// What `:PORT` stands for: the addresses to try in turn, to listen on all of the machine's, with or without IPv6.
pub fn every_address(address: &str) -> Option<Vec<SocketAddr>> {
    let port = address.strip_prefix(':')?.parse().ok()?;
    Some(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()])
}

/// What a worker says about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Profile {
    #[n(0)]
    pub id: WorkerId,
    #[n(1)]
    pub labels: Labels,
    #[n(2)]
    pub endpoint: Endpoint,
    /// A job's record stores this apart from the rest.
    #[n(3)]
    #[serde(skip)]
    pub replica: Option<Replica>,
}

impl Profile {
    /// A worker that is in no replica counts as a replica of one.
    pub fn replica_size(&self) -> u32 {
        self.replica.as_ref().map_or(1, |replica| replica.size)
    }

    pub fn replica_rank(&self) -> u32 {
        self.replica.as_ref().map_or(0, |replica| replica.rank)
    }

    pub fn replica_name(&self) -> &str {
        self.replica.as_ref().map_or(&self.id.name, |replica| &replica.name)
    }

    pub fn is_in_replica_of(&self, other: &Profile) -> bool {
        self.replica.as_ref().zip(other.replica.as_ref()).is_some_and(|(own, other)| own.id == other.id)
    }

    /// Checks the name and the labels against their limits.
    pub fn check(&self) -> Result<(), String> {
        check_name("worker's name", &self.id.name)?;
        self.replica.iter().try_for_each(Replica::check)?;
        if self.labels.len() > MAX_LABELS {
            return Err(format!("the worker has {} labels; the limit is {MAX_LABELS}", self.labels.len()));
        }
        self.labels.iter().try_for_each(|(key, value)| {
            check_name("label's key", key)?;
            if value.is_empty() { Ok(()) } else { check_name("label's value", value) }
        })
    }
}

/// A worker in a view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Member {
    #[cbor(n(0), with = "wire::arc")]
    pub profile: Arc<Profile>,
    /// The view that admitted it.
    #[n(1)]
    pub since: ViewId,
}

impl Member {
    pub fn name(&self) -> &str {
        &self.profile.id.name
    }

    pub fn incarnation(&self) -> Incarnation {
        self.profile.id.incarnation
    }

    pub fn seat(&self) -> Seat {
        Seat { since: self.since, incarnation: self.incarnation() }
    }
}

/// A numbered, ordered list of a job's members. A member's rank is its position. The workers of a replica are adjacent,
/// in the order of their ranks in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct View {
    #[n(0)]
    pub id: ViewId,
    #[n(1)]
    pub members: Vec<Member>,
}

impl View {
    pub fn rank_of(&self, worker: Incarnation) -> Option<usize> {
        self.members.iter().position(|member| member.incarnation() == worker)
    }

    pub fn member(&self, worker: Incarnation) -> Option<&Member> {
        self.rank_of(worker).map(|rank| &self.members[rank])
    }

    pub fn replica_size(&self) -> usize {
        self.members.first().map_or(1, |member| member.profile.replica_size() as usize)
    }

    /// The view after `change`: survivors keep their order, and joiners follow them.
    pub fn apply(&self, change: &ViewChange) -> View {
        let survivors = self.members.iter().filter(|member| !change.removed.contains(&member.incarnation())).cloned();
        let joiners = change.added.iter().map(|profile| Member { profile: profile.clone(), since: change.id });
        View { id: change.id, members: survivors.chain(joiners).collect() }
    }
}

/// The difference between a view and the one before it.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct ViewChange {
    #[n(0)]
    pub id: ViewId,
    #[n(1)]
    pub removed: BTreeSet<Incarnation>,
    #[cbor(n(2), with = "wire::arcs")]
    pub added: Vec<Arc<Profile>>,
}

/// How many workers a job wants. The first worker to arrive sets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Policy {
    /// The job begins when this many are present.
    #[n(0)]
    pub start: u32,
    /// It pauses below this many.
    #[n(1)]
    pub min: u32,
    /// Workers above this many wait as spares.
    #[n(2)]
    pub max: u32,
}

impl Default for Policy {
    fn default() -> Self {
        Policy { start: 1, min: 1, max: u32::MAX }
    }
}

impl Policy {
    /// Checks that `1 <= min <= start <= max`.
    pub fn check(&self) -> Result<(), String> {
        let Policy { start, min, max } = *self;
        if min == 0 {
            Err("--min-workers must be at least 1".into())
        } else if start < min {
            Err(format!("--start-workers {start} is below --min-workers {min}"))
        } else if max < start {
            Err(format!("--max-workers {max} is below the {start} that the job needs to start"))
        } else {
            Ok(())
        }
    }
}
