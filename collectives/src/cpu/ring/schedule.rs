//! Who reduces which piece when, and what each link carries in which order.
//!
//! Time is counted in ticks, which only order things: no worker waits for a clock. At each tick a leader reduces one
//! piece, and then takes one result. What it makes at one tick is used `depth` ticks later, so that many pieces are in
//! flight. Every link carries its items in the order in which they are used. The earliest item that has not been used
//! has therefore been made and is first in its link, so no link is too small for the call to go on.

use std::ops::Range;

use crate::Order;
use crate::cpu::reduce::{GRAIN, longest_piece};
use crate::hosts::Hosts;

/// The largest `depth`.
pub(super) const DEEPEST: usize = 8;
/// Shorter pieces would cost more in system calls than they save by spreading the work.
const SHORTEST_PIECE: usize = 16 << 10;
/// In a fixed order, a partial result may have almost every term apart. Pieces are so short that it stays below this.
const LONGEST_PARTIAL: usize = 8 << 20;

/// A leader's work on a piece, which `stage` hosts have had before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Task {
    pub piece: usize,
    pub stage: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Item {
    /// A worker's terms, for a task of a leader on its host.
    Terms(Task),
    /// The partial result with which a task begins.
    Partial(Task),
    Result(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Schedule<'a> {
    hosts: &'a Hosts,
    len: usize,
    piece_len: usize,
    rings: usize,
    depth: usize,
    /// How many pieces each ring has, which is also each leader's number of tasks. The last ones may be empty.
    tasks: usize,
}

impl<'a> Schedule<'a> {
    /// Every leader finishes equally many pieces, unless those would be too short.
    pub fn new(hosts: &'a Hosts, len: usize, order: Option<&Order>) -> Schedule<'a> {
        let terms = order.map_or(1, |order| order.merges().len().max(1));
        let longest = longest_piece(order).min((LONGEST_PARTIAL / terms).next_multiple_of(GRAIN));
        let rings = hosts.fewest_ranks();
        let each = len.div_ceil(rings * hosts.count() * longest).max(1);
        let laps = each.div_ceil(DEEPEST);
        let depth = each.div_ceil(laps);
        let tasks = laps * hosts.count() * depth;
        let piece_len = len.div_ceil(rings * tasks).next_multiple_of(GRAIN).max(SHORTEST_PIECE.min(longest));
        Schedule { hosts, len, piece_len, rings, depth, tasks }
    }

    /// How many pieces are not empty.
    pub fn pieces(&self) -> usize {
        self.len.div_ceil(self.piece_len)
    }

    pub fn span(&self, piece: usize) -> Range<usize> {
        piece * self.piece_len..self.len.min((piece + 1) * self.piece_len)
    }

    fn leads(&self, rank: usize) -> bool {
        self.hosts.place(rank).1 < self.rings
    }

    /// The leaders on the host of `rank`, apart from itself.
    pub fn other_leaders(self, rank: usize) -> impl Iterator<Item = usize> {
        self.hosts.ranks(self.hosts.place(rank).0)[..self.rings].iter().copied().filter(move |&other| other != rank)
    }

    /// The leader of the same ring that is `distance` hosts further on.
    fn along(&self, rank: usize, distance: usize) -> usize {
        let (host, ring) = self.hosts.place(rank);
        self.hosts.ranks((host + distance) % self.hosts.count())[ring]
    }

    /// The ranks that `rank` sends to, and those that it receives from. Those on its host come last, in rank order.
    pub fn neighbours(self, rank: usize) -> [Vec<usize>; 2] {
        [1, self.hosts.count() - 1].map(|distance| match self.leads(rank) {
            true => {
                let near = self.hosts.ranks(self.hosts.place(rank).0).iter().copied().filter(|&other| other != rank);
                [self.along(rank, distance)].into_iter().chain(near).collect()
            }
            false => self.other_leaders(rank).collect(),
        })
    }

    /// The piece that comes by `rank` at `tick`, if pieces set out `offset` hosts after the one that finishes them. The
    /// stage counts the hops that it has made.
    fn passing(&self, rank: usize, tick: usize, offset: usize) -> Option<Task> {
        let ((host, ring), hosts) = (self.hosts.place(rank), self.hosts.count());
        let (lap, stage) = (tick / self.depth / hosts, tick / self.depth % hosts);
        let finisher = (host + 2 * hosts - stage - offset) % hosts;
        let piece = ((lap * hosts + finisher) * self.depth + tick % self.depth) * self.rings + ring;
        (self.leads(rank) && piece < self.pieces()).then_some(Task { piece, stage })
    }

    fn task(&self, rank: usize, tick: usize) -> Option<Task> {
        self.passing(rank, tick, 1)
    }

    /// The result that a leader gets at `tick`. At stage 0 it has finished that itself.
    fn result(&self, rank: usize, tick: usize) -> Option<Task> {
        self.passing(rank, tick.checked_sub((self.hosts.count() - 1) * self.depth)?, 0)
    }

    pub fn tasks(self, rank: usize) -> impl Iterator<Item = Task> {
        (0..self.tasks).filter_map(move |tick| self.task(rank, tick))
    }

    /// What `from` sends its neighbour `to`, in order.
    pub fn items(self, from: usize, to: usize) -> impl Iterator<Item = Item> {
        let is_near = self.hosts.place(from).0 == self.hosts.place(to).0;
        let used_at = move |tick: usize| match is_near {
            true => {
                let result = tick.checked_sub(self.depth).and_then(|tick| self.result(from, tick));
                [self.task(to, tick).map(Item::Terms), result.map(|result| Item::Result(result.piece))]
            }
            false => {
                let [task, result] =
                    [self.task(to, tick), self.result(to, tick)].map(|one| one.filter(|one| one.stage > 0));
                [task.map(Item::Partial), result.map(|result| Item::Result(result.piece))]
            }
        };
        (0..self.tasks + self.hosts.count() * self.depth).flat_map(used_at).flatten()
    }
}
