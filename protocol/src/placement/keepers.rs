//! The keepers of each piece of one sharded state, and who sends which piece.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::balance::Balance;
use crate::ids::Seat;
use crate::view::Member;

/// The label that names a worker's machine.
const HOST_LABEL: &str = "host";

/// A member that may keep pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taker {
    pub seat: Seat,
    /// It is equal for takers that would be lost together.
    pub host: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Host<'a> {
    Labelled(&'a str),
    Namespace(u64),
    Address(Option<IpAddr>),
}

impl Taker {
    /// A member's host is its label `host`, or else its kernel and network namespace, or else its address.
    pub fn among<'a>(members: impl IntoIterator<Item = &'a Member>) -> Vec<Taker> {
        let mut numbers = BTreeMap::new();
        let taker = |member: &'a Member| {
            let (labels, endpoint) = (&member.profile.labels, &member.profile.endpoint);
            let labelled = labels.get(HOST_LABEL).map(|name| Host::Labelled(name));
            let host = labelled.or(endpoint.local.as_ref().map(|local| Host::Namespace(local.host)));
            let (host, next) = (host.unwrap_or(Host::Address(endpoint.tcp.map(|tcp| tcp.ip()))), numbers.len());
            Taker { seat: member.seat(), host: *numbers.entry(host).or_insert(next) }
        };
        members.into_iter().map(taker).collect()
    }
}

/// The copying of one piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handoff {
    pub piece: usize,
    pub sender: Seat,
    /// There is at least one.
    pub fetchers: Vec<Seat>,
}

/// For each piece, the seats that keep it, in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keepers(Vec<Vec<Seat>>);

impl Keepers {
    /// Lays pieces of these `sizes` out over `takers`, starting from this layout, which may have fewer pieces.
    ///
    /// Each piece gets `copies` keepers, or all takers if there are fewer, on as many hosts as can be. Within that, the
    /// takers' bytes are balanced, and a piece stays where it is unless that needs it to move. `salt` breaks ties, so
    /// that several small states do not all begin on one taker.
    pub fn placed(&self, sizes: &[u64], copies: usize, takers: &[Taker], salt: u64) -> Keepers {
        let numbers: BTreeMap<Seat, usize> = takers.iter().enumerate().map(|(at, taker)| (taker.seat, at)).collect();
        let mut balance = Balance::new(sizes, copies, takers.iter().map(|taker| taker.host).collect(), salt);
        for (piece, keepers) in self.0.iter().enumerate().take(sizes.len()) {
            keepers.iter().filter_map(|seat| numbers.get(seat)).for_each(|&taker| balance.give(piece, taker));
        }
        let seats = |keepers: Vec<usize>| {
            let mut seats: Vec<_> = keepers.into_iter().map(|taker| takers[taker].seat).collect();
            seats.sort_unstable();
            seats
        };
        Keepers(balance.settle().into_iter().map(seats).collect())
    }

    /// `None` for a piece that has not been placed.
    pub fn of(&self, piece: usize) -> Option<&[Seat]> {
        self.0.get(piece).map(Vec::as_slice)
    }

    /// This layout with only the keepers that are `present`.
    pub fn among(&self, present: impl Fn(Seat) -> bool) -> Keepers {
        Keepers(self.0.iter().map(|keepers| keepers.iter().copied().filter(|&seat| present(seat)).collect()).collect())
    }

    /// One keeper for each of the `wanted` pieces, so that all have about as many bytes to send. Pieces that have not
    /// been placed are with all of `others`. The error is a piece that nobody has.
    pub fn senders(
        &self,
        wanted: impl IntoIterator<Item = (usize, u64)>,
        others: &[Seat],
    ) -> Result<Vec<(usize, Seat)>, usize> {
        let mut loads = BTreeMap::<Seat, u64>::new();
        let choose = |(piece, size): (usize, u64)| {
            // Looking at a few is as good, and takes no longer in a large job.
            let few = || others.chunks(8).nth(piece % others.len().div_ceil(8).max(1)).unwrap_or_default();
            let choices = self.of(piece).unwrap_or_else(few).iter().copied();
            let sender = choices.min_by_key(|seat| loads.get(seat).copied().unwrap_or(0)).ok_or(piece)?;
            *loads.entry(sender).or_default() += size.max(1);
            Ok((piece, sender))
        };
        wanted.into_iter().map(choose).collect()
    }

    /// What must be copied to get from this layout to `new`. Pieces that this one has not placed are with all of
    /// `others`, which is in ascending order. The error is a piece that nobody has.
    pub fn handoffs(&self, new: &Keepers, sizes: &[u64], others: &[Seat]) -> Result<Vec<Handoff>, usize> {
        let fetchers = |piece: usize| {
            let have_it = self.of(piece).unwrap_or(others);
            new.0[piece].iter().copied().filter(|seat| have_it.binary_search(seat).is_err()).collect::<Vec<_>>()
        };
        let wanted = (0..new.0.len()).filter(|&piece| !fetchers(piece).is_empty()).map(|piece| (piece, sizes[piece]));
        let handoff = |(piece, sender)| Handoff { piece, sender, fetchers: fetchers(piece) };
        Ok(self.senders(wanted, others)?.into_iter().map(handoff).collect())
    }
}
