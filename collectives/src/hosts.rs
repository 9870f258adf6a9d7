//! Which members of a team are on one host.

use std::collections::HashMap;
use std::net::IpAddr;

use reknit_protocol::{Endpoint, Member};

/// What the members of one host have in common.
#[derive(PartialEq, Eq, Hash)]
enum Mark {
    /// The kernel and the network namespace, within which they can share memory.
    Namespace(u64),
    /// The address, where shared memory is switched off.
    Address(Option<IpAddr>),
}

/// A team's ranks by host. It follows from the members' endpoints alone, so all members find the same.
#[derive(Clone, Debug)]
pub(crate) struct Hosts {
    /// Each host's ranks, in order. The hosts are in the order of their first ranks.
    ranks: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    places: Vec<(usize, usize)>,
}

impl Hosts {
    pub fn of(members: &[Member]) -> Hosts {
        let endpoints = || members.iter().map(|member| &member.profile.endpoint);
        let address = |endpoint: &Endpoint| endpoint.tcp.map(|tcp| tcp.ip());
        let namespace = |endpoint: &Endpoint| endpoint.local.as_ref().map(|local| local.host);
        let by_address: HashMap<_, _> = endpoints().filter_map(|one| address(one).zip(namespace(one))).collect();
        let (mut hosts, mut numbers) = (Hosts { ranks: Vec::new(), places: Vec::new() }, HashMap::new());
        for (rank, endpoint) in endpoints().enumerate() {
            let namespace = namespace(endpoint).or_else(|| by_address.get(&address(endpoint)?).copied());
            let mark = namespace.map_or(Mark::Address(address(endpoint)), Mark::Namespace);
            let host = *numbers.entry(mark).or_insert_with(|| {
                hosts.ranks.push(Vec::new());
                hosts.ranks.len() - 1
            });
            hosts.places.push((host, hosts.ranks[host].len()));
            hosts.ranks[host].push(rank);
        }
        hosts
    }

    pub fn count(&self) -> usize {
        self.ranks.len()
    }

    pub fn ranks(&self, host: usize) -> &[usize] {
        &self.ranks[host]
    }

    /// The host of `rank`, and its position among that host's ranks.
    pub fn place(&self, rank: usize) -> (usize, usize) {
        self.places[rank]
    }

    /// How many ranks the smallest host has.
    pub fn fewest_ranks(&self) -> usize {
        self.ranks.iter().map(Vec::len).min().unwrap_or(0)
    }
}
