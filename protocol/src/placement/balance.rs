//! Sharing pieces out among numbered takers: first the copies that are missing, and then those that even the loads out.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

/// Loads that differ by less than this part of the larger one are left alone, so that few pieces move.
const SLACK: u64 = 32;

/// A piece's size, a number that shuffles pieces of one size, and the piece.
type Held = (u64, u64, usize);

pub(super) struct Balance {
    sizes: Vec<u64>,
    /// Each taker's host.
    hosts: Vec<usize>,
    /// How many keepers each piece gets, and on how many hosts.
    copies: usize,
    spread: usize,
    salt: u64,
    keepers: Vec<Vec<usize>>,
    held: Vec<BTreeSet<Held>>,
    loads: Vec<u64>,
    /// The takers by load. Ties are shuffled anew with each load, so that a taker shares pieces with many others.
    by_load: BTreeSet<(u64, u64, usize)>,
}

/// SplitMix64's finaliser. Members compute a layout apart and compare it, so this must be the same everywhere.
fn shuffled(number: u64) -> u64 {
    let mixed = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

impl Balance {
    pub fn new(sizes: &[u64], copies: usize, hosts: Vec<usize>, salt: u64) -> Balance {
        let (takers, copies) = (hosts.len(), copies.min(hosts.len()));
        let mut balance = Balance {
            sizes: sizes.iter().map(|&size| size.max(1)).collect(),
            spread: copies.min(hosts.iter().collect::<BTreeSet<_>>().len()),
            hosts,
            copies,
            salt,
            keepers: vec![Vec::new(); sizes.len()],
            held: vec![BTreeSet::new(); takers],
            loads: vec![0; takers],
            by_load: BTreeSet::new(),
        };
        balance.by_load = (0..takers).map(|taker| balance.rank(taker)).collect();
        balance
    }

    fn rank(&self, taker: usize) -> (u64, u64, usize) {
        (self.loads[taker], shuffled(shuffled(self.salt ^ self.loads[taker]) ^ taker as u64), taker)
    }

    fn entry(&self, piece: usize, taker: usize) -> Held {
        (self.sizes[piece], shuffled(shuffled(piece as u64) ^ taker as u64), piece)
    }

    fn set_load(&mut self, taker: usize, load: u64) {
        self.by_load.remove(&self.rank(taker));
        self.loads[taker] = load;
        self.by_load.insert(self.rank(taker));
    }

    pub fn give(&mut self, piece: usize, taker: usize) {
        let entry = self.entry(piece, taker);
        self.keepers[piece].push(taker);
        self.held[taker].insert(entry);
        self.set_load(taker, self.loads[taker] + self.sizes[piece]);
    }

    fn take(&mut self, piece: usize, taker: usize) {
        let entry = self.entry(piece, taker);
        self.keepers[piece].retain(|&keeper| keeper != taker);
        self.held[taker].remove(&entry);
        self.set_load(taker, self.loads[taker] - self.sizes[piece]);
    }

    /// Whether these keepers, with others for the copies that they leave, can be on enough hosts.
    fn can_spread(&self, keepers: impl Iterator<Item = usize> + Clone) -> bool {
        let repeats = |&(at, keeper): &(usize, usize)| {
            keepers.clone().take(at).any(|earlier| self.hosts[earlier] == self.hosts[keeper])
        };
        keepers.clone().enumerate().filter(repeats).count() <= self.copies - self.spread
    }

    /// Whether `taker` may keep `piece`, in place of `giver` if there is one.
    fn may_take(&self, piece: usize, taker: usize, giver: Option<usize>) -> bool {
        let keepers = &self.keepers[piece];
        let others = keepers.iter().copied().filter(|&keeper| Some(keeper) != giver);
        !keepers.contains(&taker) && self.can_spread(others.chain([taker]))
    }

    /// The keepers of each piece.
    pub fn settle(mut self) -> Vec<Vec<usize>> {
        let mut largest_first: Vec<_> = (0..self.sizes.len()).collect();
        largest_first.sort_by_key(|&piece| Reverse(self.sizes[piece]));
        largest_first.iter().for_each(|&piece| self.trim(piece));
        largest_first.iter().for_each(|&piece| self.fill(piece));
        while self.even_out() {}
        self.keepers
    }

    /// Removes the copies that are too many, or that share a host although there are enough hosts now.
    fn trim(&mut self, piece: usize) {
        while self.keepers[piece].len() > self.copies || !self.can_spread(self.keepers[piece].iter().copied()) {
            let keepers = &self.keepers[piece];
            let on_host = |host| keepers.iter().filter(|&&keeper| self.hosts[keeper] == host).count();
            let worst = keepers.iter().copied().max_by_key(|&keeper| (on_host(self.hosts[keeper]), self.rank(keeper)));
            self.take(piece, worst.expect("a piece without keepers needs no trimming"));
        }
    }

    fn fill(&mut self, piece: usize) {
        while self.keepers[piece].len() < self.copies {
            let mut lightest_first = self.by_load.iter().map(|&(.., taker)| taker);
            let taker = lightest_first.find(|&taker| self.may_take(piece, taker, None));
            self.give(piece, taker.expect("there are as many takers as copies, on as many hosts as they must spread"));
        }
    }

    /// Moves pieces away from takers that have clearly more than their share. False if it has moved none.
    fn even_out(&mut self) -> bool {
        let (mut heaviest_first, mut has_moved) = (BinaryHeap::from_iter(self.by_load.iter().copied()), false);
        let fair = self.loads.iter().sum::<u64>() / self.loads.len().max(1) as u64;
        // Large pieces cannot be shared out evenly, and small ones should not be moved about to make up for that.
        let tolerance = (self.sizes.iter().max().unwrap_or(&0) / 2).clamp(fair / SLACK, fair / 8);
        while let Some((.., giver)) = heaviest_first.pop().filter(|&(load, ..)| load > fair + tolerance) {
            if let Some((piece, taker)) = self.relief(giver) {
                self.take(piece, giver);
                self.give(piece, taker);
                heaviest_first.push(self.rank(giver));
                has_moved = true;
            }
        }
        has_moved
    }

    /// A piece of `giver`, and a taker that has clearly less than `giver` had even with that piece.
    fn relief(&self, giver: usize) -> Option<(usize, usize)> {
        let (held, limit) = (&self.held[giver], self.loads[giver] - self.loads[giver] / SLACK);
        let smallest = held.first()?.0;
        let mut lighter = self.by_load.iter().take_while(|&&(load, ..)| load + smallest < limit);
        lighter.find_map(|&(load, _, taker)| {
            // The best piece makes the two loads equal. A larger one leaves the taker the heavier of the two.
            let half = ((self.loads[giver] - load) / 2, u64::MAX, 0);
            let choices = held.range(..half).rev().chain(held.range(half..).take_while(|one| load + one.0 < limit));
            let mut pieces = choices.filter(|one| load + one.0 < limit).map(|&(.., piece)| piece);
            Some((pieces.find(|&piece| self.may_take(piece, taker, Some(giver)))?, taker))
        })
    }
}
